"""A product with 4-bit weights, packed eight to an int32, with a scale and a zero point for each group."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 32
BLOCK_INNER = 32


@triton.jit(do_not_specialize=["M", "group_size"])
def _w4a16_matmul_kernel(
    x_ptr,
    packed_ptr,
    scales_ptr,
    zeros_ptr,
    y_ptr,
    M,
    N,
    K,
    group_size,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    row_mask = rows < M
    col_mask = cols < N
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(x_ptr + rows * K + inner[None, :], mask=row_mask & (inner[None, :] < K), other=0.0)
        mask = (inner[:, None] < K) & col_mask
        # A tile may span several groups, so each of its rows looks up its own.
        groups = inner[:, None] // group_size
        scales = tl.load(scales_ptr + groups * N + cols, mask=mask, other=0.0).to(tl.float32)
        packed_codes = tl.load(packed_ptr + (inner[:, None] // 8) * N + cols, mask=mask)
        packed_zeros = tl.load(zeros_ptr + groups * (N // 8) + cols // 8, mask=mask)
        codes = (packed_codes >> (inner[:, None] % 8 * 4)) & 0xF
        zeros = (packed_zeros >> (cols % 8 * 4)) & 0xF
        w = (codes.to(tl.float32) - zeros.to(tl.float32)) * scales
        total += tl.dot(x, w.to(x.dtype), input_precision="ieee")
    tl.store(y_ptr + rows * N + cols, total, mask=row_mask & col_mask)


def w4a16_matmul(
    x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, *, group_size: int
) -> torch.Tensor:
    """`x @ ((codes - zeros) * scales)`. Codes are packed down a column, zeros along a row, low bits first."""
    x = x.contiguous()
    packed = packed.contiguous()
    scales = scales.contiguous()
    zeros = zeros.contiguous()
    m, k = x.shape
    n = packed.shape[1]
    y = x.new_empty((m, n))
    grid = (triton.cdiv(m, BLOCK_ROWS), triton.cdiv(n, BLOCK_COLS))
    _w4a16_matmul_kernel[grid](
        x,
        packed,
        scales,
        zeros,
        y,
        m,
        n,
        k,
        group_size,
        BLOCK_M=BLOCK_ROWS,
        BLOCK_N=BLOCK_COLS,
        BLOCK_K=BLOCK_INNER,
        num_stages=1,
    )
    return y


def _unpacked(words: torch.Tensor) -> torch.Tensor:
    """The 4-bit fields of each word, along the last axis."""
    return ((words[..., None] >> torch.arange(0, 32, 4, device=words.device)) & 0xF).flatten(-2)


def w4a16_matmul_reference(
    x: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, *, group_size: int
) -> torch.Tensor:
    groups = torch.arange(x.shape[1], device=x.device) // group_size
    w = (_unpacked(packed.T).T - _unpacked(zeros)[groups]) * scales.float()[groups]
    return (x.float() @ w).to(x.dtype)


W4A16_MATMUL = Substrate(
    name="w4a16_matmul",
    launcher="w4a16_matmul",
    reference="w4a16_matmul_reference",
    dims={
        "m": Dim(tile=BLOCK_ROWS, independent=True),
        "k": Dim(tile=BLOCK_INNER, minimum=8, multiple_of=8),
        "n": Dim(tile=BLOCK_COLS, minimum=8, multiple_of=8),
        # Groups are shorter than a tile at the usual sizes, and longer at the extra one.
        "group_size": Dim(minimum=8, maximum=128, power_of_two=True, extra_sizes=(2 * BLOCK_INNER,)),
    },
    tensors={
        "x": Tensor(("m", "k")),
        "packed": Tensor(("k//8", "n"), "code", dtype="int32"),
        "scales": Tensor(("cdiv(k, group_size)", "n"), initialiser="fan-in", fan_in=("k",)),
        "zeros": Tensor(("cdiv(k, group_size)", "n//8"), "code", dtype="int32"),
    },
    options={"group_size": 128},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "w4a16_matmul",
            "Matmul with packed 4-bit weights",
            official={"current": Official({"m": 16, "k": 1024, "n": 1024, "group_size": 128}, "normal")},
        )
    ],
)
