"""Scaled dot-product attention for heads too wide to hold in registers, so the scores go through memory."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_OUTER = 64
BLOCK_INNER = 16
BLOCK_QUERIES = 16
BLOCK_KEYS = 64


@triton.jit
def _head_product_kernel(a_ptr, b_ptr, c_ptr, scale, M, N, K, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr):
    head = tl.program_id(2)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    a_ptrs = a_ptr + (head * M + rows) * K
    b_ptrs = b_ptr + head * K * N + cols

    product = tl.zeros((BLOCK, BLOCK), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(a_ptrs + inner[None, :], mask=(rows < M) & (inner[None, :] < K), other=0.0)
        b = tl.load(b_ptrs + inner[:, None] * N, mask=(inner[:, None] < K) & (cols < N), other=0.0)
        # Scaled step by step, a score is summed in blocks. The softmax magnifies a running sum's rounding.
        product += tl.dot(a, b, input_precision="ieee") * scale
    tl.store(c_ptr + (head * M + rows) * N + cols, product, mask=(rows < M) & (cols < N))


@triton.jit
def _softmax_kernel(scores_ptr, weights_ptr, n_queries, n_keys, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
    queries = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    lanes = tl.arange(0, BLOCK_K)[None, :]
    offsets = queries * n_keys + lanes

    peak = tl.full((BLOCK_Q, 1), float("-inf"), dtype=tl.float32)
    total = tl.zeros((BLOCK_Q, 1), dtype=tl.float32)
    for start in range(0, n_keys, BLOCK_K):
        mask = (queries < n_queries) & (start + lanes < n_keys)
        scores = tl.load(scores_ptr + offsets + start, mask=mask, other=float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1)[:, None])
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(scores - new_peak), axis=1)[:, None]
        peak = new_peak
    for start in range(0, n_keys, BLOCK_K):
        mask = (queries < n_queries) & (start + lanes < n_keys)
        scores = tl.load(scores_ptr + offsets + start, mask=mask)
        tl.store(weights_ptr + offsets + start, tl.exp(scores - peak) / total, mask=mask)


def _head_products(a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype, scale: float = 1.0) -> torch.Tensor:
    batch, heads, m, k = a.shape
    n = b.shape[3]
    c = torch.empty((batch, heads, m, n), dtype=dtype, device=a.device)
    grid = (triton.cdiv(m, BLOCK_OUTER), triton.cdiv(n, BLOCK_OUTER), batch * heads)
    _head_product_kernel[grid](
        a.contiguous(), b.contiguous(), c, scale, m, n, k, BLOCK=BLOCK_OUTER, BLOCK_K=BLOCK_INNER
    )
    return c


def wide_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    batch, heads, length, head_size = q.shape
    scores = _head_products(q, k.mT, torch.float32, scale=head_size**-0.5)
    weights = torch.empty_like(scores, dtype=v.dtype)
    n_queries = batch * heads * length
    _softmax_kernel[(triton.cdiv(n_queries, BLOCK_QUERIES),)](
        scores, weights, n_queries, length, BLOCK_Q=BLOCK_QUERIES, BLOCK_K=BLOCK_KEYS
    )
    return _head_products(weights, v, v.dtype)


def attention_reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    # PyTorch's fused GPU kernels need aligned rows, which a padded input may not have.
    return F.scaled_dot_product_attention(q.contiguous(), k.contiguous(), v.contiguous())


HEADS = Tensor(("batch", "heads", "length", "head_size"))

WIDE_ATTENTION = Substrate(
    name="wide_attention",
    launcher="wide_attention",
    reference="attention_reference",
    dims={
        "batch": Dim(independent=True),
        "heads": Dim(independent=True),
        "length": Dim(tile=BLOCK_OUTER),
        # Between the scores' step and the output's tile: a ragged size spans several of each.
        "head_size": Dim(tile=BLOCK_OUTER // 2),
    },
    tensors={"q": HEADS, "k": HEADS, "v": HEADS},
    reduces=("length", "head_size"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "L1/97",
            "Scaled dot-product attention",
            official={"current": Official({"batch": 32, "heads": 32, "length": 512, "head_size": 1024})},
        )
    ],
)
