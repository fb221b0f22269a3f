"""Transposed 3D convolution with a stride and groups, in which each input scatters to its outputs.

A product gives what each input voxel adds through each tap, and atomics add that up.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_TAPS = 32
BLOCK_VOXELS = 64
BLOCK_CHANNELS = 16


@triton.jit
def _coordinates(indices, height, width):
    lines = indices // width
    return lines // height, lines % height, indices % width


@triton.jit
def _scatter3d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    groups,
    group_in,
    group_out,
    height,
    width,
    n_voxels,
    out_depth,
    out_height,
    out_width,
    filter_depth,
    filter_height,
    filter_width,
    n_taps,
    stride,
    padding_d,
    padding_h,
    padding_w,
    dilation,
    BLOCK_T: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    taps = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    voxels = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    sample_group = tl.program_id(2)
    tap_mask = taps < n_taps
    voxel_mask = voxels < n_voxels
    x_ptrs = x_ptr + sample_group * group_in * n_voxels + voxels
    weight_ptrs = weight_ptr + (sample_group % groups) * group_in * n_taps + taps

    terms = tl.zeros((BLOCK_T, BLOCK_V), dtype=tl.float32)
    for start in range(0, group_in, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < group_in
        weights = tl.load(weight_ptrs + channels[None, :] * n_taps, tap_mask & channel_mask[None, :], 0.0)
        x = tl.load(x_ptrs + channels[:, None] * n_voxels, channel_mask[:, None] & voxel_mask, 0.0)
        terms = tl.dot(weights, x, terms, input_precision="ieee")

    in_planes, in_rows, in_cols = _coordinates(voxels, height, width)
    tap_planes, tap_rows, tap_cols = _coordinates(taps, filter_height, filter_width)
    volumes = sample_group * group_out + tap_planes // filter_depth
    planes = in_planes * stride - padding_d + (tap_planes % filter_depth) * dilation
    rows = in_rows * stride - padding_h + tap_rows * dilation
    cols = in_cols * stride - padding_w + tap_cols * dilation
    mask = tap_mask & voxel_mask & (planes >= 0) & (planes < out_depth)
    mask &= (rows >= 0) & (rows < out_height) & (cols >= 0) & (cols < out_width)
    offsets = ((volumes * out_depth + planes) * out_height + rows) * out_width + cols
    tl.atomic_add(y_ptr + offsets, terms, mask, sem="relaxed")


def conv_transpose3d_strided(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    stride: int,
    padding_d: int,
    padding_h: int,
    padding_w: int,
    output_padding: int,
    dilation: int,
    groups: int,
) -> torch.Tensor:
    def out_size(size: int, filter_size: int, padding: int) -> int:
        return (size - 1) * stride - 2 * padding + dilation * (filter_size - 1) + output_padding + 1

    x = x.contiguous()
    weight = weight.contiguous()
    batch, in_channels, depth, height, width = x.shape
    _, group_out, filter_depth, filter_height, filter_width = weight.shape
    out_depth = out_size(depth, filter_depth, padding_d)
    out_height = out_size(height, filter_height, padding_h)
    out_width = out_size(width, filter_width, padding_w)
    n_voxels = depth * height * width
    n_taps = group_out * filter_depth * filter_height * filter_width
    y = x.new_zeros((batch, groups * group_out, out_depth, out_height, out_width), dtype=torch.float32)
    grid = (triton.cdiv(n_taps, BLOCK_TAPS), triton.cdiv(n_voxels, BLOCK_VOXELS), batch * groups)
    _scatter3d_kernel[grid](
        x,
        weight,
        y,
        groups,
        in_channels // groups,
        group_out,
        height,
        width,
        n_voxels,
        out_depth,
        out_height,
        out_width,
        filter_depth,
        filter_height,
        filter_width,
        n_taps,
        stride,
        padding_d,
        padding_h,
        padding_w,
        dilation,
        BLOCK_T=BLOCK_TAPS,
        BLOCK_V=BLOCK_VOXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y.to(x.dtype)


def conv_transpose3d_strided_reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    stride: int,
    padding_d: int,
    padding_h: int,
    padding_w: int,
    output_padding: int,
    dilation: int,
    groups: int,
) -> torch.Tensor:
    padding = (padding_d, padding_h, padding_w)
    return F.conv_transpose3d(x, weight, None, stride, padding, output_padding, groups, dilation)


CONV_TRANSPOSE3D_STRIDED = Substrate(
    name="conv_transpose3d_strided",
    launcher="conv_transpose3d_strided",
    reference="conv_transpose3d_strided_reference",
    # Small probes already span several tiles of taps and of voxels. This order keeps them small.
    dims={
        "group_out": Dim(),
        "depth": Dim(),
        "height": Dim(),
        # Marked independent, it would lift every axis of the sharp probes past 11: millions of outputs.
        "batch": Dim(),
        "width": Dim(),
        "group_in": Dim(tile=BLOCK_CHANNELS),
    },
    tensors={
        "x": Tensor(("batch", "groups*group_in", "depth", "height", "width")),
        # PyTorch takes the fan-in from a weight's second axis, which here counts outputs.
        "weight": Tensor(
            ("groups*group_in", "group_out", "filter_depth", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=("group_out", "filter_depth", "filter_height", "filter_width"),
        ),
    },
    options={
        "stride": 2,
        "padding_d": 1,
        "padding_h": 1,
        "padding_w": 1,
        "output_padding": 0,
        "dilation": 1,
        "groups": 1,
    },
    constants={"filter_depth": 3, "filter_height": 3, "filter_width": 3},
    reduces=("group_in", "filter_depth", "filter_height", "filter_width"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/72",
            "Transposed convolution, 3D, strided, padded and grouped",
            official={
                "current": Official(
                    {"batch": 8, "group_in": 8, "group_out": 8, "depth": 12, "height": 24, "width": 48}
                ),
                "v0": Official(
                    {"batch": 16, "group_in": 8, "group_out": 16, "depth": 16, "height": 32, "width": 64},
                    "normal",
                ),
            },
            options={
                "filter_height": 5,
                "filter_width": 7,
                "padding_h": 2,
                "padding_w": 3,
                "output_padding": 1,
                "groups": 4,
            },
            output_share=7.9,
        ),
        # Its file passes the number of groups where the model takes an output padding that it never uses.
        Problem(
            "L1/73",
            "Transposed convolution, 3D, strided and padded",
            official={
                "current": Official(
                    {"batch": 4, "group_in": 32, "group_out": 32, "depth": 32, "height": 64, "width": 128}
                )
            },
            output_share=7.8,
        ),
        Problem(
            "L1/77",
            "Transposed convolution, 3D, strided, padded and dilated",
            official={
                "current": Official(
                    {"batch": 16, "group_in": 32, "group_out": 64, "depth": 16, "height": 32, "width": 32}
                ),
                "v0": Official(
                    {"batch": 16, "group_in": 32, "group_out": 64, "depth": 16, "height": 32, "width": 32},
                    "normal",
                ),
            },
            options={"dilation": 2},
            output_share=17,
        ),
    ],
)
