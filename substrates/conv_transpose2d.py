"""Transposed 2D convolution at a stride of one, in which each output gathers the inputs that reach it."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 32
BLOCK_PIXELS = 128
BLOCK_CHANNELS = 16


@triton.jit
def _conv_transpose2d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    in_channels,
    height,
    width,
    out_channels,
    out_width,
    n_pixels,
    filter_height,
    filter_width,
    padding_h,
    padding_w,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    pixels = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    image = tl.program_id(2)
    filter_mask = filters[:, None] < out_channels
    bottom = pixels // out_width + padding_h
    right = pixels % out_width + padding_w

    y = tl.zeros((BLOCK_F, BLOCK_P), dtype=tl.float32)
    for start in range(0, in_channels, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < in_channels
        plane_ptrs = x_ptr + (image * in_channels + channels[:, None]) * height * width
        weight_ptrs = weight_ptr + channels[None, :] * out_channels + filters[:, None]
        for i in range(filter_height):
            rows = bottom - i
            for j in range(filter_width):
                cols = right - j
                in_image = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
                x_ptrs = plane_ptrs + (rows * width + cols)[None, :]
                x = tl.load(x_ptrs, mask=channel_mask[:, None] & in_image[None, :], other=0.0)
                weights = tl.load(weight_ptrs, mask=filter_mask & channel_mask[None, :], other=0.0)
                y += tl.dot(weights, x, input_precision="ieee")
                weight_ptrs += in_channels * out_channels

    y_ptrs = y_ptr + (image * out_channels + filters[:, None]) * n_pixels + pixels[None, :]
    tl.store(y_ptrs, y, mask=filter_mask & (pixels[None, :] < n_pixels))


def conv_transpose2d(
    x: torch.Tensor, weight: torch.Tensor, *, padding_h: int = 0, padding_w: int = 0
) -> torch.Tensor:
    x = x.contiguous()
    n_images, in_channels, height, width = x.shape
    _, out_channels, filter_height, filter_width = weight.shape
    # One dense matrix for each position in the filter, so that its loads coalesce.
    weight = weight.permute(2, 3, 0, 1).contiguous()
    out_height = height + filter_height - 1 - 2 * padding_h
    out_width = width + filter_width - 1 - 2 * padding_w
    n_pixels = out_height * out_width
    y = torch.empty((n_images, out_channels, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(n_pixels, BLOCK_PIXELS), triton.cdiv(out_channels, BLOCK_FILTERS), n_images)
    _conv_transpose2d_kernel[grid](
        x,
        weight,
        y,
        in_channels,
        height,
        width,
        out_channels,
        out_width,
        n_pixels,
        filter_height,
        filter_width,
        padding_h,
        padding_w,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_stages=1,
    )
    return y


def conv_transpose2d_reference(
    x: torch.Tensor, weight: torch.Tensor, *, padding_h: int, padding_w: int
) -> torch.Tensor:
    return F.conv_transpose2d(x, weight, padding=(padding_h, padding_w))


CONV_TRANSPOSE2D = Substrate(
    name="conv_transpose2d",
    launcher="conv_transpose2d",
    reference="conv_transpose2d_reference",
    dims={
        "batch": Dim(independent=True),
        "in_channels": Dim(tile=BLOCK_CHANNELS),
        "out_channels": Dim(tile=BLOCK_FILTERS),
        # Tiles run over the flattened output, so these are nominal.
        "height": Dim(tile=3),
        "width": Dim(tile=4),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "height", "width")),
        # PyTorch takes the fan-in from a weight's second axis, which here counts outputs.
        "weight": Tensor(
            ("in_channels", "out_channels", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=("out_channels", "filter_height", "filter_width"),
        ),
    },
    options={"padding_h": 0, "padding_w": 0},
    constants={"filter_height": 3, "filter_width": 3},
    reduces=("in_channels", "filter_height", "filter_width"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/57",
            "Transposed convolution, 2D",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 64, "out_channels": 64, "height": 1024, "width": 1024}
                ),
                "v0": Official(
                    {"batch": 16, "in_channels": 32, "out_channels": 64, "height": 128, "width": 128},
                    "normal",
                ),
            },
        ),
        Problem(
            "L1/65",
            "Transposed convolution, 2D, with an oblong filter",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 64, "out_channels": 64, "height": 512, "width": 512}
                )
            },
            options={"filter_height": 3, "filter_width": 7},
        ),
        Problem(
            "L1/69",
            "Transposed convolution, 2D, with an oblong image and filter",
            official={
                "current": Official(
                    {"batch": 64, "in_channels": 64, "out_channels": 128, "height": 128, "width": 256}
                ),
                "v0": Official(
                    {"batch": 16, "in_channels": 32, "out_channels": 64, "height": 16, "width": 32}, "normal"
                ),
            },
            options={"filter_height": 3, "filter_width": 5},
        ),
        Problem(
            "L1/71",
            "Transposed convolution, 2D, of an oblong image",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 32, "out_channels": 32, "height": 512, "width": 1024}
                ),
                "v0": Official(
                    {"batch": 16, "in_channels": 32, "out_channels": 64, "height": 128, "width": 256},
                    "normal",
                ),
            },
        ),
        Problem(
            "L1/78",
            "Transposed convolution, 2D, padded",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 32, "out_channels": 32, "height": 512, "width": 1024}
                )
            },
            options={"filter_height": 3, "filter_width": 7, "padding_h": 1, "padding_w": 3},
        ),
    ],
)
