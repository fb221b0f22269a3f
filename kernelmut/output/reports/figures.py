"""The numbers behind the page's tables and charts, which only a kill matrix can give."""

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
    """Each check's rate by family, on the league's problems."""
    tolerances: list[list[TolerancePoint]]
    """Each check's tolerance curve. It is empty for a check with no tolerance."""
    sizes: list[DetectionAtSize]


def figures_of(
    judged: Sequence[JudgedProblems], common: Sequence[JudgedProblems], scored: Sequence[Scored]
) -> Figures:
    """Compute the page's figures. Families cover the `common` problems, and each curve its checker's own."""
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
