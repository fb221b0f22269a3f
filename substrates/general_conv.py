"""Grouped 3D convolution with a bias, as an implicit matrix product whose every size is a run-time value.

A tile's output voxels run on from one sample into the next, so that small images still fill it.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_FILTERS = 32
BLOCK_VOXELS = 128
BLOCK_TERMS = 16  # kernelmut: skip


@triton.jit
def _unravel(indices, depth, height, width):
    lines = indices // width
    layers = lines // height
    return layers // depth, layers % depth, lines % height, indices % width


@triton.jit
def _general_conv_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    batch,
    group_in,
    group_out,
    slab_channels,
    depth,
    height,
    width,
    filter_depth,
    filter_height,
    filter_width,
    out_depth,
    out_height,
    out_width,
    stride_d,
    stride_h,
    stride_w,
    padding_d,
    padding_h,
    padding_w,
    dilation_d,
    dilation_h,
    dilation_w,
    BLOCK_F: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    filter_tiles = tl.cdiv(group_out, BLOCK_F)
    filters = (tl.program_id(0) % filter_tiles) * BLOCK_F + tl.arange(0, BLOCK_F)[None, :]
    # Triton 3.6 spreads a gather's lanes along the first axis, so that axis holds the voxels.
    voxels = (tl.program_id(0) // filter_tiles) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    group = tl.program_id(1)
    samples, out_layers, out_rows, out_cols = _unravel(voxels, out_depth, out_height, out_width)
    sample_groups = samples.to(tl.int64) * tl.num_programs(1) + group
    filter_mask = filters < group_out
    voxel_mask = samples < batch
    volume = depth * height * width
    n_taps = filter_depth * filter_height * filter_width
    slab_terms = slab_channels * n_taps
    x_ptr += sample_groups * group_in * volume
    weight_ptr += group * group_in * n_taps * group_out + filters

    # Every slab of channels has the same taps, so the divisions and bounds stay out of the inner loop.
    y = tl.zeros((BLOCK_V, BLOCK_F), dtype=tl.float32)
    for start in range(0, slab_terms, BLOCK_T):
        terms = start + tl.arange(0, BLOCK_T)
        term_mask = terms < slab_terms
        channels, i, j, k = _unravel(terms[None, :], filter_depth, filter_height, filter_width)
        layers = out_layers * stride_d - padding_d + i * dilation_d
        rows = out_rows * stride_h - padding_h + j * dilation_h
        cols = out_cols * stride_w - padding_w + k * dilation_w
        patch_mask = term_mask[None, :] & voxel_mask & (layers >= 0) & (layers < depth)
        patch_mask &= (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
        patch_ptrs = x_ptr + (((channels * depth + layers) * height + rows) * width + cols)
        weight_ptrs = weight_ptr + terms[:, None] * group_out
        weight_mask = term_mask[:, None] & filter_mask
        for first in range(0, group_in, slab_channels):
            weights = tl.load(weight_ptrs + first * n_taps * group_out, mask=weight_mask, other=0.0)
            patches = tl.load(patch_ptrs + first * volume, mask=patch_mask, other=0.0)
            y = tl.dot(patches, weights, y, input_precision="ieee")

    y += tl.load(bias_ptr + group * group_out + filters, mask=filter_mask)
    out_volume = out_depth * out_height * out_width
    y_ptr += sample_groups * group_out * out_volume + voxels % out_volume
    tl.store(y_ptr + filters * out_volume, y, mask=filter_mask & voxel_mask)


def _out_size(size: int, filter_size: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (filter_size - 1) - 1) // stride + 1


def _slab_channels(group_in: int, n_taps: int) -> int:
    """The quickest divisor. Finding a tile's taps takes about as many instructions as two products."""
    divisors = [size for size in range(1, BLOCK_TERMS + 1) if group_in % size == 0]
    return min(divisors, key=lambda size: triton.cdiv(size * n_taps, BLOCK_TERMS) * (2 + group_in // size))


def general_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    stride_d: int,
    stride_h: int,
    stride_w: int,
    padding_d: int,
    padding_h: int,
    padding_w: int,
    dilation_d: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
) -> torch.Tensor:
    batch, _, *sizes = x.shape
    out_channels, group_in, *filter_sizes = weight.shape
    group_out = out_channels // groups
    strides = (stride_d, stride_h, stride_w)
    paddings = (padding_d, padding_h, padding_w)
    dilations = (dilation_d, dilation_h, dilation_w)
    out_sizes = list(map(_out_size, sizes, filter_sizes, strides, paddings, dilations))
    # One dense (terms, filters) matrix for each group, which is how the product reads it.
    matrices = weight.view(groups, group_out, -1).transpose(1, 2).contiguous()
    y = x.new_empty((batch, out_channels, *out_sizes))
    voxel_tiles = triton.cdiv(batch * math.prod(out_sizes), BLOCK_VOXELS)
    _general_conv_kernel[(voxel_tiles * triton.cdiv(group_out, BLOCK_FILTERS), groups)](
        x,
        matrices,
        bias,
        y,
        batch,
        group_in,
        group_out,
        _slab_channels(group_in, math.prod(filter_sizes)),
        *sizes,
        *filter_sizes,
        *out_sizes,
        *strides,
        *paddings,
        *dilations,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_V=BLOCK_VOXELS,
        BLOCK_T=BLOCK_TERMS,
        num_stages=1,
    )
    return y


def general_conv_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, groups: int, **by_axis: int
) -> torch.Tensor:
    stride, padding, dilation = (
        [by_axis[f"{name}_{axis}"] for axis in "dhw"] for name in ("stride", "padding", "dilation")
    )
    return F.conv3d(x, weight, bias, stride, padding, dilation, groups)


TERMS = ("group_in", "filter_depth", "filter_height", "filter_width")

GENERAL_CONV = Substrate(
    name="general_conv",
    launcher="general_conv",
    reference="general_conv_reference",
    dims={
        "batch": Dim(independent=True),
        # The extra size makes several slabs of several channels.
        "group_in": Dim(extra_sizes=(12,)),
        "group_out": Dim(tile=BLOCK_FILTERS),
        # Tiles run over the flattened output, so these are nominal: ragged sizes fill over two real tiles.
        "depth": Dim(tile=2, minimum=2),
        "height": Dim(tile=2),
        "width": Dim(tile=2),
    },
    tensors={
        "x": Tensor(("batch", "groups*group_in", "depth", "height", "width")),
        "weight": Tensor(
            ("groups*group_out", "group_in", "filter_depth", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=TERMS,
        ),
        "bias": Tensor(("groups*group_out",), initialiser="fan-in", fan_in=TERMS),
    },
    options={
        "stride_d": 2,
        "stride_h": 3,
        "stride_w": 2,
        "padding_d": 1,
        "padding_h": 2,
        "padding_w": 3,
        "dilation_d": 3,
        "dilation_h": 2,
        "dilation_w": 2,
        "groups": 2,
    },
    constants={"filter_depth": 2, "filter_height": 3, "filter_width": 4},
    reduces=TERMS,
    excludes=["views"],
)
