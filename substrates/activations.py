"""Elementwise activations: one kernel, which takes the function to apply."""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SIZE = 1024


@triton.jit
def _activation_kernel(x_ptr, y_ptr, n_elements, parameters, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_elements
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    tl.store(y_ptr + offsets, ACTIVATION(x, *parameters), mask=mask)


@triton.jit
def _relu(x):
    return tl.maximum(x, 0.0)


@triton.jit
def _leaky_relu(x, negative_slope):
    return tl.where(x > 0.0, x, x * negative_slope)


@triton.jit
def _sigmoid(x):
    decay = tl.exp(-tl.abs(x))
    return tl.where(x >= 0.0, 1.0, decay) / (1.0 + decay)


@triton.jit
def _swish(x):
    return x * _sigmoid(x)


@triton.jit
def _softsign(x):
    return x / (1.0 + tl.abs(x))


@triton.jit
def _hardtanh(x):
    return tl.minimum(tl.maximum(x, -1.0), 1.0)


@triton.jit
def _gelu(x):
    return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))  # 1 / sqrt(2)


@triton.jit
def _gelu_tanh(x):
    inner = 0.7978845608028654 * (x + 0.044715 * x * x * x)  # sqrt(2 / pi)
    # (1 + tanh(t)) / 2 is sigmoid(2t), which does not cancel for negative t.
    return x * _sigmoid(2.0 * inner)


@triton.jit
def _log1p(x):
    rounded = 1.0 + x
    # The second term gives back what the addition rounded away.
    return tl.log(rounded) + (x - (rounded - 1.0)) / rounded


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + _log1p(tl.exp(-tl.abs(x)))


@triton.jit
def _expm1(x):
    # Near zero the subtraction cancels, and three terms of the series are closer.
    return tl.where(tl.abs(x) < 0.03, x * (1.0 + x * (0.5 + x / 6.0)), tl.exp(x) - 1.0)


@triton.jit
def _elu(x, alpha):
    return tl.maximum(x, 0.0) + alpha * _expm1(tl.minimum(x, 0.0))


def _activate(activation: triton.JITFunction, x: torch.Tensor, *parameters: float) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    n_elements = x.numel()
    grid = (triton.cdiv(n_elements, BLOCK_SIZE),)
    _activation_kernel[grid](x, y, n_elements, parameters, ACTIVATION=activation, BLOCK=BLOCK_SIZE)
    return y


def relu(x: torch.Tensor) -> torch.Tensor:
    return _activate(_relu, x)


def leaky_relu(x: torch.Tensor, *, negative_slope: float) -> torch.Tensor:
    return _activate(_leaky_relu, x, negative_slope)


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    return _activate(_sigmoid, x)


def swish(x: torch.Tensor) -> torch.Tensor:
    return _activate(_swish, x)


def softsign(x: torch.Tensor) -> torch.Tensor:
    return _activate(_softsign, x)


def hardtanh(x: torch.Tensor) -> torch.Tensor:
    return _activate(_hardtanh, x)


def gelu(x: torch.Tensor) -> torch.Tensor:
    return _activate(_gelu, x)


def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    return _activate(_gelu_tanh, x)


def softplus(x: torch.Tensor) -> torch.Tensor:
    return _activate(_softplus, x)


def elu(x: torch.Tensor, *, alpha: float) -> torch.Tensor:
    return _activate(_elu, x, alpha)


def relu_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.relu(x)


def leaky_relu_reference(x: torch.Tensor, *, negative_slope: float) -> torch.Tensor:
    return F.leaky_relu(x, negative_slope)


def sigmoid_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.sigmoid(x)


def swish_reference(x: torch.Tensor) -> torch.Tensor:
    return x * x.sigmoid()


def softsign_reference(x: torch.Tensor) -> torch.Tensor:
    return x / (x.abs() + 1)


def hardtanh_reference(x: torch.Tensor) -> torch.Tensor:
    return F.hardtanh(x)


def gelu_reference(x: torch.Tensor) -> torch.Tensor:
    return F.gelu(x)


def gelu_tanh_reference(x: torch.Tensor) -> torch.Tensor:
    # Separate operators, as in the benchmark: the fused F.gelu rounds differently.
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return 0.5 * x * (1 + inner.tanh())


def softplus_reference(x: torch.Tensor) -> torch.Tensor:
    return F.softplus(x)


def elu_reference(x: torch.Tensor, *, alpha: float) -> torch.Tensor:
    return F.elu(x, alpha)


DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_SIZE, independent=True)}
TENSORS = {"x": Tensor(("rows", "cols"))}
OFFICIAL = {
    "current": Official({"rows": 4096, "cols": 393216}),
    "v0": Official({"rows": 16, "cols": 16384}, "normal"),
}
SUPPORTS = ("float16", "bfloat16", "strides", "huge-tensors")

RELU = Substrate(
    name="relu",
    launcher="relu",
    reference="relu_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/19", "ReLU", OFFICIAL)],
)

LEAKY_RELU = Substrate(
    name="leaky_relu",
    launcher="leaky_relu",
    reference="leaky_relu_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"negative_slope": 0.01},
    supports=SUPPORTS,
    problems=[Problem("L1/20", "Leaky ReLU", OFFICIAL)],
)

SIGMOID = Substrate(
    name="sigmoid",
    launcher="sigmoid",
    reference="sigmoid_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/21", "Sigmoid", OFFICIAL)],
)

SWISH = Substrate(
    name="swish",
    launcher="swish",
    reference="swish_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/25", "Swish", OFFICIAL)],
)

SOFTSIGN = Substrate(
    name="softsign",
    launcher="softsign",
    reference="softsign_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/30", "Softsign", OFFICIAL)],
)

HARDTANH = Substrate(
    name="hardtanh",
    launcher="hardtanh",
    reference="hardtanh_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/32", "Hard tanh", OFFICIAL)],
)

GELU = Substrate(
    name="gelu",
    launcher="gelu",
    reference="gelu_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/26", "GELU", OFFICIAL)],
)

GELU_TANH = Substrate(
    name="gelu_tanh",
    launcher="gelu_tanh",
    reference="gelu_tanh_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[
        Problem(
            "L1/88",
            "GELU, tanh approximation",
            official={
                "current": Official({"rows": 8192, "cols": 8192}),
                "v0": Official({"rows": 2000, "cols": 2000}, "normal"),
            },
        )
    ],
)

SOFTPLUS = Substrate(
    name="softplus",
    launcher="softplus",
    reference="softplus_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("L1/29", "Softplus", OFFICIAL)],
)

ELU = Substrate(
    name="elu",
    launcher="elu",
    reference="elu_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"alpha": 1.0},
    supports=SUPPORTS,
    problems=[Problem("L1/31", "ELU", OFFICIAL)],
)
