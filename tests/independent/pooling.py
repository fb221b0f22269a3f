"""Max and average pooling, each written once for any number of dimensions."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation, Summation, in_every_order


def _windows(x: Tensor, fill: float, size: int, stride: int, padding: int, dilation: int = 1) -> Tensor:
    """Indexed like the output, and then by one more axis for each of the window's."""
    axes = range(2, x.dim())
    x = F.pad(x, [padding] * 2 * len(axes), value=fill)
    for axis in axes:
        x = x.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    return x


def max_pool_by_windows(x: Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int) -> Tensor:
    return _windows(x, -math.inf, kernel_size, stride, padding, dilation).flatten(x.dim()).amax(-1)


def max_pool_by_negated_minima(
    x: Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> Tensor:
    windows = _windows(-x, torch.finfo(x.dtype).max, kernel_size, stride, padding, dilation)
    taps = itertools.product(range(kernel_size), repeat=x.dim() - 2)
    return -functools.reduce(torch.minimum, (windows[(..., *tap)] for tap in taps))


def max_pool_axis_by_axis(x: Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int) -> Tensor:
    for _ in range(2, x.dim()):
        lines = x.reshape(1, -1, x.shape[-1])
        pooled = _windows(lines, -math.inf, kernel_size, stride, padding, dilation).amax(-1)
        x = pooled.reshape(*x.shape[:-1], -1).movedim(-1, 2)
    return x


def avg_pool(
    total: Summation, x: Tensor, *, kernel_size: int, stride: int | None = None, padding: int = 0
) -> Tensor:
    windows = _windows(x, 0, kernel_size, stride or kernel_size, padding).flatten(x.dim())
    return total(windows) / windows.shape[-1]


def avg_pool_by_means_of_means(
    x: Tensor, *, kernel_size: int, stride: int | None = None, padding: int = 0
) -> Tensor:
    means = _windows(x, 0, kernel_size, stride or kernel_size, padding)
    while means.dim() > x.dim():
        means = means.mean(-1)
    return means


_MAX_POOLS: list[Implementation] = [max_pool_by_windows, max_pool_by_negated_minima, max_pool_axis_by_axis]
_AVG_POOLS: list[Implementation] = [*in_every_order(avg_pool), avg_pool_by_means_of_means]

INDEPENDENT: dict[str, list[Implementation]] = {
    "max_pool1d": _MAX_POOLS,
    "max_pool3d": _MAX_POOLS,
    "avg_pool2d": _AVG_POOLS,
    "avg_pool3d": _AVG_POOLS,
}
