"""Reductions over any set of axes, scans, and mean losses."""

import math
from collections.abc import Callable, Sequence

import torch

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers

_aten = torch.ops.aten

_Axes = int | Sequence[int] | None
_Reducer = Callable[[torch.Tensor, list[int]], torch.Tensor | None]

# These limits leave room for a rewrite that halves or doubles a tile.
LONGEST_AXIS = 2**31 - 2**16
"""The longest axis that an int32 loop, or the first axis of a grid, can cover."""
_MOST_STRIP_COLS = 65_535 * 32
_MEAN = 1
"""ATen's code for `reduction="mean"` in a loss."""


def around(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    """Reshape a tensor to three axes: all before `axes`, `axes` merged, and all after.

    `axes` must be consecutive.
    """
    return x.reshape(math.prod(x.shape[: axes[0]]), -1, math.prod(x.shape[axes[-1] + 1 :]))


def along_rows(
    launch: KernelLaunch, substrate: str, x: torch.Tensor, axis: int, **options: bool
) -> torch.Tensor | None:
    """Apply a row-wise substrate, such as softmax, along any axis of `x`. The shape stays the same."""
    if not x.dim():
        return None
    moved = x.movedim(axis, -1)
    rows = moved.reshape(-1, moved.shape[-1])
    if max(rows.shape) > LONGEST_AXIS:
        return None
    return launch(substrate, rows, **options).view(moved.shape).movedim(-1, axis)


def _as_rows(x: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    return x.permute(*kept, *axes).reshape(-1, math.prod(x.shape[axis] for axis in axes))


def _are_in_the_middle(x: torch.Tensor, axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] == len(axes) - 1 and axes[-1] < x.dim() - 1


def _fits_strips(x: torch.Tensor) -> bool:
    """Whether a three-axis tensor is small enough for the kernels that reduce its middle axis.

    Those kernels put the columns on a grid's second axis, and index in int32.
    """
    n_batches, n_rows, n_cols = x.shape
    return n_cols <= _MOST_STRIP_COLS and max(n_batches, n_rows * n_cols) <= LONGEST_AXIS


def _reduce(
    reducer: _Reducer, x: torch.Tensor, dim: _Axes, keepdim: bool, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    if not x.dim() or not _stays_fp32(x, dtype):
        return None
    axes = sorted(axis % x.dim() for axis in ([dim] if isinstance(dim, int) else dim or range(x.dim())))
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    reduced = reducer(x, axes)
    return None if reduced is None else reduced.view(shape)


def _stays_fp32(x: torch.Tensor, dtype: torch.dtype | None) -> bool:
    return x.dtype == torch.float32 and dtype in (None, torch.float32)


def _summing(launch: KernelLaunch, of_rows: str, of_middle: str | None = None) -> _Reducer:
    def reducer(x: torch.Tensor, axes: list[int]) -> torch.Tensor | None:
        if of_middle and _are_in_the_middle(x, axes):
            strips = around(x, axes)
            return launch(of_middle, strips) if _fits_strips(strips) else None
        if len(axes) == x.dim() > 1:
            # Reduce in two stages. As a single row, the whole tensor would be summed by one program.
            partial = reducer(x, axes[-1:])
            return None if partial is None else reducer(partial, [0])
        rows = _as_rows(x, axes)
        return launch(of_rows, rows) if max(rows.shape) <= LONGEST_AXIS else None

    return reducer


def _selecting(launch: KernelLaunch, of_middle: str) -> _Reducer:
    def reducer(x: torch.Tensor, axes: list[int]) -> torch.Tensor | None:
        strips = around(x, axes) if _are_in_the_middle(x, axes) else _as_rows(x, axes).t()[None]
        # Make it contiguous: `argmin` accepts strides, and a view's strides could overflow its offsets.
        return launch(of_middle, strips.contiguous()) if _fits_strips(strips) else None

    return reducer


@lowers(_aten.sum.default, _aten.sum.dim_IntList)
def total(
    launch: KernelLaunch,
    x: torch.Tensor,
    dim: _Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor | None:
    return _reduce(_summing(launch, "row_sum", "sum_reduction"), x, dim, keepdim, dtype)


@lowers(_aten.mean.default, _aten.mean.dim)
def mean(
    launch: KernelLaunch,
    x: torch.Tensor,
    dim: _Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor | None:
    return _reduce(_summing(launch, "row_mean", "mean_reduction"), x, dim, keepdim, dtype)


@lowers(_aten.logsumexp.default)
def logsumexp(
    launch: KernelLaunch, x: torch.Tensor, dim: _Axes, keepdim: bool = False
) -> torch.Tensor | None:
    return _reduce(_summing(launch, "row_logsumexp", "channel_logsumexp"), x, dim, keepdim)


@lowers(_aten.linalg_vector_norm.default, _aten.norm.Scalar, _aten.norm.ScalarOpt_dim)
def vector_norm(
    launch: KernelLaunch,
    x: torch.Tensor,
    order: float | None = 2,
    dim: _Axes = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor | None:
    return _reduce(_summing(launch, "row_length"), x, dim, keepdim, dtype) if order in (2, None) else None


@lowers(_aten.amax.default, _aten.max.default, _aten.max.dim)
def greatest(
    launch: KernelLaunch, x: torch.Tensor, dim: _Axes = None, keepdim: bool = False
) -> torch.Tensor | None:
    return _reduce(_selecting(launch, "max_reduction"), x, dim, keepdim)


@lowers(_aten.amin.default, _aten.min.default, _aten.min.dim)
def least(
    launch: KernelLaunch, x: torch.Tensor, dim: _Axes = None, keepdim: bool = False
) -> torch.Tensor | None:
    return _reduce(_selecting(launch, "min_reduction"), x, dim, keepdim)


@lowers(_aten.argmax.default)
def argmax(
    launch: KernelLaunch, x: torch.Tensor, dim: _Axes = None, keepdim: bool = False
) -> torch.Tensor | None:
    return _reduce(_selecting(launch, "argmax"), x, dim, keepdim)


@lowers(_aten.argmin.default)
def argmin(
    launch: KernelLaunch, x: torch.Tensor, dim: _Axes = None, keepdim: bool = False
) -> torch.Tensor | None:
    return _reduce(_selecting(launch, "argmin"), x, dim, keepdim)


@lowers(_aten.cumsum.default)
def cumsum(
    launch: KernelLaunch, x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    return along_rows(launch, "cumsum", x, dim) if _stays_fp32(x, dtype) else None


@lowers(_aten.cumprod.default)
def cumprod(
    launch: KernelLaunch, x: torch.Tensor, dim: int, *, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    return along_rows(launch, "cumprod", x, dim) if _stays_fp32(x, dtype) else None


def _mean_loss(
    launch: KernelLaunch, substrate: str, predictions: torch.Tensor, targets: torch.Tensor, reduction: int
) -> torch.Tensor | None:
    if reduction != _MEAN or (predictions.shape, predictions.dtype) != (targets.shape, targets.dtype):
        return None
    return launch(substrate, predictions.reshape(1, -1), targets.reshape(1, -1))


@lowers(_aten.mse_loss.default)
def mse_loss(
    launch: KernelLaunch, predictions: torch.Tensor, targets: torch.Tensor, reduction: int = _MEAN
) -> torch.Tensor | None:
    return _mean_loss(launch, "mse_loss", predictions, targets, reduction)


@lowers(_aten.smooth_l1_loss.default, _aten.huber_loss.default)
def huber_loss(
    launch: KernelLaunch,
    predictions: torch.Tensor,
    targets: torch.Tensor,
    reduction: int = _MEAN,
    knee: float = 1,
) -> torch.Tensor | None:
    return _mean_loss(launch, "huber_loss", predictions, targets, reduction) if knee == 1 else None
