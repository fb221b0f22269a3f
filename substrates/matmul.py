"""Matrix products in full fp32 precision: tiled, and with the inner dimension split among programs."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 64
BLOCK_COLS = 64
BLOCK_INNER = 32
BLOCK_SPLIT = 1024  # How much of the inner dimension one split-K program takes.
GROUP_ROW_TILES = 4


@triton.jit
def _tile_product(
    a_ptr,
    b_ptr,
    rows,
    cols,
    M,
    N,
    K,
    a_row_stride,
    b_row_stride,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`a[rows, :K] @ b[:K, cols]`."""
    inner = tl.arange(0, BLOCK_K)
    a_ptrs = a_ptr + rows[:, None] * a_row_stride + inner[None, :]
    b_ptrs = b_ptr + inner[:, None] * b_row_stride + cols[None, :]
    product = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        inner_mask = start + inner < K
        a = tl.load(a_ptrs, mask=(rows[:, None] < M) & inner_mask[None, :], other=0.0)
        b = tl.load(b_ptrs, mask=inner_mask[:, None] & (cols[None, :] < N), other=0.0)
        product += tl.dot(a, b, input_precision="ieee")
        a_ptrs += BLOCK_K
        b_ptrs += BLOCK_K * b_row_stride
    return product


@triton.jit
def _matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_M: tl.constexpr,
):
    # Programs go down a group of row tiles before they move right, to share tiles of b in the cache.
    pid = tl.program_id(0)
    programs_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_row_tile = (pid // programs_per_group) * GROUP_M
    group_height = tl.minimum(tl.cdiv(M, BLOCK_M) - first_row_tile, GROUP_M)
    pid_in_group = pid % programs_per_group
    row_tile = first_row_tile + pid_in_group % group_height
    col_tile = pid_in_group // group_height

    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = col_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    c = _tile_product(a_ptr, b_ptr, rows, cols, M, N, K, K, N, BLOCK_M, BLOCK_N, BLOCK_K)
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], c, mask=mask)


@triton.jit
def _split_k_matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    split_start = tl.program_id(2) * SPLIT
    split_length = tl.minimum(K - split_start, SPLIT)
    a_ptr += split_start
    b_ptr += split_start * N
    partial = _tile_product(a_ptr, b_ptr, rows, cols, M, N, split_length, K, N, BLOCK_M, BLOCK_N, BLOCK_K)
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.atomic_add(c_ptr + rows[:, None] * N + cols[None, :], partial, mask=mask, sem="relaxed")


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a = a.contiguous()
    b = b.contiguous()
    m, k = a.shape
    n = b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(m, BLOCK_ROWS) * triton.cdiv(n, BLOCK_COLS),)
    _matmul_kernel[grid](
        a, b, c, m, n, k, BLOCK_M=BLOCK_ROWS, BLOCK_N=BLOCK_COLS, BLOCK_K=BLOCK_INNER, GROUP_M=GROUP_ROW_TILES
    )
    return c


def split_k_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """For a long inner dimension and an output with too few tiles to fill a GPU."""
    a = a.contiguous()
    b = b.contiguous()
    m, k = a.shape
    n = b.shape[1]
    c = torch.zeros((m, n), dtype=torch.float32, device=a.device)
    grid = (triton.cdiv(m, BLOCK_ROWS), triton.cdiv(n, BLOCK_COLS), triton.cdiv(k, BLOCK_SPLIT))
    _split_k_matmul_kernel[grid](
        a, b, c, m, n, k, BLOCK_M=BLOCK_ROWS, BLOCK_N=BLOCK_COLS, BLOCK_K=BLOCK_INNER, SPLIT=BLOCK_SPLIT
    )
    return c.to(a.dtype)


def matmul_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


TENSORS = {"a": Tensor(("m", "k")), "b": Tensor(("k", "n"))}
IRREGULAR_SIZES = {"m": 8205, "k": 2949, "n": 5921}
SUPPORTS = ("float16", "bfloat16", "strides")

MATMUL = Substrate(
    name="matmul",
    launcher="matmul",
    reference="matmul_reference",
    dims={
        # The extra size starts a second, shorter group.
        "m": Dim(tile=BLOCK_ROWS, independent=True, extra_sizes=((GROUP_ROW_TILES + 1) * BLOCK_ROWS + 3,)),
        "k": Dim(tile=BLOCK_INNER),
        "n": Dim(tile=BLOCK_COLS, independent=True),
    },
    tensors=TENSORS,
    reduces=("k",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/1",
            "Square matmul",
            official={
                "current": Official({"m": 4096, "k": 4096, "n": 4096}),
                "v0": Official({"m": 2048, "k": 2048, "n": 2048}, "normal"),
            },
        ),
        Problem(
            "L1/2",
            "Rectangular matmul",
            official={
                "current": Official({"m": 2048, "k": 8192, "n": 4096}),
                "v0": Official({"m": 1024, "k": 4096, "n": 2048}, "normal"),
            },
        ),
        Problem(
            "L1/8",
            "Matmul of irregular sizes",
            official={"current": Official(IRREGULAR_SIZES), "v0": Official(IRREGULAR_SIZES, "normal")},
        ),
    ],
)

SPLIT_K_MATMUL = Substrate(
    name="split_k_matmul",
    launcher="split_k_matmul",
    reference="matmul_reference",
    dims={
        "m": Dim(tile=BLOCK_ROWS, independent=True),
        "k": Dim(tile=BLOCK_INNER, extra_sizes=(BLOCK_SPLIT + 1, 3 * BLOCK_SPLIT + 37)),
        "n": Dim(tile=BLOCK_COLS, independent=True),
    },
    tensors=TENSORS,
    reduces=("k",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/6",
            "Matmul with a long inner dimension",
            official={
                "current": Official({"m": 256, "k": 524288, "n": 256}),
                "v0": Official({"m": 256, "k": 131072, "n": 256}, "normal"),
            },
        )
    ],
)
