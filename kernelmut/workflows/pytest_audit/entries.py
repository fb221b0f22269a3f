"""The functions and methods at which a test's call may enter a file. The file is read and never imported."""

import ast
import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.messages import EntryDefinition
from kernelmut.workflows.pytest_audit.sites import top_level


def entries_by_file(sources: Mapping[str, str]) -> dict[str, dict[str, EntryDefinition]]:
    """The entries of these files, and of the files that launch the kernels which these only define."""
    found = {file: entries_of(source) for file, source in sources.items()}
    for file, source in sources.items():
        for caller in _callers(Path(file), _unlaunched(source)):
            with contextlib.suppress(InputError, SyntaxError):
                found.setdefault(os.path.realpath(caller), entries_of(syntax.read_source(caller)))
    return found


def _unlaunched(source: str) -> list[str]:
    """The names of the kernels that no code in their own file uses."""
    module = ast.parse(source)
    used = {node.id for node in ast.walk(module) if isinstance(node, ast.Name)}
    functions = (each for each in top_level(module.body) if isinstance(each, ast.FunctionDef))
    return [each.name for each in functions if is_kernel(each) and each.name not in used]


def _callers(file: Path, kernels: list[str]) -> Iterator[Path]:
    """The files of the same package, or else folder, that name this module and one of these kernels."""
    if not kernels:
        return
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    for other in sorted(packages[-1].rglob("*.py") if packages else file.parent.glob("*.py")):
        with contextlib.suppress(OSError):
            text = other.read_text(encoding="utf-8", errors="replace")
            if not is_test_file(other) and file.stem in text and any(name in text for name in kernels):
                yield other


def is_test_file(path: Path) -> bool:
    return any(map(path.match, ("test_*.py", "*_test.py", "conftest.py")))


def entries_of(source: str) -> dict[str, EntryDefinition]:
    """A file's functions and methods, other than kernels and tests, by the number of their first line."""
    found: list[tuple[ast.FunctionDef, EntryDefinition]] = []
    for statement in top_level(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef) and not statement.name.startswith("test_"):
            found.append((statement, _entry(statement, statement.name, 0)))
        elif isinstance(statement, ast.ClassDef) and not statement.name.startswith("Test"):
            found += _methods(statement)
    return {str(syntax.first_line(function)): entry for function, entry in found if not is_kernel(function)}


def is_kernel(function: ast.FunctionDef) -> bool:
    return any(name.endswith("jit") for name in _decorators(function))


def _methods(owner: ast.ClassDef) -> Iterator[tuple[ast.FunctionDef, EntryDefinition]]:
    methods = {each.name: each for each in owner.body if isinstance(each, ast.FunctionDef)}
    is_autograd = "forward" in methods and any(ast.unparse(each).endswith("Function") for each in owner.bases)
    for name, method in methods.items():
        if is_autograd and name in ("forward", "backward"):
            called = f"{owner.name}.apply" if name == "forward" else None
            yield method, _entry(method, called, int("setup_context" not in methods))
        elif {"staticmethod", "classmethod"} & (decorators := _decorators(method)):
            yield method, _entry(method, f"{owner.name}.{name}", int("classmethod" in decorators))
        elif name == "__call__" or not name.startswith("__"):
            yield method, _entry(method, f"{owner.name}.{name}", 1) | {"is_method": True}


def _decorators(function: ast.FunctionDef) -> set[str]:
    return {ast.unparse(each).partition("(")[0] for each in function.decorator_list}


def _entry(function: ast.FunctionDef, called: str | None, skipped: int) -> EntryDefinition:
    return {"function": function.name, "name": called, "skip": skipped, "is_method": False}
