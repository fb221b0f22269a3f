"""The functions and methods at which a test's call may enter a file. The file is read and never imported."""

import ast
from collections.abc import Iterator

from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.messages import EntryDefinition
from kernelmut.workflows.pytest_audit.sites import top_level


def entries_of(source: str) -> dict[str, EntryDefinition]:
    """A file's functions and methods, other than kernels and tests, by the number of their first line."""
    found: list[tuple[ast.FunctionDef, EntryDefinition]] = []
    for statement in top_level(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef) and not statement.name.startswith("test_"):
            found.append((statement, _entry(statement, statement.name, 0)))
        elif isinstance(statement, ast.ClassDef) and not statement.name.startswith("Test"):
            found += _methods(statement)
    return {
        str(syntax.first_line(function)): entry
        for function, entry in found
        if not any(name.endswith("jit") for name in _decorators(function))
    }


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
