"""Sum, mean, maximum and argmax over the middle axis of a (batch, rows, cols) tensor.

A program walks down a strip of columns, so that its loads are contiguous.
"""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 128


@triton.jit
def _program_strip(BLOCK_C: tl.constexpr):
    """The batch entry and the columns that this program reduces."""
    return tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)


@triton.jit
def _load_tile(x_ptr, batch, rows, cols, n_rows, n_cols, other):
    matrix_ptr = x_ptr + batch * n_rows * n_cols
    mask = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
    return tl.load(matrix_ptr + rows[:, None] * n_cols + cols[None, :], mask=mask, other=other).to(tl.float32)


@triton.jit
def _column_sums(x_ptr, batch, cols, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    sums = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    for start in range(0, n_rows, BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)
        sums += _load_tile(x_ptr, batch, rows, cols, n_rows, n_cols, other=0.0)
    return tl.sum(sums, axis=0)


@triton.jit
def _sum_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    batch, cols = _program_strip(BLOCK_C)
    sums = _column_sums(x_ptr, batch, cols, n_rows, n_cols, BLOCK_R, BLOCK_C)
    tl.store(y_ptr + batch * n_cols + cols, sums, mask=cols < n_cols)


@triton.jit
def _mean_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    batch, cols = _program_strip(BLOCK_C)
    means = _column_sums(x_ptr, batch, cols, n_rows, n_cols, BLOCK_R, BLOCK_C) / n_rows
    tl.store(y_ptr + batch * n_cols + cols, means, mask=cols < n_cols)


@triton.jit
def _max_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    batch, cols = _program_strip(BLOCK_C)
    best = tl.full((BLOCK_R, BLOCK_C), float("-inf"), dtype=tl.float32)
    for start in range(0, n_rows, BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)
        best = tl.maximum(best, _load_tile(x_ptr, batch, rows, cols, n_rows, n_cols, other=float("-inf")))
    tl.store(y_ptr + batch * n_cols + cols, tl.max(best, axis=0), mask=cols < n_cols)


@triton.jit
def _argmax_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    batch, cols = _program_strip(BLOCK_C)
    best = tl.full((BLOCK_R, BLOCK_C), float("-inf"), dtype=tl.float32)
    best_rows = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.int32)
    for start in range(0, n_rows, BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)
        x = _load_tile(x_ptr, batch, rows, cols, n_rows, n_cols, other=float("-inf"))
        # The first of tied rows wins: within a lane by the strict comparison, across lanes by the minimum.
        better = x > best
        best = tl.where(better, x, best)
        best_rows = tl.where(better, rows[:, None], best_rows)
    is_max = best == tl.max(best, axis=0)[None, :]
    first_rows = tl.min(tl.where(is_max, best_rows, n_rows), axis=0)
    tl.store(y_ptr + batch * n_cols + cols, first_rows, mask=cols < n_cols)


def _reduce(kernel: triton.JITFunction, x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    x = x.contiguous()
    n_batches, n_rows, n_cols = x.shape
    y = torch.empty((n_batches, n_cols), dtype=dtype, device=x.device)
    grid = (n_batches, triton.cdiv(n_cols, BLOCK_COLS))
    kernel[grid](x, y, n_rows, n_cols, BLOCK_R=BLOCK_ROWS, BLOCK_C=BLOCK_COLS)
    return y


def sum_reduction(x: torch.Tensor) -> torch.Tensor:
    return _reduce(_sum_kernel, x, x.dtype).unsqueeze(1)


def mean_reduction(x: torch.Tensor) -> torch.Tensor:
    return _reduce(_mean_kernel, x, x.dtype)


def max_reduction(x: torch.Tensor) -> torch.Tensor:
    return _reduce(_max_kernel, x, x.dtype)


def argmax(x: torch.Tensor) -> torch.Tensor:
    return _reduce(_argmax_kernel, x, torch.int64)


def sum_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.sum(dim=1, keepdim=True)


def mean_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.mean(dim=1)


def max_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.max(dim=1).values


def argmax_reference(x: torch.Tensor) -> torch.Tensor:
    return x.argmax(dim=1)


DIMS = {
    "batch": Dim(independent=True),
    "rows": Dim(tile=BLOCK_ROWS),
    "cols": Dim(tile=BLOCK_COLS, independent=True),
}
TENSORS = {"x": Tensor(("batch", "rows", "cols"))}
OFFICIAL = {
    "current": Official({"batch": 128, "rows": 4096, "cols": 4095}),
    "v0": Official({"batch": 16, "rows": 256, "cols": 256}, "normal"),
}
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

SUM_REDUCTION = Substrate(
    name="sum_reduction",
    launcher="sum_reduction",
    reference="sum_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows",),
    supports=SUPPORTS,
    problems=[Problem("L1/47", "Sum over an axis", OFFICIAL)],
)

MEAN_REDUCTION = Substrate(
    name="mean_reduction",
    launcher="mean_reduction",
    reference="mean_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows",),
    supports=SUPPORTS,
    problems=[Problem("L1/48", "Mean over an axis", OFFICIAL)],
)

MAX_REDUCTION = Substrate(
    name="max_reduction",
    launcher="max_reduction",
    reference="max_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/49", "Maximum over an axis", OFFICIAL)],
)

ARGMAX = Substrate(
    name="argmax",
    launcher="argmax",
    reference="argmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    defines_ties=True,
    supports=SUPPORTS,
    problems=[Problem("L1/51", "Argmax over an axis", OFFICIAL)],
)
