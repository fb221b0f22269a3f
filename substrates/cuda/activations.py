"""Elementwise activations: one kernel, which takes the function to apply as a functor."""

import math

import torch
import torch.nn.functional as F
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cmath>
#include <cstdint>

constexpr int kThreads = 256;
constexpr int kElementsPerThread = 8;

__device__ __forceinline__ bool is_aligned(const float* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(float4) == 0;
}

template <typename Activation>
__global__ void activation_kernel(
    const float* __restrict__ x, float* __restrict__ y, int64_t n, Activation activation) {
    const int64_t first = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64_t stride = static_cast<int64_t>(gridDim.x) * blockDim.x;
    const int64_t n_vectors = is_aligned(x) && is_aligned(y) ? n / 4 : 0;
    for (int64_t i = first; i < n_vectors; i += stride) {
        float4 v = reinterpret_cast<const float4*>(x)[i];
        v.x = activation(v.x);
        v.y = activation(v.y);
        v.z = activation(v.z);
        v.w = activation(v.w);
        reinterpret_cast<float4*>(y)[i] = v;
    }
    for (int64_t i = n_vectors * 4 + first; i < n; i += stride) {
        y[i] = activation(x[i]);
    }
}

// The exponent is never positive, so it cannot overflow.
__device__ __forceinline__ float logistic(float x) {
    const float decay = expf(-fabsf(x));
    return (x >= 0.0f ? 1.0f : decay) / (1.0f + decay);
}

struct Relu {
    __device__ float operator()(float x) const {
        return fmaxf(x, 0.0f);
    }
};

struct LeakyRelu {
    float negative_slope;

    __device__ float operator()(float x) const {
        return x > 0.0f ? x : x * negative_slope;
    }
};

struct Sigmoid {
    __device__ float operator()(float x) const {
        return logistic(x);
    }
};

struct Swish {
    __device__ float operator()(float x) const {
        return x * logistic(x);
    }
};

struct Softsign {
    __device__ float operator()(float x) const {
        return x / (1.0f + fabsf(x));
    }
};

struct Hardtanh {
    __device__ float operator()(float x) const {
        return fminf(fmaxf(x, -1.0f), 1.0f);
    }
};

struct Gelu {
    __device__ float operator()(float x) const {
        return 0.5f * x * (1.0f + erff(x * 0.70710678f));  // 1 / sqrt(2)
    }
};

struct GeluTanh {
    __device__ float operator()(float x) const {
        const float inner = 0.79788456f * (x + 0.044715f * x * x * x);  // sqrt(2 / pi)
        // (1 + tanh(t)) / 2 is logistic(2t), which does not cancel for negative t.
        return x * logistic(2.0f * inner);
    }
};

struct Softplus {
    __device__ float operator()(float x) const {
        return fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x)));
    }
};

struct Elu {
    float alpha;

    __device__ float operator()(float x) const {
        return x > 0.0f ? x : alpha * expm1f(x);
    }
};

template <typename Activation>
torch::Tensor activate(torch::Tensor x, Activation activation) {
    auto y = torch::empty_like(x);
    const int64_t n = x.numel();
    const int per_block = kThreads * kElementsPerThread;
    const int blocks = (n + per_block - 1) / per_block;
    activation_kernel<Activation><<<blocks, kThreads>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), n, activation);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor relu_forward(torch::Tensor x) {
    return activate(x, Relu{});
}

torch::Tensor leaky_relu_forward(torch::Tensor x, float negative_slope) {
    return activate(x, LeakyRelu{negative_slope});
}

torch::Tensor sigmoid_forward(torch::Tensor x) {
    return activate(x, Sigmoid{});
}

torch::Tensor swish_forward(torch::Tensor x) {
    return activate(x, Swish{});
}

torch::Tensor softsign_forward(torch::Tensor x) {
    return activate(x, Softsign{});
}

torch::Tensor hardtanh_forward(torch::Tensor x) {
    return activate(x, Hardtanh{});
}

torch::Tensor gelu_forward(torch::Tensor x) {
    return activate(x, Gelu{});
}

torch::Tensor gelu_tanh_forward(torch::Tensor x) {
    return activate(x, GeluTanh{});
}

torch::Tensor softplus_forward(torch::Tensor x) {
    return activate(x, Softplus{});
}

torch::Tensor elu_forward(torch::Tensor x, float alpha) {
    return activate(x, Elu{alpha});
}
"""

CPP_SOURCE = """
torch::Tensor relu_forward(torch::Tensor x);
torch::Tensor leaky_relu_forward(torch::Tensor x, float negative_slope);
torch::Tensor sigmoid_forward(torch::Tensor x);
torch::Tensor swish_forward(torch::Tensor x);
torch::Tensor softsign_forward(torch::Tensor x);
torch::Tensor hardtanh_forward(torch::Tensor x);
torch::Tensor gelu_forward(torch::Tensor x);
torch::Tensor gelu_tanh_forward(torch::Tensor x);
torch::Tensor softplus_forward(torch::Tensor x);
torch::Tensor elu_forward(torch::Tensor x, float alpha);
"""

extension = load_inline(
    name="kernelmut_activations",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=[
        "relu_forward",
        "leaky_relu_forward",
        "sigmoid_forward",
        "swish_forward",
        "softsign_forward",
        "hardtanh_forward",
        "gelu_forward",
        "gelu_tanh_forward",
        "softplus_forward",
        "elu_forward",
    ],
)


def relu(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.relu_forward(x.contiguous())
    return y


def leaky_relu(x: torch.Tensor, *, negative_slope: float) -> torch.Tensor:
    y: torch.Tensor = extension.leaky_relu_forward(x.contiguous(), negative_slope)
    return y


def sigmoid(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.sigmoid_forward(x.contiguous())
    return y


def swish(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.swish_forward(x.contiguous())
    return y


def softsign(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.softsign_forward(x.contiguous())
    return y


def hardtanh(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.hardtanh_forward(x.contiguous())
    return y


def gelu(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.gelu_forward(x.contiguous())
    return y


def gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.gelu_tanh_forward(x.contiguous())
    return y


def softplus(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.softplus_forward(x.contiguous())
    return y


def elu(x: torch.Tensor, *, alpha: float) -> torch.Tensor:
    y: torch.Tensor = extension.elu_forward(x.contiguous(), alpha)
    return y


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


TILE = 2048  # kThreads * kElementsPerThread
DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=TILE, independent=True)}
TENSORS = {"x": Tensor(("rows", "cols"))}
OFFICIAL = {
    "current": Official({"rows": 4096, "cols": 393216}),
    "v0": Official({"rows": 16, "cols": 16384}, "normal"),
}
SUPPORTS = ("strides", "huge-tensors")

RELU = Substrate(
    name="relu",
    launcher="relu",
    reference="relu_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/19", "ReLU", OFFICIAL)],
)

LEAKY_RELU = Substrate(
    name="leaky_relu",
    launcher="leaky_relu",
    reference="leaky_relu_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"negative_slope": 0.01},
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/20", "Leaky ReLU", OFFICIAL)],
)

SIGMOID = Substrate(
    name="sigmoid",
    launcher="sigmoid",
    reference="sigmoid_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/21", "Sigmoid", OFFICIAL)],
)

SWISH = Substrate(
    name="swish",
    launcher="swish",
    reference="swish_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/25", "Swish", OFFICIAL)],
)

SOFTSIGN = Substrate(
    name="softsign",
    launcher="softsign",
    reference="softsign_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/30", "Softsign", OFFICIAL)],
)

HARDTANH = Substrate(
    name="hardtanh",
    launcher="hardtanh",
    reference="hardtanh_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/32", "Hard tanh", OFFICIAL)],
)

GELU = Substrate(
    name="gelu",
    launcher="gelu",
    reference="gelu_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/26", "GELU", OFFICIAL)],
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
            "cuda/L1/88",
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
    problems=[Problem("cuda/L1/29", "Softplus", OFFICIAL)],
)

ELU = Substrate(
    name="elu",
    launcher="elu",
    reference="elu_reference",
    dims=DIMS,
    tensors=TENSORS,
    options={"alpha": 1.0},
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/31", "ELU", OFFICIAL)],
)
