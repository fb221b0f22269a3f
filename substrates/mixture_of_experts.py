"""A mixture of experts in two stages: choose each token's experts, then apply them in a grouped matmul."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_TOKENS = 16
BLOCK_COLS = 32
BLOCK_INNER = 32


@triton.jit(do_not_specialize=["n_tokens", "n_experts"])
def _routing_kernel(
    logits_ptr,
    weights_ptr,
    ids_ptr,
    n_tokens,
    n_experts,
    TOP_K: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_E: tl.constexpr,
):
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)[:, None]
    experts = tl.arange(0, BLOCK_E)[None, :]
    ranks = tl.arange(0, TOP_K)[None, :]
    token_mask = tokens < n_tokens
    available = token_mask & (experts < n_experts)
    logits = tl.load(logits_ptr + tokens * n_experts + experts, mask=available).to(tl.float32)

    chosen = tl.zeros((BLOCK_T, TOP_K), dtype=tl.float32)
    for rank in range(TOP_K):
        best = tl.max(tl.where(available, logits, float("-inf")), axis=1, keep_dims=True)
        expert = tl.min(tl.where(available & (logits == best), experts, BLOCK_E), axis=1, keep_dims=True)
        tl.store(ids_ptr + tokens * TOP_K + rank, expert, mask=token_mask)
        chosen = tl.where(ranks == rank, best, chosen)
        available = available & (experts != expert)

    powers = tl.exp(chosen - tl.max(chosen, axis=1, keep_dims=True))
    weights = powers / tl.sum(powers, axis=1, keep_dims=True)
    tl.store(weights_ptr + tokens * TOP_K + ranks, weights, mask=token_mask)


@triton.jit
def _grouped_matmul_kernel(
    x_ptr,
    w_ptr,
    weights_ptr,
    sorted_routes_ptr,
    offsets_ptr,
    y_ptr,
    N,
    K,
    TOP_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    expert = tl.program_id(2)
    first_row = tl.load(offsets_ptr + expert) + tl.program_id(0) * BLOCK_M
    end = tl.load(offsets_ptr + expert + 1)
    if first_row >= end:
        return

    rows = first_row + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    routes = tl.load(sorted_routes_ptr + rows, mask=rows < end)[:, None]
    row_mask = rows[:, None] < end
    col_mask = cols < N
    w_ptr += expert.to(tl.int64) * K * N
    total = tl.zeros((BLOCK_M, BLOCK_N), dtype=tl.float32)
    for start in range(0, K, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x_mask = row_mask & (inner[None, :] < K)
        x = tl.load(x_ptr + (routes // TOP_K) * K + inner[None, :], mask=x_mask, other=0.0)
        w = tl.load(w_ptr + inner[:, None] * N + cols, mask=(inner[:, None] < K) & col_mask, other=0.0)
        total += tl.dot(x, w, input_precision="ieee")
    weights = tl.load(weights_ptr + routes, mask=row_mask).to(tl.float32)
    tl.store(y_ptr + routes * N + cols, total * weights, mask=row_mask & col_mask)


def moe_routing(logits: torch.Tensor, *, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the softmax of each token's `top_k` largest logits, and their experts, best first.

    `top_k` is a power of two.
    """
    logits = logits.contiguous()
    n_tokens, n_experts = logits.shape
    weights = logits.new_empty((n_tokens, top_k))
    ids = logits.new_empty((n_tokens, top_k), dtype=torch.int32)
    _routing_kernel[(triton.cdiv(n_tokens, BLOCK_TOKENS),)](
        logits,
        weights,
        ids,
        n_tokens,
        n_experts,
        TOP_K=top_k,
        BLOCK_T=BLOCK_TOKENS,
        BLOCK_E=triton.next_power_of_2(n_experts),
    )
    return weights, ids


def moe_matmul(x: torch.Tensor, w: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
    """Each token's weighted sum of `x[token] @ w[expert]`, over its distinct experts in `ids`."""
    x = x.contiguous()
    w = w.contiguous()
    weights = weights.contiguous()
    n_tokens, top_k = ids.shape
    n_experts, k, n = w.shape
    # A route is one token's choice of one expert. Once they are sorted, each expert's routes are adjacent.
    sorted_ids, sorted_routes = ids.reshape(-1).contiguous().sort()
    offsets = torch.searchsorted(sorted_ids, torch.arange(n_experts + 1, dtype=ids.dtype, device=ids.device))
    y = x.new_empty((n_tokens, top_k, n), dtype=torch.float32)
    grid = (triton.cdiv(n_tokens, BLOCK_TOKENS), triton.cdiv(n, BLOCK_COLS), n_experts)
    _grouped_matmul_kernel[grid](
        x,
        w,
        weights,
        sorted_routes,
        offsets,
        y,
        n,
        k,
        TOP_K=top_k,
        BLOCK_M=BLOCK_TOKENS,
        BLOCK_N=BLOCK_COLS,
        BLOCK_K=BLOCK_INNER,
    )
    return y.sum(dim=1).to(x.dtype)


def moe_routing_reference(logits: torch.Tensor, *, top_k: int) -> tuple[torch.Tensor, torch.Tensor]:
    chosen, ids = logits.float().topk(top_k, dim=1)
    return chosen.softmax(dim=1).to(logits.dtype), ids.int()


def moe_matmul_reference(
    x: torch.Tensor, w: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    by_expert = x.float() @ w.float()
    routed = by_expert[ids, torch.arange(len(x), device=x.device)[:, None]]
    return (routed * weights.float()[:, :, None]).sum(dim=1).to(x.dtype)


SUPPORTS = ("float16", "bfloat16", "strides")

MOE_ROUTING = Substrate(
    name="moe_routing",
    launcher="moe_routing",
    reference="moe_routing_reference",
    dims={"tokens": Dim(tile=BLOCK_TOKENS, independent=True), "experts": Dim(minimum=4, maximum=256)},
    tensors={"logits": Tensor(("tokens", "experts"))},
    options={"top_k": 4},
    reduces=("top_k",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "moe_routing",
            "Top-k routing to experts",
            official={"current": Official({"tokens": 4096, "experts": 64}, "normal")},
        )
    ],
)

MOE_MATMUL = Substrate(
    name="moe_matmul",
    launcher="moe_matmul",
    reference="moe_matmul_reference",
    dims={
        "experts": Dim(minimum=2, maximum=64),
        "tokens": Dim(tile=BLOCK_TOKENS, independent=True),
        "k": Dim(tile=BLOCK_INNER),
        "n": Dim(tile=BLOCK_COLS, independent=True),
    },
    tensors={
        "x": Tensor(("tokens", "k")),
        "w": Tensor(("experts", "k", "n"), initialiser="fan-in", fan_in=("k",)),
        "weights": Tensor(("tokens", "top_k"), "positive", structure="softmax"),
        "ids": Tensor(("tokens", "top_k"), "index", "experts", dtype="int32", distinct="row"),
    },
    constants={"top_k": 2},
    reduces=("k", "top_k"),
    supports=SUPPORTS,
    problems=[
        Problem(
            "moe_matmul",
            "Grouped matmul over routed tokens",
            official={"current": Official({"experts": 8, "tokens": 256, "k": 256, "n": 256}, "normal")},
        )
    ],
)
