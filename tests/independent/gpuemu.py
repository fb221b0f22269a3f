"""The gpuemu corpus's operators, by other formulas and in other orders."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Summation, in_every_order

_GELU_SLOPE = math.sqrt(2 / math.pi)


def _gelu_inner(x: Tensor) -> Tensor:
    return _GELU_SLOPE * x * (1 + 0.044715 * x.square())


def gelu_by_tanh(x: Tensor) -> Tensor:
    return x / 2 * (1 + torch.tanh(_gelu_inner(x)))


def gelu_by_sigmoid(x: Tensor) -> Tensor:
    return x * torch.sigmoid(2 * _gelu_inner(x))


def gelu_by_exp(x: Tensor) -> Tensor:
    return x - x / (torch.exp(2 * _gelu_inner(x)) + 1)


def sigmoid_by_tanh(x: Tensor) -> Tensor:
    return (1 + torch.tanh(x / 2)) / 2


def sigmoid_by_softplus(x: Tensor) -> Tensor:
    return torch.exp(-F.softplus(-x))


def sigmoid_by_sign(x: Tensor) -> Tensor:
    return torch.exp(x.clamp(max=0)) / (1 + torch.exp(-x.abs()))


def silu_by_tanh(x: Tensor) -> Tensor:
    return x * sigmoid_by_tanh(x)


def silu_by_softplus(x: Tensor) -> Tensor:
    return x * sigmoid_by_softplus(x)


def silu_by_division(x: Tensor) -> Tensor:
    return x / (1 + torch.exp(-x))


def tanh_by_sigmoid(x: Tensor) -> Tensor:
    return 2 * torch.sigmoid(2 * x) - 1


def tanh_by_exp(x: Tensor) -> Tensor:
    return 1 - 2 / (torch.exp(2 * x) + 1)


def tanh_by_expm1(x: Tensor) -> Tensor:
    fall = torch.expm1(-2 * x.abs())
    return torch.copysign(fall / (2 + fall), x)


def relu_by_abs(x: Tensor) -> Tensor:
    return (x + x.abs()) / 2


def relu_by_mask(x: Tensor) -> Tensor:
    return x * (x > 0)


def relu_by_clamp(x: Tensor) -> Tensor:
    return x.clamp(min=0)


def leaky_relu_by_maximum(x: Tensor) -> Tensor:
    return torch.maximum(x, x / 100)


def leaky_relu_by_parts(x: Tensor) -> Tensor:
    return x.clamp(min=0) + 0.01 * x.clamp(max=0)


def leaky_relu_by_abs(x: Tensor) -> Tensor:
    return 0.505 * x + 0.495 * x.abs()


def elu_by_expm1(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, torch.expm1(x))


def elu_by_parts(x: Tensor) -> Tensor:
    return x.clamp(min=0) + torch.exp(x.clamp(max=0)) - 1


def elu_by_exp2(x: Tensor) -> Tensor:
    return torch.maximum(x, torch.exp2(x.clamp(max=0) / math.log(2)) - 1)


def softmax(total: Summation, x: Tensor) -> Tensor:
    weights = torch.exp(x - x.amax(-1, keepdim=True))
    return weights * (1 / total(weights))[..., None]


def rms_norm(total: Summation, x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(total(x * x / x.shape[-1]) + eps)[..., None]


def l2_norm(total: Summation, x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(total(x * x) + eps)[..., None]


def matmul(total: Summation, a: Tensor, b: Tensor) -> Tensor:
    return total(a[:, None, :] * b.T[None, :, :])


def attention(total: Summation, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = matmul(total, q, k.T) / math.sqrt(q.shape[1])
    return matmul(total, softmax(total, scores), v)


INDEPENDENT = {
    "gpuemu_gelu": [gelu_by_tanh, gelu_by_sigmoid, gelu_by_exp],
    "gpuemu_silu": [silu_by_tanh, silu_by_softplus, silu_by_division],
    "gpuemu_sigmoid": [sigmoid_by_tanh, sigmoid_by_softplus, sigmoid_by_sign],
    "gpuemu_tanh": [tanh_by_sigmoid, tanh_by_exp, tanh_by_expm1],
    "gpuemu_relu": [relu_by_abs, relu_by_mask, relu_by_clamp],
    "gpuemu_leaky_relu": [leaky_relu_by_maximum, leaky_relu_by_parts, leaky_relu_by_abs],
    "gpuemu_elu": [elu_by_expm1, elu_by_parts, elu_by_exp2],
    "gpuemu_softmax": in_every_order(softmax),
    "gpuemu_rms_norm": in_every_order(rms_norm),
    "gpuemu_l2_norm": in_every_order(l2_norm),
    "gpuemu_matmul": in_every_order(matmul),
    "gpuemu_attention": in_every_order(attention),
    "gpuemu_flash_attention": in_every_order(attention),
}
