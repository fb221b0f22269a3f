"""How generated code imports the functions that it calls, and how those functions name their parameters."""

import ast
import contextlib
import copy
import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.output.tests.helper_source import import_order
from kernelmut.output.tests.pytest_cases import ImportedFunction
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.support import syntax
from kernelmut.support.python_text import WIDTH, BracketGroup, call, is_name, lines_of, literal, prefixed

_PYTEST_SETTINGS = ("pyproject.toml", "pytest.ini", "setup.cfg", "tox.ini")


def from_import(module: str, names: Iterable[str], indent: int = 0) -> list[str]:
    """The lines of `from module import names`."""
    names = sorted(names, key=import_order)
    line = f"{' ' * indent}from {module} import {', '.join(names)}"
    wrapped = BracketGroup(f"from {module} import (", names, ")")
    return [line] if len(line) <= WIDTH else lines_of(wrapped, indent)


def import_lines(bound: Mapping[tuple[str, str], str], indent: int = 0) -> list[str]:
    """The statements that bind each module's member to its local name."""
    lines, loads = [], []
    for module in sorted({module for module, _ in bound}, key=str.lower):
        members = {member: name for (own, member), name in bound.items() if own == module}
        if not all(map(is_name, [*module.split("."), *members])):
            for member, name in members.items():
                loading = call("load", literal(module), literal(member))
                loads += lines_of(prefixed(f"{name} = ", loading), indent)
            continue
        plain = sorted((member for member, name in members.items() if member == name), key=import_order)
        statements = {member: [f"{member} as {members[member]}"] for member in members.keys() - plain}
        statements |= {plain[0]: plain} if plain else {}
        for first in sorted(statements, key=import_order):
            lines += from_import(module, statements[first], indent)
    return [*lines, *[""] * bool(lines and loads), *loads]


def path_lines(roots: Iterable[Path], folder: Path) -> list[str]:
    """The statements that let a file in `folder` import from these roots."""
    lines = []
    for root in reversed(list(dict.fromkeys(roots))):
        parts = Path(os.path.relpath(root, folder.resolve())).parts
        up, down = parts.count(".."), "/".join(part for part in parts if part != "..")
        place = f"Path(__file__).resolve().{f'parents[{up}]' if up else 'parent'}"
        place += f" / {literal(down)}" if down else ""
        lines += lines_of(call("sys.path.insert", "0", f"str({place})"))
    return lines


def roots_to_add(functions: Iterable[ImportedFunction], searched: Path | None) -> list[Path]:
    """The folders that these functions come from, without `searched` and those of installed packages."""
    own = (each.root.resolve() for each in functions if each.root and not _is_installed(each))
    return [root for root in own if root != searched]


def searched_by_pytest(folder: Path) -> Path | None:
    """The folder that pytest puts on `sys.path` for a test in `folder`. None in its `importlib` mode."""
    places = [folder.resolve(), *folder.resolve().parents]
    for file in (place / name for place in places for name in _PYTEST_SETTINGS):
        with contextlib.suppress(OSError):
            if b"import-mode=importlib" in file.read_bytes().replace(b"import-mode ", b"import-mode="):
                return None
    return next((place for place in places if not (place / "__init__.py").is_file()), None)


def _is_installed(function: ImportedFunction) -> bool:
    """Whether any Python of this environment finds the function's package, as after `pip install -e`."""
    assert function.root
    root, top = function.root.resolve(), function.module.partition(".")[0]
    if root.name.endswith("-packages"):
        return True
    passing = ["", *sys.path[:1], *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if not is_name(top) or top in sys.modules or root in {Path(each).resolve() for each in passing}:
        return False
    spec = importlib.util.find_spec(top)
    return bool(spec and spec.origin and Path(spec.origin).resolve() == root / top / "__init__.py")


def definition_of(function: ImportedFunction) -> ast.FunctionDef | None:
    """A function's `def`, if its module has exactly one, and its decorators pass keywords on."""
    with contextlib.suppress(InputError, ValueError):
        path, body = _module_of(function)
        [found] = [each for each in body if function.name in syntax.bound_names(each)]
        return found if isinstance(found, ast.FunctionDef) and _takes_keywords(found, path) else None
    return None


def constructor_of(cls: ImportedFunction) -> ast.FunctionDef | None:
    """A class's own `__init__` without its `self`, if neither is decorated."""
    with contextlib.suppress(InputError, ValueError):
        [found] = [each for each in _module_of(cls)[1] if cls.name in syntax.bound_names(each)]
        if isinstance(found, ast.ClassDef) and not found.decorator_list:
            [init] = [each for each in found.body if "__init__" in syntax.bound_names(each)]
            if isinstance(init, ast.FunctionDef) and not init.decorator_list:
                init = copy.deepcopy(init)
                del (init.args.posonlyargs or init.args.args)[:1]
                return init
    return None


def is_built(function: ImportedFunction) -> bool:
    """Whether a name is that of a class, or of a method that needs an instance, rather than a function's."""
    owner, _, method = function.name.partition(".")
    with contextlib.suppress(InputError, ValueError):
        for node in (each for each in _module_of(function)[1] if owner in syntax.bound_names(each)):
            if isinstance(node, ast.FunctionDef):
                return False
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef) and member.name == method:
                    return {"staticmethod", "classmethod"}.isdisjoint(map(ast.unparse, member.decorator_list))
    return method != "apply"


def sources_of(function: ImportedFunction) -> list[str]:
    """The text of the project's files that a function uses, as far as they can be found."""
    with contextlib.suppress(InputError, ValueError):
        path, _ = _module_of(function)
        with contextlib.suppress(InputError):
            return list(ProjectCode.of(f"{path}:{function.name}", "", path.parent).sources.values())
        return [syntax.read_source(path)]
    return []


def _module_of(function: ImportedFunction) -> tuple[Path, list[ast.stmt]]:
    if not function.root:
        raise InputError(f"the file of {function.module} is not known")
    stem = function.root.joinpath(*function.module.split("."))
    path = stem / "__init__.py" if (stem / "__init__.py").is_file() else stem.parent / f"{stem.name}.py"
    return path, syntax.parse(syntax.read_source(path), str(path)).body


def _takes_keywords(definition: ast.FunctionDef, path: Path) -> bool:
    """Whether each of the project's own decorators of a function has a wrapper with `**kwargs`, or none."""
    called = (each.func if isinstance(each, ast.Call) else each for each in definition.decorator_list)
    names = {ast.unparse(each).rpartition(".")[2] for each in called}
    used = ProjectCode.of(f"{path}:{definition.name}", "", path.parent).launcher_statements if names else []
    for decorator in (each for each in used if names.intersection(syntax.bound_names(each))):
        inner = [node for node in ast.walk(decorator) if isinstance(node, ast.FunctionDef | ast.Lambda)]
        if (wrappers := [each for each in inner if each is not decorator]) and not any(
            each.args.kwarg for each in wrappers
        ):
            return False
    return True


def uses_cuda_on_import(sources: Iterable[str]) -> bool:
    """Whether importing these modules may ask about CUDA, directly or through one of their functions."""
    at_import: list[ast.AST] = []
    bodies: dict[str, list[ast.AST]] = {}
    pending: list[ast.AST] = [each for source in sources for each in ast.parse(source).body]
    while pending:
        match node := pending.pop():
            case ast.FunctionDef():
                at_import += [*node.decorator_list, node.args]
                bodies.setdefault(node.name, []).extend(node.body)
            case ast.ClassDef():
                pending += [*node.decorator_list, *node.body]
                bodies.setdefault(node.name, []).extend(node.body)
            case ast.stmt() if syntax.is_main_block(node):
                pass
            case ast.Expr(ast.Constant()):
                pass
            case _:
                at_import.append(node)
    while at_import:
        if "cuda" in ast.unparse(node := at_import.pop()):
            return True
        for each in ast.walk(node):
            at_import += bodies.pop(getattr(each, "id", getattr(each, "attr", "")), [])
    return False
