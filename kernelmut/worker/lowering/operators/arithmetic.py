"""Arithmetic between tensors that broadcast, or between a tensor and a number.

Even in a `.Tensor` overload, either operand may arrive as a plain Python number.
"""

import math
from collections.abc import Sequence

import torch

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers
from kernelmut.worker.lowering.operators.activations import (
    fits_int32,
    is_broadcast,
    map_elements,
    memory_order,
    permuted,
    unpermuted,
)

_aten = torch.ops.aten
_Operand = torch.Tensor | float

_KERNEL_AXES = 3
_WHOLE_POWERS = (2, 3, 4)
_LEAST_DIVISOR, _GREATEST_DIVISOR = 2.0**-126, 2.0**126
"""Between these, a number and its reciprocal are both normal in fp32."""


@lowers(_aten.add.Tensor, _aten.add.Scalar)
def add(launch: KernelLaunch, a: _Operand, b: _Operand, alpha: float = 1) -> torch.Tensor | None:
    if not isinstance(b, torch.Tensor):
        return _scale_shift(launch, a, 1, alpha * b)
    if not isinstance(a, torch.Tensor):
        return _scale_shift(launch, b, alpha, a)
    return _combine(launch, "broadcast_add", a.float(), b.float(), alpha=float(alpha))


@lowers(_aten.sub.Tensor, _aten.sub.Scalar)
def sub(launch: KernelLaunch, a: _Operand, b: _Operand, alpha: float = 1) -> torch.Tensor | None:
    return add(launch, a, b, -alpha)


@lowers(_aten.rsub.Tensor, _aten.rsub.Scalar)
def rsub(launch: KernelLaunch, a: _Operand, b: _Operand, alpha: float = 1) -> torch.Tensor | None:
    return add(launch, b, a, -alpha)


@lowers(_aten.mul.Tensor, _aten.mul.Scalar)
def mul(launch: KernelLaunch, a: _Operand, b: _Operand) -> torch.Tensor | None:
    if not isinstance(a, torch.Tensor):
        a, b = b, a
    assert isinstance(a, torch.Tensor)
    if not isinstance(b, torch.Tensor):
        return map_elements(launch, "scalar_product", a, scalar=float(b))
    return _combine(launch, "broadcast_multiply", a.float(), b.float())


@lowers(_aten.div.Tensor, _aten.div.Scalar)
def div(launch: KernelLaunch, a: _Operand, b: _Operand) -> torch.Tensor | None:
    if not isinstance(b, torch.Tensor):
        # On a GPU, PyTorch too multiplies by a number's reciprocal.
        return mul(launch, a, 1 / b) if _LEAST_DIVISOR <= abs(b) <= _GREATEST_DIVISOR else None
    return _combine(launch, "broadcast_divide", a.float(), b.float()) if isinstance(a, torch.Tensor) else None


@lowers(_aten.pow.Tensor_Scalar)
def power(launch: KernelLaunch, x: torch.Tensor, exponent: float) -> torch.Tensor | None:
    if exponent not in _WHOLE_POWERS:
        return None
    product = x = x.float()
    for _ in range(int(exponent) - 1):
        product = product * x
    return product


@lowers(_aten.minimum.default, _aten.clamp_max.Tensor)
def minimum(launch: KernelLaunch, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
    return _combine(launch, "broadcast_minimum", a.float(), b.float())


@lowers(_aten.clamp.Tensor)
def clamp_by_tensors(
    launch: KernelLaunch, x: torch.Tensor, low: torch.Tensor | None = None, high: torch.Tensor | None = None
) -> torch.Tensor | None:
    return minimum(launch, x, high) if low is None and high is not None else None


@lowers(_aten.masked_fill.Scalar)
def masked_fill(
    launch: KernelLaunch, x: torch.Tensor, mask: torch.Tensor, value: float
) -> torch.Tensor | None:
    return _combine(launch, "masked_fill", x, mask, value=float(value)) if mask.dtype == torch.bool else None


def _scale_shift(launch: KernelLaunch, x: _Operand, scale: float, shift: float) -> torch.Tensor | None:
    assert isinstance(x, torch.Tensor)
    return map_elements(launch, "scale_shift", x, scale=float(scale), shift=float(shift))


def _combine(
    launch: KernelLaunch, substrate: str, a: torch.Tensor, b: torch.Tensor, **options: float
) -> torch.Tensor | None:
    # Move a CPU scalar to the device before expanding it, or the whole expanded tensor would be copied.
    operands = [x.to("meta") for x in (a, b)]
    if a.shape != b.shape:
        shape = torch.broadcast_shapes(a.shape, b.shape)
        operands = [x if x.shape == shape else x.expand(shape) for x in operands]
    order = memory_order(min(operands, key=is_broadcast))
    operands = [permuted(x, order) for x in operands]
    sizes = _kernel_sizes(operands)
    folded = [x.reshape(sizes) for x in operands]
    if not all(map(fits_int32, folded)):
        return None
    return unpermuted(launch(substrate, *folded, **options).view(operands[0].shape), order)


def _kernel_sizes(operands: Sequence[torch.Tensor]) -> list[int]:
    """The three-axis shape to give the operands, chosen so that reshaping needs no copy where possible.

    As few axes as possible are merged, so that the kernel's index arithmetic is still exercised.
    """
    shape = operands[0].shape
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    sizes = [shape[axis] for axis in axes]
    for at in reversed(range(1, len(axes))):
        outer, inner = axes[at - 1], axes[at]
        adjoin = all(x.stride(outer) == x.stride(inner) * shape[inner] for x in operands)
        if adjoin and len(sizes) > _KERNEL_AXES:
            sizes[at - 1 : at + 1] = [sizes[at - 1] * sizes[at]]
    *leading, rows, cols = [1, 1, *sizes]
    return [math.prod(leading), rows, cols]
