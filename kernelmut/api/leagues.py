"""Compare checkers with one another, on a stored matrix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, Names, Namings, checkers_named, judged_by, open_matrix
from kernelmut.spec.protocols.lookup import Naming
from kernelmut.spec.protocols.protocol_file import built_in_files

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.difference import Difference
    from kernelmut.analysis.scoring.league import League


def compare(
    first: Naming,
    second: Naming,
    *,
    matrix: AnyPath | None = None,
    problems: Names = (),
    language: str | None = None,
) -> Difference:
    """Measure how many more faults `second` detects than `first`, among those that both score.

    The gain is split in two. What `second` would gain with the tolerances of `first` is due to its inputs.
    The rest is due to its tolerances.
    """
    from kernelmut.analysis.scoring.difference import difference
    from kernelmut.matrix.witness import WitnessDefinition

    [one], [other] = checkers_named(first), checkers_named(second)
    stored = open_matrix(matrix)
    judged = judged_by([one, other], stored, problems, WitnessDefinition.ORACLE, language)
    return difference(judged, one, other, str(stored.environment))


def league(
    protocols: Namings = (),
    *,
    matrix: AnyPath | None = None,
    problems: Names = (),
    language: str | None = None,
) -> League:
    """Rank protocols and suites, by default every built-in protocol, against the first one.

    On the shipped census, `problems` defaults to those on which all of them have run, and `language` to
    Triton.
    """
    from kernelmut.analysis.scoring.league import league_of
    from kernelmut.analysis.scoring.problem_selection import problems_run_by_all
    from kernelmut.analysis.scoring.summary import summarise
    from kernelmut.matrix.witness import WitnessDefinition

    checkers = checkers_named(protocols or list(built_in_files()))
    stored = open_matrix(matrix)
    judged = judged_by(checkers, stored, problems, WitnessDefinition.ORACLE, language)
    if matrix is None and not problems:
        judged = problems_run_by_all(judged, checkers)
    return league_of(stored, summarise(stored, judged, WitnessDefinition.ORACLE), judged, checkers)
