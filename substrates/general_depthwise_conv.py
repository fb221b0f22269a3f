"""Depthwise 2D convolution with a bias, whose every size is a run-time value.

Tiles run over the whole flattened output, so that small images still fill them. Offsets are 32 bits wide.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_OUTPUTS = 512


@triton.jit
def _general_depthwise_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    n_outputs,
    n_channels,
    height,
    width,
    filter_height,
    filter_width,
    out_height,
    out_width,
    stride_h,
    stride_w,
    padding_h,
    padding_w,
    dilation_h,
    dilation_w,
    BLOCK: tl.constexpr,
):
    outputs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    output_mask = outputs < n_outputs
    lines = outputs // out_width
    planes = lines // out_height
    channels = planes % n_channels
    top = (lines % out_height) * stride_h - padding_h
    left = (outputs % out_width) * stride_w - padding_w

    y = tl.zeros((BLOCK,), dtype=tl.float32)
    for i in range(filter_height):
        rows = top + i * dilation_h
        row_mask = output_mask & (rows >= 0) & (rows < height)
        row_ptrs = x_ptr + (planes * height + rows) * width
        weight_ptrs = weight_ptr + (channels * filter_height + i) * filter_width
        for j in range(filter_width):
            cols = left + j * dilation_w
            x = tl.load(row_ptrs + cols, mask=row_mask & (cols >= 0) & (cols < width), other=0.0)
            y += x * tl.load(weight_ptrs + j)
    tl.store(y_ptr + outputs, y + tl.load(bias_ptr + channels), mask=output_mask)


def _out_size(size: int, filter_size: int, stride: int, padding: int, dilation: int) -> int:
    return (size + 2 * padding - dilation * (filter_size - 1) - 1) // stride + 1


def general_depthwise_conv(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor,
    *,
    stride_h: int,
    stride_w: int,
    padding_h: int,
    padding_w: int,
    dilation_h: int,
    dilation_w: int,
) -> torch.Tensor:
    batch, channels, height, width = x.shape
    _, _, filter_height, filter_width = weight.shape
    out_height = _out_size(height, filter_height, stride_h, padding_h, dilation_h)
    out_width = _out_size(width, filter_width, stride_w, padding_w, dilation_w)
    y = x.new_empty((batch, channels, out_height, out_width))
    _general_depthwise_kernel[(triton.cdiv(y.numel(), BLOCK_OUTPUTS),)](
        x,
        weight,
        bias,
        y,
        y.numel(),
        channels,
        height,
        width,
        filter_height,
        filter_width,
        out_height,
        out_width,
        stride_h,
        stride_w,
        padding_h,
        padding_w,
        dilation_h,
        dilation_w,
        BLOCK=BLOCK_OUTPUTS,
        num_warps=4,
    )
    return y


def general_depthwise_conv_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, **by_axis: int
) -> torch.Tensor:
    stride, padding, dilation = (
        [by_axis[f"{name}_{axis}"] for axis in "hw"] for name in ("stride", "padding", "dilation")
    )
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups=x.shape[1])


TAPS = ("filter_height", "filter_width")

GENERAL_DEPTHWISE_CONV = Substrate(
    name="general_depthwise_conv",
    launcher="general_depthwise_conv",
    reference="general_depthwise_conv_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(),
        # Tiles run over the flattened output, so these are nominal: ragged sizes fill over two real tiles.
        "height": Dim(tile=8, minimum=3),
        "width": Dim(tile=12, minimum=3),
    },
    tensors={
        "x": Tensor(("batch", "channels", "height", "width")),
        "weight": Tensor(
            ("channels", "1", "filter_height", "filter_width"), initialiser="fan-in", fan_in=TAPS
        ),
        "bias": Tensor(("channels",), initialiser="fan-in", fan_in=TAPS),
    },
    options={"stride_h": 2, "stride_w": 3, "padding_h": 3, "padding_w": 2, "dilation_h": 3, "dilation_w": 2},
    constants={"filter_height": 3, "filter_width": 4},
    reduces=TAPS,
    excludes=["views"],
)
