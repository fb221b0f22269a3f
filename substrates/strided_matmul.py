"""Matrix products that share one kernel through strides: transposed operands, and flattened leading axes."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 64
BLOCK_COLS = 64
BLOCK_INNER = 16


@triton.jit
def _strided_matmul_kernel(
    a_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    K,
    stride_am,
    stride_ak,
    stride_bk,
    stride_bn,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    col_tiles = tl.cdiv(N, BLOCK_N)
    rows = (tl.program_id(0) // col_tiles) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = (tl.program_id(0) % col_tiles) * BLOCK_N + tl.arange(0, BLOCK_N)
    inner = tl.arange(0, BLOCK_K)
    row_mask = rows[:, None] < M
    col_mask = cols[None, :] < N
    a_ptrs = a_ptr + rows[:, None] * stride_am + inner[None, :] * stride_ak
    b_ptrs = b_ptr + inner[:, None] * stride_bk + cols[None, :] * stride_bn

    product = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for step in range(tl.cdiv(K, BLOCK_K)):
        inner_mask = inner < K - step * BLOCK_K
        a = tl.load(a_ptrs, row_mask & inner_mask[None, :], 0.0)
        b = tl.load(b_ptrs, inner_mask[:, None] & col_mask, 0.0)
        product = tl.dot(a, b, product, input_precision="ieee")
        a_ptrs += BLOCK_K * stride_ak
        b_ptrs += BLOCK_K * stride_bk
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], product, row_mask & col_mask)


def strided_matmul(
    a: torch.Tensor, b: torch.Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> torch.Tensor:
    a = a.T if transpose_a else a
    b = b.T if transpose_b else b
    m, k = a.shape
    n = b.shape[1]
    c = torch.empty((m, n), dtype=a.dtype, device=a.device)
    grid = (triton.cdiv(m, BLOCK_ROWS) * triton.cdiv(n, BLOCK_COLS),)
    _strided_matmul_kernel[grid](
        a,
        b,
        c,
        m,
        n,
        k,
        a.stride(0),
        a.stride(1),
        b.stride(0),
        b.stride(1),
        BLOCK_M=BLOCK_ROWS,
        BLOCK_N=BLOCK_COLS,
        BLOCK_K=BLOCK_INNER,
    )
    return c


def matmul_at(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return strided_matmul(a, b, transpose_a=True)


def matmul_bt(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return strided_matmul(a, b, transpose_b=True)


def matmul_at_bt(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return strided_matmul(a, b, transpose_a=True, transpose_b=True)


def tensor_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Every axis of `a` but its last counts as rows."""
    c = strided_matmul(a.reshape(-1, a.shape[-1]), b)
    return c.view(*a.shape[:-1], b.shape[1])


def matmul_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def matmul_at_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.T @ b


def matmul_bt_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b.T


def matmul_at_bt_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a.T @ b.T


INNER = Dim(tile=BLOCK_INNER)
COLS = Dim(tile=BLOCK_COLS, independent=True)
DIMS = {"m": Dim(tile=BLOCK_ROWS, independent=True), "k": INNER, "n": COLS}
TRANSPOSED_OFFICIAL = {
    "current": Official({"m": 2048, "k": 8192, "n": 4096}),
    "v0": Official({"m": 1024, "k": 4096, "n": 2048}, "normal"),
}
SIZES_3D = {"batch": 16, "m": 1024, "k": 2048, "n": 768}

STRIDED_MATMUL = Substrate(
    name="strided_matmul",
    launcher="strided_matmul",
    reference="matmul_reference",
    dims=DIMS,
    tensors={"a": Tensor(("m", "k")), "b": Tensor(("k", "n"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/7",
            "Matmul with a short inner dimension",
            official={
                "current": Official({"m": 32768, "k": 64, "n": 32768}),
                "v0": Official({"m": 16384, "k": 32, "n": 16384}, "normal"),
            },
            output_share=260,
        ),
        Problem(
            "L1/9",
            "Tall matrix times a wide one",
            official={
                "current": Official({"m": 32768, "k": 32, "n": 32768}),
                "v0": Official({"m": 16384, "k": 16, "n": 16384}, "normal"),
            },
            output_share=510,
        ),
    ],
)

MATMUL_3D = Substrate(
    name="matmul_3d",
    launcher="tensor_matmul",
    reference="matmul_reference",
    dims={"batch": Dim(independent=True), **DIMS},
    tensors={"a": Tensor(("batch", "m", "k")), "b": Tensor(("k", "n"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/10",
            "3D tensor times a matrix",
            official={"current": Official(SIZES_3D), "v0": Official(SIZES_3D, "normal")},
        )
    ],
)

MATMUL_4D = Substrate(
    name="matmul_4d",
    launcher="tensor_matmul",
    reference="matmul_reference",
    dims={
        "batch": Dim(independent=True),
        "height": Dim(independent=True),
        # Tiles run over the three leading axes flattened, so this one is nominal.
        "width": Dim(tile=BLOCK_ROWS // 4, independent=True),
        "k": INNER,
        "n": COLS,
    },
    tensors={"a": Tensor(("batch", "height", "width", "k")), "b": Tensor(("k", "n"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/11",
            "4D tensor times a matrix",
            official={
                "current": Official({"batch": 8, "height": 256, "width": 512, "k": 256, "n": 768}),
                "v0": Official({"batch": 16, "height": 256, "width": 512, "k": 256, "n": 768}, "normal"),
            },
        )
    ],
)

SYMMETRIC_MATMUL = Substrate(
    name="symmetric_matmul",
    launcher="strided_matmul",
    reference="matmul_reference",
    # The one size is both stepped along and tiled, so this tile lies between.
    dims={"n": Dim(tile=BLOCK_ROWS // 2, extra_sizes=(BLOCK_ROWS + 1, 2 * BLOCK_ROWS + 7))},
    tensors={"a": Tensor(("n", "n"), structure="symmetric"), "b": Tensor(("n", "n"), structure="symmetric")},
    reduces=("n",),
    # Not "strides", which include a broadcast row: that is not symmetric.
    supports=("float16", "bfloat16"),
    problems=[
        Problem(
            "L1/13",
            "Matmul of symmetric matrices",
            official={"current": Official({"n": 4096}), "v0": Official({"n": 4096}, "normal")},
        )
    ],
)

MATMUL_AT = Substrate(
    name="matmul_at",
    launcher="matmul_at",
    reference="matmul_at_reference",
    dims=DIMS,
    tensors={"a": Tensor(("k", "m")), "b": Tensor(("k", "n"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[Problem("L1/16", "Matmul, first operand transposed", official=TRANSPOSED_OFFICIAL)],
)

MATMUL_BT = Substrate(
    name="matmul_bt",
    launcher="matmul_bt",
    reference="matmul_bt_reference",
    dims=DIMS,
    tensors={"a": Tensor(("m", "k")), "b": Tensor(("n", "k"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[Problem("L1/17", "Matmul, second operand transposed", official=TRANSPOSED_OFFICIAL)],
)

MATMUL_AT_BT = Substrate(
    name="matmul_at_bt",
    launcher="matmul_at_bt",
    reference="matmul_at_bt_reference",
    dims=DIMS,
    tensors={"a": Tensor(("k", "m")), "b": Tensor(("n", "k"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[Problem("L1/18", "Matmul, both operands transposed", official=TRANSPOSED_OFFICIAL)],
)
