"""The operators of a training library. Autograd takes their gradients."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation, Summation, chunked_sum, pairwise_sum, sequential_sum


class _SumInOrder(torch.autograd.Function):
    """Some orders go through NumPy, where autograd cannot follow."""

    @staticmethod
    def forward(ctx, x, total):
        ctx.shape = x.shape
        return total(x.detach()).clone()[..., None]

    @staticmethod
    def backward(ctx, dy):
        return dy.expand(ctx.shape), None


class _SpreadInOrder(torch.autograd.Function):
    """A broadcast, whose gradient is a sum."""

    @staticmethod
    def forward(ctx, x, size, total):
        ctx.total = total
        return x.expand(*x.shape[:-1], size).clone()

    @staticmethod
    def backward(ctx, dy):
        return ctx.total(dy)[..., None], None, None


def summed(total: Summation, x: Tensor) -> Tensor:
    """Along the last axis, which is kept."""
    return _SumInOrder.apply(x, total)


def spread(total: Summation, x: Tensor, like: Tensor) -> Tensor:
    """A last axis of one, as wide as that of `like`."""
    return _SpreadInOrder.apply(x, like.shape[-1], total)


def for_each_row(total: Summation, weight: Tensor, rows: int) -> Tensor:
    return _SpreadInOrder.apply(weight[..., None], rows, total).movedim(-1, 0)


def in_three_orders(formula: Implementation) -> list[Implementation]:
    def in_order(total: Summation) -> Implementation:
        def variant(*tensors: Tensor, **options: object) -> Tensor:
            return formula(total, *tensors, **options)

        variant.__name__ = f"{formula.__name__}_with_{total.__name__}"
        return variant

    return [in_order(total) for total in (sequential_sum, pairwise_sum, chunked_sum)]


# Rotary embedding


def rope_by_complex_product(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotated = torch.complex(*x.chunk(2, -1)) * torch.complex(cos, sin)[:, :, None]
    return torch.cat([rotated.real, rotated.imag], -1)


def rope_by_rolling(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    partners = x.roll(cos.shape[-1], -1)
    return torch.addcmul(x * cos.tile(2)[:, :, None], partners, torch.cat([-sin, sin], -1)[:, :, None])


def rope_by_matrices(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    matrices = torch.stack([torch.stack([cos, -sin], 2), torch.stack([sin, cos], 2)], 2)
    return (matrices[:, :, None] * torch.unflatten(x, -1, (1, 2, -1))).sum(-2).flatten(-2)


# Gated activations


def swiglu_by_sigmoid(gate: Tensor, up: Tensor) -> Tensor:
    return gate * up * gate.sigmoid()


def swiglu_by_logarithm(gate: Tensor, up: Tensor) -> Tensor:
    return gate * (up * F.logsigmoid(gate).exp())


def swiglu_by_glu(gate: Tensor, up: Tensor) -> Tensor:
    return F.glu(torch.cat([up, gate], 1), 1) * gate


def _gelu_argument(x: Tensor) -> Tensor:
    return math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x.square())


def geglu_by_tanh(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return gate * up * (1 + _gelu_argument(gate).tanh()) / 2


def geglu_by_sigmoid(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return (2 * _gelu_argument(gate)).sigmoid() * gate * up


def geglu_by_logarithm(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, 1)
    return gate * (up * F.logsigmoid(2 * _gelu_argument(gate)).exp())


# Softmax and cross entropy


def softmax_by_quotient(total: Summation, x: Tensor) -> Tensor:
    exponentials = (x - x.detach().amax(-1, keepdim=True)).exp()
    return exponentials / spread(total, summed(total, exponentials), x)


def softmax_by_logarithm(x: Tensor) -> Tensor:
    return x.log_softmax(-1).exp()


def cross_entropy_by_shifting(
    total: Summation, logits: Tensor, targets: Tensor, *, ignore_index: int
) -> Tensor:
    shifted = logits - logits.detach().amax(1, keepdim=True)
    losses = summed(total, shifted.exp()).log() - shifted.gather(1, targets[:, None])
    return losses[:, 0] * (targets != ignore_index)


def cross_entropy_by_logsumexp(logits: Tensor, targets: Tensor, *, ignore_index: int) -> Tensor:
    losses = logits.logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]
    return losses.masked_fill(targets == ignore_index, 0)


# Norms


def layer_norm_by_two_passes(
    total: Summation, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> Tensor:
    rows, cols = x.shape
    centred = x - spread(total, summed(total, x) / cols, x)
    deviation = (summed(total, centred.square()) / cols + eps).sqrt()
    normed = centred / spread(total, deviation, x)
    return normed * for_each_row(total, weight, rows) + for_each_row(total, bias, rows)


def layer_norm_by_moments(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    variance, mean = torch.var_mean(x, 1, correction=0, keepdim=True)
    return torch.addcmul(bias, x - mean, (variance + eps).rsqrt() * weight)


def rms_norm_by_quotient(
    total: Summation, x: Tensor, weight: Tensor, *, eps: float, group_size: int
) -> Tensor:
    groups = torch.unflatten(x, 1, (-1, group_size))
    rms = (summed(total, groups.square()) / group_size + eps).sqrt()
    return (groups / spread(total, rms, groups)).flatten(1) * for_each_row(total, weight, len(x))


def rms_norm_by_library(x: Tensor, weight: Tensor, *, eps: float, group_size: int) -> Tensor:
    return F.rms_norm(x.reshape(-1, group_size), (group_size,), eps=eps).view(x.shape) * weight


# Embedding


def _with_frozen_row(table: Tensor, row: int) -> Tensor:
    return torch.cat([table[:row], table[row : row + 1].detach(), table[row + 1 :]])


def embedding_by_indexing(ids: Tensor, table: Tensor, *, padding_idx: int) -> Tensor:
    return _with_frozen_row(table, padding_idx)[ids]


def embedding_backwards(ids: Tensor, table: Tensor, *, padding_idx: int) -> Tensor:
    return _with_frozen_row(table, padding_idx).index_select(0, ids.flip(0)).flip(0)


def embedding_by_one_hot_product(ids: Tensor, table: Tensor, *, padding_idx: int) -> Tensor:
    return F.one_hot(ids, len(table)).to(table.dtype) @ _with_frozen_row(table, padding_idx)


# Causal convolution


def _windows(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, 0, width - 1, 0)).unfold(1, width, 1)


def causal_conv_by_windows(total: Summation, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    windows = _windows(x, weight.shape[1]).flatten(0, 1)
    products = windows * for_each_row(total, weight, len(windows))
    z = summed(total, products)[..., 0] + for_each_row(total, bias, len(windows))
    return (z * z.sigmoid()).view(x.shape)


def causal_conv_by_shifts(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    z = bias
    for tap in weight.flip(1).unbind(1):
        z = torch.addcmul(z, x, tap)
        x = F.pad(x[:, :-1], (0, 0, 1, 0))
    return F.silu(z)


def decode_step_by_window(
    total: Summation, x: Tensor, ring: Tensor, cursors: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    sequences = torch.arange(len(x), device=x.device)
    updated = ring.index_put((sequences, cursors), x)
    oldest_first = cursors[:, None] + 1 + torch.arange(len(weight), device=x.device)
    window = updated.tile(2, 1)[sequences[:, None], oldest_first]
    return total((window * weight).mT), updated


# Attention


def _additive_mask(q: Tensor, bias: Tensor, causal: bool) -> Tensor:
    blocked = q.new_full((q.shape[1], bias.shape[1]), -math.inf if causal else 0).triu(1)
    return bias[:, None] + blocked


def attention_with_scaled_keys(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *, causal: bool) -> Tensor:
    scores = torch.baddbmm(_additive_mask(q, bias, causal), q, k.mT / math.sqrt(q.shape[-1]))
    return scores.softmax(-1) @ v


def attention_by_logarithm(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *, causal: bool) -> Tensor:
    scores = (k @ q.mT).mT / math.sqrt(q.shape[-1]) + _additive_mask(q, bias, causal)
    return scores.log_softmax(-1).exp() @ v


def attention_by_quotient(
    total: Summation, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *, causal: bool
) -> Tensor:
    scores = (q.flip(-1) / math.sqrt(q.shape[-1])) @ k.flip(-1).mT + _additive_mask(q, bias, causal)
    return softmax_by_quotient(total, scores) @ v


def attention_normalised_last(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *, causal: bool) -> Tensor:
    """Its backward pass subtracts the sum of `out * dout`, as flash attention's usually does."""
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + _additive_mask(q, bias, causal)
    exponentials = (scores - scores.detach().amax(-1, keepdim=True)).exp()
    return exponentials @ v / exponentials.sum(-1, keepdim=True)


INDEPENDENT = {
    "rope": [rope_by_complex_product, rope_by_rolling, rope_by_matrices],
    "swiglu": [swiglu_by_sigmoid, swiglu_by_logarithm, swiglu_by_glu],
    "geglu": [geglu_by_tanh, geglu_by_sigmoid, geglu_by_logarithm],
    "softmax_train": [*in_three_orders(softmax_by_quotient), softmax_by_logarithm],
    "cross_entropy_train": [*in_three_orders(cross_entropy_by_shifting), cross_entropy_by_logsumexp],
    "layer_norm_train": [*in_three_orders(layer_norm_by_two_passes), layer_norm_by_moments],
    "rms_norm_train": [*in_three_orders(rms_norm_by_quotient), rms_norm_by_library],
    "embedding": [embedding_by_indexing, embedding_backwards, embedding_by_one_hot_product],
    "causal_conv1d": [*in_three_orders(causal_conv_by_windows), causal_conv_by_shifts],
    "conv_decode_step": in_three_orders(decode_step_by_window),
    "flash_attention": [
        attention_with_scaled_keys,
        attention_by_logarithm,
        attention_normalised_last,
        *in_three_orders(attention_by_quotient),
    ],
}
