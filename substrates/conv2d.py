"""2D convolution of NCHW tensors as an implicit matrix product.

The filters form an (out channels, taps) matrix. The (taps, output pixels) matrix of patches that it
multiplies is gathered from the input a tile at a time, and never stored.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_PIXELS = 64
BLOCK_TAPS = 32


@triton.jit
def _conv2d_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    in_channels,
    height,
    width,
    out_channels,
    out_height,
    out_width,
    stride,
    padding,
    FILTER_H: tl.constexpr,
    FILTER_W: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    image = tl.program_id(0).to(tl.int64)
    pixels = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(2) * BLOCK_F + tl.arange(0, BLOCK_F)
    n_pixels = out_height * out_width
    n_taps = in_channels * FILTER_H * FILTER_W
    filter_mask = filters < out_channels
    x_ptr += image * in_channels * height * width
    y_ptr += image * out_channels * n_pixels
    top = (pixels // out_width) * stride - padding
    left = (pixels % out_width) * stride - padding

    y = tl.zeros((BLOCK_F, BLOCK_P), dtype=tl.float32)
    for start in range(0, n_taps, BLOCK_T):
        taps = start + tl.arange(0, BLOCK_T)
        tap_mask = taps < n_taps
        weight_ptrs = weight_ptr + filters[:, None] * n_taps + taps[None, :]
        weights = tl.load(weight_ptrs, mask=filter_mask[:, None] & tap_mask[None, :], other=0.0)

        channels = taps // (FILTER_H * FILTER_W)
        rows = top[None, :] + (taps // FILTER_W % FILTER_H)[:, None]
        cols = left[None, :] + (taps % FILTER_W)[:, None]
        in_image = (rows >= 0) & (rows < height) & (cols >= 0) & (cols < width)
        patch_offsets = (channels[:, None] * height + rows) * width + cols
        patches = tl.load(x_ptr + patch_offsets, mask=tap_mask[:, None] & in_image, other=0.0)
        y += tl.dot(weights, patches, input_precision="ieee")

    if bias_ptr is not None:
        y += tl.load(bias_ptr + filters, mask=filter_mask).to(tl.float32)[:, None]
    mask = filter_mask[:, None] & (pixels[None, :] < n_pixels)
    tl.store(y_ptr + filters[:, None] * n_pixels + pixels[None, :], y, mask=mask)


def conv2d(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, *, stride: int, padding: int
) -> torch.Tensor:
    x = x.contiguous()
    weight = weight.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    n_images, in_channels, height, width = x.shape
    out_channels, _, filter_height, filter_width = weight.shape
    out_height = (height + 2 * padding - filter_height) // stride + 1
    out_width = (width + 2 * padding - filter_width) // stride + 1
    y = torch.empty((n_images, out_channels, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (
        n_images,
        triton.cdiv(out_height * out_width, BLOCK_PIXELS),
        triton.cdiv(out_channels, BLOCK_FILTERS),
    )
    _conv2d_kernel[grid](
        x,
        weight,
        bias,
        y,
        in_channels,
        height,
        width,
        out_channels,
        out_height,
        out_width,
        stride,
        padding,
        FILTER_H=filter_height,
        FILTER_W=filter_width,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_T=BLOCK_TAPS,
    )
    return y


def conv2d_no_bias(x: torch.Tensor, weight: torch.Tensor, *, stride: int, padding: int) -> torch.Tensor:
    return conv2d(x, weight, None, stride=stride, padding=padding)


def conv2d_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, stride: int, padding: int
) -> torch.Tensor:
    return F.conv2d(x, weight, bias, stride, padding)


def conv2d_no_bias_reference(
    x: torch.Tensor, weight: torch.Tensor, *, stride: int, padding: int
) -> torch.Tensor:
    return F.conv2d(x, weight, None, stride, padding)


TAPS = ("in_channels", "filter_height", "filter_width")
BATCH_AND_CHANNELS = {
    "batch": Dim(independent=True),
    "in_channels": Dim(),
    "out_channels": Dim(tile=BLOCK_FILTERS),
}
INPUT_AND_WEIGHT = {
    "x": Tensor(("batch", "in_channels", "height", "width")),
    "weight": Tensor(
        ("out_channels", "in_channels", "filter_height", "filter_width"), initialiser="fan-in", fan_in=TAPS
    ),
}
OPTIONS = {"stride": 1, "padding": 1}
FILTER = {"filter_height": 3, "filter_width": 3}
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

CONV2D = Substrate(
    name="conv2d",
    launcher="conv2d",
    reference="conv2d_reference",
    # Tiles run over the flattened output, so these are nominal: two of each pass one real tile at stride 4.
    dims={**BATCH_AND_CHANNELS, "height": Dim(tile=20), "width": Dim(tile=24)},
    tensors={**INPUT_AND_WEIGHT, "bias": Tensor(("out_channels",), initialiser="fan-in", fan_in=TAPS)},
    options=OPTIONS,
    constants=FILTER,
    reduces=TAPS,
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/50",
            "Convolution, 2D, strided and padded",
            official={
                "current": Official(
                    {"batch": 256, "in_channels": 3, "out_channels": 96, "height": 224, "width": 224}
                )
            },
            options={"filter_height": 11, "filter_width": 11, "stride": 4, "padding": 2},
            minimum={"height": 7, "width": 7},
        )
    ],
)

CONV2D_NO_BIAS = Substrate(
    name="conv2d_no_bias",
    launcher="conv2d_no_bias",
    reference="conv2d_no_bias_reference",
    dims={**BATCH_AND_CHANNELS, "height": Dim(tile=8), "width": Dim(tile=10)},
    tensors=INPUT_AND_WEIGHT,
    options=OPTIONS,
    constants=FILTER,
    reduces=TAPS,
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/62",
            "Convolution, 2D, with an oblong filter",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 32, "out_channels": 64, "height": 512, "width": 512}
                )
            },
            options={"filter_height": 5, "filter_width": 9, "stride": 1, "padding": 0},
            minimum={"height": 5, "width": 9},
        )
    ],
)
