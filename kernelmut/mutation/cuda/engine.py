"""Apply rules to a CUDA text, and describe each change as a splice of that text."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelmut.mutation.cuda.expressions import fitted
from kernelmut.mutation.cuda.functions import Function
from kernelmut.mutation.cuda.sites import Source, statement_around
from kernelmut.mutation.cuda.tree import Node, names_in, tokens_of, without_comments
from kernelmut.mutation.rule import HARMLESS, Rule, Scope
from kernelmut.support import limits
from kernelmut.support.languages import Language

_LINE_BREAK = re.compile(r"\r?\n[ \t]*")


class Splice(NamedTuple):
    """One rule applied at one site. `start` and `end` are character offsets in the CUDA text."""

    rule: str
    in_kernel: bool
    start: int
    end: int
    replacement: str


class Change(NamedTuple):
    """A splice, with what is needed to make an `Edit` of it."""

    splice: Splice
    rule: Rule
    function: Function
    statement: Node
    before: list[str]  # The statement's tokens.
    after: list[str]
    is_skipped: bool


def splices_in(text: str, rules: Sequence[Rule]) -> list[Splice]:
    """Every splice that the CUDA rules among `rules` make in a CUDA text, in source order."""
    changes = changes_in(Source(text), rules, "the CUDA source")
    splices = (change.splice for change in changes if not change.is_skipped)
    return sorted(splices, key=lambda splice: (splice.start, splice.rule))


def changes_in(source: Source, rules: Sequence[Rule], file: str) -> list[Change]:
    """Every change, skipped or not, whose code differs from the original and from each earlier change."""
    triggered: dict[tuple[Scope, object], list[Rule]] = defaultdict(list)
    for rule in sorted(rules, key=lambda rule: rule.id):
        if rule.language is Language.CUDA:
            for key in ((scope, trigger) for scope in rule.scope for trigger in rule.triggers):
                triggered[key].append(rule)
    changes: dict[tuple[object, ...], Change] = {}
    try:
        for function in source.functions if triggered else ():
            for change in _changes(source, function, triggered, file):
                if change.before != change.after:
                    changes.setdefault((change.statement.start, *change.after), change)
                    limits.MUTANTS.require(len(changes), file)
    except RecursionError as error:
        raise limits.CODE_NESTING.refusal(file) from error
    return list(changes.values())


def _changes(
    source: Source, function: Function, triggered: dict[tuple[Scope, object], list[Rule]], file: str
) -> Iterator[Change]:
    scope = Scope.KERNEL if function.on_device else Scope.HOST
    for node, code in source.sites(function):
        for rule in (rule for key in (node.type, node.op, node.callee) for rule in triggered[scope, key]):
            if rule.family == HARMLESS and function.node.is_broken:
                continue
            for old, new in rule.rewrite(node, code):
                statement = statement_around(old)
                is_skipped = source.is_skipped(function, statement.start, statement.end)
                if statement.end - statement.start > limits.STATEMENT_LENGTH.most:
                    if is_skipped:
                        continue
                    raise limits.STATEMENT_LENGTH.refusal(f"{file}: {function.name}")
                replacement = _on_as_many_lines(fitted(new, old), old.text)
                if replacement is None or (function.on_host and _adds_intrinsic(replacement, old)):
                    continue
                head, tail = source.text[statement.start : old.start], source.text[old.end : statement.end]
                splice = Splice(rule.id, function.on_device, old.start, old.end, replacement)
                before, after = tokens_of(statement.text), tokens_of(head + replacement + tail)
                yield Change(splice, rule, function, statement, before, after, is_skipped)


def _on_as_many_lines(new: str, old: str) -> str | None:
    """`new`, laid out on as many lines as `old`. None if that would move a preprocessor directive."""
    breaks = _LINE_BREAK.findall(old)
    if new.count("\n") > len(breaks):
        if "#" in (new := without_comments(new)):
            return None
        new = _LINE_BREAK.sub(" ", new)
    return new + "".join(breaks[new.count("\n") :])


def _adds_intrinsic(new: str, old: Node) -> bool:
    """Whether new code calls what only the device has, which a function for the host too may not."""
    return any(name.startswith("__") for name in names_in(new) - names_in(old.text))
