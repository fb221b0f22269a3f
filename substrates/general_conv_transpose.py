"""Grouped 3D transposed convolution with a bias, whose every size is a run-time value.

The output falls into cells of one stride each way. Voxels at the same place in their cells, their phase, are
reached by the same taps, so a program takes one phase and skips every other tap.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_FILTERS = 32
BLOCK_CELLS = 128
BLOCK_CHANNELS = 16  # kernelmut: skip


@triton.jit
def _unravel(indices, depth, height, width):
    lines = indices // width
    layers = lines // height
    return layers // depth, layers % depth, lines % height, indices % width


@triton.jit
def _add_tap(y, x_ptrs, x_mask, weight_ptrs, filter_mask, group_in, group_out, volume, BLOCK_C: tl.constexpr):
    for start in range(0, group_in, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < group_in
        weight_mask = channel_mask[:, None] & filter_mask
        weights = tl.load(weight_ptrs + channels[:, None] * group_out, weight_mask, 0.0)
        x = tl.load(x_ptrs + channels[None, :] * volume, x_mask & channel_mask[None, :], 0.0)
        y = tl.dot(x, weights, y, input_precision="ieee")
    return y


@triton.jit
def _general_conv_transpose_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    batch,
    group_in,
    group_out,
    depth,
    height,
    width,
    filter_depth,
    filter_height,
    filter_width,
    out_depth,
    out_height,
    out_width,
    cells_d,
    cells_h,
    cells_w,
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
    BLOCK_C: tl.constexpr,
):
    # The phases of a tile run together, because their stores share cache lines.
    tile, phase_d, phase_h, phase_w = _unravel(tl.program_id(0), stride_d, stride_h, stride_w)
    filter_tiles = tl.cdiv(group_out, BLOCK_F)
    filters = (tile % filter_tiles) * BLOCK_F + tl.arange(0, BLOCK_F)[None, :]
    # Triton 3.6 spreads a gather's lanes along the first axis, so that axis holds the cells.
    cells = (tile // filter_tiles) * BLOCK_V + tl.arange(0, BLOCK_V)[:, None]
    group = tl.program_id(1)
    samples, cell_layers, cell_rows, cell_cols = _unravel(cells, cells_d, cells_h, cells_w)
    sample_groups = samples.to(tl.int64) * tl.num_programs(1) + group
    filter_mask = filters < group_out
    cell_mask = samples < batch
    volume = depth * height * width
    x_ptr += sample_groups * group_in * volume

    y = tl.zeros((BLOCK_V, BLOCK_F), dtype=tl.float32)
    for i in range(filter_depth):
        shift_d = phase_d + padding_d - i * dilation_d
        if shift_d % stride_d == 0:
            layers = cell_layers + shift_d // stride_d
            for j in range(filter_height):
                shift_h = phase_h + padding_h - j * dilation_h
                if shift_h % stride_h == 0:
                    rows = cell_rows + shift_h // stride_h
                    line_mask = cell_mask & (layers >= 0) & (layers < depth) & (rows >= 0) & (rows < height)
                    for k in range(filter_width):
                        shift_w = phase_w + padding_w - k * dilation_w
                        if shift_w % stride_w == 0:
                            cols = cell_cols + shift_w // stride_w
                            matrix = ((group * filter_depth + i) * filter_height + j) * filter_width + k
                            y = _add_tap(
                                y,
                                x_ptr + ((layers * height + rows) * width + cols),
                                line_mask & (cols >= 0) & (cols < width),
                                weight_ptr + matrix * group_in * group_out + filters,
                                filter_mask,
                                group_in,
                                group_out,
                                volume,
                                BLOCK_C,
                            )

    y += tl.load(bias_ptr + group * group_out + filters, filter_mask)
    out_layers = cell_layers * stride_d + phase_d
    out_rows = cell_rows * stride_h + phase_h
    out_cols = cell_cols * stride_w + phase_w
    y_mask = cell_mask & (out_layers < out_depth) & (out_rows < out_height) & (out_cols < out_width)
    out_volume = out_depth * out_height * out_width
    y_ptr += sample_groups * group_out * out_volume + (out_layers * out_height + out_rows) * out_width
    tl.store(y_ptr + out_cols + filters * out_volume, y, filter_mask & y_mask)


def _out_size(size: int, filter_size: int, stride: int, padding: int, dilation: int, extra: int) -> int:
    return (size - 1) * stride - 2 * padding + dilation * (filter_size - 1) + extra + 1


def general_conv_transpose(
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
    output_padding_d: int,
    output_padding_h: int,
    output_padding_w: int,
    groups: int,
) -> torch.Tensor:
    batch, in_channels, *sizes = x.shape
    _, group_out, *filter_sizes = weight.shape
    group_in = in_channels // groups
    strides = (stride_d, stride_h, stride_w)
    paddings = (padding_d, padding_h, padding_w)
    dilations = (dilation_d, dilation_h, dilation_w)
    extras = (output_padding_d, output_padding_h, output_padding_w)
    out_sizes = list(map(_out_size, sizes, filter_sizes, strides, paddings, dilations, extras))
    cells = list(map(triton.cdiv, out_sizes, strides))
    # One dense (channels, filters) matrix for each group and tap, so that it loads in whole lines.
    matrices = weight.view(groups, group_in, group_out, -1).movedim(3, 1).contiguous()
    y = x.new_empty((batch, groups * group_out, *out_sizes))
    tiles = triton.cdiv(batch * math.prod(cells), BLOCK_CELLS) * triton.cdiv(group_out, BLOCK_FILTERS)
    _general_conv_transpose_kernel[(tiles * math.prod(strides), groups)](
        x,
        matrices,
        bias,
        y,
        batch,
        group_in,
        group_out,
        *sizes,
        *filter_sizes,
        *out_sizes,
        *cells,
        *strides,
        *paddings,
        *dilations,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_V=BLOCK_CELLS,
        BLOCK_C=BLOCK_CHANNELS,
        num_stages=1,
    )
    return y


def general_conv_transpose_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, groups: int, **by_axis: int
) -> torch.Tensor:
    stride, padding, output_padding, dilation = (
        [by_axis[f"{name}_{axis}"] for axis in "dhw"]
        for name in ("stride", "padding", "output_padding", "dilation")
    )
    return F.conv_transpose3d(x, weight, bias, stride, padding, output_padding, groups, dilation)


FAN_IN = ("group_out", "filter_depth", "filter_height", "filter_width")

GENERAL_CONV_TRANSPOSE = Substrate(
    name="general_conv_transpose",
    launcher="general_conv_transpose",
    reference="general_conv_transpose_reference",
    dims={
        "batch": Dim(independent=True),
        "width": Dim(),
        "height": Dim(),
        "depth": Dim(),
        "group_in": Dim(tile=BLOCK_CHANNELS),
        "group_out": Dim(tile=BLOCK_FILTERS),
    },
    tensors={
        "x": Tensor(("batch", "groups*group_in", "depth", "height", "width")),
        "weight": Tensor(
            ("groups*group_in", "group_out", "filter_depth", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=FAN_IN,
        ),
        "bias": Tensor(("groups*group_out",), initialiser="fan-in", fan_in=FAN_IN),
    },
    # Neither the output's height nor its width is a whole number of cells.
    options={
        "stride_d": 1,
        "stride_h": 2,
        "stride_w": 3,
        "padding_d": 2,
        "padding_h": 3,
        "padding_w": 3,
        "dilation_d": 3,
        "dilation_h": 3,
        "dilation_w": 2,
        "output_padding_d": 1,
        "output_padding_h": 0,
        "output_padding_w": 1,
        "groups": 2,
    },
    constants={"filter_depth": 2, "filter_height": 3, "filter_width": 4},
    reduces=("group_in", "filter_depth", "filter_height", "filter_width"),
    excludes=["views"],
)
