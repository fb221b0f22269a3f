"""Softmax and log-softmax over the last axis, with one block for each row."""

import torch
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cfloat>
#include <cmath>
#include <cstdint>

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;

__device__ __forceinline__ bool is_aligned(const float* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(float4) == 0;
}

__device__ __forceinline__ float warp_max(float value) {
    for (int offset = kWarpSize / 2; offset > 0; offset >>= 1) {
        value = fmaxf(value, __shfl_down_sync(0xffffffff, value, offset));
    }
    return value;
}

__device__ __forceinline__ float warp_sum(float value) {
    for (int offset = kWarpSize / 2; offset > 0; offset >>= 1) {
        value += __shfl_down_sync(0xffffffff, value, offset);
    }
    return value;
}

// Returns the block's maximum to every thread.
__device__ float block_max(float value) {
    __shared__ float warp_maxima[kWarps];
    __shared__ float maximum;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    value = warp_max(value);
    if (lane == 0) {
        warp_maxima[warp] = value;
    }
    __syncthreads();
    if (warp == 0) {
        value = warp_max(lane < kWarps ? warp_maxima[lane] : -FLT_MAX);
        if (lane == 0) {
            maximum = value;
        }
    }
    __syncthreads();
    return maximum;
}

// Returns the block's sum to every thread.
__device__ float block_sum(float value) {
    __shared__ float warp_sums[kWarps];
    __shared__ float total;
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    value = warp_sum(value);
    if (lane == 0) {
        warp_sums[warp] = value;
    }
    __syncthreads();
    if (warp == 0) {
        value = warp_sum(lane < kWarps ? warp_sums[lane] : 0.0f);
        if (lane == 0) {
            total = value;
        }
    }
    __syncthreads();
    return total;
}

// Finds a row's maximum, and its sum of exponentials shifted by that maximum, in one pass.
__device__ void row_max_and_sum(
    const float* __restrict__ row, int64_t n_cols, int64_t n_vectors, float& row_max, float& row_sum) {
    // Starting from -inf would give NaN for a thread that sees only -inf.
    float thread_max = -FLT_MAX;
    float thread_sum = 0.0f;
    for (int64_t i = threadIdx.x; i < n_vectors; i += kThreads) {
        const float4 v = reinterpret_cast<const float4*>(row)[i];
        const float new_max = fmaxf(thread_max, fmaxf(fmaxf(v.x, v.y), fmaxf(v.z, v.w)));
        thread_sum *= expf(thread_max - new_max);
        thread_sum += expf(v.x - new_max) + expf(v.y - new_max) + expf(v.z - new_max) + expf(v.w - new_max);
        thread_max = new_max;
    }
    for (int64_t col = n_vectors * 4 + threadIdx.x; col < n_cols; col += kThreads) {
        const float new_max = fmaxf(thread_max, row[col]);
        thread_sum = thread_sum * expf(thread_max - new_max) + expf(row[col] - new_max);
        thread_max = new_max;
    }
    row_max = block_max(thread_max);
    row_sum = block_sum(thread_sum * expf(thread_max - row_max));
}

__global__ void softmax_kernel(const float* __restrict__ x, float* __restrict__ y, int64_t n_cols) {
    const float* x_row = x + blockIdx.x * n_cols;
    float* y_row = y + blockIdx.x * n_cols;
    const int64_t n_vectors = is_aligned(x_row) && is_aligned(y_row) ? n_cols / 4 : 0;
    float row_max, row_sum;
    row_max_and_sum(x_row, n_cols, n_vectors, row_max, row_sum);

    const float scale = 1.0f / row_sum;
    for (int64_t i = threadIdx.x; i < n_vectors; i += kThreads) {
        float4 v = reinterpret_cast<const float4*>(x_row)[i];
        v.x = expf(v.x - row_max) * scale;
        v.y = expf(v.y - row_max) * scale;
        v.z = expf(v.z - row_max) * scale;
        v.w = expf(v.w - row_max) * scale;
        reinterpret_cast<float4*>(y_row)[i] = v;
    }
    for (int64_t col = n_vectors * 4 + threadIdx.x; col < n_cols; col += kThreads) {
        y_row[col] = expf(x_row[col] - row_max) * scale;
    }
}

__global__ void log_softmax_kernel(const float* __restrict__ x, float* __restrict__ y, int64_t n_cols) {
    const float* x_row = x + blockIdx.x * n_cols;
    float* y_row = y + blockIdx.x * n_cols;
    const int64_t n_vectors = is_aligned(x_row) && is_aligned(y_row) ? n_cols / 4 : 0;
    float row_max, row_sum;
    row_max_and_sum(x_row, n_cols, n_vectors, row_max, row_sum);

    // The maximum is subtracted first: added to a large one, log_sum would lose its low bits.
    const float log_sum = logf(row_sum);
    for (int64_t i = threadIdx.x; i < n_vectors; i += kThreads) {
        float4 v = reinterpret_cast<const float4*>(x_row)[i];
        v.x = (v.x - row_max) - log_sum;
        v.y = (v.y - row_max) - log_sum;
        v.z = (v.z - row_max) - log_sum;
        v.w = (v.w - row_max) - log_sum;
        reinterpret_cast<float4*>(y_row)[i] = v;
    }
    for (int64_t col = n_vectors * 4 + threadIdx.x; col < n_cols; col += kThreads) {
        y_row[col] = (x_row[col] - row_max) - log_sum;
    }
}

torch::Tensor softmax_forward(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const int blocks = x.size(0);
    softmax_kernel<<<blocks, kThreads>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor log_softmax_forward(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const int blocks = x.size(0);
    log_softmax_kernel<<<blocks, kThreads>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor softmax_forward(torch::Tensor x);
torch::Tensor log_softmax_forward(torch::Tensor x);
"""

extension = load_inline(
    name="kernelmut_softmax",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["softmax_forward", "log_softmax_forward"],
)


def softmax(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.softmax_forward(x.contiguous())
    return y


def log_softmax(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.log_softmax_forward(x.contiguous())
    return y


def softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=1)


def log_softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.log_softmax(x, dim=1)


TILE = 1024  # One float4 for each of kThreads.
DIMS = {"rows": Dim(independent=True), "cols": Dim(tile=TILE)}
TENSORS = {"x": Tensor(("rows", "cols"))}
OFFICIAL = {
    "current": Official({"rows": 4096, "cols": 393216}),
    "v0": Official({"rows": 16, "cols": 16384}, "normal"),
}
SUPPORTS = ("strides", "huge-tensors")

SOFTMAX = Substrate(
    name="softmax",
    launcher="softmax",
    reference="softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/23", "Softmax", OFFICIAL)],
)

LOG_SOFTMAX = Substrate(
    name="log_softmax",
    launcher="log_softmax",
    reference="log_softmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("cols",),
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/24", "Log-softmax", OFFICIAL)],
)
