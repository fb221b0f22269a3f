"""2D convolution without padding: one product over the channels for each position in the filter."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_PIXELS = 128
BLOCK_CHANNELS = 16


@triton.jit
def _conv2d_unpadded_kernel(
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
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    pixels = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    image = tl.program_id(2).to(tl.int64)
    pixel_mask = pixels[:, None] < n_pixels
    filter_mask = filters[None, :] < out_channels
    corners = (pixels // out_width) * width + pixels % out_width

    # Where Triton sees no contiguous axis it runs threads along the first, so that one follows the input.
    y = tl.zeros((BLOCK_P, BLOCK_F), dtype=tl.float32)
    for start in range(0, in_channels, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < in_channels
        x_ptrs = x_ptr + (image * in_channels + channels[None, :]) * height * width + corners[:, None]
        weight_ptrs = weight_ptr + channels[:, None] * out_channels + filters[None, :]
        for i in range(filter_height):
            for j in range(filter_width):
                weights = tl.load(weight_ptrs, filter_mask & channel_mask[:, None], 0.0)
                x = tl.load(x_ptrs + (i * width + j), channel_mask[None, :] & pixel_mask, 0.0)
                y += tl.dot(x, weights, input_precision="ieee")
                weight_ptrs += in_channels * out_channels

    y_ptr += image * out_channels * n_pixels
    tl.store(y_ptr + filters[None, :] * n_pixels + pixels[:, None], y, filter_mask & pixel_mask)


def conv2d_unpadded(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_images, in_channels, height, width = x.shape
    out_channels, _, filter_height, filter_width = weight.shape
    # One dense matrix for each position in the filter, so that its loads coalesce.
    weight = weight.permute(2, 3, 1, 0).contiguous()
    out_height = height - filter_height + 1
    out_width = width - filter_width + 1
    n_pixels = out_height * out_width
    y = torch.empty((n_images, out_channels, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(n_pixels, BLOCK_PIXELS), triton.cdiv(out_channels, BLOCK_FILTERS), n_images)
    _conv2d_unpadded_kernel[grid](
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
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y


def conv2d_unpadded_reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv2d(x, weight)


TAPS = ("in_channels", "filter_height", "filter_width")

CONV2D_UNPADDED = Substrate(
    name="conv2d_unpadded",
    launcher="conv2d_unpadded",
    reference="conv2d_unpadded_reference",
    dims={
        "batch": Dim(independent=True),
        "in_channels": Dim(tile=BLOCK_CHANNELS),
        "out_channels": Dim(tile=BLOCK_FILTERS),
        # Tiles run over the flattened output, so these are nominal.
        "height": Dim(tile=4),
        "width": Dim(tile=4),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "height", "width")),
        "weight": Tensor(
            ("out_channels", "in_channels", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=TAPS,
        ),
    },
    constants={"filter_height": 3, "filter_width": 3},
    reduces=TAPS,
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/55",
            "Convolution, 2D, of an oblong image",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 64, "out_channels": 128, "height": 512, "width": 1024}
                ),
                "v0": Official(
                    {"batch": 16, "in_channels": 3, "out_channels": 64, "height": 128, "width": 256}, "normal"
                ),
            },
            minimum={"height": 3, "width": 3},
        ),
        Problem(
            "L1/56",
            "Convolution, 2D, with an oblong image and filter",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 64, "out_channels": 128, "height": 512, "width": 256}
                )
            },
            options={"filter_height": 5, "filter_width": 7},
            minimum={"height": 5, "width": 7},
        ),
        Problem(
            "L1/63",
            "Convolution, 2D",
            official={
                "current": Official(
                    {"batch": 16, "in_channels": 16, "out_channels": 128, "height": 1024, "width": 1024}
                ),
                "v0": Official(
                    {"batch": 16, "in_channels": 3, "out_channels": 64, "height": 256, "width": 256}, "normal"
                ),
            },
            minimum={"height": 3, "width": 3},
            output_share=8,
        ),
    ],
)
