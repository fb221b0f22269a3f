"""When a probe is valid, and how much error the oracle allows on it.

The constants are frozen, and docs/oracle.md gives their reasons. An element `c` is wrong when `|c - e| > rtol
* d + atol`, where `e` is the exact answer and `d = |e| + RMS of e along the last axis + the dtype's smallest
normal number`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

ORACLE_VERSION = 1
"""The oracle's version. Raise it whenever a stored verdict could change."""

FP32_EPSILON = 2.0**-23
NOISE_FACTOR = 10


class _Precision(NamedTuple):
    epsilon: float
    floor: float
    most_noise: float
    largest_answer: float


_PRECISIONS = {
    "float32": _Precision(FP32_EPSILON, floor=1e-4, most_noise=1e-3, largest_answer=math.inf),
    "float16": _Precision(2.0**-10, floor=4 * 2.0**-10, most_noise=32 * 2.0**-10, largest_answer=65504 / 2),
    "bfloat16": _Precision(2.0**-7, floor=4 * 2.0**-7, most_noise=32 * 2.0**-7, largest_answer=math.inf),
}


class Allowance(NamedTuple):
    """The error that the oracle accepts on one probe."""

    rtol: float
    atol: float


@dataclass(frozen=True)
class Conditioning:
    """How sensitive a probe is to rounding, measured from the reference before any Triton code runs."""

    dtype: str
    terms: int
    """How many values are summed into one output."""
    operator_scale: float
    largest_input: float
    largest_answer: float
    movement: float
    """How much the exact answer changes, as a relative error, when the inputs are perturbed by one ULP."""
    control_error: float
    flat: bool = False
    """Whether some input has values so alike that a running sum of them rounds the same way at each step."""
    subtracts_sums: bool = False
    """Whether the operator subtracts a long sum whose terms do not cancel, such as a mean or a distance."""
    largest_product: float = 0.0
    """For backward probes: the product, over the inputs, of `max(1, max|input| / 4)`."""

    @property
    def epsilon(self) -> float:
        return _PRECISIONS[self.dtype].epsilon

    @property
    def most_noise(self) -> float:
        """The noise above which the probe is invalid."""
        return _PRECISIONS[self.dtype].most_noise

    def noise(self, original_error: float = 0.0) -> float:
        return max(original_error, self.control_error, self.movement)

    def allowance(self, original_error: float = 0.0) -> Allowance:
        precision = _PRECISIONS[self.dtype]
        # Rounding errors grow like a random walk, or linearly if they all have the same sign.
        growth = self.terms / 2 if self.flat or self.subtracts_sums else math.sqrt(self.terms)
        rtol = max(
            NOISE_FACTOR * self.noise(original_error),
            precision.floor,
            # A strictly sequential sum is correct, and its error grows with its length.
            self.terms * FP32_EPSILON / 2,
            # Where terms cancel, each partial sum rounds at the scale of the terms and not of the answer.
            growth * self.movement * FP32_EPSILON / precision.epsilon,
        )
        # Another formula for the same function may reach a tiny answer by subtracting large numbers.
        atol = FP32_EPSILON * self.operator_scale * max(4.0, self.largest_input)
        # Perturbing the inputs changes two subtracted sums alike, so `movement` misses their separate
        # rounding.
        atol *= max(1.0, self.terms / 16) if self.subtracts_sums else 1.0
        # Where a softmax saturates, its gradient is near zero but is computed by subtracting large products.
        atol = max(atol, 4 * FP32_EPSILON * self.operator_scale * self.largest_product)
        return Allowance(rtol, atol)

    def why_invalid(self, original_error: float = 0.0) -> str | None:
        precision = _PRECISIONS[self.dtype]
        # Written as `not <=` so that NaN is invalid too. An answer whose scale overflows gives NaN.
        if not self.movement <= precision.most_noise:
            return "ill-conditioned"
        if self.largest_answer > precision.largest_answer:
            return "near overflow"
        if not self.control_error <= precision.most_noise:
            return "control is inaccurate"
        if original_error > precision.most_noise:
            return "original is inaccurate"
        return None
