"""A matrix times a vector, with each row's sum split among programs that add atomically."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_INNER = 128
BLOCK_SPLIT = 1024  # How much of a row one program takes.


@triton.autotune(
    configs=[triton.Config({"BLOCK_M": 8}, num_warps=4), triton.Config({"BLOCK_M": 16}, num_warps=8)],
    key=["M", "K"],
    reset_to_zero=["y_ptr"],
)
@triton.jit
def _matvec_kernel(
    a_ptr,
    x_ptr,
    y_ptr,
    M,
    K,
    stride_am,
    stride_ak,
    stride_x,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = rows < M
    row_ptrs = a_ptr + rows.to(tl.int64)[:, None] * stride_am
    split_start = tl.program_id(1) * SPLIT
    split_end = tl.minimum(split_start + SPLIT, K)

    sums = tl.zeros((BLOCK_M, BLOCK_K), dtype=tl.float32)
    for start in range(split_start, split_end, BLOCK_K):
        cols = start + tl.arange(0, BLOCK_K)[None, :]
        col_mask = cols < split_end
        a = tl.load(row_ptrs + cols * stride_ak, mask=row_mask[:, None] & col_mask, other=0.0)
        x = tl.load(x_ptr + cols * stride_x, mask=col_mask, other=0.0)
        sums += a.to(tl.float32) * x.to(tl.float32)
    tl.atomic_add(y_ptr + rows, tl.sum(sums, axis=1), mask=row_mask, sem="relaxed")


def matvec(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    m, k = a.shape
    y = torch.zeros((m, 1), dtype=torch.float32, device=a.device)

    def grid(meta: dict[str, int]) -> tuple[int, int]:
        return triton.cdiv(m, meta["BLOCK_M"]), triton.cdiv(k, BLOCK_SPLIT)

    _matvec_kernel[grid](
        a, x, y, m, k, a.stride(0), a.stride(1), x.stride(0), BLOCK_K=BLOCK_INNER, SPLIT=BLOCK_SPLIT
    )
    return y.to(a.dtype)


def matvec_reference(a: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return a @ x


MATVEC = Substrate(
    name="matvec",
    launcher="matvec",
    reference="matvec_reference",
    dims={
        "m": Dim(tile=8, independent=True),
        "k": Dim(tile=BLOCK_INNER, extra_sizes=(BLOCK_SPLIT + 1, 2 * BLOCK_SPLIT + 165)),
    },
    tensors={"a": Tensor(("m", "k")), "x": Tensor(("k", "1"))},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    tuner_configs=2,
    problems=[
        Problem(
            "L1/4",
            "Matrix times a vector",
            official={
                "current": Official({"m": 2048, "k": 1048576}),
                "v0": Official({"m": 256, "k": 131072}, "normal"),
            },
        )
    ],
)
