"""The functions and methods at which a test's call may enter a file. The file is read and never imported."""

import ast

from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.messages import EntryDefinition
from kernelmut.workflows.pytest_audit.sites import top_level


def entries_of(source: str) -> dict[str, EntryDefinition]:
    """The public functions and autograd methods of a file, each keyed by the number of its first line."""
    entries: dict[str, EntryDefinition] = {}
    for statement in top_level(ast.parse(source).body):
        if isinstance(statement, ast.FunctionDef) and not statement.name.startswith("_"):
            entries[str(syntax.first_line(statement))] = _entry(statement, statement.name, 0)
        elif isinstance(statement, ast.ClassDef):
            methods = {each.name: each for each in statement.body if isinstance(each, ast.FunctionDef)}
            if "forward" in methods and any(
                ast.unparse(each).endswith("Function") for each in statement.bases
            ):
                for name in methods.keys() & {"forward", "backward"}:
                    called = f"{statement.name}.apply" if name == "forward" else None
                    entry = _entry(methods[name], called, int("setup_context" not in methods))
                    entries[str(syntax.first_line(methods[name]))] = entry
    return entries


def _entry(function: ast.FunctionDef, called: str | None, skipped_parameters: int) -> EntryDefinition:
    return {"function": function.name, "name": called, "skip": skipped_parameters}
