"""Softmax and log-softmax over the last axis, for rows of any length."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 4096


@triton.jit
def _row_max_and_sum(row_ptr, n_cols, BLOCK: tl.constexpr):
    """A row's maximum, and its sum of exponentials shifted by that maximum, in one pass."""
    row_max = float("-inf")
    row_sum = 0.0
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(row_ptr + cols, mask=cols < n_cols, other=float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x, axis=0))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max), axis=0)
        row_max = new_max
    return row_max, row_sum


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, x_row_stride, y_row_stride, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_row_ptr = x_ptr + row * x_row_stride
    y_row_ptr = y_ptr + row * y_row_stride
    row_max, row_sum = _row_max_and_sum(x_row_ptr, n_cols, BLOCK)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        x = tl.load(x_row_ptr + cols, mask=mask).to(tl.float32)
        tl.store(y_row_ptr + cols, tl.exp(x - row_max) / row_sum, mask=mask)


@triton.jit
def _log_softmax_kernel(x_ptr, y_ptr, x_row_stride, y_row_stride, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_row_stride
    y_ptr += row * y_row_stride
    row_max, row_sum = _row_max_and_sum(x_ptr, n_cols, BLOCK)
    log_sum = tl.log(row_sum)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        # The maximum goes first: added to a large one, log_sum would lose its low bits.
        shifted = tl.load(x_ptr + cols, mask=mask).to(tl.float32) - row_max
        tl.store(y_ptr + cols, shifted - log_sum, mask=mask)


def softmax(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    _softmax_kernel[(n_rows,)](x, y, x.stride(0), y.stride(0), n_cols, BLOCK=BLOCK_COLS, num_warps=8)
    return y


def log_softmax(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    _log_softmax_kernel[(n_rows,)](x, y, x.stride(0), y.stride(0), n_cols, BLOCK=BLOCK_COLS, num_warps=8)
    return y


def softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=1)


def log_softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.log_softmax(x, dim=1)


DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS)}
TENSORS = {"x": Tensor(("rows", "cols"))}
OFFICIAL = {
    "current": Official({"rows": 4096, "cols": 393216}),
    "v0": Official({"rows": 16, "cols": 16384}, "normal"),
}
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

SOFTMAX = Substrate(
    name="softmax",
    launcher="softmax",
    reference="softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=SUPPORTS,
    problems=[Problem("L1/23", "Softmax", OFFICIAL)],
    excludes=["minus-infinity"],
)

LOG_SOFTMAX = Substrate(
    name="log_softmax",
    launcher="log_softmax",
    reference="log_softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=SUPPORTS,
    problems=[Problem("L1/24", "Log-softmax", OFFICIAL)],
    excludes=["minus-infinity"],
)
