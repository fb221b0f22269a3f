"""The seven elementwise entries of the gpuemu corpus: a kernel each, over the flattened input."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Problem, Substrate, Tensor

BLOCK_SIZE = 1024


@triton.jit
def _tanh(x):
    decay = tl.exp(-2.0 * tl.abs(x))
    magnitude = (1.0 - decay) / (1.0 + decay)
    return tl.where(x < 0.0, -magnitude, magnitude)


@triton.jit
def _gelu_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    cubic = x + 0.044715 * x * x * x
    gate = 1.0 + _tanh(0.7978845608028654 * cubic)  # sqrt(2 / pi)
    tl.store(y_ptr + at, 0.5 * x * gate, inside)


@triton.jit
def _silu_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + at, x * tl.sigmoid(x), inside)


@triton.jit
def _leaky_relu_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + at, tl.where(x < 0.0, 0.01 * x, x), inside)


@triton.jit
def _relu_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside)
    tl.store(y_ptr + at, tl.where(x < 0.0, 0.0, x), inside)


@triton.jit
def _elu_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + at, tl.where(x < 0.0, tl.exp(x) - 1.0, x), inside)


@triton.jit
def _sigmoid_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + at, 1.0 / (1.0 + tl.exp(-x)), inside)


@triton.jit
def _tanh_kernel(x_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    x = tl.load(x_ptr + at, inside).to(tl.float32)
    tl.store(y_ptr + at, _tanh(x), inside)


def _on_each_element(kernel, x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), BLOCK_SIZE),)](x, y, x.numel(), BLOCK=BLOCK_SIZE)
    return y


def gelu(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_gelu_kernel, x)


def silu(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_silu_kernel, x)


def leaky_relu(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_leaky_relu_kernel, x)


def relu(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_relu_kernel, x)


def elu(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_elu_kernel, x)


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_sigmoid_kernel, x)


def tanh(x: torch.Tensor) -> torch.Tensor:
    return _on_each_element(_tanh_kernel, x)


def gelu_reference(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x, approximate="tanh")


def silu_reference(x: torch.Tensor) -> torch.Tensor:
    return F.silu(x)


def leaky_relu_reference(x: torch.Tensor) -> torch.Tensor:
    return F.leaky_relu(x, 0.01)


def relu_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.relu(x)


def elu_reference(x: torch.Tensor) -> torch.Tensor:
    return F.elu(x)


def sigmoid_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.sigmoid(x)


def tanh_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.tanh(x)


SCHEMA: dict[str, Any] = {
    "dims": {"rows": Dim(independent=True), "width": Dim(tile=BLOCK_SIZE, independent=True)},
    "tensors": {"x": Tensor(("rows", "width"))},
    "supports": ("float16", "bfloat16", "strides"),
}

GELU = Substrate(
    name="gpuemu_gelu",
    launcher="gelu",
    reference="gelu_reference",
    problems=[Problem("gpuemu/gelu", "GELU, tanh form")],
    **SCHEMA,
)

SILU = Substrate(
    name="gpuemu_silu",
    launcher="silu",
    reference="silu_reference",
    problems=[Problem("gpuemu/silu", "SiLU")],
    **SCHEMA,
)

LEAKY_RELU = Substrate(
    name="gpuemu_leaky_relu",
    launcher="leaky_relu",
    reference="leaky_relu_reference",
    problems=[Problem("gpuemu/leaky_relu", "Leaky ReLU")],
    **SCHEMA,
)

RELU = Substrate(
    name="gpuemu_relu",
    launcher="relu",
    reference="relu_reference",
    problems=[Problem("gpuemu/relu", "ReLU")],
    **SCHEMA,
)

ELU = Substrate(
    name="gpuemu_elu",
    launcher="elu",
    reference="elu_reference",
    problems=[Problem("gpuemu/elu", "ELU")],
    **SCHEMA,
)

SIGMOID = Substrate(
    name="gpuemu_sigmoid",
    launcher="sigmoid",
    reference="sigmoid_reference",
    problems=[Problem("gpuemu/sigmoid", "Sigmoid")],
    **SCHEMA,
)

TANH = Substrate(
    name="gpuemu_tanh",
    launcher="tanh",
    reference="tanh_reference",
    problems=[Problem("gpuemu/tanh", "Tanh")],
    **SCHEMA,
)
