"""Compute the data for the HTML report's tables and charts. This needs a kill matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelmut.analysis.cover.curve import DetectionAtSize, size_curve
from kernelmut.analysis.scoring.scores import Rate, headline_verdicts, rate
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.analysis.tolerance.curve import TolerancePoint, tolerance_curve
from kernelmut.mutation.rule import FAMILIES
from kernelmut.output.reports.from_matrix import Scored
from kernelmut.spec.protocols.lookup import has_tolerance


@dataclass(frozen=True)
class Figures:
    """The data of the HTML page's heat map, tolerance curves and suite curve."""

    families: list[dict[str, Rate]]
    """For each check, its detection by fault family, on the problems of the league table."""
    tolerances: list[list[TolerancePoint]]
    """Each check's tolerance curve. It is empty for a check with no tolerance."""
    sizes: list[DetectionAtSize]


def figures_of(
    judged: Sequence[JudgedProblems], common: Sequence[JudgedProblems], scored: Sequence[Scored]
) -> Figures:
    """Compute the HTML page's figures.

    Rates by family cover only the `common` problems. A tolerance curve covers all its checker's problems.
    """
    ground = {each.problem.row.id for each in common}
    return Figures(
        [_families(each, ground) for each in scored], list(map(_curve, scored)), size_curve(judged)
    )


def _families(scored: Scored, problems: set[str]) -> dict[str, Rate]:
    faults = [
        f for own in scored.verdicts if own[0].problem.row.id in problems for f in headline_verdicts(own)
    ]
    return {name: rate(fault for fault in faults if fault.finding.mutant.family == name) for name in FAMILIES}


def _curve(scored: Scored) -> list[TolerancePoint]:
    checker, problems = scored.checker, scored.score.problems
    if not has_tolerance(checker) or not any(each.compares_values for each in checker.procedures):
        return []
    steps = tolerance_curve(
        [own for own in scored.verdicts if problems[own[0].problem.row.id].in_benchmark], checker
    )
    return [step for step in steps if step.correct_programs]
