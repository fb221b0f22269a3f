"""Mish, hard swish, exp, clamps, and arithmetic with numbers or between tensors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation


def mish_by_softplus(x: Tensor) -> Tensor:
    return x * F.softplus(x).tanh()


def mish_by_sigmoid(x: Tensor) -> Tensor:
    square = (-x).sigmoid().square()
    return x * (1 - square) / (1 + square)


def mish_by_logarithm(x: Tensor) -> Tensor:
    return x * (1 + x.exp()).log().tanh()


def hard_swish_by_hard_sigmoid(x: Tensor) -> Tensor:
    return x * F.hardsigmoid(x)


def hard_swish_by_clamping_last(x: Tensor) -> Tensor:
    return x * (x / 6 + 0.5).clamp(0, 1)


def hard_swish_by_pieces(x: Tensor) -> Tensor:
    return torch.where(x.abs() < 3, x * x / 6 + x / 2, x.relu())


def exponential_in_base_two(x: Tensor) -> Tensor:
    return (x * math.log2(math.e)).exp2()


def exponential_by_squaring(x: Tensor) -> Tensor:
    return (x / 2).exp().square()


def exponential_by_reciprocal(x: Tensor) -> Tensor:
    return (-x).exp().reciprocal()


def clamp_by_selection(x: Tensor, *, low: float, high: float) -> Tensor:
    return torch.where(x > high, high, torch.where(x < low, low, x))


def clamp_from_above(x: Tensor, *, low: float, high: float) -> Tensor:
    return x.clamp_max(high).clamp_min(low)


def clamp_by_median(x: Tensor, *, low: float, high: float) -> Tensor:
    return torch.stack([x, torch.full_like(x, low), torch.full_like(x, high)]).sort(0).values[1]


def scale_shift_by_shifting_first(x: Tensor, *, scale: float, shift: float) -> Tensor:
    return scale * (x + shift / scale)


def scale_shift_fused(x: Tensor, *, scale: float, shift: float) -> Tensor:
    return torch.full_like(x, shift).add(x, alpha=scale)


def scale_shift_by_division(x: Tensor, *, scale: float, shift: float) -> Tensor:
    return x / (1 / scale) + shift


def add_in_two_steps(a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    return alpha * b + a


def add_by_scaling_last(a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    return alpha * (a / alpha + b)


def add_by_halves(a: Tensor, b: Tensor, *, alpha: float) -> Tensor:
    half = alpha / 2 * b
    return half + a + half


def multiply_by_reduction(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b]).prod(0)


def multiply_by_thirds(a: Tensor, b: Tensor) -> Tensor:
    return (a / 3) * (3 * b)


def multiply_by_logarithms(a: Tensor, b: Tensor) -> Tensor:
    return a.sign() * b.sign() * (a.abs().log() + b.abs().log()).exp()


def divide_by_reciprocal(a: Tensor, b: Tensor) -> Tensor:
    return a * b.reciprocal()


def divide_by_roots(a: Tensor, b: Tensor) -> Tensor:
    return a * b.rsqrt() * b.rsqrt()


def divide_upside_down(a: Tensor, b: Tensor) -> Tensor:
    return (b / a).reciprocal()


def minimum_by_selection(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(a < b, a, b)


def minimum_by_maximum(a: Tensor, b: Tensor) -> Tensor:
    return -torch.maximum(-a, -b)


def minimum_by_reduction(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack([a, b]).amin(0)


def fill_by_selection(a: Tensor, mask: Tensor, *, value: float) -> Tensor:
    return torch.where(mask, value, a)


def fill_by_products(a: Tensor, mask: Tensor, *, value: float) -> Tensor:
    return a * ~mask + value * mask.to(a.dtype)


def fill_by_indexing(a: Tensor, mask: Tensor, *, value: float) -> Tensor:
    return a.index_put((mask,), a.new_tensor(value))


INDEPENDENT: dict[str, list[Implementation]] = {
    "mish": [mish_by_softplus, mish_by_sigmoid, mish_by_logarithm],
    "hard_swish": [hard_swish_by_hard_sigmoid, hard_swish_by_clamping_last, hard_swish_by_pieces],
    "exponential": [exponential_in_base_two, exponential_by_squaring, exponential_by_reciprocal],
    "clamp": [clamp_by_selection, clamp_from_above, clamp_by_median],
    "scale_shift": [scale_shift_by_shifting_first, scale_shift_fused, scale_shift_by_division],
    "broadcast_add": [add_in_two_steps, add_by_scaling_last, add_by_halves],
    "broadcast_multiply": [multiply_by_reduction, multiply_by_thirds, multiply_by_logarithms],
    "broadcast_divide": [divide_by_reciprocal, divide_by_roots, divide_upside_down],
    "broadcast_minimum": [minimum_by_selection, minimum_by_maximum, minimum_by_reduction],
    "masked_fill": [fill_by_selection, fill_by_products, fill_by_indexing],
}
