"""The gpuemu corpus's attention with one head: through a matrix of scores, and with an online softmax."""

from typing import Any

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Problem, Substrate, Tensor

BLOCK_KEYS = 32
BLOCK_DEPTH = 32


@triton.jit
def _scores(query_ptr, k_ptr, keys, n_keys, depth, scale, KEYS: tl.constexpr, DEPTH: tl.constexpr):
    """One query against a tile of keys."""
    products = tl.zeros((KEYS, DEPTH), tl.float32)
    for start in range(0, depth, DEPTH):
        features = start + tl.arange(0, DEPTH)[None, :]
        inside = features < depth
        # Scaled last, a large score could fuse with the subtraction of its maximum, and no longer cancel.
        query = tl.load(query_ptr + features, mask=inside, other=0.0).to(tl.float32) * scale
        key = tl.load(
            k_ptr + keys[:, None] * depth + features, mask=(keys[:, None] < n_keys) & inside, other=0.0
        )
        products += query * key
    return tl.sum(products, axis=1)


@triton.jit
def _weighted_values(v_ptr, weights, keys, features, n_keys, depth):
    inside = (keys[:, None] < n_keys) & (features[None, :] < depth)
    values = tl.load(v_ptr + keys[:, None] * depth + features[None, :], mask=inside, other=0.0)
    return tl.sum(weights[:, None] * values, axis=0)


@triton.jit
def _scores_kernel(q_ptr, k_ptr, scores_ptr, n_keys, depth, scale, KEYS: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0)
    keys = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    scores = _scores(q_ptr + row * depth, k_ptr, keys, n_keys, depth, scale, KEYS, DEPTH)
    tl.store(scores_ptr + row * n_keys + keys, scores, mask=keys < n_keys)


@triton.jit
def _average_kernel(scores_ptr, v_ptr, out_ptr, n_keys, depth, KEYS: tl.constexpr, DEPTH: tl.constexpr):
    row = tl.program_id(0)
    features = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    scores_ptr += row * n_keys
    peak = float("-inf")
    for start in range(0, n_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        scores = tl.load(scores_ptr + keys, mask=keys < n_keys, other=float("-inf"))
        peak = tl.maximum(peak, tl.max(scores, axis=0))
    mass = 0.0
    mixture = tl.zeros((DEPTH,), tl.float32)
    for start in range(0, n_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        weights = tl.exp(tl.load(scores_ptr + keys, mask=keys < n_keys, other=float("-inf")) - peak)
        mass += tl.sum(weights, axis=0)
        mixture += _weighted_values(v_ptr, weights, keys, features, n_keys, depth)
    tl.store(out_ptr + row * depth + features, mixture / mass, mask=features < depth)


@triton.jit
def _flash_kernel(
    q_ptr, k_ptr, v_ptr, out_ptr, n_keys, depth, scale, KEYS: tl.constexpr, DEPTH: tl.constexpr
):
    row = tl.program_id(0)
    features = tl.program_id(1) * DEPTH + tl.arange(0, DEPTH)
    peak = float("-inf")
    mass = 0.0
    mixture = tl.zeros((DEPTH,), tl.float32)
    for start in range(0, n_keys, KEYS):
        keys = start + tl.arange(0, KEYS)
        scores = _scores(q_ptr + row * depth, k_ptr, keys, n_keys, depth, scale, KEYS, DEPTH)
        scores = tl.where(keys < n_keys, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=0))
        shrink = tl.exp(peak - new_peak)
        weights = tl.exp(scores - new_peak)
        mass = mass * shrink + tl.sum(weights, axis=0)
        mixture = mixture * shrink + _weighted_values(v_ptr, weights, keys, features, n_keys, depth)
        peak = new_peak
    tl.store(out_ptr + row * depth + features, mixture / mass, mask=features < depth)


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    n_queries, depth = q.shape
    n_keys = k.shape[0]
    scores = torch.empty((n_queries, n_keys), dtype=torch.float32, device=q.device)
    out = torch.empty_like(q)
    _scores_kernel[(n_queries, triton.cdiv(n_keys, BLOCK_KEYS))](
        q, k, scores, n_keys, depth, depth**-0.5, KEYS=BLOCK_KEYS, DEPTH=BLOCK_DEPTH
    )
    _average_kernel[(n_queries, triton.cdiv(depth, BLOCK_DEPTH))](
        scores, v, out, n_keys, depth, KEYS=BLOCK_KEYS, DEPTH=BLOCK_DEPTH
    )
    return out


def flash_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    q = q.contiguous()
    k = k.contiguous()
    v = v.contiguous()
    n_queries, depth = q.shape
    out = torch.empty_like(q)
    _flash_kernel[(n_queries, triton.cdiv(depth, BLOCK_DEPTH))](
        q, k, v, out, k.shape[0], depth, depth**-0.5, KEYS=BLOCK_KEYS, DEPTH=BLOCK_DEPTH
    )
    return out


def attention_reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    # Scores need fp32 in any dtype. The oracle keeps these casts from narrowing its own fp64 run.
    scores = q.float() @ k.float().T / q.shape[1] ** 0.5
    return (torch.softmax(scores, dim=-1) @ v.float()).to(q.dtype)


SCHEMA: dict[str, Any] = {
    "reference": "attention_reference",
    "dims": {"queries": Dim(independent=True), "keys": Dim(tile=BLOCK_KEYS), "depth": Dim(tile=BLOCK_DEPTH)},
    "tensors": {
        "q": Tensor(("queries", "depth")),
        "k": Tensor(("keys", "depth")),
        "v": Tensor(("keys", "depth")),
    },
    "reduces": ("keys",),
    "supports": ("float16", "bfloat16", "strides"),
}

ATTENTION = Substrate(
    name="gpuemu_attention",
    launcher="attention",
    problems=[Problem("gpuemu/attention", "Attention with one head")],
    **SCHEMA,
)

FLASH_ATTENTION = Substrate(
    name="gpuemu_flash_attention",
    launcher="flash_attention",
    problems=[Problem("gpuemu/flash_attention", "Flash attention with one head")],
    **SCHEMA,
)
