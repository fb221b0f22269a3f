"""Reverse, exclusive and masked running sums along the last axis."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 1024


@triton.jit
def _reverse_cumsum_kernel(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * n_cols
    carry = 0.0
    for tile in range(tl.cdiv(n_cols, BLOCK) - 1, -1, -1):
        cols = tile * BLOCK + tl.arange(0, BLOCK)
        mask = cols < n_cols
        x = tl.load(x_ptr + row_start + cols, mask=mask, other=0.0).to(tl.float32)
        tl.store(y_ptr + row_start + cols, tl.cumsum(x, axis=0, reverse=True) + carry, mask=mask)
        carry += tl.sum(x, axis=0)


@triton.jit
def _exclusive_cumsum_kernel(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * n_cols
    y_ptr += row * n_cols
    carry = 0.0
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        in_row = cols < n_cols
        # Each lane loads its left neighbour. Taking x back out of an inclusive sum would cancel.
        previous = tl.load(x_ptr + cols - 1, in_row & (cols > 0), 0.0).to(tl.float32)
        tl.store(y_ptr + cols, carry + tl.cumsum(previous, axis=0), in_row)
        carry += tl.sum(previous, axis=0)


@triton.jit
def _masked_cumsum_kernel(
    x_ptr,
    keep_ptr,
    y_ptr,
    x_row_stride,
    x_col_stride,
    keep_row_stride,
    keep_col_stride,
    n_cols,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    carry = 0.0
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        in_row = cols < n_cols
        x = tl.load(x_ptr + row * x_row_stride + cols * x_col_stride, mask=in_row).to(tl.float32)
        keep = tl.load(keep_ptr + row * keep_row_stride + cols * keep_col_stride, mask=in_row)
        kept = x * keep.to(tl.float32)
        tl.store(y_ptr + row * n_cols + cols, carry + tl.cumsum(kept, axis=0), mask=in_row)
        carry += tl.sum(kept, axis=0)


def _scan_rows(kernel: triton.JITFunction, x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    kernel[(n_rows,)](x, y, n_cols, BLOCK=BLOCK_COLS)
    return y


def reverse_cumsum(x: torch.Tensor) -> torch.Tensor:
    return _scan_rows(_reverse_cumsum_kernel, x)


def exclusive_cumsum(x: torch.Tensor) -> torch.Tensor:
    return _scan_rows(_exclusive_cumsum_kernel, x)


def masked_cumsum(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    n_rows, n_cols = x.shape
    y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    _masked_cumsum_kernel[(n_rows,)](
        x, mask, y, x.stride(0), x.stride(1), mask.stride(0), mask.stride(1), n_cols, BLOCK=BLOCK_COLS
    )
    return y


def reverse_cumsum_reference(x: torch.Tensor) -> torch.Tensor:
    return x.flip(1).cumsum(dim=1).flip(1)


def exclusive_cumsum_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.cat([x.new_zeros(len(x), 1), x[:, :-1].cumsum(dim=1)], dim=1)


def masked_cumsum_reference(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return (x * mask).cumsum(dim=1)


DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS)}
MATRIX = Tensor(("rows", "cols"))
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")
CURRENT = Official({"rows": 32768, "cols": 32768})
OFFICIAL = {"current": CURRENT, "v0": Official({"rows": 128, "cols": 4000}, "normal")}

REVERSE_CUMSUM = Substrate(
    name="reverse_cumsum",
    launcher="reverse_cumsum",
    reference="reverse_cumsum_reference",
    dims=DIMS,
    tensors={"x": MATRIX},
    reduces=("cols",),
    supports=SUPPORTS,
    problems=[Problem("L1/91", "Reverse cumulative sum", OFFICIAL)],
)

EXCLUSIVE_CUMSUM = Substrate(
    name="exclusive_cumsum",
    launcher="exclusive_cumsum",
    reference="exclusive_cumsum_reference",
    dims=DIMS,
    tensors={"x": MATRIX},
    reduces=("cols",),
    supports=SUPPORTS,
    # In v0 it dropped the last row, and not the last column.
    problems=[Problem("L1/92", "Exclusive cumulative sum", {"current": CURRENT})],
)

MASKED_CUMSUM = Substrate(
    name="masked_cumsum",
    launcher="masked_cumsum",
    reference="masked_cumsum_reference",
    dims=DIMS,
    tensors={"x": MATRIX, "mask": Tensor(("rows", "cols"), domain="mask")},
    reduces=("cols",),
    supports=SUPPORTS,
    problems=[Problem("L1/93", "Masked cumulative sum", OFFICIAL)],
)
