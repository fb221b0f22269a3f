"""The gpuemu corpus's matrix product: a sum of outer products, one for each step of the inner dimension."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Problem, Substrate, Tensor

BLOCK_SIDE = 32


@triton.jit
def _matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    m,
    k,
    n,
    a_row_stride,
    a_col_stride,
    b_row_stride,
    b_col_stride,
    SIDE: tl.constexpr,
):
    rows = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[:, None]
    cols = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(k):
        a_col = tl.load(a_ptr + rows * a_row_stride + step * a_col_stride, rows < m).to(tl.float32)
        b_row = tl.load(b_ptr + step * b_row_stride + cols * b_col_stride, cols < n).to(tl.float32)
        total += a_col * b_row
    tl.store(c_ptr + rows * n + cols, total, (rows < m) & (cols < n))


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    m, k = a.shape
    n = b.shape[1]
    c = a.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK_SIDE), triton.cdiv(n, BLOCK_SIDE))
    _matmul_kernel[grid](
        a, b, c, m, k, n, a.stride(0), a.stride(1), b.stride(0), b.stride(1), SIDE=BLOCK_SIDE
    )
    return c


def matmul_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


MATMUL = Substrate(
    name="gpuemu_matmul",
    launcher="matmul",
    reference="matmul_reference",
    dims={
        "m": Dim(tile=BLOCK_SIDE, independent=True),
        "k": Dim(),
        "n": Dim(tile=BLOCK_SIDE, independent=True),
    },
    tensors={"a": Tensor(("m", "k")), "b": Tensor(("k", "n"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[Problem("gpuemu/matmul", "Matmul by outer products")],
)
