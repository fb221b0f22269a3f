"""Describe the changes to a file's CUDA as edits of that file."""

import ast
import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence

from kernelmut.mutation.cuda.engine import changes_in
from kernelmut.mutation.cuda.extensions import Extensions
from kernelmut.mutation.cuda.placed import PlacedSource
from kernelmut.mutation.edit import Edit, EditIds
from kernelmut.mutation.lines import displayed, line_starts
from kernelmut.mutation.python.skips import skipped_lines
from kernelmut.mutation.rule import Rule
from kernelmut.support.syntax import lines_of, side_effects, statements_in_play
from kernelmut.support.user_files import read_cuda


def edits_in_cuda(placed: PlacedSource, file: str, rules: Sequence[Rule]) -> list[Edit]:
    """Every edit that `rules` make in a `.cu` or `.cuh` file, in source order."""
    return _edits([placed], placed.file_text, file, rules, lambda _: True, None)


def edits_in_python(
    extensions: Extensions,
    file: str,
    rules: Sequence[Rule],
    *,
    roots: Sequence[str] | None = None,
    protected: Sequence[str] = (),
    callers: Iterable[ast.AST] = (),
) -> list[Edit]:
    """Every edit that `rules` make in the CUDA that a Python file gives to `load_inline`, in source order.

    If `roots` is given, only the extensions that those top-level names use are edited, and in them only the
    functions that their calls reach. `callers` is any code in other files that may make such calls. What the
    names in `protected` use is never edited.
    """
    sources, parsed = extensions.inline, extensions.file
    if not sources:
        return []
    if roots is not None:
        rooted = _lines_used(parsed.syntax, roots)
        sources = [each for each in sources if each.call.lineno in rooted]
    off_limits = _lines_used(parsed.syntax, protected) | skipped_lines(parsed.source)
    placed = [each.placed for each in sources if each.call.lineno not in off_limits]
    exported = None
    if roots is not None:
        code = [*callers, *statements_in_play(parsed.syntax, roots)]
        exported = _exported(parsed.syntax, [each.call for each in sources], code)
    return _edits(placed, parsed.source, file, rules, lambda line: line not in off_limits, exported)


def edits_in_loaded(extensions: Extensions, rules: Sequence[Rule], roots: Sequence[str]) -> list[Edit]:
    """Every edit that `rules` make in the `.cu` files that the names in `roots` give to `load`."""
    rooted = _lines_used(extensions.file.syntax, roots)
    paths = (path.resolve() for line, path in extensions.files if line in rooted and path.is_file())
    placed = {path: PlacedSource.of_file(read_cuda(path)) for path in paths}
    return [
        edit
        for path, own in placed.items()
        for edit in _edits([own], own.file_text, str(path), rules, lambda _: True, {})
    ]


def _exported(module: ast.Module, calls: Sequence[ast.Call], code: Sequence[ast.AST]) -> dict[str, bool]:
    """For each name in the `functions` of these calls of `load_inline`, whether some code may call it."""
    nodes = [node for each in code for node in ast.walk(each)]
    if any(isinstance(node, ast.Name) and node.id in ("getattr", "vars") for node in nodes):
        return {}
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    lists = [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "functions"]
    bound = statements_in_play(module, [each.id for each in lists if isinstance(each, ast.Name)])
    names = (
        node.value for each in (*lists, *bound) for node in ast.walk(each) if isinstance(node, ast.Constant)
    )
    return {name: name in used for name in names if isinstance(name, str)}


def _lines_used(module: ast.Module, roots: Sequence[str]) -> frozenset[int]:
    """The lines of the statements that some names use.

    An extension that registers operators is bound to no name, and is reached through `torch.ops`.
    """
    statements = statements_in_play(module, roots)
    nodes = (node for statement in statements for node in ast.walk(statement))
    uses_operators = any(isinstance(node, ast.Attribute) and node.attr == "ops" for node in nodes)
    return lines_of([*statements, *(side_effects(module) if uses_operators else ())])


def _edits(
    sources: Iterable[PlacedSource],
    text: str,
    file: str,
    rules: Sequence[Rule],
    is_wanted: Callable[[int], bool],
    exported: Mapping[str, bool] | None,
) -> list[Edit]:
    """The edits of some sources. With `exported`, only those of functions that can run."""
    starts, ids = line_starts(text), EditIds()
    # Two extensions may share a string, which is then edited once.
    named: dict[tuple[int, int, str], str] = {}
    edits: dict[str, Edit] = {}
    for placed in sources:
        live = None if exported is None else placed.source.live_functions(exported)
        for change in changes_in(placed.source, rules, file):
            splice, function = change.splice, change.function
            if not (in_file := placed.splice(splice.start, splice.end, splice.replacement)):
                continue
            start, end, replacement = in_file
            # Unwanted edits get ids too, so that a skip comment changes the id of no other edit.
            if in_file not in named:
                named[in_file] = ids.new(
                    function.name, splice.rule, *map(" ".join, (change.before, change.after))
                )
            line = bisect.bisect_right(starts, start)
            is_dead = live is not None and function not in live
            if change.is_skipped or is_dead or not is_wanted(line):
                continue
            edits[named[in_file]] = Edit(
                id=named[in_file],
                rule=splice.rule,
                family=change.rule.family,
                file=file,
                function=function.name,
                in_kernel=splice.in_kernel,
                line=line,
                column=start - starts[line - 1] + 1,
                function_line=bisect.bisect_right(starts, placed.offset(function.node.start)),
                statement_line=bisect.bisect_right(starts, placed.offset(change.statement.start)),
                start=start,
                end=end,
                replacement=replacement,
                before=displayed(text, start, end, text[start:end]),
                after=displayed(text, start, end, replacement),
            )
    return sorted(edits.values(), key=lambda edit: (edit.start, edit.rule))
