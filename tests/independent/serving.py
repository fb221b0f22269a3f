"""Attention over packed and paged sequences, cache writes, and mixtures of experts."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.linear_algebra import Product, with_every_product
from independent.orders import Implementation

Pair = tuple[Tensor, Tensor]


def varlen_attention(product: Product, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor) -> Tensor:
    """All the tokens at once, under a block-diagonal mask."""
    tokens = torch.arange(len(q), device=q.device)
    sequences = (tokens[:, None] >= cu_seqlens).sum(1)
    visible = (sequences[:, None] == sequences) & (tokens[:, None] >= tokens)
    kv_heads = torch.arange(q.shape[1], device=q.device) * k.shape[1] // q.shape[1]
    scores = product(q.transpose(0, 1), k[:, kv_heads].permute(1, 2, 0)) / math.sqrt(q.shape[-1])
    scores = torch.where(visible, scores, -math.inf)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return (product(powers, v[:, kv_heads].transpose(0, 1)) / powers.sum(-1, keepdim=True)).transpose(0, 1)


def paged_attention(
    product: Product, q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor
) -> Tensor:
    """One sequence at a time, in base 2, on a copy of only the slots that it uses."""
    outputs = []
    for query, pages, length in zip(q, page_table.tolist(), lengths.tolist(), strict=True):
        k, v = (torch.cat([cache[page] for page in pages])[:length] for cache in (k_cache, v_cache))
        grouped = torch.stack(query.chunk(k.shape[1])) * (math.log2(math.e) / math.sqrt(q.shape[-1]))
        scores = product(grouped, k.permute(1, 2, 0))
        powers = (scores - scores.amax(-1, keepdim=True)).exp2()
        outputs.append(product(powers / powers.sum(-1, keepdim=True), v.transpose(0, 1)).flatten(0, 1))
    return torch.stack(outputs)


def write_token_by_token(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Pair:
    k_cache, v_cache = k_cache.clone(), v_cache.clone()
    for token, slot in enumerate(slots.tolist()):
        if slot != -1:
            page, position = divmod(slot, k_cache.shape[2])
            k_cache[page, :, position], v_cache[page, :, position] = k[token], v[token]
    return k_cache, v_cache


def write_with_a_spare_page(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Pair:
    """Slot -1 is the last of a page that is then thrown away."""

    def written(new: Tensor, cache: Tensor) -> Tensor:
        by_slot = torch.cat([cache, cache[:1]]).transpose(1, 2)
        return by_slot.flatten(0, 1).index_put((slots,), new).view(by_slot.shape)[:-1].transpose(1, 2)

    return written(k, k_cache), written(v, v_cache)


def write_by_gathering(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> Pair:
    pages, _, page_size, _ = k_cache.shape
    every_slot = torch.arange(pages * page_size, device=k.device).view(pages, page_size, 1)
    is_new, tokens = (every_slot == slots).max(-1)

    def written(new: Tensor, cache: Tensor) -> Tensor:
        return torch.where(is_new[:, None, :, None], new[tokens].transpose(1, 2), cache)

    return written(k, k_cache), written(v, v_cache)


def route_by_repeated_argmax(logits: Tensor, *, top_k: int) -> Pair:
    left, chosen = logits, []
    for _ in range(top_k):
        chosen.append(left.argmax(1, keepdim=True))
        left = left.scatter(1, chosen[-1], -math.inf)
    ids = torch.cat(chosen, 1)
    probabilities = logits.softmax(1).gather(1, ids)
    return probabilities / probabilities.sum(1, keepdim=True), ids.int()


def route_by_counting(logits: Tensor, *, top_k: int) -> Pair:
    """An expert's rank is the number of experts that beat it."""
    experts = torch.arange(logits.shape[1], device=logits.device)
    own, other = logits[:, :, None], logits[:, None]
    ranks = ((other > own) | ((other == own) & (experts < experts[:, None]))).sum(2)
    ids = ranks.argsort(1)[:, :top_k]
    chosen = logits.gather(1, ids)
    return (chosen[:, None] - chosen[:, :, None]).exp().sum(2).reciprocal(), ids.int()


def route_by_sorting(logits: Tensor, *, top_k: int) -> Pair:
    """Of equal logits, the last wins."""
    ids = logits.argsort(dim=1, stable=True).flip(1)[:, :top_k]
    return F.log_softmax(logits.gather(1, ids), 1).exp(), ids.int()


def moe_matmul(product: Product, x: Tensor, w: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
    """One expert at a time, with the routing weight applied before the product."""
    y = x.new_zeros(len(x), w.shape[2])
    for expert, matrix in enumerate(w):
        tokens, ranks = torch.where(ids == expert)
        y[tokens] += product(x[tokens] * weights[tokens, ranks, None], matrix)
    return y


INDEPENDENT: dict[str, list[Implementation]] = {
    "varlen_attention": with_every_product(varlen_attention),
    "paged_attention": with_every_product(paged_attention),
    "kv_cache_write": [write_token_by_token, write_with_a_spare_page, write_by_gathering],
    "moe_routing": [route_by_repeated_argmax, route_by_counting, route_by_sorting],
    "moe_matmul": with_every_product(moe_matmul),
}
