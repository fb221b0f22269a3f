"""Max pooling in two dimensions, and average pooling in one."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_OUTPUTS = 512


@triton.jit
def _plane_and_outputs(n_outputs, BLOCK: tl.constexpr):
    """Which channel of which image this program pools, and which of its outputs."""
    tiles_per_plane = tl.cdiv(n_outputs, BLOCK)
    plane = tl.program_id(0) // tiles_per_plane
    tile = tl.program_id(0) % tiles_per_plane
    return plane.to(tl.int64), tile * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _max_pool2d_kernel(
    x_ptr,
    y_ptr,
    height,
    width,
    out_height,
    out_width,
    stride,
    padding,
    dilation,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
):
    n_outputs = out_height * out_width
    plane, outputs = _plane_and_outputs(n_outputs, BLOCK)
    x_ptr += plane * height * width
    top = (outputs // out_width) * stride - padding
    left = (outputs % out_width) * stride - padding

    best = tl.full((BLOCK,), float("-inf"), dtype=tl.float32)
    for i in range(WINDOW):
        rows = top + i * dilation
        row_mask = (rows >= 0) & (rows < height)
        for j in tl.static_range(WINDOW):
            cols = left + j * dilation
            mask = row_mask & (cols >= 0) & (cols < width)
            x = tl.load(x_ptr + rows * width + cols, mask=mask, other=float("-inf")).to(tl.float32)
            best = tl.maximum(best, x)
    tl.store(y_ptr + plane * n_outputs + outputs, best, mask=outputs < n_outputs)


@triton.jit
def _avg_pool1d_kernel(
    x_ptr, y_ptr, length, out_length, stride, padding, WINDOW: tl.constexpr, BLOCK: tl.constexpr
):
    plane, outputs = _plane_and_outputs(out_length, BLOCK)
    x_ptr += plane * length
    left = outputs * stride - padding

    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for i in tl.static_range(WINDOW):
        positions = left + i
        mask = (positions >= 0) & (positions < length)
        sums += tl.load(x_ptr + positions, mask=mask, other=0.0).to(tl.float32)
    # Padding counts towards the divisor, as it does by default in PyTorch.
    tl.store(y_ptr + plane * out_length + outputs, sums / WINDOW, mask=outputs < out_length)


def _pooled_size(size: int, span: int, stride: int, padding: int) -> int:
    return (size + 2 * padding - span) // stride + 1


def max_pool2d(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    x = x.contiguous()
    n_images, n_channels, height, width = x.shape
    span = dilation * (kernel_size - 1) + 1
    out_height = _pooled_size(height, span, stride, padding)
    out_width = _pooled_size(width, span, stride, padding)
    y = torch.empty((n_images, n_channels, out_height, out_width), dtype=x.dtype, device=x.device)
    grid = (n_images * n_channels * triton.cdiv(out_height * out_width, BLOCK_OUTPUTS),)
    _max_pool2d_kernel[grid](
        x,
        y,
        height,
        width,
        out_height,
        out_width,
        stride,
        padding,
        dilation,
        WINDOW=kernel_size,
        BLOCK=BLOCK_OUTPUTS,
    )
    return y


def avg_pool1d(x: torch.Tensor, *, kernel_size: int, stride: int, padding: int) -> torch.Tensor:
    x = x.contiguous()
    n_signals, n_channels, length = x.shape
    out_length = _pooled_size(length, kernel_size, stride, padding)
    y = torch.empty((n_signals, n_channels, out_length), dtype=x.dtype, device=x.device)
    grid = (n_signals * n_channels * triton.cdiv(out_length, BLOCK_OUTPUTS),)
    _avg_pool1d_kernel[grid](
        x, y, length, out_length, stride, padding, WINDOW=kernel_size, BLOCK=BLOCK_OUTPUTS
    )
    return y


def max_pool2d_reference(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    return F.max_pool2d(x, kernel_size, stride, padding, dilation)


def avg_pool1d_reference(x: torch.Tensor, *, kernel_size: int, stride: int, padding: int) -> torch.Tensor:
    return F.avg_pool1d(x, kernel_size, stride, padding)


SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

MAX_POOL2D = Substrate(
    name="max_pool2d",
    launcher="max_pool2d",
    reference="max_pool2d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        # Tiles run over the flattened plane, so these are nominal: two of each fill over two real tiles.
        "height": Dim(tile=16),
        "width": Dim(tile=16, extra_sizes=(BLOCK_OUTPUTS + 2,)),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    options={"kernel_size": 2, "stride": 2, "padding": 1, "dilation": 1},
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/42",
            "Max pooling, 2D",
            official={"current": Official({"batch": 32, "channels": 64, "height": 512, "width": 512})},
            options={"kernel_size": 4, "stride": 1, "padding": 1, "dilation": 1},
            minimum={"height": 2, "width": 2},
        )
    ],
)

AVG_POOL1D = Substrate(
    name="avg_pool1d",
    launcher="avg_pool1d",
    reference="avg_pool1d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        "length": Dim(tile=BLOCK_OUTPUTS),
    },
    tensors={"x": Tensor(("batch", "channels", "length"))},
    options={"kernel_size": 3, "stride": 1, "padding": 1},
    reduces=("kernel_size",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/44",
            "Average pooling, 1D",
            official={"current": Official({"batch": 64, "channels": 128, "length": 65536})},
            options={"kernel_size": 8, "stride": 1, "padding": 4},
        )
    ],
)
