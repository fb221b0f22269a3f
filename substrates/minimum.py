"""Minimum and argmin over the middle axis of a (batch, rows, cols) tensor.

The minimum splits its rows among programs, which meet in an atomic, so that a tall and narrow input still
fills a GPU. An index cannot travel with that atomic, so argmin gives each strip of columns to one program.
"""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 64
TILES_PER_SPLIT = 2
MAX_SPLITS = 8


@triton.jit
def _min_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    batch = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    col_mask = cols < n_cols
    x_ptr += batch * n_rows * n_cols
    least = tl.full((BLOCK_R, BLOCK_C), float("inf"), dtype=tl.float32)
    for start in range(tl.program_id(2) * BLOCK_R, n_rows, tl.num_programs(2) * BLOCK_R):
        rows = start + tl.arange(0, BLOCK_R)
        mask = (rows[:, None] < n_rows) & col_mask[None, :]
        x = tl.load(x_ptr + rows[:, None] * n_cols + cols[None, :], mask=mask, other=float("inf"))
        least = tl.minimum(least, x.to(tl.float32))
    tl.atomic_min(y_ptr + batch * n_cols + cols, tl.min(least, axis=0), mask=col_mask, sem="relaxed")


@triton.jit
def _argmin_kernel(
    x_ptr,
    y_ptr,
    batch_stride,
    row_stride,
    col_stride,
    n_rows,
    n_cols,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    batch = tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, BLOCK_R)
    cols = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    col_mask = cols < n_cols
    x_ptrs = x_ptr + batch * batch_stride + rows[:, None] * row_stride + cols[None, :] * col_stride
    least = tl.full((BLOCK_C,), float("inf"), dtype=tl.float32)
    least_rows = tl.zeros((BLOCK_C,), dtype=tl.int32)
    for start in range(0, n_rows, BLOCK_R):
        mask = (rows[:, None] < n_rows - start) & col_mask[None, :]
        x = tl.load(x_ptrs, mask, float("inf")).to(tl.float32)
        # The first of tied rows wins: within a tile by the tie break, across tiles by the strict comparison.
        tile_least, tile_rows = tl.min(x, axis=0, return_indices=True, return_indices_tie_break_left=True)
        better = tile_least < least
        least = tl.where(better, tile_least, least)
        least_rows = tl.where(better, start + tile_rows, least_rows)
        x_ptrs += BLOCK_R * row_stride
    tl.store(y_ptr + batch * n_cols + cols, least_rows, col_mask)


def min_reduction(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_batches, n_rows, n_cols = x.shape
    # Half types have no atomic minimum.
    y = torch.full((n_batches, n_cols), float("inf"), dtype=torch.float32, device=x.device)
    n_splits = min(triton.cdiv(n_rows, TILES_PER_SPLIT * BLOCK_ROWS), MAX_SPLITS)
    grid = (n_batches, triton.cdiv(n_cols, BLOCK_COLS), n_splits)
    _min_kernel[grid](x, y, n_rows, n_cols, BLOCK_R=BLOCK_ROWS, BLOCK_C=BLOCK_COLS)
    return y.to(x.dtype)


def argmin(x: torch.Tensor) -> torch.Tensor:
    n_batches, n_rows, n_cols = x.shape
    y = torch.empty((n_batches, n_cols), dtype=torch.int64, device=x.device)
    grid = (n_batches, triton.cdiv(n_cols, BLOCK_COLS))
    _argmin_kernel[grid](
        x, y, x.stride(0), x.stride(1), x.stride(2), n_rows, n_cols, BLOCK_R=BLOCK_ROWS, BLOCK_C=BLOCK_COLS
    )
    return y


def min_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.min(dim=1).values


def argmin_reference(x: torch.Tensor) -> torch.Tensor:
    return x.argmin(dim=1)


DIMS = {
    "batch": Dim(independent=True),
    "rows": Dim(tile=BLOCK_ROWS),
    "cols": Dim(tile=BLOCK_COLS, independent=True),
}
TENSORS = {"x": Tensor(("batch", "rows", "cols"))}
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")
OFFICIAL = {
    "current": Official({"batch": 128, "rows": 4096, "cols": 4095}),
    "v0": Official({"batch": 16, "rows": 256, "cols": 256}, "normal"),
}

ARGMIN = Substrate(
    name="argmin",
    launcher="argmin",
    reference="argmin_reference",
    dims=DIMS,
    tensors=TENSORS,
    defines_ties=True,
    supports=SUPPORTS,
    problems=[Problem("L1/52", "Argmin over an axis", OFFICIAL)],
)

MIN_REDUCTION = Substrate(
    name="min_reduction",
    launcher="min_reduction",
    reference="min_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/53", "Minimum over an axis", OFFICIAL)],
)
