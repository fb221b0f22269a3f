"""Division by a Euclidean norm: of each row (L2), or of the whole tensor (Frobenius)."""

import torch
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cmath>
#include <cstdint>

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr int kElementsPerThread = 8;
constexpr int kMaxBlocks = 1024;

__device__ __forceinline__ bool is_aligned(const float* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) % sizeof(float4) == 0;
}

// Sums the squares of one thread's share of x[0:n]. The thread is number `first` of `stride`.
__device__ float thread_squares(const float* __restrict__ x, int64_t n, int64_t first, int64_t stride) {
    // The elements before the first 16-byte boundary, and those after the last, are read one at a time.
    const int past_boundary = reinterpret_cast<uintptr_t>(x) / sizeof(float) % 4;
    const int to_boundary = (4 - past_boundary) % 4;
    const int64_t head = n < to_boundary ? n : to_boundary;
    const int64_t n_vectors = (n - head) / 4;
    const int64_t tail = head + n_vectors * 4;

    float sum = 0.0f;
    if (first < head) {
        sum += x[first] * x[first];
    }
    for (int64_t i = first; i < n_vectors; i += stride) {
        const float4 v = reinterpret_cast<const float4*>(x + head)[i];
        sum += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    if (tail + first < n) {
        sum += x[tail + first] * x[tail + first];
    }
    return sum;
}

// Returns the block's sum to every thread.
__device__ float block_sum(float value) {
    __shared__ float sums[kThreads];
    const int thread = threadIdx.x;
    sums[thread] = value;
    __syncthreads();
    for (int active = kThreads / 2; active > kWarpSize; active >>= 1) {
        if (thread < active) {
            sums[thread] += sums[thread + active];
        }
        __syncthreads();
    }
    // The remaining steps involve only the first warp.
    if (thread < kWarpSize) {
        for (int active = kWarpSize; active > 0; active >>= 1) {
            if (thread < active) {
                sums[thread] += sums[thread + active];
            }
            __syncwarp();
        }
    }
    __syncthreads();
    return sums[0];
}

__global__ void l2_norm_kernel(const float* __restrict__ x, float* __restrict__ y, int64_t n_cols) {
    const int64_t row_start = blockIdx.x * n_cols;
    const float squares = block_sum(thread_squares(x + row_start, n_cols, threadIdx.x, kThreads));
    const float scale = 1.0f / sqrtf(squares);
    #pragma unroll 4
    for (int64_t col = threadIdx.x; col < n_cols; col += kThreads) {
        y[row_start + col] = x[row_start + col] * scale;
    }
}

__global__ void sum_squares_kernel(const float* __restrict__ x, double* __restrict__ total, int64_t n) {
    const int64_t first = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64_t stride = static_cast<int64_t>(gridDim.x) * blockDim.x;
    const float squares = block_sum(thread_squares(x, n, first, stride));
    if (threadIdx.x == 0) {
        atomicAdd(total, static_cast<double>(squares));
    }
}

__global__ void divide_by_norm_kernel(
    const float* __restrict__ x, const double* __restrict__ total, float* __restrict__ y, int64_t n) {
    __shared__ float scale;
    if (threadIdx.x == 0) {
        scale = static_cast<float>(1.0 / sqrt(*total));
    }
    __syncthreads();

    const int64_t first = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
    const int64_t stride = static_cast<int64_t>(gridDim.x) * blockDim.x;
    const int64_t n_vectors = is_aligned(x) && is_aligned(y) ? n / 4 : 0;
    for (int64_t i = first; i < n_vectors; i += stride) {
        const float4 v = reinterpret_cast<const float4*>(x)[i];
        reinterpret_cast<float4*>(y)[i] = make_float4(v.x * scale, v.y * scale, v.z * scale, v.w * scale);
    }
    for (int64_t i = n_vectors * 4 + first; i < n; i += stride) {
        y[i] = x[i] * scale;
    }
}

torch::Tensor l2_norm_forward(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const int blocks = x.size(0);
    l2_norm_kernel<<<blocks, kThreads>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor frobenius_norm_forward(torch::Tensor x) {
    auto total = torch::zeros({1}, x.options().dtype(torch::kFloat64));
    auto y = torch::empty_like(x);
    const int64_t n = x.numel();
    const int per_block = kThreads * kElementsPerThread;
    const int tiles = (n + per_block - 1) / per_block;
    const int blocks = tiles < kMaxBlocks ? tiles : kMaxBlocks;
    sum_squares_kernel<<<blocks, kThreads>>>(x.data_ptr<float>(), total.data_ptr<double>(), n);
    divide_by_norm_kernel<<<blocks, kThreads>>>(
        x.data_ptr<float>(), total.data_ptr<double>(), y.data_ptr<float>(), n);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor l2_norm_forward(torch::Tensor x);
torch::Tensor frobenius_norm_forward(torch::Tensor x);
"""

extension = load_inline(
    name="kernelmut_euclidean_norms",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["l2_norm_forward", "frobenius_norm_forward"],
)


def l2_norm(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.l2_norm_forward(x.contiguous())
    return y


def frobenius_norm(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.frobenius_norm_forward(x.contiguous())
    return y


def l2_norm_reference(x: torch.Tensor) -> torch.Tensor:
    norms: torch.Tensor = x.norm(p=2, dim=1, keepdim=True)
    return x / norms


def frobenius_norm_reference(x: torch.Tensor) -> torch.Tensor:
    norm: torch.Tensor = x.norm(p="fro")
    return x / norm


TILE = 1024  # One float4 for each of kThreads.
ELEMENTS_PER_BLOCK = 2048  # kThreads * kElementsPerThread

L2_NORM = Substrate(
    name="l2_norm",
    launcher="l2_norm",
    reference="l2_norm_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=TILE)},
    tensors={"x": Tensor(("rows", "cols"))},
    reduces=("cols",),
    supports=("strides", "huge-tensors"),
    problems=[
        Problem(
            "cuda/L1/39",
            "L2 norm",
            official={
                "current": Official({"rows": 32768, "cols": 65535}),
                "v0": Official({"rows": 16, "cols": 16384}, "normal"),
            },
        )
    ],
)

FROBENIUS_NORM = Substrate(
    name="frobenius_norm",
    launcher="frobenius_norm",
    reference="frobenius_norm_reference",
    dims={
        "batch": Dim(),
        "channels": Dim(),
        "height": Dim(),
        "width": Dim(tile=TILE, extra_sizes=(ELEMENTS_PER_BLOCK + 1,)),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    reduces=("batch", "channels", "height", "width"),
    supports=("strides",),
    problems=[
        Problem(
            "cuda/L1/37",
            "Frobenius norm",
            official={
                "current": Official({"batch": 112, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 64, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
