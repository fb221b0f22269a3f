"""1D convolution with a stride and a dilation, as a product of the filters and gathered windows."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FILTERS = 64
BLOCK_POSITIONS = 128
BLOCK_TAPS = 16


@triton.jit
def _conv1d_kernel(
    x_ptr,
    weight_ptr,
    y_ptr,
    x_batch_stride,
    x_channel_stride,
    x_position_stride,
    out_channels,
    out_length,
    n_taps,
    filter_length,
    stride,
    dilation,
    BLOCK_F: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    positions = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P)
    filters = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    sample = tl.program_id(2).to(tl.int64)
    position_mask = positions[None, :] < out_length
    filter_mask = filters[:, None] < out_channels
    window_ptrs = x_ptr + sample * x_batch_stride + positions[None, :] * stride * x_position_stride

    y = tl.zeros((BLOCK_F, BLOCK_P), dtype=tl.float32)
    for start in range(0, n_taps, BLOCK_T):
        taps = start + tl.arange(0, BLOCK_T)
        tap_mask = taps < n_taps
        weight_ptrs = weight_ptr + filters[:, None] * n_taps + taps[None, :]
        weights = tl.load(weight_ptrs, mask=filter_mask & tap_mask[None, :], other=0.0)
        channels = taps // filter_length
        shifts = (taps % filter_length) * dilation
        tap_offsets = channels * x_channel_stride + shifts * x_position_stride
        windows = tl.load(
            window_ptrs + tap_offsets[:, None], mask=tap_mask[:, None] & position_mask, other=0.0
        )
        y = tl.dot(weights, windows, y, input_precision="ieee")

    y_ptr += sample * out_channels * out_length
    tl.store(y_ptr + filters[:, None] * out_length + positions[None, :], y, mask=filter_mask & position_mask)


def conv1d(x: torch.Tensor, weight: torch.Tensor, *, stride: int = 1, dilation: int = 1) -> torch.Tensor:
    weight = weight.contiguous()
    batch, in_channels, length = x.shape
    out_channels, _, filter_length = weight.shape
    out_length = (length - dilation * (filter_length - 1) - 1) // stride + 1
    y = torch.empty((batch, out_channels, out_length), dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(out_length, BLOCK_POSITIONS), triton.cdiv(out_channels, BLOCK_FILTERS), batch)
    _conv1d_kernel[grid](
        x,
        weight,
        y,
        x.stride(0),
        x.stride(1),
        x.stride(2),
        out_channels,
        out_length,
        in_channels * filter_length,
        filter_length,
        stride,
        dilation,
        BLOCK_F=BLOCK_FILTERS,
        BLOCK_P=BLOCK_POSITIONS,
        BLOCK_T=BLOCK_TAPS,
        num_warps=8,
        num_stages=1,
    )
    return y


def conv1d_reference(x: torch.Tensor, weight: torch.Tensor, *, stride: int, dilation: int) -> torch.Tensor:
    return F.conv1d(x, weight, stride=stride, dilation=dilation)


TAPS = ("in_channels", "filter_length")

CONV1D = Substrate(
    name="conv1d",
    launcher="conv1d",
    reference="conv1d_reference",
    dims={
        "batch": Dim(independent=True),
        # Tiles run over channels and filter positions together, so this one is nominal.
        "in_channels": Dim(tile=BLOCK_TAPS // 2),
        "out_channels": Dim(tile=BLOCK_FILTERS),
        # Each extra size ends one output into a new tile, for one of the problems.
        "length": Dim(tile=BLOCK_POSITIONS, extra_sizes=(BLOCK_POSITIONS + 3, 3 * BLOCK_POSITIONS + 9)),
    },
    tensors={
        "x": Tensor(("batch", "in_channels", "length")),
        "weight": Tensor(("out_channels", "in_channels", "filter_length"), initialiser="fan-in", fan_in=TAPS),
    },
    options={"stride": 1, "dilation": 1},
    constants={"filter_length": 3},
    reduces=TAPS,
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/67",
            "Convolution, 1D",
            official={
                "current": Official({"batch": 32, "in_channels": 64, "out_channels": 128, "length": 131072}),
                "v0": Official({"batch": 16, "in_channels": 3, "out_channels": 64, "length": 512}, "normal"),
            },
            minimum={"length": 3},
        ),
        Problem(
            "L1/76",
            "Convolution, 1D, strided and dilated",
            official={
                "current": Official({"batch": 64, "in_channels": 64, "out_channels": 128, "length": 524280}),
                "v0": Official({"batch": 16, "in_channels": 3, "out_channels": 64, "length": 256}, "normal"),
            },
            options={"stride": 3, "dilation": 4},
            minimum={"length": 9},
        ),
    ],
)
