"""Fully connected and recurrent layers."""

import torch
from torch import Tensor

from independent.linear_algebra import Product, with_every_product


def linear(product: Product, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return product(x, weight.T) + bias


def _logistic(x: Tensor) -> Tensor:
    return torch.exp(-torch.nn.functional.softplus(-x, threshold=40))


def _tanh(x: Tensor) -> Tensor:
    shortfall = torch.expm1(-2 * x.abs())
    return torch.copysign(shortfall / (2 + shortfall), x)


def lstm(
    product: Product, projected: Tensor, h: Tensor, c: Tensor, weight: Tensor, bias: Tensor, *, reverse: bool
) -> Tensor:
    batch, steps, _ = projected.shape
    states = h.new_empty(batch, steps, 2, h.shape[1])
    for step in sorted(range(steps), reverse=reverse):
        i, f, g, o = ((projected[:, step] + bias) + product(h, weight.T)).chunk(4, dim=1)
        c = torch.addcmul(_logistic(i) * _tanh(g), _logistic(f), c)
        h = _tanh(c) / (1 + torch.exp(-o))
        states[:, step, 0], states[:, step, 1] = h, c
    return states


def gru(
    product: Product, projected: Tensor, h: Tensor, weight: Tensor, bias: Tensor, *, reverse: bool
) -> Tensor:
    batch, steps, _ = projected.shape
    states = h.new_empty(batch, steps, h.shape[1])
    for step in sorted(range(steps), reverse=reverse):
        x_r, x_z, x_n = projected[:, step].chunk(3, dim=1)
        h_r, h_z, h_n = (product(h, weight.T) + bias).chunk(3, dim=1)
        n = _tanh(torch.addcmul(x_n, _logistic(x_r + h_r), h_n))
        states[:, step] = h = _logistic(x_z + h_z) * h + _logistic(-x_z - h_z) * n
    return states


INDEPENDENT = {formula.__name__: with_every_product(formula) for formula in (linear, lstm, gru)}
