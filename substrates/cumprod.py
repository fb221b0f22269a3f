"""Running products along the last axis.

They are taken in fp64. In fp32, the product of a stretch of a row can overflow where no prefix does, and a
prefix that underflows never recovers.
"""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 8
BLOCK_COLS = 16


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _cumprod_kernel(x_ptr, y_ptr, n_rows, n_cols, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    lanes = tl.arange(0, BLOCK_C)[None, :]
    carry = tl.full((BLOCK_R, 1), 1.0, dtype=tl.float64)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + lanes
        mask = (rows < n_rows) & (cols < n_cols)
        offsets = rows * n_cols + cols
        # Lanes past the end need no value: they reach only later lanes, and a carry that is never used.
        x = tl.load(x_ptr + offsets, mask=mask).to(tl.float64)
        products = carry * tl.associative_scan(x, 1, _multiply)
        tl.store(y_ptr + offsets, products.to(tl.float32), mask=mask)
        carry = tl.sum(tl.where(lanes == BLOCK_C - 1, products, 0.0), axis=1, keep_dims=True)


def cumprod(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    grid = (triton.cdiv(n_rows, BLOCK_ROWS),)
    _cumprod_kernel[grid](x, y, n_rows, n_cols, BLOCK_R=BLOCK_ROWS, BLOCK_C=BLOCK_COLS)
    return y


def cumprod_reference(x: torch.Tensor) -> torch.Tensor:
    return x.cumprod(dim=1)


CUMPROD = Substrate(
    name="cumprod",
    launcher="cumprod",
    reference="cumprod_reference",
    # Short tiles keep probes short, and so most of their products within the range of fp32.
    dims={"rows": Dim(tile=BLOCK_ROWS, independent=True), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"x": Tensor(("rows", "cols"))},
    reduces=("cols",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/90",
            "Cumulative product",
            official={
                "current": Official({"rows": 32768, "cols": 32768}),
                "v0": Official({"rows": 128, "cols": 4000}, "normal"),
            },
        )
    ],
)
