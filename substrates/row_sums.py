"""The sum, the mean and the Euclidean length of each row.

A long row has a program to itself, and short ones share one.
"""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_SHORT = 32
BLOCK_LONG = 2048
LEAST_LONG = 1024


@triton.jit
def _identity(x):
    return x


@triton.jit
def _square(x):
    return x * x


@triton.jit
def _row_totals(x_ptr, n_rows, n_cols, TERM: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's rows, and the sum of each one's terms."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    row_ptrs = x_ptr + rows[:, None] * n_cols
    sums = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + tl.arange(0, BLOCK_C)
        mask = (rows[:, None] < n_rows) & (cols[None, :] < n_cols)
        sums += TERM(tl.load(row_ptrs + cols[None, :], mask=mask, other=0.0))
    return rows, tl.sum(sums, axis=1)


@triton.jit
def _sum_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows, totals = _row_totals(x_ptr, n_rows, n_cols, _identity, BLOCK_R, BLOCK_C)
    tl.store(y_ptr + rows, totals, mask=rows < n_rows)


@triton.jit
def _mean_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows, totals = _row_totals(x_ptr, n_rows, n_cols, _identity, BLOCK_R, BLOCK_C)
    tl.store(y_ptr + rows, totals / n_cols, mask=rows < n_rows)


@triton.jit
def _length_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows, squares = _row_totals(x_ptr, n_rows, n_cols, _square, BLOCK_R, BLOCK_C)
    tl.store(y_ptr + rows, tl.sqrt(squares), mask=rows < n_rows)


def _reduce_rows(kernel: triton.JITFunction, x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = x.new_empty(n_rows)
    block_rows, block_cols = (BLOCK_ROWS, BLOCK_SHORT) if n_cols < LEAST_LONG else (1, BLOCK_LONG)
    grid = (triton.cdiv(n_rows, block_rows),)
    kernel[grid](x, y, n_rows, n_cols, BLOCK_R=block_rows, BLOCK_C=block_cols)
    return y


def row_sum(x: torch.Tensor) -> torch.Tensor:
    return _reduce_rows(_sum_kernel, x)


def row_mean(x: torch.Tensor) -> torch.Tensor:
    return _reduce_rows(_mean_kernel, x)


def row_length(x: torch.Tensor) -> torch.Tensor:
    return _reduce_rows(_length_kernel, x)


def row_sum_reference(x: torch.Tensor) -> torch.Tensor:
    return x.sum(dim=1)


def row_mean_reference(x: torch.Tensor) -> torch.Tensor:
    return x.mean(dim=1)


def row_length_reference(x: torch.Tensor) -> torch.Tensor:
    return x.square().sum(dim=1).sqrt()


DIMS = {
    "rows": Dim(tile=BLOCK_ROWS, independent=True),
    "cols": Dim(tile=BLOCK_SHORT, extra_sizes=(LEAST_LONG, 2 * BLOCK_LONG + 5)),
}
TENSORS = {"x": Tensor(("rows", "cols"))}

ROW_SUM = Substrate(
    name="row_sum",
    launcher="row_sum",
    reference="row_sum_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=("strides",),
)

ROW_MEAN = Substrate(
    name="row_mean",
    launcher="row_mean",
    reference="row_mean_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=("strides",),
)

ROW_LENGTH = Substrate(
    name="row_length",
    launcher="row_length",
    reference="row_length_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=("strides",),
)
