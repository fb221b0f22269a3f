"""Transposed 2D convolution with strides and groups, in which each input scatters to its outputs.

At a stride above one, most taps of a gather would fall between the inputs. Here a product gives what each
input pixel adds through each tap, and atomics add that up where the footprints of pixels overlap.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_TAPS = 32
BLOCK_PIXELS = 64
BLOCK_CHANNELS = 16


@triton.jit
def _scatter2d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    groups,
    group_in,
    group_out,
    width,
    n_pixels,
    out_height,
    out_width,
    filter_height,
    filter_width,
    n_taps,
    stride_h,
    stride_w,
    padding_h,
    padding_w,
    dilation_h,
    dilation_w,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    taps = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    pixels = tl.program_id(1) * BLOCK_P + tl.arange(0, BLOCK_P)
    image_group = tl.program_id(2)
    tap_mask = taps[:, None] < n_taps
    pixel_mask = pixels[None, :] < n_pixels
    x_ptr += image_group * group_in * n_pixels
    weight_ptr += (image_group % groups) * group_in * n_taps

    terms = tl.zeros((BLOCK_T, BLOCK_P), dtype=tl.float32)
    for start in range(0, group_in, BLOCK_C):
        channels = start + tl.arange(0, BLOCK_C)
        channel_mask = channels < group_in
        weight_ptrs = weight_ptr + channels[None, :] * n_taps + taps[:, None]
        weights = tl.load(weight_ptrs, mask=tap_mask & channel_mask[None, :], other=0.0)
        x_ptrs = x_ptr + channels[:, None] * n_pixels + pixels[None, :]
        x = tl.load(x_ptrs, mask=channel_mask[:, None] & pixel_mask, other=0.0)
        terms += tl.dot(weights, x, input_precision="ieee")

    lines = taps[:, None] // filter_width
    planes = image_group * group_out + lines // filter_height
    rows = (pixels[None, :] // width) * stride_h - padding_h + (lines % filter_height) * dilation_h
    cols = (pixels[None, :] % width) * stride_w - padding_w + (taps[:, None] % filter_width) * dilation_w
    in_output = (rows >= 0) & (rows < out_height) & (cols >= 0) & (cols < out_width)
    y_ptrs = y_ptr + (planes * out_height + rows) * out_width + cols
    tl.atomic_add(y_ptrs, terms, mask=tap_mask & pixel_mask & in_output, sem="relaxed")


def _out_size(size: int, filter_size: int, stride: int, padding: int, dilation: int) -> int:
    return (size - 1) * stride - 2 * padding + dilation * (filter_size - 1) + 1


def conv_transpose2d_strided(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    stride_h: int,
    stride_w: int,
    padding_h: int,
    padding_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
) -> torch.Tensor:
    x = x.contiguous()
    weight = weight.contiguous()
    n_images, in_channels, height, width = x.shape
    _, group_out, filter_height, filter_width = weight.shape
    out_height = _out_size(height, filter_height, stride_h, padding_h, dilation_h)
    out_width = _out_size(width, filter_width, stride_w, padding_w, dilation_w)
    n_pixels = height * width
    n_taps = group_out * filter_height * filter_width
    y = torch.zeros(
        (n_images, groups * group_out, out_height, out_width), dtype=torch.float32, device=x.device
    )
    grid = (triton.cdiv(n_taps, BLOCK_TAPS), triton.cdiv(n_pixels, BLOCK_PIXELS), n_images * groups)
    _scatter2d_kernel[grid](
        x,
        weight,
        y,
        groups,
        in_channels // groups,
        group_out,
        width,
        n_pixels,
        out_height,
        out_width,
        filter_height,
        filter_width,
        n_taps,
        stride_h,
        stride_w,
        padding_h,
        padding_w,
        dilation_h,
        dilation_w,
        BLOCK_T=BLOCK_TAPS,
        BLOCK_P=BLOCK_PIXELS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y.to(x.dtype)


def conv_transpose2d_strided_reference(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    stride_h: int,
    stride_w: int,
    padding_h: int,
    padding_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
) -> torch.Tensor:
    return F.conv_transpose2d(
        x,
        weight,
        stride=(stride_h, stride_w),
        padding=(padding_h, padding_w),
        dilation=(dilation_h, dilation_w),
        groups=groups,
    )


CONV_TRANSPOSE2D_STRIDED = Substrate(
    name="conv_transpose2d_strided",
    launcher="conv_transpose2d_strided",
    reference="conv_transpose2d_strided_reference",
    dims={
        "batch": Dim(independent=True),
        # The channels of one group.
        "group_out": Dim(),
        "group_in": Dim(tile=BLOCK_CHANNELS),
        # Tiles run over the flattened input, so these are nominal.
        "height": Dim(tile=3),
        "width": Dim(tile=4),
    },
    tensors={
        "x": Tensor(("batch", "groups*group_in", "height", "width")),
        # PyTorch takes the fan-in from a weight's second axis, which here counts outputs.
        "weight": Tensor(
            ("groups*group_in", "group_out", "filter_height", "filter_width"),
            initialiser="fan-in",
            fan_in=("group_out", "filter_height", "filter_width"),
        ),
    },
    options={
        "stride_h": 1,
        "stride_w": 1,
        "padding_h": 0,
        "padding_w": 0,
        "dilation_h": 1,
        "dilation_w": 1,
        "groups": 1,
    },
    constants={"filter_height": 3, "filter_width": 3},
    reduces=("group_in", "filter_height", "filter_width"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/75",
            "Transposed convolution, 2D, strided, padded, dilated and grouped",
            official={
                "current": Official(
                    {"batch": 16, "group_in": 8, "group_out": 16, "height": 128, "width": 256}
                ),
                "v0": Official(
                    {"batch": 16, "group_in": 8, "group_out": 16, "height": 128, "width": 256}, "normal"
                ),
            },
            options={
                "filter_width": 5,
                "stride_h": 2,
                "stride_w": 3,
                "padding_h": 1,
                "padding_w": 2,
                "dilation_h": 2,
                "groups": 4,
            },
            output_share=12,
        ),
        Problem(
            "L1/81",
            "Transposed convolution, 2D, strided, padded and dilated",
            official={
                "current": Official(
                    {"batch": 16, "group_in": 32, "group_out": 64, "height": 64, "width": 128}
                ),
                "v0": Official(
                    {"batch": 16, "group_in": 32, "group_out": 64, "height": 64, "width": 128}, "normal"
                ),
            },
            options={
                "stride_h": 5,
                "stride_w": 5,
                "padding_h": 1,
                "padding_w": 1,
                "dilation_h": 2,
                "dilation_w": 2,
            },
            output_share=49,
        ),
    ],
)
