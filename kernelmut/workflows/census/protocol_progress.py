"""Track which programs have yet to run each case of a protocol."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rescoring import FAILS, UNKNOWN
from kernelmut.matrix.rows import Outcome, ProgramKind
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_margins, verdicts_from
from kernelmut.matrix.witness import ended, findings
from kernelmut.spec.protocols.cases import ProtocolCase
from kernelmut.spec.protocols.protocol import Procedure


class ProtocolProgress:
    """The programs that have yet to run the next case of one procedure."""

    def __init__(self, results: ProblemMatrix, procedure: Procedure, programs: Sequence[int]) -> None:
        self.results, self.procedure = results, procedure
        self._correct = np.array([row.kind != ProgramKind.FAULT for row in results.mutants])
        self._going_on = np.isin(np.arange(len(results.mutants)), programs)
        if procedure.meets == "headline":
            self._going_on &= self._correct | np.array([each.is_headline for each in findings(results)])
        else:
            self._going_on &= self._correct | (procedure.meets == "all")

    def unanswered(self, case: ProtocolCase) -> NDArray[np.bool_]:
        margins, verdicts = self._judged(case)
        lacking = (margins["outcome"] == NOT_RUN) | (ended(margins, Outcome.FINISHED) & (verdicts == UNKNOWN))
        return np.asarray(self._going_on & lacking)

    def advance(self, case: ProtocolCase) -> None:
        """Go on to the next case, dropping the faults that need not run it.

        A fault is dropped if it crashed or hung, or if it was rejected and the protocol stops at its first
        failure. Correct programs run every case.
        """
        margins, verdicts = self._judged(case)
        stops = ended(margins, Outcome.CRASHED, Outcome.HUNG)
        stops |= (verdicts == FAILS) & (case.inputs.stop == "first-failure")
        self._going_on &= self._correct | ~stops

    def _judged(self, case: ProtocolCase) -> tuple[NDArray[np.void], NDArray[np.int8]]:
        margins = case_margins(self.results, self.procedure, [case])
        return margins[:, 0], verdicts_from(margins, self.results, self.procedure, [case])[:, 0]


def judgements(group: Sequence[Procedure]) -> list[Procedure]:
    """The procedures to measure for a group: each as it is, with TF32 off, and with the others' tolerances.

    The extra ones let reports explain a score.
    """
    distinct = {}
    for procedure in group:
        # Candidates for hidden tests are never compared with another checker, so need no other tolerances.
        for other in [procedure] if procedure.meets == "headline" else group:
            crossed = procedure.with_tolerances_of(other)
            for each in (crossed, crossed.without_tf32()):
                distinct[repr(each.inputs), each.meets, each.reference, *each.comparisons.values()] = each
    return list(distinct.values())


def unmet_scopes(
    results: ProblemMatrix, procedures: Sequence[Procedure], programs: Sequence[int]
) -> dict[int, set[int]]:
    """For each build scope, the programs that may still have to run one of the scope's cases."""
    unmet: dict[int, set[int]] = defaultdict(set)
    for procedure in (each for own in procedures for each in judgements([own])):
        protocol_progress = ProtocolProgress(results, procedure, programs)
        for case in procedure.cases:
            if (at := results.protocol_cases.get(case.name)) is not None:
                unmet[results.probes[at].scope].update(
                    np.flatnonzero(protocol_progress.unanswered(case)).tolist()
                )
                protocol_progress.advance(case)
    return unmet
