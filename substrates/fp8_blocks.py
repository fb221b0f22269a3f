"""Quantisation to fp8 with a scale for each block, and the product of two matrices so quantised."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 64
SCALE_SPAN = 128  # How many values along an axis share a scale. It is part of the format, and not a tile.
FP8_MAX = tl.constexpr(448.0)


@triton.jit(do_not_specialize=["n_rows"])
def _quantise_kernel(
    x_ptr, codes_ptr, scales_ptr, n_rows, n_cols, eps, SPAN: tl.constexpr, BLOCK_M: tl.constexpr
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    block = tl.program_id(1)
    cols = block * SPAN + tl.arange(0, SPAN)[None, :]
    row_mask = rows < n_rows
    mask = row_mask & (cols < n_cols)
    offsets = rows * n_cols + cols
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(x), axis=1, keep_dims=True), eps) / FP8_MAX
    tl.store(codes_ptr + offsets, (x / scales).to(tl.float8e4nv), mask=mask)
    tl.store(scales_ptr + rows * tl.cdiv(n_cols, SPAN) + block, scales, mask=row_mask)


@triton.jit(do_not_specialize=["M"])
def _block_scaled_matmul_kernel(
    a_ptr,
    b_ptr,
    a_scales_ptr,
    b_scales_ptr,
    c_ptr,
    M,
    N,
    K,
    SPAN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < M
    col_mask = cols < N
    n_blocks = tl.cdiv(K, SPAN)
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for block in range(n_blocks):
        inner = block * SPAN + tl.arange(0, SPAN)
        a = tl.load(a_ptr + rows * K + inner[None, :], mask=row_mask & (inner[None, :] < K), other=0.0)
        b = tl.load(b_ptr + cols * K + inner[:, None], mask=col_mask & (inner[:, None] < K), other=0.0)
        a_scales = tl.load(a_scales_ptr + rows * n_blocks + block, mask=row_mask).to(tl.float32)
        b_scales = tl.load(b_scales_ptr + (cols // SPAN) * n_blocks + block, mask=col_mask).to(tl.float32)
        # An H100 sums fp8 products in fewer bits than fp32 has. fp16 holds every code, and is summed in fp32.
        total += tl.dot(a.to(tl.float16), b.to(tl.float16)) * a_scales * b_scales
    tl.store(c_ptr + rows * N + cols, total, mask=row_mask & col_mask)


def fp8_quantise(x: torch.Tensor, *, span: int, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns fp8 codes, and an fp32 scale for each `span` values of a row that maps their largest to 448."""
    x = x.contiguous()
    n_rows, n_cols = x.shape
    n_blocks = triton.cdiv(n_cols, span)
    codes = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty((n_rows, n_blocks), dtype=torch.float32)
    grid = (triton.cdiv(n_rows, BLOCK_ROWS), n_blocks)
    _quantise_kernel[grid](x, codes, scales, n_rows, n_cols, eps, SPAN=span, BLOCK_M=BLOCK_ROWS)
    return codes, scales


def fp8_matmul(
    a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor, *, span: int
) -> torch.Tensor:
    """`a @ b.T`, in the scales' dtype. `a` has a scale for `span` values of a row, and `b` for a square."""
    a = a.contiguous()
    b = b.contiguous()
    a_scales = a_scales.contiguous()
    b_scales = b_scales.contiguous()
    m, k = a.shape
    n = b.shape[0]
    c = a_scales.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK_ROWS), triton.cdiv(n, BLOCK_COLS))
    _block_scaled_matmul_kernel[grid](
        a, b, a_scales, b_scales, c, m, n, k, SPAN=span, BLOCK_M=BLOCK_ROWS, BLOCK_N=BLOCK_COLS, num_stages=1
    )
    return c


def fp8_quantise_reference(x: torch.Tensor, *, span: int, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    n_rows, n_cols = x.shape
    blocks = F.pad(x.float(), (0, -n_cols % span)).reshape(n_rows, -1, span)
    scales = blocks.abs().amax(dim=2).clamp(min=eps) / torch.finfo(torch.float8_e4m3fn).max
    return (blocks / scales[:, :, None]).flatten(1)[:, :n_cols].to(torch.float8_e4m3fn), scales


def fp8_matmul_reference(
    a: torch.Tensor, b: torch.Tensor, a_scales: torch.Tensor, b_scales: torch.Tensor, *, span: int
) -> torch.Tensor:
    n_blocks, k_blocks = (torch.arange(size, device=b.device) // span for size in b.shape)
    scaled_a, scaled_b = a.float() * a_scales[:, k_blocks], b.float() * b_scales[n_blocks][:, k_blocks]
    return (scaled_a @ scaled_b.T).to(a_scales.dtype)


SUPPORTS = ("float16", "bfloat16", "strides")

FP8_QUANTISE = Substrate(
    name="fp8_quantise",
    launcher="fp8_quantise",
    reference="fp8_quantise_reference",
    dims={"rows": Dim(tile=BLOCK_ROWS, independent=True), "cols": Dim(tile=SCALE_SPAN)},
    tensors={"x": Tensor(("rows", "cols"))},
    options={"span": SCALE_SPAN, "eps": 1e-10},
    supports=SUPPORTS,
    problems=[
        Problem(
            "fp8_quantise",
            "Quantisation to fp8 by blocks",
            official={"current": Official({"rows": 256, "cols": 2048}, "normal")},
        )
    ],
)

FP8_MATMUL = Substrate(
    name="fp8_matmul",
    launcher="fp8_matmul",
    reference="fp8_matmul_reference",
    dims={"m": Dim(tile=BLOCK_ROWS, independent=True), "k": Dim(tile=SCALE_SPAN), "n": Dim(tile=SCALE_SPAN)},
    tensors={
        "a": Tensor(("m", "k"), dtype="float8_e4m3fn"),
        "b": Tensor(("n", "k"), dtype="float8_e4m3fn"),
        "a_scales": Tensor(("m", "cdiv(k, span)"), "positive"),
        "b_scales": Tensor(("cdiv(n, span)", "cdiv(k, span)"), "positive"),
    },
    options={"span": SCALE_SPAN},
    reduces=("k",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "fp8_matmul",
            "Matmul of block-scaled fp8",
            official={
                "current": Official(
                    {"m": 128, "k": 1024, "n": 512}, "normal", {"a_scales": "uniform", "b_scales": "uniform"}
                )
            },
        )
    ],
)
