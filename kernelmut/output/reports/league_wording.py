"""The text of the league table that the terminal, HTML and Markdown outputs share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.support.words import count, some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.league import League, LeagueRow

_MOST_PROBLEMS = 40


def gain_in_points(row: LeagueRow) -> str:
    """A row's gain in percentage points, as text.

    If missing verdicts could change the gain by a point or more, the text is a lower bound, such as `>=+3`.
    """
    if row.gain is None:
        return "-"
    least, most = row.gain_bounds or (row.gain, row.gain)
    return f">={math.floor(100 * least):+}" if most - least >= 0.01 else f"{100 * row.gain:+.1f}"


def problems_in_words(league: League) -> str:
    """The sentence that names a league's problems."""
    return f"Over {count(len(league.problems), 'problem')}: {some_of(league.problems, _MOST_PROBLEMS)}."


def ranking_in_words(league: League) -> str:
    """The sentence that says how a league is sorted."""
    return (
        f"Ranked by Gain: points over {league.baseline}, on the faults that both score."
        " Where a checker has no verdict on some, it is ranked by the least gain that it is sure of."
    )


def upstream_notes(checker: Checker) -> list[str]:
    """The caveats to print with the score of a protocol that models another project's checker."""
    if not isinstance(checker, Protocol):
        return []
    upstream = checker.outside_upstream
    modelled = (
        upstream and f"It is kernelmut's model of the checker of {upstream}, run on this report's problems."
    )
    return [note for note in (modelled, checker.caveat) if note]
