"""One decoding step of attention, whose keys and values are read from a cache through a page table."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_HEADS = 16  # At least the number of query heads that share a key head.
BLOCK_KEYS = 16


@triton.jit(do_not_specialize=["n_pages", "page_size", "n_kv_heads", "group"])
def _paged_attention_kernel(
    q_ptr,
    k_cache_ptr,
    v_cache_ptr,
    page_table_ptr,
    lengths_ptr,
    out_ptr,
    n_pages,
    page_size,
    n_kv_heads,
    group,
    scale,
    HEAD: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    # One program takes all the query heads of one key head, so that it reads the cache once for them.
    sequence = tl.program_id(0)
    kv_head = tl.program_id(1)
    members = tl.arange(0, BLOCK_H)[:, None]
    features = tl.arange(0, HEAD)[None, :]
    query_mask = members < group
    query_offsets = ((sequence * n_kv_heads + kv_head) * group + members) * HEAD + features
    q = tl.load(q_ptr + query_offsets, mask=query_mask, other=0.0).to(tl.float32) * scale
    length = tl.load(lengths_ptr + sequence)

    row_max = tl.full((BLOCK_H, 1), float("-inf"), dtype=tl.float32)
    row_sum = tl.zeros((BLOCK_H, 1), dtype=tl.float32)
    total = tl.zeros((BLOCK_H, HEAD), dtype=tl.float32)
    for start in range(0, length, BLOCK_K):
        positions = start + tl.arange(0, BLOCK_K)
        in_context = positions < length
        pages = tl.load(page_table_ptr + sequence * n_pages + positions // page_size, mask=in_context)
        slots = pages.to(tl.int64) * page_size + positions % page_size
        offsets = (slots[:, None] * n_kv_heads + kv_head) * HEAD + features
        k = tl.load(k_cache_ptr + offsets, mask=in_context[:, None], other=0.0).to(tl.float32)
        v = tl.load(v_cache_ptr + offsets, mask=in_context[:, None], other=0.0).to(tl.float32)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        scores = tl.where(in_context[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, axis=1, keep_dims=True))
        alpha = tl.exp(row_max - new_max)
        p = tl.exp(scores - new_max)
        row_sum = row_sum * alpha + tl.sum(p, axis=1, keep_dims=True)
        total = tl.dot(p, v, total * alpha, input_precision="ieee")
        row_max = new_max
    tl.store(out_ptr + query_offsets, total / row_sum, mask=query_mask)


def paged_attention(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    """Sequence `i` attends to the first `lengths[i]` slots of the pages that `page_table[i]` lists."""
    q = q.contiguous()
    k_cache = k_cache.contiguous()
    v_cache = v_cache.contiguous()
    page_table = page_table.contiguous()
    lengths = lengths.contiguous()
    n_sequences, n_heads, head_size = q.shape
    _, page_size, n_kv_heads, _ = k_cache.shape
    out = torch.empty_like(q)
    _paged_attention_kernel[(n_sequences, n_kv_heads)](
        q,
        k_cache,
        v_cache,
        page_table,
        lengths,
        out,
        page_table.shape[1],
        page_size,
        n_kv_heads,
        n_heads // n_kv_heads,
        head_size**-0.5,
        HEAD=head_size,
        BLOCK_H=BLOCK_HEADS,
        BLOCK_K=BLOCK_KEYS,
        num_stages=1,
    )
    return out


def paged_attention_reference(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    page_table: torch.Tensor,
    lengths: torch.Tensor,
) -> torch.Tensor:
    k, v = (cache[page_table].flatten(1, 2).transpose(1, 2).float() for cache in (k_cache, v_cache))
    unused = torch.arange(k.shape[2], device=q.device) >= lengths[:, None, None, None]
    scores: torch.Tensor = q.float().reshape(*k.shape[:2], -1, q.shape[-1]) @ k.mT * q.shape[-1] ** -0.5
    weights = scores.masked_fill(unused, float("-inf")).softmax(dim=-1)
    # An unused slot may hold anything, and a weight of zero would not cancel a NaN.
    return (weights @ v.masked_fill(unused.mT, 0)).flatten(1, 2).to(q.dtype)


# Two pages of the cache belong to no sequence.
CACHE = Tensor(("batch*pages+2", "page_size", "kv_heads", "head_size"))

PAGED_ATTENTION = Substrate(
    name="paged_attention",
    launcher="paged_attention",
    reference="paged_attention_reference",
    dims={
        "batch": Dim(),
        "pages": Dim(),
        "page_size": Dim(maximum=32, extra_sizes=(BLOCK_KEYS,)),
        "kv_heads": Dim(maximum=8),
        "group": Dim(maximum=8),
    },
    tensors={
        "q": Tensor(("batch", "kv_heads*group", "head_size")),
        "k_cache": CACHE,
        "v_cache": CACHE,
        "page_table": Tensor(("batch", "pages"), "index", "batch*pages+2", dtype="int32", distinct="all"),
        "lengths": Tensor(("batch",), "lengths", dtype="int32", upto="pages*page_size", least=1),
    },
    constants={"head_size": 32},
    reduces=("pages", "page_size", "head_size"),
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "paged_attention",
            "Decoding step of attention over a paged cache",
            official={
                "current": Official(
                    {"batch": 16, "pages": 16, "page_size": 16, "kv_heads": 2, "group": 4}, "normal"
                )
            },
        )
    ],
)
