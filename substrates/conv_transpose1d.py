"""Transposed 1D convolution, in which each output gathers the inputs that reach it."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_POSITIONS = 128
BLOCK_CHANNELS = 16


@triton.jit
def _conv_transpose1d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    in_channels,
    length,
    out_channels,
    out_length,
    filter_length,
    stride,
    padding,
    dilation,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    positions = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    sample = tl.program_id(2)
    filter_mask = filters[None, :] < out_channels
    x_ptr += sample * in_channels * length

    # Where Triton sees no contiguous axis it runs threads along the first, so that one follows the input.
    y = tl.zeros((BLOCK_P, BLOCK_F), dtype=tl.float32)
    for tap in range(filter_length):
        # Through this tap, input i reaches output i * stride - padding + tap * dilation.
        spread = positions + padding - tap * dilation
        sources = spread // stride
        reached = (spread >= 0) & (spread % stride == 0) & (sources < length)
        for start in range(0, in_channels, BLOCK_C):
            channels = start + tl.arange(0, BLOCK_C)
            channel_mask = channels < in_channels
            weight_ptrs = (
                weight_ptr + (tap * in_channels + channels[:, None]) * out_channels + filters[None, :]
            )
            weights = tl.load(weight_ptrs, mask=filter_mask & channel_mask[:, None], other=0.0)
            x_ptrs = x_ptr + channels[None, :] * length + sources[:, None]
            x = tl.load(x_ptrs, mask=channel_mask[None, :] & reached[:, None], other=0.0)
            y += tl.dot(x, weights, input_precision="ieee")

    y_ptrs = y_ptr + (sample * out_channels + filters[None, :]) * out_length + positions[:, None]
    tl.store(y_ptrs, y, mask=filter_mask & (positions[:, None] < out_length))


def conv_transpose1d(
    x: torch.Tensor, weight: torch.Tensor, *, stride: int = 1, padding: int = 0, dilation: int = 1
) -> torch.Tensor:
    x = x.contiguous()
    batch, in_channels, length = x.shape
    _, out_channels, filter_length = weight.shape
    # One dense matrix for each position in the filter, so that its loads coalesce.
    weight = weight.permute(2, 0, 1).contiguous()
    out_length = (length - 1) * stride - 2 * padding + dilation * (filter_length - 1) + 1
    y = torch.empty((batch, out_channels, out_length), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_length, BLOCK_POSITIONS), triton.cdiv(out_channels, BLOCK_FILTERS), batch)
    _conv_transpose1d_kernel[grid](
        x,
        weight,
        y,
        in_channels,
        length,
        out_channels,
        out_length,
        filter_length,
        stride,
        padding,
        dilation,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_POSITIONS,
        BLOCK_C=BLOCK_CHANNELS,
        num_warps=8,
        num_stages=1,
    )
    return y


def conv_transpose1d_reference(
    x: torch.Tensor, weight: torch.Tensor, *, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    return F.conv_transpose1d(x, weight, stride=stride, padding=padding, dilation=dilation)


CONV_TRANSPOSE1D = Substrate(
    name="conv_transpose1d",
    launcher="conv_transpose1d",
    reference="conv_transpose1d_reference",
    dims={
        "batch": Dim(independent=True),
        "in_channels": Dim(tile=BLOCK_CHANNELS),
        "out_channels": Dim(tile=BLOCK_FILTERS),
        "length": Dim(tile=BLOCK_POSITIONS),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "length")),
        # PyTorch takes the fan-in from a weight's second axis, which here counts outputs.
        "weight": Tensor(
            ("in_channels", "out_channels", "filter_length"),
            initialiser="fan-in",
            fan_in=("out_channels", "filter_length"),
        ),
    },
    options={"stride": 1, "padding": 0, "dilation": 1},
    constants={"filter_length": 3},
    reduces=("in_channels", "filter_length"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/64",
            "Transposed convolution, 1D",
            official={
                "current": Official({"batch": 64, "in_channels": 128, "out_channels": 128, "length": 65536}),
                "v0": Official({"batch": 16, "in_channels": 64, "out_channels": 3, "length": 128}, "normal"),
            },
        ),
        Problem(
            "L1/74",
            "Transposed convolution, 1D, dilated",
            official={
                "current": Official({"batch": 32, "in_channels": 32, "out_channels": 64, "length": 131072}),
                "v0": Official({"batch": 16, "in_channels": 3, "out_channels": 64, "length": 256}, "normal"),
            },
            options={"filter_length": 5, "dilation": 3},
        ),
        Problem(
            "L1/79",
            "Transposed convolution, 1D, strided, padded and dilated",
            official={
                "current": Official({"batch": 16, "in_channels": 32, "out_channels": 64, "length": 131072}),
                "v0": Official({"batch": 16, "in_channels": 32, "out_channels": 64, "length": 128}, "normal"),
            },
            options={"stride": 2, "padding": 1, "dilation": 2},
            output_share=4,
        ),
    ],
)
