"""The edits to try, each with what a test must run to reach it. The file is read and never imported."""

import ast
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from kernelmut.mutation.catalogue import fault_rules
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.rule import HARMLESS
from kernelmut.support import syntax
from kernelmut.workflows.pytest_audit.messages import MutantEdit, RunCoverage


@dataclass(frozen=True)
class MutantSite:
    """An edit, with the lines that a test must run to reach it."""

    edit: Edit
    file: str
    """The real path of the edited file."""
    lines: range | None
    """A test reaches the edit if it runs any of these lines. None if the edit takes effect on import."""
    definition: tuple[int, int] | None
    """The lines of the function whose code can be swapped. None if the file must be imported anew."""

    @property
    def is_harmless(self) -> bool:
        return self.edit.family == HARMLESS

    @property
    def needs_gpu(self) -> bool:
        return any(rule.needs_gpu for rule in fault_rules() if rule.id == self.edit.rule)

    @property
    def message(self) -> MutantEdit:
        edit = self.edit
        return MutantEdit(
            id=edit.id,
            file=self.file,
            start=edit.start,
            end=edit.end,
            replacement=edit.replacement,
            in_kernel=edit.in_kernel,
            definition=self.definition,
        )

    def is_in(self, lines: frozenset[tuple[str, int]]) -> bool:
        if self.lines is None:
            return bool(lines)
        return any((self.file, line) in lines for line in self.lines)

    def is_near(self, lines: frozenset[tuple[str, int]]) -> bool:
        """Whether one of these lines is in the edited function, so that other options may reach the edit."""
        first, last = self.definition or (0, -1)
        return self.is_in(lines) or any((self.file, line) in lines for line in range(first, last + 1))


@dataclass(frozen=True)
class Reach:
    """The lines of the mutated files that one test or call runs."""

    lines: frozenset[tuple[str, int]] = frozenset()
    """The lines that Python ran, which on the interpreter include the kernels'."""
    specialisations: Mapping[str, frozenset[tuple[str, int]]] = field(default_factory=dict)
    """On a GPU, the source lines of each binary that was launched, by the binary's key."""

    @classmethod
    def of(cls, answer: RunCoverage) -> Self:
        def places(pairs: Iterable[Sequence[Any]]) -> frozenset[tuple[str, int]]:
            return frozenset((file, line) for file, line in pairs)

        return cls(places(answer["lines"]), {k: places(v) for k, v in answer["specialisations"].items()})

    @property
    def everything(self) -> frozenset[tuple[str, int]]:
        return self.lines.union(*self.specialisations.values())

    def holds(self, site: MutantSite) -> bool:
        return any(map(site.is_in, (self.lines, *self.specialisations.values())))

    def builds(self, site: MutantSite) -> list[str]:
        """The keys of the launched binaries that contain the edited line.

        Empty for an edit outside kernels.
        """
        if not site.edit.in_kernel:
            return []
        return [key for key, lines in self.specialisations.items() if site.is_in(lines)]


def top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """A module's own statements, with those under an `if` or a `try`."""
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.Try):
            handlers = [each for handler in getattr(statement, "handlers", ()) for each in handler.body]
            yield from top_level([*statement.body, *statement.orelse, *handlers])


class Layout:
    """The statements and functions of one file, from which an edit's site follows."""

    def __init__(self, name: str, source: str) -> None:
        module = syntax.parse(source, name)
        self._file = os.path.realpath(name)
        self._functions = {
            each.lineno: each for each in ast.walk(module) if isinstance(each, ast.FunctionDef)
        }
        self._header_ends: dict[int, int] = {}
        for statement in ast.walk(module):
            if isinstance(statement, ast.stmt):
                body = getattr(statement, "body", None)
                end = syntax.first_line(body[0]) - 1 if body else statement.end_lineno or 0
                self._header_ends[statement.lineno] = max(end, statement.lineno)
        self._run_on_import = syntax.lines_of(syntax.statements_in_play(module, _called_on_import(module)))

    def span(self, edit: Edit) -> range:
        """The lines of an edit's statement, or of the header of a compound one."""
        first = min(edit.statement_line, edit.line)
        return range(first, max(edit.line, self._header_ends.get(edit.statement_line, 0)) + 1)

    def site(self, edit: Edit) -> MutantSite:
        function = self._functions.get(edit.function_line)
        if function is None or (not edit.in_kernel and edit.line in self._run_on_import):
            return MutantSite(edit, self._file, None, None)
        first, last = syntax.first_line(function), function.end_lineno or function.lineno
        if edit.line < function.body[0].lineno:
            # Decorators and defaults take effect where the function is defined.
            return MutantSite(edit, self._file, range(first, last + 1), None)
        return MutantSite(edit, self._file, self.span(edit), (first, last))


def _called_on_import(module: ast.Module) -> set[str]:
    """The functions that run when a file is imported, such as one that lists an autotuner's configs."""
    parts: list[ast.AST] = []
    for statement in top_level(module.body):
        if isinstance(statement, ast.FunctionDef):
            parts += statement.decorator_list
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            parts.append(statement)
    calls = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}
