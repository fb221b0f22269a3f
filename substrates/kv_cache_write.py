"""Write new keys and values into their slots of a paged cache, which keeps each head's page together."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_FEATURES = 64


@triton.jit(do_not_specialize=["n_heads", "page_size"])
def _cache_write_kernel(
    k_ptr,
    v_ptr,
    k_cache_ptr,
    v_cache_ptr,
    slot_mapping_ptr,
    n_heads,
    page_size,
    head_size,
    BLOCK: tl.constexpr,
):
    token = tl.program_id(0)
    slot = tl.load(slot_mapping_ptr + token)
    if slot >= 0:
        features = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        n_features = n_heads * head_size
        mask = features < n_features
        sources = token * n_features + features
        page_heads = (slot // page_size) * n_heads + features // head_size
        targets = (page_heads * page_size + slot % page_size) * head_size + features % head_size
        k = tl.load(k_ptr + sources, mask=mask)
        v = tl.load(v_ptr + sources, mask=mask)
        tl.store(k_cache_ptr + targets, k, mask=mask)
        tl.store(v_cache_ptr + targets, v, mask=mask)


def kv_cache_write(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slot_mapping: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the new caches. A token whose slot is -1 is padding, and is not written."""
    k = k.contiguous()
    v = v.contiguous()
    slot_mapping = slot_mapping.contiguous()
    new_k_cache = k_cache.clone(memory_format=torch.contiguous_format)
    new_v_cache = v_cache.clone(memory_format=torch.contiguous_format)
    n_tokens, n_heads, head_size = k.shape
    grid = (n_tokens, triton.cdiv(n_heads * head_size, BLOCK_FEATURES))
    _cache_write_kernel[grid](
        k,
        v,
        new_k_cache,
        new_v_cache,
        slot_mapping,
        n_heads,
        k_cache.shape[2],
        head_size,
        BLOCK=BLOCK_FEATURES,
    )
    return new_k_cache, new_v_cache


def kv_cache_write_reference(
    k: torch.Tensor, v: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor, slot_mapping: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    is_written = slot_mapping >= 0
    slots, page_size = slot_mapping[is_written], k_cache.shape[2]
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    k_cache[slots // page_size, :, slots % page_size] = k[is_written]
    v_cache[slots // page_size, :, slots % page_size] = v[is_written]
    return k_cache, v_cache


PER_TOKEN = Tensor(("tokens", "heads", "head_size"))
# The cache has room for every token, and two pages more.
CACHE = Tensor(("cdiv(tokens, page_size)+2", "heads", "page_size", "head_size"))

KV_CACHE_WRITE = Substrate(
    name="kv_cache_write",
    launcher="kv_cache_write",
    reference="kv_cache_write_reference",
    dims={
        "heads": Dim(maximum=8),
        "page_size": Dim(maximum=32, extra_sizes=(16,)),
        "tokens": Dim(),
        "head_size": Dim(tile=BLOCK_FEATURES // 2, maximum=256),
    },
    tensors={
        "k": PER_TOKEN,
        "v": PER_TOKEN,
        "k_cache": CACHE,
        "v_cache": CACHE,
        "slot_mapping": Tensor(
            ("tokens",), "index", "(cdiv(tokens, page_size)+2)*page_size", distinct="all", sentinel=-1
        ),
    },
    supports=("float16", "bfloat16", "strides"),
    problems=[
        Problem(
            "kv_cache_write",
            "Write to a paged KV cache",
            official={
                "current": Official({"heads": 8, "page_size": 16, "tokens": 128, "head_size": 128}, "normal")
            },
        )
    ],
)
