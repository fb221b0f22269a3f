"""Convolutions in one to three dimensions, plain and transposed."""

import math
from collections.abc import Sequence

import torch

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers
from kernelmut.worker.torch_compat.dispatch import without_dispatch_modes

_aten = torch.ops.aten
_MOST_GROUPS = 65_535
# Just under 2**31, so that the masked offsets past the end of the last tile also fit in int32.
_MOST_ELEMENTS = 2**31 - 2**16


@lowers(_aten.convolution.default)
def convolution(
    launch: KernelLaunch,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> torch.Tensor | None:
    rank = x.dim() - 2
    if rank not in (1, 2, 3) or weight.dim() != x.dim():
        return None
    geometry = (stride, padding, dilation, transposed, output_padding, groups)
    shape = _out_shape(x, weight, *geometry)
    is_depthwise = not transposed and rank < 3 and 1 < groups == x.shape[1] == shape[1]
    if is_depthwise:
        substrate, axes = "general_depthwise_conv", "hw"
        extents = [x.numel(), math.prod(shape)]
    else:
        substrate, axes = "general_conv_transpose" if transposed else "general_conv", "dhw"
        # These kernels use int32 for offsets within a sample, and to count the whole batch's output
        # positions. Offsets between samples are 64-bit.
        extents = [
            math.prod(x.shape[1:]),
            math.prod(shape[1:]),
            _voxels(shape, stride if transposed else [1]),
        ]
    if max(*extents, weight.numel()) > _MOST_ELEMENTS or (groups > _MOST_GROUPS and not is_depthwise):
        return None

    added = len(axes) - rank

    def by_axis(name: str, values: Sequence[int], neutral: int) -> dict[str, int]:
        filled = [neutral] * added + _each(values, rank)
        return {f"{name}_{axis}": value for axis, value in zip(axes, filled, strict=True)}

    options = by_axis("stride", stride, 1) | by_axis("padding", padding, 0) | by_axis("dilation", dilation, 1)
    if transposed:
        options |= by_axis("output_padding", output_padding, 0)
    if not is_depthwise:
        options["groups"] = groups
    x, weight = (each.view(*each.shape[:2], *[1] * added, *each.shape[2:]) for each in (x, weight))
    bias = x.new_zeros(shape[1]) if bias is None else bias
    return launch(substrate, x, weight, bias, **options).view(shape)


def _each(values: Sequence[int], rank: int) -> list[int]:
    """A setting's value for each axis. A single value is repeated for all axes."""
    return list(values) * (rank // len(values))


def _out_shape(x: torch.Tensor, weight: torch.Tensor, *geometry: object) -> torch.Size:
    with without_dispatch_modes():
        shape: torch.Size = _aten.convolution.default(x, weight, None, *geometry).shape
    return shape


def _voxels(shape: Sequence[int], cell: Sequence[int]) -> int:
    """The number of spatial positions in the batch, with each axis rounded up to a multiple of `cell`."""
    axes = zip(shape[2:], _each(cell, len(shape) - 2), strict=True)
    return shape[0] * math.prod(size + -size % step for size, step in axes)
