"""A matrix times a scalar, and a diagonal matrix times a matrix."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ELEMENTS = 1024
BLOCK_ROWS = 16
BLOCK_COLS = 64


@triton.jit
def _scalar_product_kernel(a_ptr, c_ptr, scalar, n_elements, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_elements
    a = tl.load(a_ptr + offsets, mask).to(tl.float32)
    tl.store(c_ptr + offsets, a * scalar, mask)


@triton.jit
def _diagonal_matmul_kernel(
    diagonal_ptr,
    b_ptr,
    c_ptr,
    M,
    N,
    stride_diagonal,
    stride_bm,
    stride_bn,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < M
    mask = row_mask & (cols < N)
    factors = tl.load(diagonal_ptr + rows * stride_diagonal, mask=row_mask).to(tl.float32)
    b = tl.load(b_ptr + rows * stride_bm + cols * stride_bn, mask=mask).to(tl.float32)
    tl.store(c_ptr + rows * N + cols, factors * b, mask=mask)


def scalar_product(a: torch.Tensor, *, scalar: float) -> torch.Tensor:
    a = a.contiguous()
    c = torch.empty_like(a)
    grid = (triton.cdiv(a.numel(), BLOCK_ELEMENTS),)
    _scalar_product_kernel[grid](a, c, scalar, a.numel(), BLOCK=BLOCK_ELEMENTS)
    return c


def diagonal_matmul(diagonal: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    m, n = b.shape
    c = b.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK_ROWS), triton.cdiv(n, BLOCK_COLS))
    _diagonal_matmul_kernel[grid](
        diagonal, b, c, m, n, diagonal.stride(0), *b.stride(), BLOCK_M=BLOCK_ROWS, BLOCK_N=BLOCK_COLS
    )
    return c


def scalar_product_reference(a: torch.Tensor, *, scalar: float) -> torch.Tensor:
    return a * scalar


def diagonal_matmul_reference(diagonal: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return diagonal[:, None] * b


SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

SCALAR_PRODUCT = Substrate(
    name="scalar_product",
    launcher="scalar_product",
    reference="scalar_product_reference",
    dims={"m": Dim(independent=True), "n": Dim(tile=BLOCK_ELEMENTS, independent=True)},
    tensors={"a": Tensor(("m", "n"))},
    options={"scalar": 3.14},
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/5",
            "Matrix times a scalar",
            official={
                "current": Official({"m": 65536, "n": 16384}),
                "v0": Official({"m": 16384, "n": 4096}, "normal"),
            },
        )
    ],
)

DIAGONAL_MATMUL = Substrate(
    name="diagonal_matmul",
    launcher="diagonal_matmul",
    reference="diagonal_matmul_reference",
    dims={"m": Dim(tile=BLOCK_ROWS, independent=True), "n": Dim(tile=BLOCK_COLS, independent=True)},
    tensors={"diagonal": Tensor(("m",)), "b": Tensor(("m", "n"))},
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/12",
            "Diagonal matrix times a matrix",
            official={
                "current": Official({"m": 4096, "n": 4096}),
                "v0": Official({"m": 4096, "n": 4096}, "normal"),
            },
        )
    ],
)
