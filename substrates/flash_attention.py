"""Attention that never stores its scores, with a bias for each key. Heads are folded into the batch."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_QUERIES = 16
BLOCK_KEYS = 16
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _locate(positions, n_positions, HEAD: tl.constexpr):
    """The offsets of some of this program's head's vectors, and their mask."""
    rows = tl.program_id(0).to(tl.int64) * n_positions + positions[:, None]
    return rows * HEAD + tl.arange(0, HEAD)[None, :], positions[:, None] < n_positions


@triton.jit
def _keys_in_reach(n_keys, CAUSAL: tl.constexpr, BLOCK_Q: tl.constexpr):
    if CAUSAL:
        n_keys = tl.minimum(n_keys, (tl.program_id(1) + 1) * BLOCK_Q)
    return n_keys


@triton.jit
def _key_tile(q, k_ptr, v_ptr, bias_ptr, queries, keys, n_keys, CAUSAL: tl.constexpr, HEAD: tl.constexpr):
    """A tile's keys and values, and its scores in base 2, which are -inf where a query may not look."""
    offsets, mask = _locate(keys, n_keys, HEAD)
    k = tl.load(k_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    v = tl.load(v_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    visible = keys[None, :] < n_keys
    bias = tl.load(bias_ptr + tl.program_id(0) * n_keys + keys[None, :], mask=visible).to(tl.float32)
    scores = tl.dot(q * LOG2_E, tl.trans(k), input_precision="ieee") + bias * LOG2_E
    if CAUSAL:
        visible = visible & (keys[None, :] <= queries[:, None])
    return k, v, tl.where(visible, scores, float("-inf"))


@triton.jit
def _attention_forward_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    bias_ptr,
    out_ptr,
    max_ptr,
    sum_ptr,
    n_queries,
    n_keys,
    scale,
    CAUSAL: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    queries = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    offsets, mask = _locate(queries, n_queries, HEAD)
    q = tl.load(q_ptr + offsets, mask=mask, other=0.0).to(tl.float32) * scale

    row_max = tl.full((BLOCK_Q, 1), float("-inf"), dtype=tl.float32)
    row_sum = tl.zeros((BLOCK_Q, 1), dtype=tl.float32)
    total = tl.zeros((BLOCK_Q, HEAD), dtype=tl.float32)
    for start in range(0, _keys_in_reach(n_keys, CAUSAL, BLOCK_Q), BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        _, v, scores = _key_tile(q, k_ptr, v_ptr, bias_ptr, queries, keys, n_keys, CAUSAL, HEAD)
        new_max = tl.maximum(row_max, tl.max(scores, axis=1, keep_dims=True))
        alpha = tl.exp2(row_max - new_max)
        p = tl.exp2(scores - new_max)
        row_sum = row_sum * alpha + tl.sum(p, axis=1, keep_dims=True)
        total = tl.dot(p, v, total * alpha, input_precision="ieee")
        row_max = new_max

    tl.store(out_ptr + offsets, total / row_sum, mask=mask)
    # Kept apart: added to a large maximum, the logarithm of the sum would lose its low bits.
    rows = tl.program_id(0) * n_queries + queries[:, None]
    tl.store(max_ptr + rows, row_max, mask=mask)
    tl.store(sum_ptr + rows, row_sum, mask=mask)


@triton.jit
def _weights_and_gradients(scores, row_max, row_sum, mask, dout, v):
    # Rows past the end have no maximum, so their exponentials may overflow.
    p = tl.where(mask, tl.exp2(scores - row_max) / row_sum, 0.0)
    return p, tl.dot(dout, tl.trans(v), input_precision="ieee")


@triton.jit
def _attention_backward_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    bias_ptr,
    max_ptr,
    sum_ptr,
    dout_ptr,
    dq_ptr,
    dk_ptr,
    dv_ptr,
    n_queries,
    n_keys,
    scale,
    CAUSAL: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    queries = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    offsets, mask = _locate(queries, n_queries, HEAD)
    q = tl.load(q_ptr + offsets, mask=mask, other=0.0).to(tl.float32) * scale
    dout = tl.load(dout_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    rows = tl.program_id(0) * n_queries + queries[:, None]
    row_max = tl.load(max_ptr + rows, mask=mask)
    row_sum = tl.load(sum_ptr + rows, mask=mask)
    end = _keys_in_reach(n_keys, CAUSAL, BLOCK_Q)

    # This equals the sum of out * dout. But that rounds otherwise than dp does, and would leave a
    # gradient where one key has all the weight, as in the first causal row.
    expected_dp = tl.zeros((BLOCK_Q, 1), dtype=tl.float32)
    for start in range(0, end, BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        k, v, scores = _key_tile(q, k_ptr, v_ptr, bias_ptr, queries, keys, n_keys, CAUSAL, HEAD)
        p, dp = _weights_and_gradients(scores, row_max, row_sum, mask, dout, v)
        expected_dp += tl.sum(p * dp, axis=1, keep_dims=True)

    dq = tl.zeros((BLOCK_Q, HEAD), dtype=tl.float32)
    for start in range(0, end, BLOCK_K):
        keys = start + tl.arange(0, BLOCK_K)
        k, v, scores = _key_tile(q, k_ptr, v_ptr, bias_ptr, queries, keys, n_keys, CAUSAL, HEAD)
        p, dp = _weights_and_gradients(scores, row_max, row_sum, mask, dout, v)
        dscores = p * (dp - expected_dp)
        dq = tl.dot(dscores, k, dq, input_precision="ieee")
        dk = tl.dot(tl.trans(dscores), q, input_precision="ieee")
        dv = tl.dot(tl.trans(p), dout, input_precision="ieee")
        key_offsets, key_mask = _locate(keys, n_keys, HEAD)
        tl.atomic_add(dk_ptr + key_offsets, dk, mask=key_mask, sem="relaxed")
        tl.atomic_add(dv_ptr + key_offsets, dv, mask=key_mask, sem="relaxed")
    tl.store(dq_ptr + offsets, dq * scale, mask=mask)


class _FlashAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, bias, causal):
        q = q.contiguous()
        k = k.contiguous()
        v = v.contiguous()
        bias = bias.contiguous()
        n_heads, n_queries, head_size = q.shape
        scale = head_size**-0.5
        out = torch.empty_like(q)
        row_max = q.new_empty((n_heads, n_queries), dtype=torch.float32)
        row_sum = q.new_empty((n_heads, n_queries), dtype=torch.float32)
        grid = (n_heads, triton.cdiv(n_queries, BLOCK_QUERIES))
        _attention_forward_kernel[grid](
            q,
            k,
            v,
            bias,
            out,
            row_max,
            row_sum,
            n_queries,
            k.shape[1],
            scale,
            CAUSAL=causal,
            HEAD=head_size,
            BLOCK_Q=BLOCK_QUERIES,
            BLOCK_K=BLOCK_KEYS,
            num_stages=1,
        )
        ctx.save_for_backward(q, k, v, bias, row_max, row_sum)
        ctx.scale = scale
        ctx.causal = causal
        return out

    @staticmethod
    def backward(ctx, dout):
        q, k, v, bias, row_max, row_sum = ctx.saved_tensors
        dout = dout.contiguous()
        n_heads, n_queries, head_size = q.shape
        dq = torch.empty_like(q)
        dk = torch.zeros_like(k, dtype=torch.float32)
        dv = torch.zeros_like(v, dtype=torch.float32)
        grid = (n_heads, triton.cdiv(n_queries, BLOCK_QUERIES))
        _attention_backward_kernel[grid](
            q,
            k,
            v,
            bias,
            row_max,
            row_sum,
            dout,
            dq,
            dk,
            dv,
            n_queries,
            k.shape[1],
            ctx.scale,
            CAUSAL=ctx.causal,
            HEAD=head_size,
            BLOCK_Q=BLOCK_QUERIES,
            BLOCK_K=BLOCK_KEYS,
            num_stages=1,
        )
        return dq, dk.to(k.dtype), dv.to(v.dtype), None, None


def flash_attention(q, k, v, bias, *, causal):
    """If `causal`, query `i` sees keys 0 to `i`. The bias is not learned."""
    return _FlashAttention.apply(q, k, v, bias, causal)


def flash_attention_reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor, *, causal: bool
) -> torch.Tensor:
    scores: torch.Tensor = q.float() @ k.float().mT * q.shape[-1] ** -0.5 + bias.float()[:, None]
    if causal:
        future = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, float("-inf"))
    return (scores.softmax(dim=-1) @ v.float()).to(q.dtype)


PER_QUERY = Tensor(("heads", "queries", "head_size"))
PER_KEY = Tensor(("heads", "keys", "head_size"))

FLASH_ATTENTION = Substrate(
    name="flash_attention",
    launcher="flash_attention",
    reference="flash_attention_reference",
    dims={
        "heads": Dim(independent=True),
        "queries": Dim(tile=BLOCK_QUERIES),
        # With one key, the gradients of queries and keys are zero, and all that is left of them is rounding.
        "keys": Dim(tile=BLOCK_KEYS, minimum=2),
    },
    tensors={"q": PER_QUERY, "k": PER_KEY, "v": PER_KEY, "bias": Tensor(("heads", "keys"))},
    options={"causal": False},
    constants={"head_size": 32},
    reduces=("keys", "head_size"),
    supports=("float16", "bfloat16", "strides"),
    excludes=["minus-infinity"],
    backward=Backward(of=("q", "k", "v"), upstream={"dout": PER_QUERY}, reduces=("queries",)),
    problems=[
        Problem("flash_attention/full", "Flash attention"),
        Problem("flash_attention/causal", "Causal flash attention", options={"causal": True}),
    ],
)
