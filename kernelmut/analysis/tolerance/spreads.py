"""How far correct programs are from the reference. Each run counts once, by its largest error."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Spread:
    """Percentiles of one kind of error over some runs."""

    runs: int
    median: float
    p90: float
    p99: float
    largest: float


@dataclass(frozen=True)
class Errors:
    """The spread of correct programs' errors. A kind is None if the matrix did not store it."""

    absolute: Spread | None
    relative: Spread | None
    ulps: Spread | None


def errors_of(margins: NDArray[np.void]) -> Errors:
    """The spread of the absolute, relative and ULP errors in these margins."""
    return Errors(*map(_spread, (margins["atols"][:, 0], margins["relative_error"], margins["ulps"])))


def _spread(values: NDArray[np.float64]) -> Spread | None:
    measured = values[~np.isnan(values)]
    if not len(measured):
        return None
    # Each is an error that a run had. Interpolation would also make a NaN of infinite ones.
    return Spread(len(measured), *np.quantile(measured, [0.5, 0.9, 0.99, 1], method="inverted_cdf").tolist())
