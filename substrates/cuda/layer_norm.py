"""Layer normalisation over every axis but the first, for a few very long rows.

One block per row would leave most of a GPU idle. So rows are cut into chunks, whose means and
centred sums of squares are then merged.
"""

import torch
import torch.nn.functional as F
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cmath>
#include <cstdint>

constexpr int kThreads = 128;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kItems = 8;
constexpr int kChunk = kThreads * kItems;

// Returns the block's sum to every thread.
__device__ float block_sum(float value) {
    __shared__ float warp_sums[kWarps];
    for (int offset = kWarpSize / 2; offset > 0; offset >>= 1) {
        value += __shfl_xor_sync(0xffffffff, value, offset);
    }
    if (threadIdx.x % kWarpSize == 0) {
        warp_sums[threadIdx.x / kWarpSize] = value;
    }
    __syncthreads();
    float total = 0.0f;
    for (int warp = 0; warp < kWarps; ++warp) {
        total += warp_sums[warp];
    }
    // The next call overwrites warp_sums.
    __syncthreads();
    return total;
}

__device__ __forceinline__ int chunk_length(int chunk, int64_t n_cols) {
    const int64_t remaining = n_cols - static_cast<int64_t>(chunk) * kChunk;
    return remaining < kChunk ? static_cast<int>(remaining) : kChunk;
}

__global__ void chunk_moments_kernel(
    const float* __restrict__ x, float* __restrict__ chunk_mean, float* __restrict__ chunk_m2,
    int64_t n_cols, int n_chunks) {
    const int row = blockIdx.x / n_chunks;
    const int chunk = blockIdx.x % n_chunks;
    const int length = chunk_length(chunk, n_cols);
    const float* source = x + row * n_cols + static_cast<int64_t>(chunk) * kChunk;

    float values[kItems];
    float sum = 0.0f;
    #pragma unroll
    for (int item = 0; item < kItems; ++item) {
        const int i = item * kThreads + threadIdx.x;
        values[item] = i < length ? source[i] : 0.0f;
        sum += values[item];
    }
    const float mean = block_sum(sum) / length;

    float squares = 0.0f;
    #pragma unroll
    for (int item = 0; item < kItems; ++item) {
        if (item * kThreads + threadIdx.x < length) {
            const float centred = values[item] - mean;
            squares += centred * centred;
        }
    }
    const float m2 = block_sum(squares);
    if (threadIdx.x == 0) {
        chunk_mean[blockIdx.x] = mean;
        chunk_m2[blockIdx.x] = m2;
    }
}

__global__ void merge_moments_kernel(
    const float* __restrict__ chunk_mean, const float* __restrict__ chunk_m2, float* __restrict__ row_mean,
    float* __restrict__ row_rstd, int64_t n_cols, int n_chunks, float eps) {
    const int row = blockIdx.x;
    const float* means = chunk_mean + row * n_chunks;
    const float* m2s = chunk_m2 + row * n_chunks;

    float sum = 0.0f;
    for (int chunk = threadIdx.x; chunk < n_chunks; chunk += kThreads) {
        sum += chunk_length(chunk, n_cols) * means[chunk];
    }
    const float mean = block_sum(sum) / n_cols;

    float m2 = 0.0f;
    for (int chunk = threadIdx.x; chunk < n_chunks; chunk += kThreads) {
        const float shift = means[chunk] - mean;
        m2 += m2s[chunk] + chunk_length(chunk, n_cols) * shift * shift;
    }
    const float variance = block_sum(m2) / n_cols;
    if (threadIdx.x == 0) {
        row_mean[row] = mean;
        row_rstd[row] = rsqrtf(variance + eps);
    }
}

__global__ void normalise_kernel(
    const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    const float* __restrict__ row_mean, const float* __restrict__ row_rstd, float* __restrict__ y,
    int n_rows, int64_t n_cols) {
    // Adjacent blocks take the same chunk of different rows, and so share its weights in the cache.
    const int row = blockIdx.x % n_rows;
    const int64_t chunk = blockIdx.x / n_rows;
    const float mean = row_mean[row];
    const float rstd = row_rstd[row];
    #pragma unroll
    for (int item = 0; item < kItems; ++item) {
        const int64_t col = chunk * kChunk + item * kThreads + threadIdx.x;
        if (col < n_cols) {
            const int64_t offset = row * n_cols + col;
            y[offset] = (x[offset] - mean) * rstd * weight[col] + bias[col];
        }
    }
}

torch::Tensor layer_norm_forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, float eps) {
    const int n_rows = x.size(0);
    const int64_t n_cols = weight.numel();
    const int n_chunks = (n_cols + kChunk - 1) / kChunk;
    const int blocks = n_rows * n_chunks;
    auto chunk_mean = torch::empty({n_rows, n_chunks}, x.options());
    auto chunk_m2 = torch::empty_like(chunk_mean);
    auto mean = torch::empty({n_rows}, x.options());
    auto rstd = torch::empty_like(mean);
    auto y = torch::empty_like(x);

    chunk_moments_kernel<<<blocks, kThreads>>>(
        x.data_ptr<float>(), chunk_mean.data_ptr<float>(), chunk_m2.data_ptr<float>(), n_cols, n_chunks);
    merge_moments_kernel<<<n_rows, kThreads>>>(
        chunk_mean.data_ptr<float>(), chunk_m2.data_ptr<float>(), mean.data_ptr<float>(),
        rstd.data_ptr<float>(), n_cols, n_chunks, eps);
    normalise_kernel<<<blocks, kThreads>>>(
        x.data_ptr<float>(), weight.data_ptr<float>(), bias.data_ptr<float>(), mean.data_ptr<float>(),
        rstd.data_ptr<float>(), y.data_ptr<float>(), n_rows, n_cols);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor layer_norm_forward(torch::Tensor x, torch::Tensor weight, torch::Tensor bias, float eps);
"""

extension = load_inline(
    name="kernelmut_layer_norm",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["layer_norm_forward"],
)


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float) -> torch.Tensor:
    y: torch.Tensor = extension.layer_norm_forward(
        x.contiguous(), weight.contiguous(), bias.contiguous(), eps
    )
    return y


def layer_norm_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float
) -> torch.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


CHUNK = 1024  # kChunk
OFFICIAL_SIZES = {"batch": 16, "channels": 64, "height": 256, "width": 256}

LAYER_NORM = Substrate(
    name="layer_norm",
    launcher="layer_norm",
    reference="layer_norm_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(),
        "height": Dim(),
        # With a few channels and rows, the extra size has more chunks than the merge has threads.
        "width": Dim(tile=CHUNK, extra_sizes=(33 * CHUNK + 5,)),
    },
    tensors={
        "x": Tensor(("batch", "channels", "height", "width")),
        "weight": Tensor(("channels", "height", "width"), initialiser="ones"),
        "bias": Tensor(("channels", "height", "width"), initialiser="zeros"),
    },
    options={"eps": 1e-5},
    reduces=("channels", "height", "width"),
    supports=("strides", "huge-tensors"),
    problems=[
        Problem(
            "cuda/L1/40",
            "Layer norm",
            official={"current": Official(OFFICIAL_SIZES), "v0": Official(OFFICIAL_SIZES, "normal")},
        )
    ],
)
