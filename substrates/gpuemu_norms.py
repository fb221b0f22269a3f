"""The gpuemu corpus's RMS and L2 norms over the last axis. Neither has weights."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Problem, Substrate, Tensor

BLOCK_WIDTH = 256


@triton.jit
def _sum_of_squares(row_ptr, width, BLOCK: tl.constexpr):
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(row_ptr + at, mask=at < width, other=0.0).to(tl.float32)
        squares += x * x
    return tl.sum(squares, axis=0)


@triton.jit
def _divide_row(x_row_ptr, y_row_ptr, norm, width, BLOCK: tl.constexpr):
    for start in range(0, width, BLOCK):
        at = start + tl.arange(0, BLOCK)
        inside = at < width
        x = tl.load(x_row_ptr + at, mask=inside).to(tl.float32)
        tl.store(y_row_ptr + at, x / norm, mask=inside)


@triton.jit
def _rms_norm_kernel(x_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    row_start = tl.program_id(0) * width
    mean_square = _sum_of_squares(x_ptr + row_start, width, BLOCK) / width
    _divide_row(x_ptr + row_start, y_ptr + row_start, tl.sqrt(mean_square + eps), width, BLOCK)


@triton.jit
def _l2_norm_kernel(x_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    row_start = tl.program_id(0) * width
    squared_length = _sum_of_squares(x_ptr + row_start, width, BLOCK)
    _divide_row(x_ptr + row_start, y_ptr + row_start, tl.sqrt(squared_length + eps), width, BLOCK)


def _on_each_row(kernel, x: torch.Tensor, eps: float) -> torch.Tensor:
    x = x.contiguous()
    n_rows, width = x.shape
    y = torch.empty_like(x)
    kernel[(n_rows,)](x, y, width, eps, BLOCK=BLOCK_WIDTH)
    return y


def rms_norm(x: torch.Tensor, eps: float) -> torch.Tensor:
    return _on_each_row(_rms_norm_kernel, x, eps)


def l2_norm(x: torch.Tensor, eps: float) -> torch.Tensor:
    return _on_each_row(_l2_norm_kernel, x, eps)


def rms_norm_reference(x: torch.Tensor, eps: float) -> torch.Tensor:
    # Squares leave fp16's range. The oracle keeps this cast from narrowing its own fp64 run.
    wide = x.float()
    return (wide / torch.sqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def l2_norm_reference(x: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.float()
    return (wide / torch.sqrt(wide.square().sum(-1, keepdim=True) + eps)).to(x.dtype)


SCHEMA: dict[str, Any] = {
    "dims": {"rows": Dim(independent=True), "width": Dim(tile=BLOCK_WIDTH)},
    "tensors": {"x": Tensor(("rows", "width"))},
    "reduces": ("width",),
    "supports": ("float16", "bfloat16", "strides"),
}

RMS_NORM = Substrate(
    name="gpuemu_rms_norm",
    launcher="rms_norm",
    reference="rms_norm_reference",
    options={"eps": 1e-5},
    problems=[Problem("gpuemu/rms_norm", "RMS norm of a row")],
    **SCHEMA,
)

L2_NORM = Substrate(
    name="gpuemu_l2_norm",
    launcher="l2_norm",
    reference="l2_norm_reference",
    options={"eps": 1e-12},
    problems=[Problem("gpuemu/l2_norm", "L2 norm of a row")],
    **SCHEMA,
)
