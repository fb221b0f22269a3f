"""Tanh, SELU and hard sigmoid, on a matrix with any strides."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 1024


@triton.heuristics({"EVEN_COLS": lambda args: args["n_cols"] % args["BLOCK"] == 0})
@triton.jit
def _pointwise_kernel(
    x_ptr,
    y_ptr,
    row_stride,
    col_stride,
    n_cols,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    EVEN_COLS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x_ptrs = x_ptr + row * row_stride + cols * col_stride
    y_ptrs = y_ptr + row * n_cols + cols
    if EVEN_COLS:
        tl.store(y_ptrs, FUNCTION(tl.load(x_ptrs).to(tl.float32)))
    else:
        in_row = cols < n_cols
        tl.store(y_ptrs, FUNCTION(tl.load(x_ptrs, in_row).to(tl.float32)), in_row)


@triton.jit
def _expm1_of_negative(x):
    # Near zero, exp(x) - 1 would keep few digits.
    series = x + x * x * (0.5 + x / 6.0)
    return tl.where(x > -0.04, series, tl.exp(x) - 1.0)


@triton.jit
def _tanh(x):
    shortfall = _expm1_of_negative(-2.0 * tl.abs(x))
    magnitude = -shortfall / (2.0 + shortfall)
    return tl.where(x < 0.0, -magnitude, magnitude)


@triton.jit
def _selu(x):
    scale = 1.0507009873554805
    alpha = 1.6732632423543772
    return scale * tl.where(x > 0.0, x, alpha * _expm1_of_negative(x))


@triton.jit
def _hard_sigmoid(x):
    return tl.clamp(x + 3.0, 0.0, 6.0) / 6.0


def _apply(function: triton.JITFunction, x: torch.Tensor) -> torch.Tensor:
    n_rows, n_cols = x.shape
    y = torch.empty((n_rows, n_cols), dtype=x.dtype, device=x.device)
    grid = (n_rows, triton.cdiv(n_cols, BLOCK_COLS))
    _pointwise_kernel[grid](x, y, x.stride(0), x.stride(1), n_cols, FUNCTION=function, BLOCK=BLOCK_COLS)
    return y


def tanh(x: torch.Tensor) -> torch.Tensor:
    return _apply(_tanh, x)


def selu(x: torch.Tensor) -> torch.Tensor:
    return _apply(_selu, x)


def hard_sigmoid(x: torch.Tensor) -> torch.Tensor:
    return _apply(_hard_sigmoid, x)


def tanh_reference(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


def selu_reference(x: torch.Tensor) -> torch.Tensor:
    return F.selu(x)


def hard_sigmoid_reference(x: torch.Tensor) -> torch.Tensor:
    return F.hardsigmoid(x)


DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS, independent=True)}
TENSORS = {"x": Tensor(("rows", "cols"))}
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")
OFFICIAL = {
    "current": Official({"rows": 4096, "cols": 393216}),
    "v0": Official({"rows": 16, "cols": 16384}, "normal"),
}

TANH = Substrate(
    name="tanh",
    launcher="tanh",
    reference="tanh_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/22", "Tanh", OFFICIAL)],
)

SELU = Substrate(
    name="selu",
    launcher="selu",
    reference="selu_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/27", "SELU", OFFICIAL)],
)

HARD_SIGMOID = Substrate(
    name="hard_sigmoid",
    launcher="hard_sigmoid",
    reference="hard_sigmoid_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/28", "Hard sigmoid", OFFICIAL)],
)
