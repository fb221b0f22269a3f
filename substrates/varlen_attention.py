"""Causal attention over sequences that are packed end to end, with query heads that share a key head."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_QUERIES = 16
BLOCK_KEYS = 16


@triton.jit
def _locate(tokens, head, n_heads, HEAD: tl.constexpr):
    """The offsets of one head's vectors for these tokens."""
    return (tokens[:, None] * n_heads + head) * HEAD + tl.arange(0, HEAD)[None, :]


@triton.jit(do_not_specialize=["n_heads", "n_kv_heads"])
def _varlen_attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    cu_seqlens_ptr,
    out_ptr,
    n_heads,
    n_kv_heads,
    scale,
    HEAD: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    sequence = tl.program_id(1)
    start = tl.load(cu_seqlens_ptr + sequence)
    end = tl.load(cu_seqlens_ptr + sequence + 1)
    length = end - start
    first_query = tl.program_id(0) * BLOCK_Q
    if first_query >= length:
        return

    head = tl.program_id(2)
    kv_head = head // (n_heads // n_kv_heads)
    queries = first_query + tl.arange(0, BLOCK_Q)
    query_mask = queries[:, None] < length
    query_offsets = _locate(start.to(tl.int64) + queries, head, n_heads, HEAD)
    q = tl.load(q_ptr + query_offsets, mask=query_mask, other=0.0).to(tl.float32) * scale

    row_max = tl.full((BLOCK_Q, 1), float("-inf"), dtype=tl.float32)
    row_sum = tl.zeros((BLOCK_Q, 1), dtype=tl.float32)
    total = tl.zeros((BLOCK_Q, HEAD), dtype=tl.float32)
    for first_key in range(0, tl.minimum(length, first_query + BLOCK_Q), BLOCK_K):
        keys = first_key + tl.arange(0, BLOCK_K)
        key_mask = keys[:, None] < length
        key_offsets = _locate(start.to(tl.int64) + keys, kv_head, n_kv_heads, HEAD)
        k = tl.load(k_ptr + key_offsets, mask=key_mask, other=0.0).to(tl.float32)
        v = tl.load(v_ptr + key_offsets, mask=key_mask, other=0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        # For a query inside the sequence, this also hides the keys past its end.
        scores = tl.where(keys[None, :] <= queries[:, None], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1, keep_dims=True))
        alpha = tl.exp(row_max - new_max)
        p = tl.exp(scores - new_max)
        row_sum = row_sum * alpha + tl.sum(p, axis=1, keep_dims=True)
        total = tl.dot(p, v, total * alpha, input_precision="ieee")
        row_max = new_max
    tl.store(out_ptr + query_offsets, total / row_sum, mask=query_mask)


def varlen_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor
) -> torch.Tensor:
    """Sequence `i` has the tokens from `cu_seqlens[i]` up to `cu_seqlens[i + 1]`, and may be empty."""
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    cu_seqlens = cu_seqlens.contiguous()
    n_tokens, n_heads, head_size = q.shape
    out = torch.empty_like(q)
    # The grid allows for one sequence that has every token, so that the host need not wait for the lengths.
    grid = (triton.cdiv(n_tokens, BLOCK_QUERIES), len(cu_seqlens) - 1, n_heads)
    _varlen_attention_kernel[grid](
        q,
        k,
        v,
        cu_seqlens,
        out,
        n_heads,
        k.shape[1],
        head_size**-0.5,
        HEAD=head_size,
        BLOCK_Q=BLOCK_QUERIES,
        BLOCK_K=BLOCK_KEYS,
        num_stages=1,
    )
    return out


def varlen_attention_reference(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens: torch.Tensor
) -> torch.Tensor:
    lengths: list[int] = cu_seqlens.diff().tolist()
    by_head = (
        x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1).transpose(0, 1) for x in (q, k, v)
    )
    outputs = []
    for queries, keys, values in zip(*(x.split(lengths, dim=1) for x in by_head), strict=True):
        scores = queries @ keys.mT * q.shape[-1] ** -0.5
        future = torch.ones(scores.shape[1:], dtype=torch.bool, device=q.device).triu(1)
        outputs.append(scores.masked_fill(future, float("-inf")).softmax(dim=-1) @ values)
    return torch.cat(outputs, dim=1).transpose(0, 1).to(q.dtype)


PER_KEY = Tensor(("tokens", "kv_heads", "head_size"))

VARLEN_ATTENTION = Substrate(
    name="varlen_attention",
    launcher="varlen_attention",
    reference="varlen_attention_reference",
    dims={
        "kv_heads": Dim(maximum=8),
        "sequences": Dim(maximum=256),
        # The extra size gives several sequences more than one tile each.
        "tokens": Dim(tile=BLOCK_QUERIES, extra_sizes=(6 * BLOCK_QUERIES + 5,)),
        "group": Dim(maximum=4),
    },
    tensors={
        "q": Tensor(("tokens", "kv_heads*group", "head_size")),
        "k": PER_KEY,
        "v": PER_KEY,
        "cu_seqlens": Tensor(("sequences+1",), "offsets", upto="tokens", dtype="int32"),
    },
    constants={"head_size": 32},
    reduces=("tokens", "head_size"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "varlen_attention",
            "Causal attention over packed sequences",
            official={
                "current": Official({"kv_heads": 2, "sequences": 8, "tokens": 1024, "group": 4}, "normal")
            },
        )
    ],
)
