"""`beta * addend + alpha * (a @ b)`, with the inner dimension dealt out to programs that add atomically."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_ROWS = 32
BLOCK_INNER = 16


def _zero_output(args: dict[str, torch.Tensor]) -> None:
    """Runs before every launch, the tuner's trials among them."""
    args["c_ptr"].zero_()


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_N": 32, "SPLIT_K": 2}, pre_hook=_zero_output),
        triton.Config({"BLOCK_N": 64, "SPLIT_K": 4}, pre_hook=_zero_output),
    ],
    key=["M", "N", "K"],
)
@triton.jit
def _addmm_kernel(
    addend_ptr,
    a_ptr,
    b_ptr,
    c_ptr,
    alpha,
    beta,
    M,
    N,
    K,
    stride_addend_m,
    stride_addend_n,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    split = tl.program_id(2)

    product = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(split * BLOCK_K, K, SPLIT_K * BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptr + rows * K + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0)
        b = tl.load(b_ptr + inner[:, None] * N + cols, mask=(inner[:, None] < K) & (cols < N), other=0.0)
        product += tl.dot(a, b, input_precision="ieee")

    mask = (rows < M) & (cols < N)
    partial = alpha * product
    if split == 0:
        addend = tl.load(addend_ptr + rows * stride_addend_m + cols * stride_addend_n, mask=mask)
        partial += beta * addend.to(tl.float32)
    tl.atomic_add(c_ptr + rows * N + cols, partial, mask=mask, sem="relaxed")


def addmm(
    addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, alpha: float = 1.0, beta: float = 1.0
) -> torch.Tensor:
    a = a.contiguous()
    b = b.contiguous()
    m, k = a.shape
    n = b.shape[1]
    c = torch.empty((m, n), dtype=torch.float32, device=a.device)

    def grid(meta: dict[str, int]) -> tuple[int, int, int]:
        return triton.cdiv(m, BLOCK_ROWS), triton.cdiv(n, meta["BLOCK_N"]), meta["SPLIT_K"]

    _addmm_kernel[grid](
        addend,
        a,
        b,
        c,
        alpha,
        beta,
        m,
        n,
        k,
        addend.stride(0),
        addend.stride(1),
        BLOCK_M=BLOCK_ROWS,
        BLOCK_K=BLOCK_INNER,
    )
    return c.to(a.dtype)


def addmm_reference(
    addend: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, alpha: float, beta: float
) -> torch.Tensor:
    return torch.addmm(addend, a, b, alpha=alpha, beta=beta)


ADDMM = Substrate(
    name="addmm",
    launcher="addmm",
    reference="addmm_reference",
    dims={
        "m": Dim(tile=BLOCK_ROWS, independent=True),
        # The extra size gives some programs a second step under either config.
        "k": Dim(tile=BLOCK_INNER, extra_sizes=(6 * BLOCK_INNER + 5,)),
        "n": Dim(tile=32, independent=True),
    },
    tensors={"addend": Tensor(("m", "n")), "a": Tensor(("m", "k")), "b": Tensor(("k", "n"))},
    options={"alpha": 0.75, "beta": 1.5},
    reduces=("k",),
    supports=("float16", "bfloat16", "strides"),
    tuner_configs=2,
)
