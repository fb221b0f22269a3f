"""Mean regression losses: one kernel, which takes the penalty to put on each error as a functor."""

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
constexpr int kWarpSize = 32;
// Every block rounds the total once more with its atomic, so there are few, each with many elements.
constexpr int kElementsPerThread = 16;
constexpr int kMaxBlocks = 1024;

__device__ __forceinline__ bool is_aligned(const float* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(float4) == 0;
}

template <typename Penalty>
__global__ void mean_loss_kernel(
    const float* __restrict__ predictions, const float* __restrict__ targets, float* __restrict__ loss,
    int64_t n, Penalty penalty) {
    __shared__ float block_total;
    if (threadIdx.x == 0) {
        block_total = 0.0f;
    }
    __syncthreads();

    const int64_t first = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64_t stride = static_cast<int64_t>(gridDim.x) * blockDim.x;
    const int64_t n_vectors = is_aligned(predictions) && is_aligned(targets) ? n / 4 : 0;
    float sum = 0.0f;
    for (int64_t i = first; i < n_vectors; i += stride) {
        const float4 p = reinterpret_cast<const float4*>(predictions)[i];
        const float4 t = reinterpret_cast<const float4*>(targets)[i];
        sum += penalty(p.x - t.x) + penalty(p.y - t.y) + penalty(p.z - t.z) + penalty(p.w - t.w);
    }
    for (int64_t i = n_vectors * 4 + first; i < n; i += stride) {
        sum += penalty(predictions[i] - targets[i]);
    }

    for (int offset = kWarpSize / 2; offset > 0; offset >>= 1) {
        sum += __shfl_down_sync(0xffffffff, sum, offset);
    }
    if (threadIdx.x % kWarpSize == 0) {
        atomicAdd(&block_total, sum);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        atomicAdd(loss, block_total / n);
    }
}

struct Squared {
    __device__ float operator()(float error) const {
        return error * error;
    }
};

struct Huber {
    __device__ float operator()(float error) const {
        const float distance = fabsf(error);
        return distance < 1.0f ? 0.5f * error * error : distance - 0.5f;
    }
};

template <typename Penalty>
torch::Tensor mean_loss(torch::Tensor predictions, torch::Tensor targets, Penalty penalty) {
    auto loss = torch::zeros({}, predictions.options());
    const int64_t n = predictions.numel();
    const int per_block = kThreads * kElementsPerThread;
    const int tiles = (n + per_block - 1) / per_block;
    const int blocks = tiles < kMaxBlocks ? tiles : kMaxBlocks;
    mean_loss_kernel<Penalty><<<blocks, kThreads>>>(
        predictions.data_ptr<float>(), targets.data_ptr<float>(), loss.data_ptr<float>(), n, penalty);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return loss;
}

torch::Tensor mse_loss_forward(torch::Tensor predictions, torch::Tensor targets) {
    return mean_loss(predictions, targets, Squared{});
}

torch::Tensor huber_loss_forward(torch::Tensor predictions, torch::Tensor targets) {
    return mean_loss(predictions, targets, Huber{});
}
"""

CPP_SOURCE = """
torch::Tensor mse_loss_forward(torch::Tensor predictions, torch::Tensor targets);
torch::Tensor huber_loss_forward(torch::Tensor predictions, torch::Tensor targets);
"""

extension = load_inline(
    name="kernelmut_losses",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["mse_loss_forward", "huber_loss_forward"],
)


def mse_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = extension.mse_loss_forward(predictions.contiguous(), targets.contiguous())
    return loss


def huber_loss(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = extension.huber_loss_forward(predictions.contiguous(), targets.contiguous())
    return loss


def mse_loss_reference(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return (predictions - targets).pow(2).mean()


def huber_loss_reference(predictions: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.smooth_l1_loss(predictions, targets)


TILE = 1024  # One float4 for each of kThreads.
ELEMENTS_PER_BLOCK = 4096  # kThreads * kElementsPerThread
DIMS = {"rows": Dim(), "cols": Dim(tile=TILE, extra_sizes=(ELEMENTS_PER_BLOCK + 1,))}
TENSORS = {"predictions": Tensor(("rows", "cols")), "targets": Tensor(("rows", "cols"))}
OFFICIAL = {
    "current": Official({"rows": 32768, "cols": 32768}, exceptions={"predictions": "uniform-times-scalar"}),
    "v0": Official({"rows": 128, "cols": 4096}, "normal"),
}
SUPPORTS = ("strides",)

MSE_LOSS = Substrate(
    name="mse_loss",
    launcher="mse_loss",
    reference="mse_loss_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows", "cols"),
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/94", "Mean squared error", OFFICIAL)],
)

HUBER_LOSS = Substrate(
    name="huber_loss",
    launcher="huber_loss",
    reference="huber_loss_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows", "cols"),
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/96", "Huber loss", OFFICIAL)],
)
