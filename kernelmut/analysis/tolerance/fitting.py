"""Fit the tightest tolerance that passes given correct programs, using only their stored margins."""

import bisect
import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.margins import MarginLabel
from kernelmut.matrix.rescoring import PASSES, Verdicts, rescore
from kernelmut.matrix.rows import MARGIN_DIGITS
from kernelmut.spec.protocols.comparison import Comparison

SAFETY_FACTOR = 2
FLOOR_ULPS = 4
SetBy = Literal["errors", "exact", "floor", "protocol"]

# The tolerances to try: every two-digit number in the range of stored margins. Margins have two digits too,
# so their rounding never changes a verdict at these tolerances.
_SIZES = [Decimal(digits).scaleb(exponent) for exponent in range(-13, 11) for digits in range(10, 100)]
_ROUNDING_UP = Context(prec=MARGIN_DIGITS, rounding=ROUND_CEILING)
# For each dtype, the number of mantissa bits and the exponent of the smallest normal number.
_FORMATS = {"float32": (23, -126), "float16": (10, -14), "bfloat16": (7, -126)}


class StoredRuns(NamedTuple):
    """An array of one problem's margins, with the labels that they refer to."""

    margins: NDArray[np.void]
    labels: Sequence[MarginLabel]

    def verdicts(self, comparison: Comparison) -> Verdicts:
        return rescore(self.margins, self.labels, comparison)

    def clearable(self, form: Comparison) -> "StoredRuns":
        """The runs that pass at a loose enough tolerance. A crash or a forbidden NaN cannot guide a fit."""
        return StoredRuns(self.margins[self.verdicts(_resized(form, _SIZES[-1])) == PASSES], self.labels)


class FittedTolerance(NamedTuple):
    comparison: Comparison
    set_by: SetBy


def all_pass(runs: Sequence[StoredRuns], comparison: Comparison) -> bool:
    """Whether the margins prove that every run passes this comparison."""
    return all((each.verdicts(comparison) == PASSES).all() for each in runs)


def fit(
    runs: Sequence[StoredRuns], exact: Sequence[StoredRuns], own: Comparison, dtype: str
) -> FittedTolerance:
    """The tightest tolerance that passes the correct programs' `runs` and the `exact` answer.

    The caller leaves out any run that no tolerance passes.
    """

    def safe_for(some: Sequence[StoredRuns]) -> Decimal:
        needed = bisect.bisect_left(_SIZES, True, key=lambda size: all_pass(some, _resized(own, size)))
        return _ROUNDING_UP.multiply(_SIZES[needed], SAFETY_FACTOR)

    scales = {scale for each in runs for scale in each.margins["reference_scale"].tolist()}
    floor = max((_floor(own, scale, dtype) for scale in scales if math.isfinite(scale)), default=0)
    sizes: dict[SetBy, Decimal] = {
        "errors": safe_for(runs),
        "floor": _ROUNDING_UP.create_decimal(floor),
        "exact": safe_for(exact),
    }
    set_by, size = max(sizes.items(), key=lambda item: item[1])
    # If the protocol's own tolerance passes every run, do not loosen it just to add a safety factor.
    if 0 < max(own.atol, own.rtol) <= float(size) and all_pass([*runs, *exact], own):
        return FittedTolerance(own, "protocol")
    return FittedTolerance(_resized(own, size), set_by)


def _resized(form: Comparison, size: Decimal) -> Comparison:
    """Scale a comparison's tolerances so that the larger of atol and rtol is `size`. The other rounds up."""
    atol, rtol = (Decimal(repr(each)) for each in (form.atol, form.rtol))
    if not atol and not rtol:
        return form._replace(atol=float(size))
    atol, rtol = (_ROUNDING_UP.divide(each * size, max(atol, rtol)) for each in (atol, rtol))
    return form._replace(atol=float(atol), rtol=float(rtol))


def _floor(form: Comparison, scale: float, dtype: str) -> Decimal:
    """The `size` for `_resized` that allows an error of `FLOOR_ULPS` in an element of magnitude `scale`."""
    bits, least_exponent = _FORMATS[dtype]
    exponent = max(math.floor(math.log2(scale)), least_exponent) if scale else least_exponent
    unit = _resized(form, Decimal(1))
    parts = (unit.atol, unit.rtol * scale)
    allowed = max(parts) if form.rule == "either" else sum(parts)
    return Decimal(FLOOR_ULPS * 2.0 ** (exponent - bits) / allowed if allowed else 0)
