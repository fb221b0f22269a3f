"""Inclusive prefix sums along the last axis."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 1024


@triton.jit
def _cumsum_kernel(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * n_cols
    carry = 0.0
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        # Lanes past the end need no value: they reach only later lanes, and a carry that is never used.
        x = tl.load(x_ptr + row_start + cols, mask=mask).to(tl.float32)
        tl.store(y_ptr + row_start + cols, carry + tl.cumsum(x, axis=0), mask=mask)
        carry += tl.sum(x, axis=0)


def cumsum(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    _cumsum_kernel[(n_rows,)](x, y, n_cols, BLOCK=BLOCK_COLS)
    return y


def cumsum_reference(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(dim=1)


CUMSUM = Substrate(
    name="cumsum",
    launcher="cumsum",
    reference="cumsum_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"x": Tensor(("rows", "cols"))},
    reduces=("cols",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/89",
            "Cumulative sum",
            official={
                "current": Official({"rows": 32768, "cols": 32768}),
                "v0": Official({"rows": 128, "cols": 4000}, "normal"),
            },
        )
    ],
)
