"""Pointwise 2D convolution: one matrix mixes the channels of every pixel."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_PIXELS = 128
BLOCK_CHANNELS = 16


@triton.jit
def _pointwise_conv_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    weight_filter_stride,
    weight_channel_stride,
    in_channels,
    out_channels,
    n_pixels,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    # Neighbouring programs take the same pixels, and so find them in the cache.
    filter_tiles = tl.cdiv(out_channels, BLOCK_F)
    filters = (tl.program_id(0) % filter_tiles) * BLOCK_F + tl.arange(0, BLOCK_F)
    pixels = (tl.program_id(0) // filter_tiles) * BLOCK_P + tl.arange(0, BLOCK_P)
    image = tl.program_id(1).to(tl.int64)
    channels = tl.arange(0, BLOCK_C)
    filter_mask = filters[:, None] < out_channels
    pixel_mask = pixels[None, :] < n_pixels
    x_ptrs = x_ptr + (image * in_channels + channels[:, None]) * n_pixels + pixels[None, :]
    weight_ptrs = (
        weight_ptr + filters[:, None] * weight_filter_stride + channels[None, :] * weight_channel_stride
    )

    y = tl.zeros((BLOCK_F, BLOCK_P), dtype=tl.float32)
    for step in range(tl.cdiv(in_channels, BLOCK_C)):
        channel_mask = channels < in_channels - step * BLOCK_C
        weights = tl.load(weight_ptrs, mask=filter_mask & channel_mask[None, :], other=0.0)
        x = tl.load(x_ptrs, mask=channel_mask[:, None] & pixel_mask, other=0.0)
        y = tl.dot(weights, x, y, input_precision="ieee")
        weight_ptrs += BLOCK_C * weight_channel_stride
        x_ptrs += BLOCK_C * n_pixels

    y_ptrs = y_ptr + (image * out_channels + filters[:, None]) * n_pixels + pixels[None, :]
    tl.store(y_ptrs, y.to(y_ptr.dtype.element_ty), mask=filter_mask & pixel_mask)


def pointwise_conv(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_images, in_channels, height, width = x.shape
    out_channels = weight.shape[0]
    n_pixels = height * width
    y = torch.empty((n_images, out_channels, height, width), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_channels, BLOCK_FILTERS) * triton.cdiv(n_pixels, BLOCK_PIXELS), n_images)
    _pointwise_conv_kernel[grid](
        x,
        weight,
        y,
        weight.stride(0),
        weight.stride(1),
        in_channels,
        out_channels,
        n_pixels,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y


def pointwise_conv_reference(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return F.conv2d(x, weight)


POINTWISE_CONV = Substrate(
    name="pointwise_conv",
    launcher="pointwise_conv",
    reference="pointwise_conv_reference",
    dims={
        "batch": Dim(independent=True),
        "in_channels": Dim(tile=BLOCK_CHANNELS),
        "out_channels": Dim(tile=BLOCK_FILTERS),
        # Tiles run over the flattened image, so these are nominal: two of each make one real tile.
        "height": Dim(tile=4),
        "width": Dim(tile=8),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "height", "width")),
        "weight": Tensor(
            ("out_channels", "in_channels", "1", "1"), initialiser="fan-in", fan_in=("in_channels",)
        ),
    },
    reduces=("in_channels",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/87",
            "Pointwise convolution",
            official={
                "current": Official(
                    {"batch": 16, "in_channels": 64, "out_channels": 128, "height": 1024, "width": 1024}
                ),
                "v0": Official(
                    {"batch": 16, "in_channels": 3, "out_channels": 64, "height": 256, "width": 256}, "normal"
                ),
            },
        ),
    ],
)
