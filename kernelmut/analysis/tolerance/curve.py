"""A protocol's detection and false rejections over a range of tolerances, computed from stored margins."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kernelmut.analysis.scoring.scores import ScoredProgram
from kernelmut.matrix.rescoring import FAILS, PASSES, UNKNOWN
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.verdicts import case_margins, overall, verdicts_from
from kernelmut.matrix.witness import unsound_rewrites
from kernelmut.spec.protocols.protocol import Protocol

TOLERANCES = (1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


@dataclass(frozen=True)
class TolerancePoint:
    """A protocol's score with this tolerance as both atol and rtol."""

    tolerance: float
    scored: int
    detected: int
    not_run: int
    false_rejections: int
    correct_programs: int


def tolerance_curve(
    by_problem: Sequence[Sequence[ScoredProgram]], protocol: Protocol
) -> list[TolerancePoint]:
    """Rescore a protocol at each of `TOLERANCES`. `by_problem` holds its verdicts at its own tolerance."""
    variants = [protocol.what_if(tolerance, tolerance, None) for tolerance in TOLERANCES]
    counts = np.zeros((len(TOLERANCES), 5), np.int64)
    for verdicts in by_problem:
        problem = verdicts[0].problem
        substrate = problem.row.substrate
        margins = case_margins(problem, protocol.procedure(substrate))
        by_case = np.array([verdicts_from(margins, problem, each.procedure(substrate)) for each in variants])
        by_case[:, [*problem.crashed_rewrites, *unsound_rewrites(problem)]] = UNKNOWN
        said = np.array(list(map(overall, by_case)))
        original = said[:, [problem.original]]
        faults = said[:, [verdict.finding.is_headline for verdict in verdicts]]
        is_correct = [mutant.kind != ProgramKind.FAULT for mutant in problem.mutants]
        scored = (original == PASSES) & (faults != UNKNOWN)
        kinds = (
            scored,
            scored & (faults == FAILS),
            ~scored & (original != FAILS),
            said[:, is_correct] == FAILS,
            (by_case[:, is_correct] != UNKNOWN).any(axis=2),
        )
        counts += np.stack([kind.sum(axis=1) for kind in kinds], axis=1)
    return [
        TolerancePoint(tolerance, *row) for tolerance, row in zip(TOLERANCES, counts.tolist(), strict=True)
    ]
