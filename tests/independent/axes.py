"""Sums, softmax and normalisation along rows or channels."""

import torch
from torch import Tensor

from independent.orders import Implementation, Summation, in_every_order


def row_sum(total: Summation, x: Tensor) -> Tensor:
    return total(x)


def row_mean(total: Summation, x: Tensor) -> Tensor:
    return total(x / x.shape[1])


def row_length(total: Summation, x: Tensor) -> Tensor:
    return total(x * x).sqrt()


def row_length_by_linalg(x: Tensor) -> Tensor:
    length: Tensor = torch.linalg.vector_norm(x, dim=1)
    return length


def _shifted_and_total(total: Summation, x: Tensor) -> tuple[Tensor, Tensor]:
    """Along the second axis, which both keep."""
    shifted = x - x.amax(1, keepdim=True)
    return shifted, total(shifted.exp().movedim(1, -1)).unsqueeze(1)


def softmax(total: Summation, x: Tensor, *, safe: bool = False) -> Tensor:
    shifted, totals = _shifted_and_total(total, x)
    y = shifted.exp() * totals.reciprocal()
    return y.nan_to_num() if safe else y


def log_softmax(total: Summation, x: Tensor) -> Tensor:
    shifted, totals = _shifted_and_total(total, x)
    return shifted - totals.log()


def logsumexp(total: Summation, x: Tensor) -> Tensor:
    _, totals = _shifted_and_total(total, x)
    return x.amax(1) + totals.squeeze(1).log()


def logsumexp_by_scan(x: Tensor) -> Tensor:
    return x.logcumsumexp(1)[:, -1]


def feature_norm(total: Summation, x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    centred = x - total(x)[..., None] / x.shape[2]
    return centred / (total(centred.square())[..., None] / x.shape[2] + eps).sqrt() * weight + bias


def feature_norm_by_scale_and_shift(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    variance, mean = torch.var_mean(x, dim=2, correction=0, keepdim=True)
    scale = weight * (variance + eps).rsqrt()
    return x * scale + (bias - mean * scale)


INDEPENDENT: dict[str, list[Implementation]] = {
    "row_sum": in_every_order(row_sum),
    "row_mean": in_every_order(row_mean),
    "row_length": [*in_every_order(row_length), row_length_by_linalg],
    "row_softmax": in_every_order(softmax),
    "row_log_softmax": in_every_order(log_softmax),
    "row_logsumexp": [*in_every_order(logsumexp), logsumexp_by_scan],
    "channel_softmax": in_every_order(softmax),
    "channel_logsumexp": [*in_every_order(logsumexp), logsumexp_by_scan],
    "feature_norm": [*in_every_order(feature_norm), feature_norm_by_scale_and_shift],
}
