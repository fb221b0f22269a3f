"""Division of each row by its mean absolute value."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_COLS = 1024


@triton.autotune(
    configs=[
        triton.Config({"BLOCK": BLOCK_COLS}, num_warps=4),
        triton.Config({"BLOCK": 2 * BLOCK_COLS}, num_warps=8),
    ],
    key=["n_cols"],
)
@triton.jit
def _l1_norm_kernel(x_ptr, y_ptr, x_row_stride, x_col_stride, y_row_stride, n_cols, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    x_ptr += row * x_row_stride
    y_ptr += row * y_row_stride
    sums = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols * x_col_stride, mask=cols < n_cols, other=0.0).to(tl.float32)
        sums += tl.abs(x)
    mean = tl.sum(sums, axis=0) / n_cols
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        x = tl.load(x_ptr + cols * x_col_stride, mask=mask).to(tl.float32)
        tl.store(y_ptr + cols, x / mean, mask=mask)


def l1_norm(x: torch.Tensor) -> torch.Tensor:
    n_rows, n_cols = x.shape
    y = x.new_empty((n_rows, n_cols))
    _l1_norm_kernel[(n_rows,)](x, y, x.stride(0), x.stride(1), y.stride(0), n_cols)
    return y


def l1_norm_reference(x: torch.Tensor) -> torch.Tensor:
    return x / x.abs().mean(dim=1, keepdim=True)


L1_NORM = Substrate(
    name="l1_norm",
    launcher="l1_norm",
    reference="l1_norm_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"x": Tensor(("rows", "cols"))},
    reduces=("cols",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    tuner_configs=2,
    # In v0 it divided by the sum.
    problems=[Problem("L1/38", "L1 norm", {"current": Official({"rows": 32768, "cols": 65535})})],
)
