"""Elementwise functions of one tensor."""

import math
from collections.abc import Sequence

import torch

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers
from kernelmut.worker.memory.fresh import reach_of

_aten = torch.ops.aten

_WITHOUT_OPTIONS = {
    _aten.relu.default: "relu",
    _aten.sigmoid.default: "sigmoid",
    _aten.tanh.default: "tanh",
    _aten.silu.default: "swish",
    _aten.hardsigmoid.default: "hard_sigmoid",
    _aten.hardswish.default: "hard_swish",
    _aten.mish.default: "mish",
    _aten.exp.default: "exponential",
}
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_LINEAR_SOFTPLUS = 20
"""Above this value, softplus(x) rounds to x."""
_TILED_BY_ROW = ("tanh", "selu")
_LONGEST_ROW = 2**24
"""The longest row for kernels that put a row's tiles on a grid axis limited to 65,535 programs."""


def map_elements(
    launch: KernelLaunch, substrate: str, x: torch.Tensor, **options: float
) -> torch.Tensor | None:
    """Apply a substrate that takes one matrix to a tensor of any rank."""
    order = memory_order(x)
    x = permuted(x.float(), order)
    matrix = x
    if x.dim() != 2:
        cols = math.prod(x.shape[1:]) if x.dim() > 1 else x.numel()
        for size in x.shape[1:-1]:
            cols //= size if cols > _LONGEST_ROW else 1
        matrix = x.reshape(-1, cols)
    if substrate in _TILED_BY_ROW and (matrix.size(1) > _LONGEST_ROW or not fits_int32(matrix)):
        return None
    y = launch(substrate, matrix, **options)
    return unpermuted(y if y.shape == x.shape else y.view(x.shape), order)


def memory_order(x: torch.Tensor) -> list[int]:
    """A tensor's axes, ordered from the largest stride to the smallest.

    PyTorch gives an elementwise result the same order in memory, so following the order saves copies.
    """
    if x.is_contiguous() or is_broadcast(x):
        return list(range(x.dim()))
    return sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])


def is_broadcast(x: torch.Tensor) -> bool:
    """Whether some axis longer than 1 has a stride of 0."""
    return any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def permuted(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor with its axes in this order."""
    return x if list(order) == sorted(order) else x.permute(*order)


def unpermuted(x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The inverse of `permuted`."""
    return permuted(x, [order.index(axis) for axis in range(len(order))])


def fits_int32(x: torch.Tensor) -> bool:
    """Whether 32-bit offsets reach every element."""
    return max(reach_of(x), x.numel()) < 2**31


def _lower_to(function: object, substrate: str) -> None:
    @lowers(function)
    def adapter(launch: KernelLaunch, x: torch.Tensor) -> torch.Tensor | None:
        return map_elements(launch, substrate, x)


for _function, _substrate in _WITHOUT_OPTIONS.items():
    _lower_to(_function, _substrate)


@lowers(_aten.leaky_relu.default)
def leaky_relu(launch: KernelLaunch, x: torch.Tensor, negative_slope: float = 0.01) -> torch.Tensor | None:
    return map_elements(launch, "leaky_relu", x, negative_slope=float(negative_slope))


@lowers(_aten.gelu.default)
def gelu(launch: KernelLaunch, x: torch.Tensor, *, approximate: str = "none") -> torch.Tensor | None:
    substrate = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return map_elements(launch, substrate, x) if substrate else None


@lowers(_aten.elu.default)
def elu(
    launch: KernelLaunch, x: torch.Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1
) -> torch.Tensor | None:
    if (alpha, scale, input_scale) == (_SELU_ALPHA, _SELU_SCALE, 1):
        return map_elements(launch, "selu", x)
    return map_elements(launch, "elu", x, alpha=float(alpha)) if scale == input_scale == 1 else None


@lowers(_aten.softplus.default)
def softplus(
    launch: KernelLaunch, x: torch.Tensor, beta: float = 1, threshold: float = 20
) -> torch.Tensor | None:
    return map_elements(launch, "softplus", x) if beta == 1 and threshold >= _LINEAR_SOFTPLUS else None


@lowers(_aten.hardtanh.default)
def hardtanh(launch: KernelLaunch, x: torch.Tensor, low: float = -1, high: float = 1) -> torch.Tensor | None:
    return map_elements(launch, "hardtanh", x) if (low, high) == (-1, 1) else clamp(launch, x, low, high)


@lowers(_aten.clamp.default, _aten.clamp_min.default)
def clamp(
    launch: KernelLaunch, x: torch.Tensor, low: float | None = None, high: float | None = None
) -> torch.Tensor | None:
    low = -math.inf if low is None else float(low)
    high = math.inf if high is None else float(high)
    return map_elements(launch, "clamp", x, low=low, high=high)


@lowers(_aten.clamp_max.default)
def clamp_max(launch: KernelLaunch, x: torch.Tensor, high: float) -> torch.Tensor | None:
    return clamp(launch, x, None, high)
