"""2D convolution with a padding and a dilation for each axis."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_PIXELS = 128
BLOCK_CHANNELS = 16


@triton.jit
def _conv2d_dilated_kernel(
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
    dilation_h,
    dilation_w,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    pixels = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    image = tl.program_id(2)
    filter_mask = filters[:, None] < out_channels
    top = pixels // out_width - padding_h
    left = pixels % out_width - padding_w

    y = tl.zeros((BLOCK_F, BLOCK_P), dtype=tl.float32)
    for start in range(0, in_channels, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < in_channels
        plane_ptrs = x_ptr + (image * in_channels + channels[:, None]) * height * width
        weight_ptrs = weight_ptr + channels[None, :] * out_channels + filters[:, None]
        for tap in range(filter_height * filter_width):
            rows = top + (tap // filter_width) * dilation_h
            cols = left + (tap % filter_width) * dilation_w
            in_image = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
            x_ptrs = plane_ptrs + (rows * width + cols)[None, :]
            x = tl.load(x_ptrs, mask=channel_mask[:, None] & in_image[None, :], other=0.0)
            weights = tl.load(weight_ptrs, mask=filter_mask & channel_mask[None, :], other=0.0)
            y = tl.dot(weights, x, acc=y, input_precision="ieee")
            weight_ptrs += in_channels * out_channels

    y_ptrs = y_ptr + (image * out_channels + filters[:, None]) * n_pixels + pixels[None, :]
    tl.store(y_ptrs, y.to(y_ptr.dtype.element_ty), mask=filter_mask & (pixels[None, :] < n_pixels))


def _out_size(size: int, filter_size: int, padding: int = 0, dilation: int = 1) -> int:
    return size + 2 * padding - dilation * (filter_size - 1)


def conv2d_dilated(
    x: torch.Tensor, weight: torch.Tensor, *, padding_h: int, padding_w: int, dilation_h: int, dilation_w: int
) -> torch.Tensor:
    x = x.contiguous()
    n_images, in_channels, height, width = x.shape
    out_channels, _, filter_height, filter_width = weight.shape
    # One dense matrix for each position in the filter, so that its loads coalesce.
    weight = weight.permute(2, 3, 1, 0).contiguous()
    out_height = _out_size(height, filter_height, padding=padding_h, dilation=dilation_h)
    out_width = _out_size(width, filter_width, padding=padding_w, dilation=dilation_w)
    n_pixels = out_height * out_width
    y = x.new_empty((n_images, out_channels, out_height, out_width))
    grid = (triton.cdiv(n_pixels, BLOCK_PIXELS), triton.cdiv(out_channels, BLOCK_FILTERS), n_images)
    _conv2d_dilated_kernel[grid](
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
        dilation_h,
        dilation_w,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y


def conv2d_dilated_reference(
    x: torch.Tensor, weight: torch.Tensor, *, padding_h: int, padding_w: int, dilation_h: int, dilation_w: int
) -> torch.Tensor:
    return F.conv2d(x, weight, padding=(padding_h, padding_w), dilation=(dilation_h, dilation_w))


TAPS = ("in_channels", "filter_height", "filter_width")

CONV2D_DILATED = Substrate(
    name="conv2d_dilated",
    launcher="conv2d_dilated",
    reference="conv2d_dilated_reference",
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
    options={"padding_h": 2, "padding_w": 4, "dilation_h": 2, "dilation_w": 3},
    constants={"filter_height": 5, "filter_width": 9},
    reduces=TAPS,
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/80",
            "Convolution, 2D, padded and dilated",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 32, "out_channels": 64, "height": 512, "width": 512}
                )
            },
            minimum={"height": 5, "width": 17},
        ),
    ],
)
