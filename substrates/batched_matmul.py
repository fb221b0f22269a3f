"""A batch of matrix products, whose loads go unmasked when the inner dimension is whole tiles."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 64
BLOCK_COLS = 64
BLOCK_INNER = 16


@triton.heuristics({"EVEN_K": lambda args: args["K"] % args["BLOCK_K"] == 0})
@triton.jit
def _batched_matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    EVEN_K: tl.constexpr,
):
    batch = tl.program_id(2).to(tl.int64)
    a_ptr += batch * M * K
    b_ptr += batch * K * N
    c_ptr += batch * M * N
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inner = tl.arange(0, BLOCK_K)
    # Surplus rows and columns wrap round, so that only the inner dimension can need a mask.
    a_ptrs = a_ptr + (rows % M)[:, None] * K + inner[None, :]
    b_ptrs = b_ptr + inner[:, None] * N + (cols % N)[None, :]

    product = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        if EVEN_K:
            a = tl.load(a_ptrs)
            b = tl.load(b_ptrs)
        else:
            a = tl.load(a_ptrs, mask=inner[None, :] < K - start, other=0.0)
            b = tl.load(b_ptrs, mask=inner[:, None] < K - start, other=0.0)
        product += tl.dot(a, b, input_precision="ieee")
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * N
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], product, mask=mask)


def batched_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a = a.contiguous()
    b = b.contiguous()
    batch, m, k = a.shape
    n = b.shape[2]
    c = torch.empty((batch, m, n), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(m, BLOCK_ROWS), triton.cdiv(n, BLOCK_COLS), batch)
    _batched_matmul_kernel[grid](
        a, b, c, m, n, k, BLOCK_M=BLOCK_ROWS, BLOCK_N=BLOCK_COLS, BLOCK_K=BLOCK_INNER
    )
    return c


def batched_matmul_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.bmm(a, b)


BATCHED_MATMUL = Substrate(
    name="batched_matmul",
    launcher="batched_matmul",
    reference="batched_matmul_reference",
    dims={
        "batch": Dim(independent=True),
        "m": Dim(tile=BLOCK_ROWS, independent=True),
        # The extra size takes the unmasked path through ragged rows and columns.
        "k": Dim(tile=BLOCK_INNER, extra_sizes=(3 * BLOCK_INNER,)),
        "n": Dim(tile=BLOCK_COLS, independent=True),
    },
    tensors={"a": Tensor(("batch", "m", "k")), "b": Tensor(("batch", "k", "n"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/3",
            "Batched matmul",
            official={
                "current": Official({"batch": 128, "m": 512, "k": 1024, "n": 2048}),
                "v0": Official({"batch": 128, "m": 128, "k": 256, "n": 512}, "normal"),
            },
        )
    ],
)
