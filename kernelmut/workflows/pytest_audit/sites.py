"""The edits to try, each with what a test must run to reach it. The file is read and never imported."""

import ast
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from kernelmut.errors import InputError
from kernelmut.mutation.catalogue import fault_rules, harmless_rewrites
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.mutants import list_edits
from kernelmut.mutation.python.engine import find_edits
from kernelmut.mutation.rule import HARMLESS
from kernelmut.support import hashing, syntax
from kernelmut.workflows.pytest_audit.changes import changed_lines
from kernelmut.workflows.pytest_audit.messages import EntryDefinition, MutantEdit, RunCoverage

_HARMLESS, _SAMPLED_HARMLESS = 6, 3
"""How many harmless rewrites to run, in a full audit and in a sample.

Each runs every test and every probe, so it costs as much as twenty faults.
"""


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


@dataclass(frozen=True)
class EditSelection:
    """Which of a file's edits an audit takes."""

    rules: Sequence[str] = ()
    families: Sequence[str] = ()
    sample: int | None = None
    seed: int = 0
    changed_since: str | None = None
    ids: Sequence[str] | None = None
    """If set, only the faults with these ids, and no harmless rewrite."""


def choose_sites(file: Path, selection: EditSelection) -> tuple[list[MutantSite], dict[str, str]]:
    """The edits to try, and each file's source.

    The edits are shuffled by the seed, so an audit that stops early has still run a fair sample.
    """
    if not file.exists():
        raise InputError(f"{file} does not exist")
    if not file.is_file() or file.suffix != ".py":
        raise InputError(f"{file} is not a Python file: --pytest audits one file of kernels")
    if selection.sample is not None and selection.sample < 1:
        raise InputError(f"the sample must hold at least one mutant, not {selection.sample}")
    faults, _ = list_edits(str(file), selection.rules, selection.families)
    if not faults:
        raise InputError(f"the selected rules apply nowhere in {file}")
    names = {str(file), *(edit.file for edit in faults)}
    sources = {os.path.realpath(name): syntax.read_source(Path(name)) for name in sorted(names)}
    layouts = {name: _Layout(name, sources[os.path.realpath(name)]) for name in names}
    harmless = find_edits(sources[os.path.realpath(file)], str(file), harmless_rewrites())
    sites = [layouts[edit.file].site(edit) for edit in (*faults, *harmless)]
    if selection.changed_since is not None:
        changed = {name: changed_lines(Path(name), selection.changed_since) for name in names}
        sites = [s for s in sites if not changed[s.edit.file].isdisjoint(layouts[s.edit.file].span(s.edit))]
    if selection.ids is not None:
        sites = [site for site in sites if site.edit.id in selection.ids]
    sites.sort(key=lambda site: hashing.key(selection.seed, site.edit.id))
    chosen = [site for site in sites if not site.is_harmless][: selection.sample]
    controls = [site for site in sites if site.is_harmless and chosen]
    return [*controls[: _SAMPLED_HARMLESS if selection.sample else _HARMLESS], *chosen], sources


def entries_of(source: str) -> dict[str, EntryDefinition]:
    """The public functions and autograd methods of a file, each keyed by the number of its first line."""
    entries: dict[str, EntryDefinition] = {}
    for statement in _top_level(ast.parse(source).body):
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


def _top_level(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        if isinstance(statement, ast.If | ast.Try):
            handlers = [each for handler in getattr(statement, "handlers", ()) for each in handler.body]
            yield from _top_level([*statement.body, *statement.orelse, *handlers])


class _Layout:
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
    for statement in _top_level(module.body):
        if isinstance(statement, ast.FunctionDef):
            parts += statement.decorator_list
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            parts.append(statement)
    calls = (node for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name)}
