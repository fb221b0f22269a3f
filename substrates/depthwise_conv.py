"""Depthwise 2D convolution: each channel has a filter of its own, so there is no matrix product."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 64


@triton.jit
def _depthwise_conv_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    x_image_stride,
    x_channel_stride,
    x_row_stride,
    x_col_stride,
    channels,
    out_height,
    out_width,
    filter_height,
    filter_width,
    BLOCK_H: tl.constexpr,
    BLOCK_W: tl.constexpr,
):
    plane = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    cols = tl.program_id(2) * BLOCK_W + tl.arange(0, BLOCK_W)[None, :]
    mask = (rows < out_height) & (cols < out_width)
    channel = plane % channels
    x_ptr += (plane // channels) * x_image_stride + channel * x_channel_stride
    weight_ptr += channel * filter_height * filter_width

    y = tl.zeros((BLOCK_H, BLOCK_W), dtype=tl.float32)
    for i in range(filter_height):
        for j in range(filter_width):
            x = tl.load(x_ptr + (rows + i) * x_row_stride + (cols + j) * x_col_stride, mask=mask)
            weight = tl.load(weight_ptr + i * filter_width + j)
            y += x.to(tl.float32) * weight.to(tl.float32)
    tl.store(y_ptr + (plane * out_height + rows) * out_width + cols, y, mask=mask)


def depthwise_conv(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    weight = weight.contiguous()
    n_images, channels, height, width = x.shape
    filter_height, filter_width = weight.shape[2:]
    out_height = height - filter_height + 1
    out_width = width - filter_width + 1
    y = torch.empty((n_images, channels, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (n_images * channels, triton.cdiv(out_height, BLOCK_ROWS), triton.cdiv(out_width, BLOCK_COLS))
    _depthwise_conv_kernel[grid](
        x,
        weight,
        y,
        x.stride(0),
        x.stride(1),
        x.stride(2),
        x.stride(3),
        channels,
        out_height,
        out_width,
        filter_height,
        filter_width,
        BLOCK_H=BLOCK_ROWS,
        BLOCK_W=BLOCK_COLS,
    )
    return y


def depthwise_conv_reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv2d(x, weight, groups=x.shape[1])


TAPS = ("filter_height", "filter_width")

DEPTHWISE_CONV = Substrate(
    name="depthwise_conv",
    launcher="depthwise_conv",
    reference="depthwise_conv_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(),
        # Under a filter of three, the extra sizes end one output into a second tile.
        "height": Dim(tile=BLOCK_ROWS, extra_sizes=(BLOCK_ROWS + 3,)),
        "width": Dim(tile=BLOCK_COLS, extra_sizes=(BLOCK_COLS + 3,)),
    },
    tensors={
        "x": Tensor(("batch", "channels", "height", "width")),
        "weight": Tensor(
            ("channels", "1", "filter_height", "filter_width"), initialiser="fan-in", fan_in=TAPS
        ),
    },
    constants={"filter_height": 3, "filter_width": 3},
    reduces=TAPS,
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/82",
            "Depthwise convolution",
            official={
                "current": Official({"batch": 16, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 3, "height": 256, "width": 256}, "normal"),
            },
            minimum={"height": 3, "width": 3},
        ),
        Problem(
            "L1/83",
            "Depthwise convolution with a filter of one column",
            official={
                "current": Official({"batch": 64, "channels": 8, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 3, "height": 256, "width": 256}, "normal"),
            },
            options={"filter_width": 1},
            minimum={"height": 3},
        ),
        Problem(
            "L1/84",
            "Depthwise convolution of an oblong image",
            official={
                "current": Official({"batch": 64, "channels": 128, "height": 256, "width": 512}),
                "v0": Official({"batch": 16, "channels": 3, "height": 128, "width": 256}, "normal"),
            },
            minimum={"height": 3, "width": 3},
        ),
        Problem(
            "L1/85",
            "Depthwise convolution with an oblong image and filter",
            official={"current": Official({"batch": 32, "channels": 128, "height": 128, "width": 256})},
            options={"filter_width": 7},
            minimum={"height": 3, "width": 7},
        ),
    ],
)
