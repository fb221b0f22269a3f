"""Percentiles of correct programs' errors against the reference. Each run contributes its largest error."""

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
    """The spread of correct programs' errors. A field is None if the matrix did not store such errors."""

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
    # Take percentiles without interpolation, so that each is a real error and infinities do not give NaN.
    return Spread(len(measured), *np.quantile(measured, [0.5, 0.9, 0.99, 1], method="inverted_cdf").tolist())
