"""Tanh, SELU and hard sigmoid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation

_SELU_SCALE = 1.0507009873554805
_SELU_ALPHA = 1.6732632423543772


def tanh_by_sigmoid(x: Tensor) -> Tensor:
    return 2 * (2 * x).sigmoid() - 1


def tanh_by_exponential(x: Tensor) -> Tensor:
    return 1 - 2 / ((2 * x).exp() + 1)


def tanh_by_hyperbolic_ratio(x: Tensor) -> Tensor:
    bounded = x.clamp(-20, 20)
    return bounded.sinh() / bounded.cosh()


def selu_by_elu(x: Tensor) -> Tensor:
    return _SELU_SCALE * F.elu(x, _SELU_ALPHA)


def selu_by_subtraction(x: Tensor) -> Tensor:
    depth = _SELU_SCALE * _SELU_ALPHA
    return torch.where(x > 0, _SELU_SCALE * x, depth * x.exp() - depth)


def selu_by_clamps(x: Tensor) -> Tensor:
    return _SELU_SCALE * (x.relu() + _SELU_ALPHA * x.clamp(max=0).expm1())


def hard_sigmoid_by_clamping_last(x: Tensor) -> Tensor:
    return (x / 6 + 0.5).clamp(0, 1)


def hard_sigmoid_by_hardtanh(x: Tensor) -> Tensor:
    return (F.hardtanh(x / 3) + 1) / 2


def hard_sigmoid_by_relus(x: Tensor) -> Tensor:
    return ((x + 3).relu() - (x - 3).relu()) / 6


INDEPENDENT: dict[str, list[Implementation]] = {
    "tanh": [tanh_by_sigmoid, tanh_by_exponential, tanh_by_hyperbolic_ratio],
    "selu": [selu_by_elu, selu_by_subtraction, selu_by_clamps],
    "hard_sigmoid": [hard_sigmoid_by_clamping_last, hard_sigmoid_by_hardtanh, hard_sigmoid_by_relus],
}
