"""The source of the helpers that generated code uses, read from `worker/standalone/` as text."""

import ast
import functools
import sys
from collections.abc import Iterable, Mapping
from importlib import resources

from kernelmut.support import syntax

_MODULES = ("device", "draws", "calls", "libdevice", "kernels", "comparison")
"""The modules of helpers, in the order in which generated code lists their definitions."""


def names_in(code: str) -> set[str]:
    """Every variable name in some code."""
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def definitions_in(source: str) -> dict[str, str]:
    """The text of each top-level function, class and constant, by name."""
    lines, found = source.splitlines(), {}
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef | ast.Assign):
            for name in syntax.bound_names(statement):
                found[name] = "\n".join(lines[syntax.first_line(statement) - 1 : statement.end_lineno])
    return found


@functools.cache
def helpers() -> dict[str, str]:
    """The text of every helper, by name."""
    return definitions_in(_source())


def used_by(names: Iterable[str], definitions: Mapping[str, str]) -> dict[str, str]:
    """The definitions with these names, and those that they use, in their own order."""
    found: set[str] = set()
    pending = set(names)
    while pending := (pending & definitions.keys()) - found:
        found |= pending
        pending = {name for each in pending for name in names_in(definitions[each])}
    return {name: text for name, text in definitions.items() if name in found}


def module_text(definitions: Iterable[str]) -> str:
    """These statements as a module, after those of the helpers' imports that they need."""
    body = "\n\n\n".join(definitions)
    needed = names_in(body)
    origins: dict[tuple[bool, bool, str], set[str]] = {}
    for statement in _imports():
        for name in needed.intersection(alias.name for alias in statement.names):
            origin = (statement.module or "") if isinstance(statement, ast.ImportFrom) else name
            is_standard = origin.partition(".")[0] in sys.stdlib_module_names
            key = not is_standard, isinstance(statement, ast.ImportFrom), origin
            origins.setdefault(key, set()).add(name)
    sections: tuple[list[str], list[str]] = [], []
    for (section, is_from, origin), names in sorted(origins.items()):
        members = ", ".join(sorted(names, key=import_order))
        sections[section].append(f"from {origin} " * is_from + f"import {members}")
    imports = "\n\n".join("\n".join(section) for section in sections if section)
    return imports + ("\n\n\n" if body.startswith(("def ", "class ", "@")) else "\n\n") + body + "\n"


def import_order(name: str) -> tuple[bool, bool, str]:
    """The key by which isort orders imported names: constants, then classes, then the rest."""
    return not (name.isupper() and len(name) > 1), not name[0].isupper(), name.lower()


@functools.cache
def _source() -> str:
    folder = resources.files("kernelmut.worker").joinpath("standalone")
    return "\n".join(folder.joinpath(f"{name}.py").read_text(encoding="utf-8") for name in _MODULES)


@functools.cache
def _imports() -> list[ast.Import | ast.ImportFrom]:
    """The helpers' imports, other than of each other."""
    imports = (each for each in ast.parse(_source()).body if isinstance(each, ast.Import | ast.ImportFrom))
    return [each for each in imports if "kernelmut" not in ast.unparse(each)]
