"""Batch, instance, group and L1 norms."""

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation, Summation, in_every_order


def _moments(total: Summation, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and the mean of each row."""
    mean = total(rows) / rows.shape[1]
    return total((rows - mean[:, None]).square()) / rows.shape[1], mean


def _standardised(total: Summation, rows: Tensor, eps: float) -> Tensor:
    variance, mean = _moments(total, rows)
    return (rows - mean[:, None]) / (variance + eps).sqrt()[:, None]


def _per_channel(values: Tensor) -> Tensor:
    return values[..., None, None]


def batch_norm(
    total: Summation,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    training: bool,
    eps: float,
) -> Tensor:
    if training:
        variance, mean = _moments(total, x.transpose(0, 1).flatten(1))
    return (x - _per_channel(mean)) * _per_channel(weight / (variance + eps).sqrt()) + _per_channel(bias)


def batch_norm_by_scale_and_shift(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, training: bool, eps: float
) -> Tensor:
    if training:
        variance, mean = torch.var_mean(x, dim=(0, 2, 3), correction=0)
    scale = weight * (variance + eps).rsqrt()
    return x * _per_channel(scale) + _per_channel(bias - mean * scale)


def instance_norm(total: Summation, x: Tensor, *, eps: float) -> Tensor:
    return _standardised(total, x.flatten(2).flatten(0, 1), eps).reshape(x.shape)


def instance_norm_by_layer_norm(x: Tensor, *, eps: float) -> Tensor:
    return F.layer_norm(x, x.shape[2:], eps=eps)


def group_norm(
    total: Summation, x: Tensor, weight: Tensor, bias: Tensor, *, groups: int, eps: float
) -> Tensor:
    standardised = _standardised(total, x.reshape(len(x) * groups, -1), eps)
    return standardised.reshape(x.shape) * _per_channel(weight) + _per_channel(bias)


def group_norm_by_channel_moments(
    x: Tensor, weight: Tensor, bias: Tensor, *, groups: int, eps: float
) -> Tensor:
    """A group's variance is the mean of its channels' variances, plus the variance of their means."""
    variances, means = torch.var_mean(torch.unflatten(x, 1, (groups, -1)), dim=(3, 4), correction=0)
    between, mean = torch.var_mean(means, dim=2, correction=0, keepdim=True)
    scale = weight.reshape(groups, -1) * (variances.mean(2, keepdim=True) + between + eps).rsqrt()
    shift = bias.reshape(groups, -1) - mean * scale
    return x * _per_channel(scale.flatten(1)) + _per_channel(shift.flatten(1))


def l1_norm(total: Summation, x: Tensor) -> Tensor:
    return x * (x.shape[1] / total(x.abs()))[:, None]


def l1_norm_by_signed_parts(x: Tensor) -> Tensor:
    return x / (x.clamp(min=0).mean(1, keepdim=True) - x.clamp(max=0).mean(1, keepdim=True))


INDEPENDENT: dict[str, list[Implementation]] = {
    "batch_norm": [*in_every_order(batch_norm), batch_norm_by_scale_and_shift],
    "instance_norm": [*in_every_order(instance_norm), instance_norm_by_layer_norm],
    "group_norm": [*in_every_order(group_norm), group_norm_by_channel_moments],
    "l1_norm": [*in_every_order(l1_norm), l1_norm_by_signed_parts],
}
