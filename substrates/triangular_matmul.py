"""Products of two triangular matrices, which skip the tiles that hold only zeros."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 64
BLOCK_COLS = 32
BLOCK_INNER = 16


@triton.jit
def _triangular_matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    N,
    UPPER: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    first_row = tl.program_id(0) * BLOCK_M
    first_col = tl.program_id(1) * BLOCK_N
    # The only terms of an element that are not zero lie between its row and its column.
    if UPPER:
        inner_start = first_row
        inner_end = tl.minimum(first_col + BLOCK_N, N)
    else:
        inner_start = first_col
        inner_end = tl.minimum(first_row + BLOCK_M, N)
    if inner_start >= inner_end:
        return

    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    cols = first_col + tl.arange(0, BLOCK_N)[None, :]
    product = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(inner_start, inner_end, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * N + inner[None, :], mask=(rows < N) & (inner[None, :] < N), other=0.0)
        b = tl.load(b_ptr + inner[:, None] * N + cols, mask=(inner[:, None] < N) & (cols < N), other=0.0)
        product += tl.dot(a, b, input_precision="ieee")
    tl.store(c_ptr + rows * N + cols, product, mask=(rows < N) & (cols < N))


def triangular_matmul(a: torch.Tensor, b: torch.Tensor, *, upper: bool = True) -> torch.Tensor:
    n = len(a)
    c = torch.zeros_like(a)
    grid = (triton.cdiv(n, BLOCK_ROWS), triton.cdiv(n, BLOCK_COLS))
    _triangular_matmul_kernel[grid](
        a, b, c, n, UPPER=upper, BLOCK_M=BLOCK_ROWS, BLOCK_N=BLOCK_COLS, BLOCK_K=BLOCK_INNER
    )
    return c


def lower_triangular_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return triangular_matmul(a, b, upper=False)


def upper_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a @ b).triu()


def lower_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a @ b).tril()


DIMS = {"n": Dim(tile=BLOCK_COLS, extra_sizes=(2 * BLOCK_ROWS + 1,))}
OFFICIAL = {"current": Official({"n": 4096}), "v0": Official({"n": 4096}, "normal")}

UPPER_TRIANGULAR_MATMUL = Substrate(
    name="upper_triangular_matmul",
    launcher="triangular_matmul",
    reference="upper_reference",
    dims=DIMS,
    tensors={"a": Tensor(("n", "n"), structure="upper"), "b": Tensor(("n", "n"), structure="upper")},
    reduces=("n",),
    supports=("float16", "bfloat16"),
    problems=[Problem("L1/14", "Matmul of upper triangular matrices", official=OFFICIAL)],
    excludes=["views"],
)

LOWER_TRIANGULAR_MATMUL = Substrate(
    name="lower_triangular_matmul",
    launcher="lower_triangular_matmul",
    reference="lower_reference",
    dims=DIMS,
    tensors={"a": Tensor(("n", "n"), structure="lower"), "b": Tensor(("n", "n"), structure="lower")},
    reduces=("n",),
    supports=("float16", "bfloat16"),
    problems=[Problem("L1/15", "Matmul of lower triangular matrices", official=OFFICIAL)],
    excludes=["views"],
)
