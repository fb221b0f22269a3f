"""Softmax, log-softmax and log-sum-exp over the last axis, for rows that may be short or masked with -inf.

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
# A running maximum starts here. From -inf, a masked element would give exp(-inf + inf).
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _program_rows(BLOCK_R: tl.constexpr):
    return tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]


@triton.jit
def _peak_and_total(row_ptrs, row_mask, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    """Each row's maximum, and its sum of exponentials shifted by it. Lanes meet only after the loop."""
    peaks = tl.full((BLOCK_R, BLOCK_C), LOWEST, dtype=tl.float32)
    totals = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + tl.arange(0, BLOCK_C)[None, :]
        x = tl.load(row_ptrs + cols, mask=row_mask & (cols < n_cols), other=float("-inf"))
        new_peaks = tl.maximum(peaks, x)
        totals = totals * tl.exp(peaks - new_peaks) + tl.exp(x - new_peaks)
        peaks = new_peaks
    peak = tl.max(peaks, axis=1, keep_dims=True)
    return peak, tl.sum(totals * tl.exp(peaks - peak), axis=1, keep_dims=True)


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, n_rows, n_cols, masked_total, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows = _program_rows(BLOCK_R)
    row_mask = rows < n_rows
    x_ptrs = x_ptr + rows * n_cols
    y_ptrs = y_ptr + rows * n_cols
    peak, total = _peak_and_total(x_ptrs, row_mask, n_cols, BLOCK_R, BLOCK_C)
    total = tl.where(total == 0.0, masked_total, total)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + tl.arange(0, BLOCK_C)[None, :]
        mask = row_mask & (cols < n_cols)
        x = tl.load(x_ptrs + cols, mask=mask)
        tl.store(y_ptrs + cols, tl.exp(x - peak) / total, mask=mask)


@triton.jit
def _log_softmax_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows = _program_rows(BLOCK_R)
    row_mask = rows < n_rows
    starts = rows * n_cols
    peak, total = _peak_and_total(x_ptr + starts, row_mask, n_cols, BLOCK_R, BLOCK_C)
    log_total = tl.log(total)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + tl.arange(0, BLOCK_C)[None, :]
        mask = row_mask & (cols < n_cols)
        # The maximum goes first: added to a large one, log_total would lose its low bits.
        shifted = tl.load(x_ptr + starts + cols, mask) - peak
        tl.store(y_ptr + starts + cols, shifted - log_total, mask)


@triton.jit
def _logsumexp_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows = _program_rows(BLOCK_R)
    row_mask = rows < n_rows
    peak, total = _peak_and_total(x_ptr + rows * n_cols, row_mask, n_cols, BLOCK_R, BLOCK_C)
    tl.store(y_ptr + rows, peak + tl.log(total), mask=row_mask)


def _over_rows(kernel: triton.JITFunction, x: torch.Tensor, y: torch.Tensor, *scalars: float) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    block_rows, block_cols = (BLOCK_ROWS, BLOCK_SHORT) if n_cols < LEAST_LONG else (1, BLOCK_LONG)
    grid = (triton.cdiv(n_rows, block_rows),)
    kernel[grid](x, y, n_rows, n_cols, *scalars, BLOCK_R=block_rows, BLOCK_C=block_cols)
    return y


def row_softmax(x: torch.Tensor, *, safe: bool) -> torch.Tensor:
    """A row of nothing but -inf gives NaN or, if `safe`, zeros, as attention needs."""
    return _over_rows(_softmax_kernel, x, x.new_empty(x.shape), float(safe))


def row_log_softmax(x: torch.Tensor) -> torch.Tensor:
    return _over_rows(_log_softmax_kernel, x, x.new_empty(x.shape))


def row_logsumexp(x: torch.Tensor) -> torch.Tensor:
    return _over_rows(_logsumexp_kernel, x, x.new_empty(len(x)))


def row_softmax_reference(x: torch.Tensor, *, safe: bool) -> torch.Tensor:
    y = torch.softmax(x, dim=1)
    return y.masked_fill(x.isneginf().all(dim=1, keepdim=True), 0.0) if safe else y


def row_log_softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.log_softmax(x, dim=1)


def row_logsumexp_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.logsumexp(x, dim=1)


DIMS = {
    "rows": Dim(tile=BLOCK_ROWS, independent=True),
    "cols": Dim(tile=BLOCK_SHORT, extra_sizes=(LEAST_LONG, 2 * BLOCK_LONG + 5)),
}
TENSORS = {"x": Tensor(("rows", "cols"))}

ROW_SOFTMAX = Substrate(
    name="row_softmax",
    launcher="row_softmax",
    reference="row_softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"safe": False},
    reduces=("cols",),
    supports=("strides",),
)

ROW_LOG_SOFTMAX = Substrate(
    name="row_log_softmax",
    launcher="row_log_softmax",
    reference="row_log_softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=("strides",),
)

ROW_LOGSUMEXP = Substrate(
    name="row_logsumexp",
    launcher="row_logsumexp",
    reference="row_logsumexp_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=("strides",),
)
