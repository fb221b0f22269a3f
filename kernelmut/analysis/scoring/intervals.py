"""Confidence intervals for a detection rate."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import NDArray

_RESAMPLES = 2000
_Z_95 = 1.959964


def detection_interval(faults: Iterable[tuple[Hashable, bool]]) -> tuple[float, float] | None:
    """A 95% interval for detection, given each fault's kernel and whether the fault was detected.

    The bootstrap resamples whole kernels, since one kernel's mutants are not independent. With few kernels or
    no miss, the resamples barely vary, so the result is widened to contain the Wilson score interval.
    """
    by_kernel: dict[Hashable, list[bool]] = defaultdict(list)
    for kernel, detected in faults:
        by_kernel[kernel].append(detected)
    if not by_kernel:
        return None
    detected_counts, counts = np.array([(sum(group), len(group)) for group in by_kernel.values()]).T
    draws = _resamples(len(counts))
    rates = np.sort((draws @ detected_counts) / (draws @ counts))
    low, high = np.interp([0.025, 0.975], np.linspace(0, 1, _RESAMPLES), rates)
    wilson_low, wilson_high = _wilson(int(detected_counts.sum()), int(counts.sum()))
    return round(min(float(low), wilson_low), 4), round(max(float(high), wilson_high), 4)


@functools.lru_cache(maxsize=16)
def _resamples(kernels: int) -> NDArray[np.int64]:
    """How often each kernel is drawn in each bootstrap resample."""
    picks = np.random.default_rng(0).integers(kernels, size=(_RESAMPLES, kernels))
    places = picks + kernels * np.arange(_RESAMPLES)[:, None]
    return np.bincount(places.ravel(), minlength=picks.size).reshape(picks.shape)


def _wilson(successes: int, trials: int) -> tuple[float, float]:
    centre = successes + _Z_95**2 / 2
    radius = _Z_95 * math.sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4)
    low, high = ((centre + side * radius) / (trials + _Z_95**2) for side in (-1, 1))
    return max(0.0, low), min(1.0, high)
