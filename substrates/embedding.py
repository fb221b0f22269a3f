"""An embedding table. Tokens repeat, so the backward pass adds into its rows atomically."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_TOKENS = 16
BLOCK_FEATURES = 32


@triton.jit
def _gather_kernel(
    ids_ptr, table_ptr, y_ptr, n_tokens, n_features, BLOCK_T: tl.constexpr, BLOCK_F: tl.constexpr
):
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    features = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    token_mask = tokens < n_tokens
    mask = token_mask[:, None] & (features[None, :] < n_features)
    ids = tl.load(ids_ptr + tokens, mask=token_mask)
    vectors = tl.load(table_ptr + ids[:, None] * n_features + features[None, :], mask=mask)
    tl.store(y_ptr + tokens[:, None] * n_features + features[None, :], vectors, mask=mask)


@triton.jit
def _scatter_kernel(
    ids_ptr,
    dy_ptr,
    dtable_ptr,
    dy_token_stride,
    dy_feature_stride,
    n_tokens,
    n_features,
    padding_idx,
    BLOCK_T: tl.constexpr,
    BLOCK_F: tl.constexpr,
):
    tokens = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T)
    features = tl.program_id(1) * BLOCK_F + tl.arange(0, BLOCK_F)
    # Lanes past the last token count as padding.
    ids = tl.load(ids_ptr + tokens, mask=tokens < n_tokens, other=padding_idx)
    mask = (ids[:, None] != padding_idx) & (features[None, :] < n_features)
    dy_ptrs = dy_ptr + tokens[:, None] * dy_token_stride + features[None, :] * dy_feature_stride
    dy = tl.load(dy_ptrs, mask=mask).to(tl.float32)
    tl.atomic_add(dtable_ptr + ids[:, None] * n_features + features[None, :], dy, mask=mask, sem="relaxed")


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ids, table, padding_idx):
        ids = ids.contiguous()
        table = table.contiguous()
        n_tokens, n_features = ids.shape[0], table.shape[1]
        y = table.new_empty((n_tokens, n_features))
        grid = (triton.cdiv(n_tokens, BLOCK_TOKENS), triton.cdiv(n_features, BLOCK_FEATURES))
        _gather_kernel[grid](
            ids, table, y, n_tokens, n_features, BLOCK_T=BLOCK_TOKENS, BLOCK_F=BLOCK_FEATURES
        )
        ctx.save_for_backward(ids, table)
        ctx.padding_idx = padding_idx
        return y

    @staticmethod
    def backward(ctx, dy):
        ids, table = ctx.saved_tensors
        n_tokens, n_features = dy.shape
        dtable = torch.zeros_like(table, dtype=torch.float32)
        grid = (triton.cdiv(n_tokens, BLOCK_TOKENS), triton.cdiv(n_features, BLOCK_FEATURES))
        _scatter_kernel[grid](
            ids,
            dy,
            dtable,
            dy.stride(0),
            dy.stride(1),
            n_tokens,
            n_features,
            ctx.padding_idx,
            BLOCK_T=BLOCK_TOKENS,
            BLOCK_F=BLOCK_FEATURES,
        )
        return None, dtable.to(table.dtype), None


def embedding(ids, table, *, padding_idx):
    """The row `padding_idx` is read like any other, but gets no gradient."""
    return _Embedding.apply(ids, table, padding_idx)


def embedding_reference(ids: torch.Tensor, table: torch.Tensor, *, padding_idx: int) -> torch.Tensor:
    # On a CPU, PyTorch would add up a row's gradient in half precision.
    return F.embedding(ids, table.float(), padding_idx).to(table.dtype)


EMBEDDING = Substrate(
    name="embedding",
    launcher="embedding",
    reference="embedding_reference",
    dims={
        "tokens": Dim(tile=BLOCK_TOKENS, independent=True),
        "vocabulary": Dim(minimum=2),
        "features": Dim(tile=BLOCK_FEATURES),
    },
    tensors={
        "ids": Tensor(("tokens",), "index", below="vocabulary"),
        "table": Tensor(("vocabulary", "features")),
    },
    options={"padding_idx": 1},
    supports=("float16", "bfloat16", "strides"),
    backward=Backward(of=("table",), upstream={"dy": Tensor(("tokens", "features"))}, reduces=("tokens",)),
    problems=[Problem("embedding", "Embedding")],
)
