"""Upper bounds on how far the exact answer is from a protocol's reference. A tolerance must allow this much.

The errors of correct programs can understate this distance, because a kernel that sums in the reference's
order shares its rounding errors.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.analysis.tolerance.fitting import StoredRuns
from kernelmut.matrix.rows import MARGIN_RTOLS, Environment, Outcome
from kernelmut.matrix.rulings import Ruling, read_rulings, shipped_file
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_margins
from kernelmut.matrix.witness import ended
from kernelmut.spec.protocols.cases import ProtocolCase
from kernelmut.spec.protocols.comparison import EXACT
from kernelmut.spec.protocols.protocol import Procedure, Protocol
from kernelmut.spec.targets.target import BUNDLED_PREFIX
from kernelmut.support.languages import twin_of

_RTOLS = np.array(MARGIN_RTOLS)
_NO_LABEL = -1


def against_exact(protocol: Protocol) -> Protocol:
    """A protocol with the same cases and the fp64 answer as its reference. Only correct programs run it."""
    changed = protocol.changed(lambda own: dataclasses.replace(own, reference=EXACT, meets="none"))
    return dataclasses.replace(changed, name=f"{protocol.name}-fp64")


def exact_answer_runs(
    problem: ProblemMatrix, procedure: Procedure, dtype: str, measured_on: Environment
) -> StoredRuns | None:
    """Upper bounds on the exact answer's margins, for each case in this dtype. None if one is unknown."""
    cases = [case for case in procedure.cases if case.dtype == dtype and _applies(case, problem)]
    margins = case_margins(problem, procedure, cases)[problem.original]
    if not cases or procedure.reference.name == EXACT.name:
        return StoredRuns(margins[:0], [])
    from_exact = case_margins(problem, procedure.replacing(reference=EXACT), cases)[problem.original]
    refereed = _refereed(problem, procedure, cases, measured_on)
    is_measured, is_refused = ended(from_exact, Outcome.FINISHED), ended(margins, Outcome.UNSUPPORTED)
    is_known = ended(margins, Outcome.FINISHED) & (is_measured | ~np.isnan(refereed))
    if not (is_known | is_refused).all():
        return None
    bounds = np.where(is_measured, _summed(margins, from_exact), _of_tolerance(margins, refereed))
    bounds["label"] = _NO_LABEL
    return StoredRuns(bounds[is_known], [])


def _applies(case: ProtocolCase, problem: ProblemMatrix) -> bool:
    if case.name in problem.protocol_cases or problem.target is None:
        return True
    return case.probe(problem.target) is not None


@np.errstate(invalid="ignore")
def _summed(from_reference: NDArray[np.void], from_exact: NDArray[np.void]) -> NDArray[np.void]:
    """Bound the exact answer's margins against the reference, by the triangle inequality.

    The arguments are the original's margins against the reference and against fp64. Their rtols are relative
    to different outputs, so the bounds add a term for the largest difference between those outputs.
    """
    to_reference, to_exact = from_reference["atols"][:, :1], from_exact["atols"][:, :1]
    apart = to_reference + to_exact
    bounds = from_reference.copy()
    bounds["atols"] = np.fmin(
        from_reference["atols"] + to_exact * (1 + _RTOLS), from_exact["atols"] + to_reference + apart * _RTOLS
    )
    # A third bound splits the rtol between the two margins. Each gets the next lower stored rtol, which is at
    # most half as large.
    shared = from_reference["atols"] + from_exact["atols"] + (to_exact + apart) * _RTOLS
    bounds["atols"][:, 1:] = np.fmin(bounds["atols"][:, 1:], shared[:, :-1])
    relative = from_reference["tolerance"] * (1 + to_exact[:, 0]) + from_exact["tolerance"] * (
        1 + apart[:, 0]
    )
    bounds["tolerance"] = np.fmin(relative, apart[:, 0])
    return bounds


@np.errstate(invalid="ignore")
def _of_tolerance(margins: NDArray[np.void], tolerance: NDArray[np.float64]) -> NDArray[np.void]:
    """Upper bounds on the margins of an output that passes each case at atol = rtol = `tolerance`."""
    bounds, column = margins.copy(), tolerance[:, None]
    bounds["tolerance"] = tolerance
    bounds["atols"] = column + np.maximum(column - _RTOLS, 0) * margins["reference_scale"][:, None]
    return bounds


def _refereed(
    problem: ProblemMatrix, procedure: Procedure, cases: Sequence[ProtocolCase], measured_on: Environment
) -> NDArray[np.float64]:
    """For each case, the atol = rtol that the exact answer needs to pass, or NaN if that is unknown.

    The values come from the shipped results of `kernelmut referee`. They hold only for a bundled problem's
    official inputs at full size, on the same device and PyTorch version. A CUDA problem has the
    reference and the inputs of its Triton twin, and so its ruling.
    """
    ruling = _rulings().get(twin_of(problem.row.id)) if problem.row.file.startswith(BUNDLED_PREFIX) else None
    needed = None
    if ruling and (ruling.device, ruling.torch) == (measured_on.device, measured_on.torch):
        by_reference = {"cudnn": ruling.reference_margin, "off": ruling.reference_margin_no_tf32}
        needed = by_reference.get(procedure.reference.name)

    def is_official(case: ProtocolCase) -> bool:
        at = problem.protocol_cases.get(case.name)
        is_plain = case.inputs.revision == "current" and not case.changes
        return is_plain and at is not None and not problem.probes[at].scaled

    return np.array([needed if is_official(case) else None for case in cases], np.float64)


@functools.cache
def _rulings() -> dict[str, Ruling]:
    return {ruling.problem: ruling for ruling in read_rulings(shipped_file())}
