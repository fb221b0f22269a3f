"""How wrong an output can be and still pass.

The reference's largest element sets the limit, because it is allowed the smallest relative error.
"""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import NamedTuple

import numpy as np

from kernelmut.matrix.rows import LARGEST_STORED, MARGIN_DIGITS, SMALLEST_STORED
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import Rejected, case_margins, rejects
from kernelmut.spec.protocols.comparison import EITHER_EPSILON, Comparison
from kernelmut.spec.protocols.protocol import Procedure


@dataclass(frozen=True)
class Vacuity:
    """How wrong an output may be and still pass a protocol on one problem."""

    cases: int
    not_run: int
    dtype: str | None
    """The dtype of the strictest case. `output_scale`, `atol` and `rtol` describe the same case."""
    output_scale: float | None
    atol: float | None
    rtol: float | None
    zeros_pass: bool | None
    error_that_passes: float | None
    """A relative error `e` such that the output `reference * (1 + e)` passes every case."""
    error_that_fails: float | None
    """A relative error such that `reference * (1 + e)` fails some case for any larger `e`."""


class _Room(NamedTuple):
    """The relative errors that one case is proved to pass and to fail, and whether it rejects all zeros."""

    passes: float
    fails: float
    rejects_zeros: Rejected
    dtype: str
    scale: float


def vacuity(problem: ProblemMatrix, procedure: Procedure) -> Vacuity:
    """Find whether all zeros pass a protocol's cases, and the largest relative error that passes."""
    margins = case_margins(problem, procedure)[problem.original]
    rooms = [
        _room(margin, procedure.comparison(case), case.dtype)
        for margin, case in zip(margins, procedure.cases, strict=True)
        if not math.isnan(margin["reference_scale"])
    ]
    if problem.row.id in procedure.raises_on:
        rooms = [room._replace(passes=-math.inf, fails=0.0, rejects_zeros=True) for room in rooms]
    not_run = len(margins) - len(rooms)
    if not rooms:
        return Vacuity(len(margins), not_run, *[None] * 7)
    tightest = min(rooms, key=lambda room: (room.passes, -room.scale))
    comparison = procedure.comparisons[tightest.dtype]
    rejects_zeros = rejects([room.rejects_zeros for room in rooms] + [None] * not_run)
    fails = min(room.fails for room in rooms)
    return Vacuity(
        cases=len(margins),
        not_run=not_run,
        dtype=tightest.dtype,
        output_scale=tightest.scale,
        atol=comparison.atol,
        rtol=comparison.rtol,
        zeros_pass=None if rejects_zeros is None else not rejects_zeros,
        error_that_passes=None if not_run or tightest.passes < 0 else _rounded(tightest.passes, ROUND_FLOOR),
        error_that_fails=None if fails == math.inf else _rounded(fails, ROUND_CEILING),
    )


def _room(margin: np.void, comparison: Comparison, dtype: str) -> _Room:
    """Find a relative error that surely passes one case, and the error above which the case surely fails.

    The reference's scale is stored rounded up. So the pass is computed from the largest value that the true
    scale could have, and the failure from the smallest.
    """
    most = float(margin["reference_scale"])
    if comparison.rule == "none":
        return _Room(math.inf, math.inf, False, dtype, most)
    least = _least_rounded_to(most)
    # The scale ignores NaNs and infinities. If the reference has any, no output is sure to pass.
    finite = margin["non_finite"] != 1 and math.isfinite(margin["atols"][0])
    passes = _largest_error(comparison, most) if finite else -math.inf
    # A comparison that may skip the largest element is not sure to fail on that element's error.
    fails = _largest_error(comparison, least) if comparison.sees_every_element else math.inf

    rejects_zeros: Rejected = None
    limit = _largest_taken_for_zero(comparison)
    if most > 0 and (comparison.zeros_fail or (comparison.sees_every_element and least >= limit)):
        rejects_zeros = True
    elif finite and most <= limit:
        rejects_zeros = False
    return _Room(passes, fails, rejects_zeros, dtype, most)


def _largest_error(comparison: Comparison, size: float) -> float:
    """The largest e for which `size * (1 + e)` passes against `size`."""
    atol, rtol = comparison.atol, comparison.rtol
    # Where rtol multiplies the candidate, an output that is too large widens its own tolerance.
    widening = 1 - rtol if comparison.relative_to == "candidate" else 1
    if size == 0 or widening <= 0:
        return math.inf
    if comparison.rule == "either":
        return max(atol / size, rtol * (1 + EITHER_EPSILON / size) / widening)
    return (atol / size + rtol) / widening


def _largest_taken_for_zero(comparison: Comparison) -> float:
    """The largest reference value against which an output of zero passes."""
    atol, rtol = comparison.atol, comparison.rtol
    narrowing = 1 - rtol if comparison.relative_to == "reference" else 1
    if narrowing <= 0:
        return math.inf
    return max(atol, rtol * EITHER_EPSILON / narrowing) if comparison.rule == "either" else atol / narrowing


def _least_rounded_to(stored: float) -> float:
    """A lower bound on the true value of a number that was rounded up to `stored`."""
    if stored in (0, math.inf):
        return min(stored, LARGEST_STORED)
    if stored <= SMALLEST_STORED:
        return 0.0
    return float(Decimal(repr(stored)).next_minus(Context(prec=MARGIN_DIGITS)))


def _rounded(value: float, direction: str) -> float:
    # Formatting to 14 digits drops floating-point noise, which would round 2e-4 to 2.1e-4 or 1.9e-4.
    return float(Context(prec=MARGIN_DIGITS, rounding=direction).create_decimal(f"{value:.14g}"))
