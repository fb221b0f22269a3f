"""Rotary position embedding, with a table of angles for each sample of the batch."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_HEADS = 16


@triton.jit
def _rotate_kernel(
    x_ptr,
    cos_ptr,
    sin_ptr,
    y_ptr,
    x_batch_stride,
    x_token_stride,
    x_head_stride,
    x_feature_stride,
    n_tokens,
    n_heads,
    n_pairs,
    INVERSE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    batch = row // n_tokens
    token = row % n_tokens
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    pairs = tl.arange(0, BLOCK_P)[None, :]
    pair_mask = pairs < n_pairs
    mask = (heads < n_heads) & pair_mask

    angles = batch * n_tokens * n_pairs + token * n_pairs + pairs
    cos = tl.load(cos_ptr + angles, mask=pair_mask).to(tl.float32)
    sin = tl.load(sin_ptr + angles, mask=pair_mask).to(tl.float32)
    if INVERSE:
        sin = -sin

    x_ptr += batch * x_batch_stride + token * x_token_stride
    x_ptrs = x_ptr + heads * x_head_stride + pairs * x_feature_stride
    first = tl.load(x_ptrs, mask=mask).to(tl.float32)
    second = tl.load(x_ptrs + n_pairs * x_feature_stride, mask=mask).to(tl.float32)

    y_ptrs = y_ptr + (row * n_heads + heads) * 2 * n_pairs + pairs
    tl.store(y_ptrs, first * cos - second * sin, mask=mask)
    tl.store(y_ptrs + n_pairs, second * cos + first * sin, mask=mask)


def _rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, inverse: bool = False) -> torch.Tensor:
    n_samples, n_tokens, n_heads, _ = x.shape
    n_pairs = cos.shape[-1]
    y = x.new_empty(x.shape)
    grid = (n_samples * n_tokens, triton.cdiv(n_heads, BLOCK_HEADS))
    _rotate_kernel[grid](
        x,
        cos,
        sin,
        y,
        x.stride(0),
        x.stride(1),
        x.stride(2),
        x.stride(3),
        n_tokens,
        n_heads,
        n_pairs,
        INVERSE=inverse,
        BLOCK_H=BLOCK_HEADS,
        BLOCK_P=triton.next_power_of_2(n_pairs),
    )
    return y


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, cos, sin):
        cos = cos.contiguous()
        sin = sin.contiguous()
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin)

    @staticmethod
    def backward(ctx, dy):
        cos, sin = ctx.saved_tensors
        return _rotate(dy, cos, sin, inverse=True), None, None


def rope(x, cos, sin):
    """Feature `i` of each head is paired with feature `i` of its second half."""
    return _Rope.apply(x, cos, sin)


def rope_reference(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


ACTIVATIONS = Tensor(("batch", "tokens", "heads", "2*pairs"))
TABLE = Tensor(("batch", "tokens", "pairs"))

ROPE = Substrate(
    name="rope",
    launcher="rope",
    reference="rope_reference",
    dims={
        "batch": Dim(independent=True),
        "tokens": Dim(independent=True),
        "heads": Dim(tile=BLOCK_HEADS, independent=True),
    },
    tensors={"x": ACTIVATIONS, "cos": TABLE, "sin": TABLE},
    constants={"pairs": 12},
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("x",), upstream={"dy": ACTIVATIONS}),
    problems=[Problem("rope", "Rotary position embedding")],
)
