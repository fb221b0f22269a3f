"""The inputs on which a user's kernel is silently wrong, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import text
from kernelmut.support.words import count

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.suspected_bugs import SuspectedBug

_MOST_LISTED = 3


def suspicions_view(suspected: Mapping[str, Sequence[SuspectedBug]]) -> Iterator[RenderableType]:
    """The inputs on which each unmutated kernel is silently wrong."""
    for problem, bugs in suspected.items():
        if certain := [bug for bug in bugs if bug.certain]:
            inputs = count(len(certain), "input")
            yield text(f"The unmutated {problem} raises nothing and is wrong on {inputs}:", "bold red")
            yield from _listed(certain)
        if doubtful := [bug for bug in bugs if not bug.certain]:
            inputs = count(len(doubtful), "input")
            heading = f"The unmutated {problem} fails on {inputs} that it may not be meant to take"
            yield text(f"{heading}. If it is, that is a bug:", "bold yellow")
            yield from _listed(doubtful)
        if edges := sorted({bug.edge for bug in bugs if bug.edge}):
            yield text(f"  If no caller passes such edge inputs, put excludes={edges} in its schema.", "dim")


def _listed(bugs: Sequence[SuspectedBug]) -> Iterator[RenderableType]:
    yield from (text(f"  {bug.input}: {bug.failure}") for bug in bugs[:_MOST_LISTED])
    if bugs[_MOST_LISTED:]:
        yield text(f"  and {len(bugs) - _MOST_LISTED} more, which --json lists")
