"""A depthwise and then a pointwise 2D convolution in one kernel, which never stores the first's result."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_PIXELS = 128
BLOCK_CHANNELS = 16


@triton.jit
def _separable_conv_kernel(
    x_ptr,
    depthwise_ptr,
    pointwise_ptr,
    y_ptr,
    in_channels,
    height,
    width,
    out_channels,
    out_width,
    n_pixels,
    filter_size,
    padding,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    pixels = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    image = tl.program_id(2)
    n_taps = filter_size * filter_size
    filter_mask = filters[:, None] < out_channels
    top = pixels[None, :] // out_width - padding
    left = pixels[None, :] % out_width - padding

    y = tl.zeros((BLOCK_F, BLOCK_P), dtype=tl.float32)
    for start in range(0, in_channels, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < in_channels
        plane_ptrs = x_ptr + (image * in_channels + channels[:, None]) * height * width
        filtered = tl.zeros((BLOCK_C, BLOCK_P), dtype=tl.float32)
        for tap in range(n_taps):
            rows = top + tap // filter_size
            cols = left + tap % filter_size
            in_image = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
            x = tl.load(plane_ptrs + (rows * width + cols), mask=channel_mask[:, None] & in_image, other=0.0)
            weights = tl.load(depthwise_ptr + channels * n_taps + tap, mask=channel_mask, other=0.0)
            filtered += x.to(tl.float32) * weights.to(tl.float32)[:, None]
        mixing_ptrs = pointwise_ptr + filters[:, None] * in_channels + channels[None, :]
        mixing = tl.load(mixing_ptrs, mask=filter_mask & channel_mask[None, :], other=0.0)
        y += tl.dot(mixing.to(tl.float32), filtered, input_precision="ieee")

    y_ptrs = y_ptr + (image * out_channels + filters[:, None]) * n_pixels + pixels[None, :]
    tl.store(y_ptrs, y, mask=filter_mask & (pixels[None, :] < n_pixels))


def separable_conv(
    x: torch.Tensor, depthwise: torch.Tensor, pointwise: torch.Tensor, *, padding: int
) -> torch.Tensor:
    x = x.contiguous()
    depthwise = depthwise.contiguous()
    pointwise = pointwise.contiguous()
    n_images, in_channels, height, width = x.shape
    out_channels = pointwise.shape[0]
    filter_size = depthwise.shape[2]
    growth = 2 * padding - filter_size + 1
    out_height = height + growth
    out_width = width + growth
    n_pixels = out_height * out_width
    y = torch.empty((n_images, out_channels, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(n_pixels, BLOCK_PIXELS), triton.cdiv(out_channels, BLOCK_FILTERS), n_images)
    _separable_conv_kernel[grid](
        x,
        depthwise,
        pointwise,
        y,
        in_channels,
        height,
        width,
        out_channels,
        out_width,
        n_pixels,
        filter_size,
        padding,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y


def separable_conv_reference(
    x: torch.Tensor, depthwise: torch.Tensor, pointwise: torch.Tensor, *, padding: int
) -> torch.Tensor:
    return F.conv2d(F.conv2d(x, depthwise, padding=padding, groups=x.shape[1]), pointwise)


SEPARABLE_CONV = Substrate(
    name="separable_conv",
    launcher="separable_conv",
    reference="separable_conv_reference",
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
        "depthwise": Tensor(
            ("in_channels", "1", "filter_size", "filter_size"),
            initialiser="fan-in",
            fan_in=("filter_size", "filter_size"),
        ),
        "pointwise": Tensor(
            ("out_channels", "in_channels", "1", "1"), initialiser="fan-in", fan_in=("in_channels",)
        ),
    },
    options={"padding": 1},
    constants={"filter_size": 3},
    reduces=("in_channels", "filter_size", "filter_size"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/86",
            "Depthwise-separable convolution",
            official={
                "current": Official(
                    {"batch": 16, "in_channels": 64, "out_channels": 128, "height": 512, "width": 512}
                )
            },
        ),
    ],
)
