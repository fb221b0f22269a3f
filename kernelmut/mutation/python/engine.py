"""Apply rules to a file's source, and describe each change as an `Edit`."""

import ast
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache

import libcst as cst

from kernelmut.errors import InputError
from kernelmut.mutation.edit import Edit, EditIds
from kernelmut.mutation.lines import displayed
from kernelmut.mutation.python.names import MissingImportError
from kernelmut.mutation.python.parsing import parse_for_rules
from kernelmut.mutation.python.positions import SourceMap
from kernelmut.mutation.python.project import SourceFile
from kernelmut.mutation.python.sites import Region, Sites
from kernelmut.mutation.python.skips import skipped_lines
from kernelmut.mutation.rule import Rule, Scope, Trigger
from kernelmut.support import limits
from kernelmut.support.hashing import digest
from kernelmut.support.languages import Language
from kernelmut.support.syntax import lines_of, normal_form, statements_in_play

_NOWHERE = Scope(0)
_ALWAYS = Scope.KERNEL | Scope.DECORATOR


class NoKernelError(InputError):
    """The file can be read, but has no kernel or launch to mutate."""


def find_edits(
    source: str,
    file: str,
    rules: Sequence[Rule],
    *,
    roots: Sequence[str] | None = None,
    protected: Sequence[str] = (),
) -> list[Edit]:
    """Every edit that the Triton rules among `rules` make in `source`, in source order.

    If `roots` is given, only those top-level names and what they use are edited. Otherwise every Triton
    function is edited, with its decorators and launchers. The names in `protected`, and what they use, are
    never edited.
    """
    return edits_in(SourceFile(source, file), file, rules, roots=roots, protected=protected)


def edits_in(
    parsed: SourceFile,
    file: str,
    rules: Sequence[Rule],
    *,
    roots: Sequence[str] | None = None,
    protected: Sequence[str] = (),
) -> list[Edit]:
    """Like `find_edits`, but for a parsed file, whose imports can be followed into its project."""
    source, syntax, names, kernels = parsed.source, parsed.syntax, parsed.names, parsed.kernels
    if not kernels.lines and not kernels.launches:
        raise NoKernelError(f"{file} has no Triton kernel: no function in it is compiled by triton.jit")
    rooted = lines_of(statements_in_play(syntax, roots or ()))
    off_limits = lines_of(statements_in_play(syntax, protected))
    skipped = skipped_lines(source)

    def in_play(region: Region) -> Scope:
        if roots is not None:
            return region.scope if not region.function or region.function_line in rooted else _NOWHERE
        return region.scope if region.function_line in kernels.launcher_lines else region.scope & _ALWAYS

    def is_wanted(line: int, region: Region) -> bool:
        if line in off_limits or not skipped.isdisjoint((line, *region.def_lines)):
            return False
        return roots is None or line in rooted

    try:
        module = parse_for_rules(source, kernels.launches)
        source_map = SourceMap(source, module)
        sites = Sites(module, source_map, names, kernels)
        recorder = _Recorder(source, file, source_map, sites.parents)
        # Unwanted edits are recorded too, so that a skip comment changes the id of no other edit.
        edits = []
        for rule, region, old, new in _changes(sites, in_play, rules):
            if line := recorder.line_if_too_long(old):
                if is_wanted(line, region):
                    raise limits.STATEMENT_LENGTH.refusal(f"{file}:{line}")
            elif (edit := recorder.record(rule, region, old, new)) and is_wanted(edit.line, region):
                edits.append(edit)
                limits.MUTANTS.require(len(edits), file)
    except cst.ParserSyntaxError as error:
        raise InputError(f"{file}:{error.raw_line}: syntax that LibCST cannot read") from error
    except RecursionError as error:
        raise limits.CODE_NESTING.refusal(file) from error
    return sorted(edits, key=lambda edit: (edit.start, edit.rule))


def _changes(
    sites: Sites, in_play: Callable[[Region], Scope], rules: Sequence[Rule]
) -> Iterator[tuple[Rule, Region, cst.CSTNode, cst.CSTNode]]:
    by_id = sorted((rule for rule in rules if rule.language is Language.TRITON), key=lambda rule: rule.id)

    @cache
    def triggered(scope: Scope, trigger: Trigger) -> list[Rule]:
        return [rule for rule in by_id if trigger in rule.triggers and rule.scope & scope]

    for node, region in sites:
        if not (scope := in_play(region)):
            continue
        subjects: list[tuple[Trigger, object]] = [(type(node), node)]
        if type(node) is cst.Call:
            call = region.context.read(node)
            subjects.append((call.name, call))
        for trigger, subject in subjects:
            for rule in triggered(scope, trigger):
                try:
                    for old, new in rule.rewrite(subject, region.context):
                        if old not in sites.checks:
                            yield rule, region, old, new
                except MissingImportError:
                    continue  # An edit never adds an import, so a rule that needs one makes no edit.


class _Recorder:
    """Turns changes into edits, and drops any whose code equals the original or an earlier mutant."""

    def __init__(
        self, source: str, file: str, source_map: SourceMap, parents: dict[cst.CSTNode, cst.CSTNode]
    ) -> None:
        self._source = source
        self._file = file
        self._map = source_map
        self._parents = parents
        self._mutants: set[tuple[int, str]] = set()
        self._ids = EditIds()

    def line_if_too_long(self, node: cst.CSTNode) -> int | None:
        """The node's line if its statement is too long to edit, and otherwise None.

        Every edit's id hashes its whole statement, so a huge statement would be very slow.
        """
        start, end = self._map.span(self._enclosing(node)[1])
        return self._map.start(node).line if end - start > limits.STATEMENT_LENGTH.most else None

    def record(self, rule: Rule, region: Region, old: cst.CSTNode, new: cst.CSTNode) -> Edit | None:
        statement, unit = self._enclosing(old)
        start, end = self._map.span(old)
        unit_start, unit_end = self._map.span(unit)
        replacement = self._map.render(new, old, self._parents[old], statement)
        head, tail = self._source[unit_start:start], self._source[end:unit_end]
        if unit is not statement:  # Parenthesise it: an expression such as `x := y` does not parse alone.
            head, tail = f"({head}", f"{tail})"
        original = _fingerprint(head + self._source[start:end] + tail)
        mutated = _fingerprint(head + replacement + tail)
        if mutated == original or (unit_start, mutated) in self._mutants:
            return None
        self._mutants.add((unit_start, mutated))
        position = self._map.start(old)
        return Edit(
            id=self._ids.new(region.function, rule.id, original, mutated),
            rule=rule.id,
            family=rule.family,
            file=self._file,
            function=region.function,
            in_kernel=region.scope is Scope.KERNEL,
            line=position.line,
            column=position.column + 1,
            function_line=region.function_line,
            statement_line=self._map.start(statement).line,
            start=start,
            end=end,
            replacement=replacement,
            before=displayed(self._source, start, end, self._source[start:end]),
            after=displayed(self._source, start, end, replacement),
        )

    def _enclosing(self, node: cst.CSTNode) -> tuple[cst.CSTNode, cst.CSTNode]:
        """The innermost statement around a node, and the part of that statement that an edit's id hashes.

        For a simple statement, that part is all of it. For a compound statement or a decorator, it is only
        the header's expression, so that changing a loop's body does not change the ids of edits to its range.
        """
        expression = node
        while not isinstance(node, cst.BaseSmallStatement | cst.BaseCompoundStatement | cst.Decorator):
            if isinstance(node, cst.BaseExpression):
                expression = node
            node = self._parents[node]
        return node, node if isinstance(node, cst.BaseSmallStatement) else expression


@lru_cache(maxsize=256)
def _fingerprint(code: str) -> str:
    return digest(normal_form(ast.parse(code).body))
