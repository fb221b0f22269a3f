"""Judge stored margins under any comparison, such as another tolerance, without running anything.

A verdict that the margins do not prove is unknown.
"""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.margins import OUTCOME_CODES, MarginLabel
from kernelmut.matrix.rows import MARGIN_DIGITS, MARGIN_RTOLS, Outcome, round_up
from kernelmut.spec.protocols.comparison import Comparison

UNKNOWN, PASSES, FAILS = -1, 0, 1
Verdicts = NDArray[np.int8]
_Mask = NDArray[np.bool_]
_NO_OUTPUT = (Outcome.WRONG_SHAPE, Outcome.RAISED, Outcome.CRASHED, Outcome.NO_COMPILE)
_BY_OUTCOME = np.array(
    [UNKNOWN, *(FAILS if each in _NO_OUTPUT else UNKNOWN for each in OUTCOME_CODES)], np.int8
)


def rescore(margins: NDArray[np.void], labels: Sequence[MarginLabel], comparison: Comparison) -> Verdicts:
    """Apply a comparison to stored margins. A verdict is `UNKNOWN` if they prove neither pass nor failure."""
    if comparison.rule == "none":
        ends = [OUTCOME_CODES[outcome] for outcome in (Outcome.FINISHED, Outcome.WRONG_SHAPE)]
        return np.where(np.isin(margins["outcome"], ends), PASSES, by_outcome(margins)).astype(np.int8)
    implied = np.array([*(_implied(label, comparison) for label in labels), UNKNOWN], np.int8)
    verdicts = np.maximum(implied[margins["label"]], by_outcome(margins))
    open_ = (verdicts == UNKNOWN) & (margins["outcome"] == OUTCOME_CODES[Outcome.FINISHED])
    if open_.any():
        passes, fails = _bounds(margins[open_], comparison)
        verdicts[open_] = np.where(fails, FAILS, np.where(passes, PASSES, UNKNOWN))
    return np.asarray(verdicts)


def recorded(margins: NDArray[np.void], labels: Sequence[MarginLabel], name: str) -> Verdicts:
    """The verdicts that were stored at run time for the comparison or check function called `name`."""
    said = [
        FAILS if name in each.rejected_by else PASSES if name in each.accepted_by else UNKNOWN
        for each in labels
    ]
    return np.asarray(np.maximum(np.array([*said, UNKNOWN], np.int8)[margins["label"]], by_outcome(margins)))


def by_outcome(margins: NDArray[np.void]) -> Verdicts:
    """The verdicts that outcomes alone decide: `FAILS` for a run with no usable output, else `UNKNOWN`."""
    return np.asarray(_BY_OUTCOME[margins["outcome"]])


@functools.lru_cache(maxsize=4096)
def _implied(label: MarginLabel, comparison: Comparison) -> int:
    """The verdict for `comparison` that follows from the verdicts recorded in a label, or `UNKNOWN`.

    Among comparisons that differ only in tolerance, a run that failed a looser one fails this one, and a run
    that passed a tighter one passes this one.
    """
    if comparison.name in label.rejected_by:
        return FAILS
    if comparison.name in label.accepted_by:
        return PASSES
    for names, sign, verdict in ((label.rejected_by, 1, FAILS), (label.accepted_by, -1, PASSES)):
        for atol, rtol in filter(None, map(comparison.tolerances_in, names)):
            if sign * (atol - comparison.atol) >= 0 and sign * (rtol - comparison.rtol) >= 0:
                return verdict
    return UNKNOWN


def _bounds(margins: NDArray[np.void], comparison: Comparison) -> tuple[_Mask, _Mask]:
    """Two masks: the runs whose margins prove that they pass `comparison`, and those proved to fail it.

    Margins are measured for `allclose`, so other kinds of comparison are bounded in terms of it.
    """
    atol, rtol = comparison.atol, comparison.rtol
    fails = _fails_allclose(margins, atol, rtol) & comparison.sees_every_element
    if comparison.rule == "either":
        passes = _passes_allclose(margins, atol, 0) | _passes_allclose(margins, 0, rtol)
    else:
        passes = _passes_allclose(margins, atol, rtol)
    if comparison.non_finite == "must-match":
        # An infinite margin proves no failure here, since it may come from NaNs that match the reference's.
        fails &= np.isfinite(margins["tolerance"]) | (margins["non_finite"] == 0)
    if comparison.forbids_non_finite:
        fails |= margins["non_finite"] == 1
        passes &= margins["non_finite"] == 0
    if comparison.zeros_fail:
        fails |= (margins["all_zero"] == 1) & (margins["reference_scale"] > 0)
        passes &= (margins["all_zero"] == 0) | (margins["reference_scale"] == 0)
    return passes, fails


def _passes_allclose(margins: NDArray[np.void], atol: float, rtol: float) -> _Mask:
    below = int(np.searchsorted(MARGIN_RTOLS, rtol, side="right")) - 1
    needed = margins["atols"][:, below]
    if MARGIN_RTOLS[below] < rtol < MARGIN_RTOLS[-1]:
        # The atol needed is convex in rtol, so it lies under the line between its stored neighbours.
        share = (rtol - MARGIN_RTOLS[below]) / (MARGIN_RTOLS[below + 1] - MARGIN_RTOLS[below])
        needed = np.minimum(needed, (1 - share) * needed + share * margins["atols"][:, below + 1])
    return np.asarray((needed <= atol) | (margins["tolerance"] <= min(atol, rtol)))


def _fails_allclose(margins: NDArray[np.void], atol: float, rtol: float) -> _Mask:
    """For each run, whether its margins prove that `allclose` fails.

    Margins are stored rounded up, so a margin proves a failure only if it exceeds the rounded-up tolerance.
    """
    fails = margins["tolerance"] > round_up(max(atol, rtol), MARGIN_DIGITS)
    if rtol <= MARGIN_RTOLS[-1]:
        above = int(np.searchsorted(MARGIN_RTOLS, rtol))
        fails |= margins["atols"][:, above] > round_up(atol, MARGIN_DIGITS)
    return np.asarray(fails)
