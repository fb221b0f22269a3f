"""Judge candidate inputs for hidden tests from stored margins: do correct kernels pass, and faults fail?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.scoring.scores import is_scaled
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rescoring import FAILS, PASSES, UNKNOWN, Verdicts
from kernelmut.matrix.rows import MARGIN_RTOLS, Outcome, ProgramKind
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_margins, overall, procedure_verdicts
from kernelmut.matrix.witness import ended
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.cases import ProtocolCase
from kernelmut.spec.protocols.comparison import Tf32
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.spec.protocols.protocol_file import CANDIDATES, built_in
from kernelmut.spec.targets.target import Target

ROOM = 0.5
"""The safety factor: an input is used only if every correct program passes at `ROOM` times the tolerance."""
_LUCK = 0.01
"""The highest acceptable probability that a correct kernel fails an input when the weights are redrawn."""


class CandidateInput(NamedTuple):
    """An input that may become a hidden test, with its verdict on each fault."""

    values: str
    resized: bool
    probe: Probe
    verdicts: Verdicts
    """The input's verdict on each fault."""


@dataclass(frozen=True)
class InputEvidence:
    """One problem's admissible inputs, which are the candidates that every correct program safely passes.

    The arrays have one entry for each headline fault on which the standard trials have a verdict.
    """

    target: Target
    tf32: Tf32
    rejects_original: bool
    """Whether the standard trials reject the original even with TF32 off. If so, the arrays are empty."""
    scaled: bool
    standard: NDArray[np.bool_]
    held_out: NDArray[np.bool_]
    unscored: int
    """How many headline faults lack a verdict from the standard trials, and could get one in a rerun."""
    admissible: list[CandidateInput]
    unmeasured: int
    """The number of candidate inputs that some correct program has not run on."""


def default_tolerance() -> float:
    """The atol and rtol of KernelBench-Verified's harness."""
    return built_in(CANDIDATES).usual.comparisons["float32"].atol


def evidence_of(judged: JudgedProblems, target: Target, tolerance: float) -> InputEvidence | None:
    """Find a problem's admissible inputs.

    Returns None if the original has not run the standard trials, or has run on no candidate input.
    """
    problem, findings = judged
    procedure = _procedure(tolerance, "cudnn")
    count = len(procedure.inputs[0].seeds)
    trials, candidates = procedure.cases[:count], procedure.cases[count:]
    said = overall(procedure_verdicts(problem, procedure, trials))
    if said[problem.original] == FAILS:
        procedure = procedure.without_tf32()
        said = overall(procedure_verdicts(problem, procedure, trials))
    tf32, scaled = procedure.reference.tf32, is_scaled(problem, built_in(CANDIDATES))
    if said[problem.original] == FAILS:
        nothing = np.zeros(0, bool)
        return InputEvidence(target, tf32, True, scaled, nothing, nothing, 0, [], 0)

    probes = [(case, probe) for case in candidates for probe in [case.probe(target)] if probe]
    met = [(case, probe) for case, probe in probes if _was_run(problem, procedure, case, probe)]
    if said[problem.original] == UNKNOWN or not met:
        return None
    headline = [finding for finding in findings if finding.is_headline]
    faults = [finding.index for finding in headline if said[finding.index] != UNKNOWN]
    # Rerunning cannot judge a fault that hung, ran out of memory, or was stopped at a wrong shape that a
    # later pooling layer may hide.
    endings = Outcome.HUNG, Outcome.UNSUPPORTED, Outcome.WRONG_SHAPE
    lost = ended(case_margins(problem, procedure, trials), *endings)
    correct = _correct_programs(problem, procedure, trials)
    safety = [_safety(problem, correct, case, tolerance, tf32) for case, _ in met]
    admissible = [
        CandidateInput(
            str(case.inputs.values),
            case.inputs.resized,
            probe,
            procedure_verdicts(problem, procedure, [case])[faults, 0],
        )
        for (case, probe), verdict in zip(met, safety, strict=True)
        if verdict == PASSES
    ]
    return InputEvidence(
        target=target,
        tf32=tf32,
        rejects_original=False,
        scaled=scaled,
        standard=said[faults] == FAILS,
        held_out=np.array([is_held_out(problem.mutants[at]) for at in faults], bool),
        unscored=sum(said[each.index] == UNKNOWN and not lost[each.index].any() for each in headline),
        admissible=admissible,
        unmeasured=len(probes) - len(met) + safety.count(UNKNOWN),
    )


def _procedure(tolerance: float, tf32: Tf32) -> Procedure:
    return built_in(CANDIDATES).what_if(tolerance, tolerance, tf32).usual


def _was_run(problem: ProblemMatrix, procedure: Procedure, case: ProtocolCase, probe: Probe) -> bool:
    """Whether the original has run on a candidate input.

    A run that was shrunk to fit the device counts only for a same-size input. For a resized input, shrinking
    may have changed a size that the problem fixes.
    """
    if case_margins(problem, procedure, [case])["outcome"][problem.original, 0] == NOT_RUN:
        return False
    row = problem.probes[problem.protocol_cases[case.name]]
    return row.recipe == probe.recipe or (row.scaled and not case.inputs.resized)


def _correct_programs(
    problem: ProblemMatrix, procedure: Procedure, trials: Sequence[ProtocolCase]
) -> list[int]:
    """The positions of the original and the harmless rewrites that finished all the standard trials.

    A rewrite that did not finish them either duplicates another program or has a broken binary.
    """
    finished = ended(case_margins(problem, procedure, trials), Outcome.FINISHED)
    return [
        at for at, row in enumerate(problem.mutants) if row.kind != ProgramKind.FAULT and finished[at].all()
    ]


def _safety(
    problem: ProblemMatrix, correct: Sequence[int], case: ProtocolCase, tolerance: float, tf32: Tf32
) -> int:
    """`PASSES` if every correct program safely passes an input, `FAILS` if one does not, else `UNKNOWN`.

    The input must also pass with TF32 off, since not every GPU has TF32.
    """
    for setting in dict.fromkeys((tf32, "off")):
        procedure = _procedure(tolerance * ROOM, setting)
        margins = case_margins(problem, procedure, [case])[list(correct), 0]
        ran = margins["outcome"] != NOT_RUN
        passes = procedure_verdicts(problem, procedure, [case])[list(correct), 0] == PASSES
        # Require finite outputs. `allclose` accepts equal infinities, but another correct kernel may overflow
        # in different elements.
        finite = np.isfinite(margins["reference_scale"]) & (margins["non_finite"] == 0)
        if (ran & ~(passes & finite & _needs_no_luck(margins, tolerance))).any():
            return FAILS
        if not ran.all():
            return UNKNOWN
    return PASSES


def _needs_no_luck(margins: NDArray[np.void], tolerance: float) -> NDArray[np.bool_]:
    """For each run, whether it would almost surely still pass with the harness's different random weights.

    An error within atol always passes. A larger error passes only if its output element is far from zero,
    which depends on the weights. Another draw has a margin k times as large about once in k draws, so the
    margin must then be at most `_LUCK` times the tolerance.
    """
    absolute_error = margins["atols"][:, MARGIN_RTOLS.index(0)]
    return np.asarray((absolute_error <= tolerance) | (margins["tolerance"] <= tolerance * _LUCK))
