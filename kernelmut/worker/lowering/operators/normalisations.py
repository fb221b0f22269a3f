"""Batch, instance, group and layer norms, and softmax."""

import math
from collections.abc import Sequence

import torch

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers
from kernelmut.worker.lowering.operators.reductions import LONGEST_AXIS, along_rows, around

_aten = torch.ops.aten

_LONGEST_PLANE = 65_535 * 256
"""The most elements in a plane (one channel of one sample), a group or a long row.

Their tiles lie on a grid's second axis, which holds 65,535, and a rewrite may halve the tile size.
"""
_MOST_PLANES = 2**28
"""The most planes that a norm takes, since their statistics are indexed in int32."""
_MOST_FEATURES = 4096
"""Layer norm over a longer row than this uses the kernel that splits each row among several programs."""


def _or_constant(given: torch.Tensor | None, value: float, x: torch.Tensor, size: int) -> torch.Tensor:
    return x.new_full((size,), value) if given is None else given.reshape(size)


def _affine(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, *shape: int
) -> list[torch.Tensor]:
    size = math.prod(shape)
    return [_or_constant(weight, 1.0, x, size).view(shape), _or_constant(bias, 0.0, x, size).view(shape)]


@lowers(_aten.native_batch_norm.default)
def batch_norm(
    launch: KernelLaunch,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor | None:
    """Lower batch norm, and instance norm, which arrives as a batch of one."""
    n_samples, n_channels = x.shape[:2]
    # The kernels work on planes (one channel of one sample), so treat each column of a matrix as a plane.
    is_matrix = x.dim() == 2
    planes = x.t()[None, :, None] if is_matrix else x.reshape(n_samples, n_channels, 1, -1)
    if planes.shape[3] > _LONGEST_PLANE or len(planes) * n_channels > _MOST_PLANES:
        return None
    y = launch(
        "batch_norm",
        planes,
        *_affine(x, weight, bias, n_channels),
        _or_constant(running_mean, 0.0, x, n_channels),
        _or_constant(running_var, 1.0, x, n_channels),
        training=training,
        eps=eps,
    )
    if training and running_mean is not None and running_var is not None:
        # The kernel updates no statistics. This step stays on the tape only if the model reads them later.
        _aten._native_batch_norm_legit.default(x, None, None, running_mean, running_var, True, momentum, eps)
    return y.view(n_channels, n_samples).t() if is_matrix else y.view(x.shape)


@lowers(_aten.native_group_norm.default)
def group_norm(
    launch: KernelLaunch,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    n_samples: int,
    n_channels: int,
    n_pixels: int,
    groups: int,
    eps: float,
) -> torch.Tensor | None:
    group_channels = n_channels // groups
    if group_channels * n_pixels > _LONGEST_PLANE or n_samples * groups > _MOST_PLANES:
        return None
    if x.dim() == 2:
        affine = _affine(x, weight, bias, groups, group_channels)
        y = launch("feature_norm", x.reshape(n_samples, groups, group_channels), *affine, eps=eps)
    else:
        images = x.reshape(n_samples, n_channels, 1, n_pixels)
        y = launch("group_norm", images, *_affine(x, weight, bias, n_channels), groups=groups, eps=eps)
    return y.view(x.shape)


@lowers(_aten.native_layer_norm.default)
def layer_norm(
    launch: KernelLaunch,
    x: torch.Tensor,
    normalised_shape: Sequence[int],
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> torch.Tensor | None:
    length = math.prod(normalised_shape)
    if length > _LONGEST_PLANE or x.numel() // length > _MOST_PLANES:
        return None
    # The choice of kernel must not vary with the input's size, and only a weight fixes the row's length.
    is_long = weight is not None and length > _MOST_FEATURES
    substrate, shape = ("layer_norm", (1, 1, length)) if is_long else ("feature_norm", (1, length))
    return launch(substrate, x.reshape(-1, *shape), *_affine(x, weight, bias, *shape), eps=eps).view(x.shape)


@lowers(_aten._softmax.default)
def softmax(launch: KernelLaunch, x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor | None:
    if dim in (-1, x.dim() - 1) or not x.dim():
        return along_rows(launch, "row_softmax", x, dim, safe=False)
    images = around(x, [dim % x.dim()])
    return launch("channel_softmax", images).view(x.shape) if max(images.shape) <= LONGEST_AXIS else None


@lowers(_aten._safe_softmax.default)
def safe_softmax(
    launch: KernelLaunch, x: torch.Tensor, dim: int, dtype: torch.dtype | None = None
) -> torch.Tensor | None:
    return along_rows(launch, "row_softmax", x, dim, safe=True) if x.is_floating_point() else None


@lowers(_aten._log_softmax.default)
def log_softmax(launch: KernelLaunch, x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor | None:
    return along_rows(launch, "row_log_softmax", x, dim)
