"""Functions of one element that whole models need: mish, hard swish, exp, a clamp and a straight line."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_SIZE = 1024


@triton.jit
def _unary_kernel(x_ptr, y_ptr, n_elements, scalars, FUNCTION: tl.constexpr, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    in_bounds = offsets < n_elements
    x = tl.load(x_ptr + offsets, mask=in_bounds)
    tl.store(y_ptr + offsets, FUNCTION(x, *scalars), mask=in_bounds)


@triton.jit
def _mish(x):
    # Past 20 the gate rounds to 1, and the square below would soon overflow.
    growth = tl.exp(tl.minimum(x, 20.0))
    # tanh(log(1 + e)) is n / (n + 2) with n = e (e + 2), in which nothing cancels.
    numerator = growth * (growth + 2.0)
    return x * (numerator / (numerator + 2.0))


@triton.jit
def _hard_swish(x):
    return x * tl.minimum(tl.maximum(x + 3.0, 0.0), 6.0) / 6.0


@triton.jit
def _exponential(x):
    return tl.exp(x)


@triton.jit
def _clamp(x, low, high):
    # Unlike tl.clamp, this is defined where the bounds cross: the upper one wins, as in PyTorch.
    raised = tl.maximum(x, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(raised, high, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _scale_shift(x, scale, shift):
    return scale * x + shift


def _map(function: triton.JITFunction, x: torch.Tensor, *scalars: float) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    grid = (triton.cdiv(x.numel(), BLOCK_SIZE),)
    _unary_kernel[grid](x, y, x.numel(), scalars, FUNCTION=function, BLOCK=BLOCK_SIZE)
    return y


def mish(x: torch.Tensor) -> torch.Tensor:
    return _map(_mish, x)


def hard_swish(x: torch.Tensor) -> torch.Tensor:
    return _map(_hard_swish, x)


def exponential(x: torch.Tensor) -> torch.Tensor:
    return _map(_exponential, x)


def clamp(x: torch.Tensor, *, low: float, high: float) -> torch.Tensor:
    return _map(_clamp, x, low, high)


def scale_shift(x: torch.Tensor, *, scale: float, shift: float) -> torch.Tensor:
    return _map(_scale_shift, x, scale, shift)


def mish_reference(x: torch.Tensor) -> torch.Tensor:
    return F.mish(x)


def hard_swish_reference(x: torch.Tensor) -> torch.Tensor:
    return F.hardswish(x)


def exponential_reference(x: torch.Tensor) -> torch.Tensor:
    return x.exp()


def clamp_reference(x: torch.Tensor, *, low: float, high: float) -> torch.Tensor:
    return x.clamp(low, high)


def scale_shift_reference(x: torch.Tensor, *, scale: float, shift: float) -> torch.Tensor:
    return scale * x + shift


DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_SIZE, independent=True)}
TENSORS = {"x": Tensor(("rows", "cols"))}

MISH = Substrate(
    name="mish",
    launcher="mish",
    reference="mish_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=("strides",),
)

HARD_SWISH = Substrate(
    name="hard_swish",
    launcher="hard_swish",
    reference="hard_swish_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=("strides",),
)

EXPONENTIAL = Substrate(
    name="exponential",
    launcher="exponential",
    reference="exponential_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=("strides",),
)

CLAMP = Substrate(
    name="clamp",
    launcher="clamp",
    reference="clamp_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"low": -0.5, "high": 0.75},
    supports=("strides",),
)

SCALE_SHIFT = Substrate(
    name="scale_shift",
    launcher="scale_shift",
    reference="scale_shift_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"scale": 1.5, "shift": -0.25},
    supports=("strides",),
)
