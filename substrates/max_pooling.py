"""Max pooling with dilated windows, in one and three dimensions."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_OUTPUTS = 512


@triton.jit
def _max_pool1d_kernel(
    x_ptr,
    y_ptr,
    channels,
    length,
    out_length,
    stride_xb,
    stride_xc,
    stride_xl,
    stride,
    padding,
    dilation,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    signal = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptr += (signal // channels) * stride_xb + (signal % channels) * stride_xc

    positions = outputs * stride - padding
    best = tl.full((BLOCK,), float("-inf"), dtype=tl.float32)
    for _ in range(WINDOW):
        x = tl.load(x_ptr + positions * stride_xl, (positions >= 0) & (positions < length), float("-inf"))
        best = tl.maximum(best, x.to(tl.float32))
        positions += dilation
    tl.store(y_ptr + signal * out_length + outputs, best, outputs < out_length)


@triton.jit
def _max_pool3d_kernel(
    x_ptr,
    y_ptr,
    depth,
    height,
    width,
    out_depth,
    out_height,
    out_width,
    stride,
    padding,
    dilation,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    volume = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptr += volume * depth * height * width
    front = (outputs // (out_height * out_width)) * stride - padding
    top = (outputs // out_width % out_height) * stride - padding
    left = (outputs % out_width) * stride - padding

    best = tl.full((BLOCK,), float("-inf"), dtype=tl.float32)
    for line in range(WINDOW * WINDOW):
        layers = front + (line // WINDOW) * dilation
        rows = top + (line % WINDOW) * dilation
        line_mask = (layers >= 0) & (layers < depth) & (rows >= 0) & (rows < height)
        line_ptrs = x_ptr + (layers * height + rows) * width
        for tap in tl.static_range(WINDOW):
            cols = left + tap * dilation
            x = tl.load(line_ptrs + cols, mask=line_mask & (cols >= 0) & (cols < width), other=float("-inf"))
            best = tl.maximum(best, x.to(tl.float32))
    n_outputs = out_depth * out_height * out_width
    tl.store(y_ptr + volume * n_outputs + outputs, best, mask=outputs < n_outputs)


def _pooled_size(size: int, kernel_size: int, stride: int, padding: int = 0, dilation: int = 1) -> int:
    return (size + 2 * padding - dilation * (kernel_size - 1) - 1) // stride + 1


def max_pool1d(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    batch, channels, length = x.shape
    out_length = _pooled_size(length, kernel_size, stride, padding=padding, dilation=dilation)
    y = x.new_empty((batch, channels, out_length))
    _max_pool1d_kernel[(batch * channels, triton.cdiv(out_length, BLOCK_OUTPUTS))](
        x,
        y,
        channels,
        length,
        out_length,
        x.stride(0),
        x.stride(1),
        x.stride(2),
        stride,
        padding,
        dilation,
        WINDOW=kernel_size,
        BLOCK=BLOCK_OUTPUTS,
    )
    return y


def max_pool3d(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    x = x.contiguous()
    batch, channels, *sizes = x.shape
    out_sizes = [
        _pooled_size(size, kernel_size, stride, padding=padding, dilation=dilation) for size in sizes
    ]
    y = x.new_empty((batch, channels, *out_sizes))
    _max_pool3d_kernel[(batch * channels, triton.cdiv(y.stride(1), BLOCK_OUTPUTS))](
        x, y, *sizes, *out_sizes, stride, padding, dilation, WINDOW=kernel_size, BLOCK=BLOCK_OUTPUTS
    )
    return y


def max_pool1d_reference(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    return F.max_pool1d(x, kernel_size, stride, padding, dilation)


def max_pool3d_reference(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    return F.max_pool3d(x, kernel_size, stride, padding, dilation)


SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

MAX_POOL1D = Substrate(
    name="max_pool1d",
    launcher="max_pool1d",
    reference="max_pool1d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        # The extra size leaves one output for a second tile.
        "length": Dim(tile=BLOCK_OUTPUTS, extra_sizes=(BLOCK_OUTPUTS + 14,)),
    },
    tensors={"x": Tensor(("batch", "channels", "length"))},
    options={"kernel_size": 8, "stride": 1, "padding": 4, "dilation": 3},
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/41",
            "Max pooling, 1D",
            official={"current": Official({"batch": 64, "channels": 192, "length": 65536})},
            minimum={"length": 14},
        )
    ],
)

SIZES_3D = {"batch": 16, "channels": 32}

MAX_POOL3D = Substrate(
    name="max_pool3d",
    launcher="max_pool3d",
    reference="max_pool3d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        # Tiles run over the flattened volume, so these are nominal: ragged sizes fill over two real tiles.
        "depth": Dim(tile=6),
        "height": Dim(tile=8),
        "width": Dim(tile=8),
    },
    tensors={"x": Tensor(("batch", "channels", "depth", "height", "width"))},
    options={"kernel_size": 3, "stride": 2, "padding": 1, "dilation": 3},
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/43",
            "Max pooling, 3D",
            official={
                "current": Official({**SIZES_3D, "depth": 128, "height": 128, "width": 128}),
                "v0": Official({**SIZES_3D, "depth": 64, "height": 64, "width": 64}, "normal"),
            },
            minimum={"depth": 5, "height": 5, "width": 5},
        )
    ],
)
