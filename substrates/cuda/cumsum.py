"""Inclusive prefix sums along the last axis. One block scans each row, a tile at a time."""

import torch
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cstdint>

constexpr int kThreads = 256;
constexpr int kWarpSize = 32;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kItems = 8;
constexpr int kWarpTile = kWarpSize * kItems;
constexpr int kTile = kThreads * kItems;

// Skips one word in every 32, so that lanes which are kItems apart use different banks.
__device__ __forceinline__ int padded(int index) {
    return index + index / kWarpSize;
}

__device__ __forceinline__ float warp_inclusive_scan(float value, int lane) {
    for (int offset = 1; offset < kWarpSize; offset <<= 1) {
        const float earlier = __shfl_up_sync(0xffffffff, value, offset);
        if (lane >= offset) {
            value += earlier;
        }
    }
    return value;
}

// Returns the sum of the earlier threads' values, and sets `total` to the sum of them all.
__device__ float block_exclusive_scan(float value, int lane, int warp, float& total) {
    __shared__ float warp_totals[kWarps];
    __shared__ float warp_prefixes[kWarps];
    const float inclusive = warp_inclusive_scan(value, lane);
    if (lane == kWarpSize - 1) {
        warp_totals[warp] = inclusive;
    }
    __syncthreads();
    if (warp == 0) {
        const float prefix = warp_inclusive_scan(lane < kWarps ? warp_totals[lane] : 0.0f, lane);
        if (lane < kWarps) {
            warp_prefixes[lane] = prefix;
        }
    }
    __syncthreads();
    total = warp_prefixes[kWarps - 1];
    // `inclusive - value` would lose the earlier lanes' sum where `value` is much larger.
    const float previous = __shfl_up_sync(0xffffffff, inclusive, 1);
    return (warp > 0 ? warp_prefixes[warp - 1] : 0.0f) + (lane > 0 ? previous : 0.0f);
}

__global__ void cumsum_kernel(const float* __restrict__ x, float* __restrict__ y, int64_t n_cols) {
    // Each warp passes its part of a tile through shared memory, so that global accesses coalesce although
    // each thread scans adjacent elements.
    __shared__ float staged[kWarps][kWarpTile + kWarpTile / kWarpSize];
    const int lane = threadIdx.x % kWarpSize;
    const int warp = threadIdx.x / kWarpSize;
    const int64_t row_start = blockIdx.x * n_cols;

    float carry = 0.0f;
    for (int64_t start = 0; start < n_cols; start += kTile) {
        const int64_t warp_start = start + warp * kWarpTile;
        #pragma unroll
        for (int item = 0; item < kItems; ++item) {
            const int i = item * kWarpSize + lane;
            staged[warp][padded(i)] = warp_start + i < n_cols ? x[row_start + warp_start + i] : 0.0f;
        }
        __syncwarp();

        float prefixes[kItems];
        float sum = 0.0f;
        #pragma unroll
        for (int item = 0; item < kItems; ++item) {
            sum += staged[warp][padded(lane * kItems + item)];
            prefixes[item] = sum;
        }
        float tile_sum;
        const float before = carry + block_exclusive_scan(sum, lane, warp, tile_sum);
        carry += tile_sum;
        #pragma unroll
        for (int item = 0; item < kItems; ++item) {
            staged[warp][padded(lane * kItems + item)] = before + prefixes[item];
        }
        __syncwarp();

        #pragma unroll
        for (int item = 0; item < kItems; ++item) {
            const int i = item * kWarpSize + lane;
            if (warp_start + i < n_cols) {
                y[row_start + warp_start + i] = staged[warp][padded(i)];
            }
        }
    }
}

torch::Tensor cumsum_forward(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const int blocks = x.size(0);
    cumsum_kernel<<<blocks, kThreads>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor cumsum_forward(torch::Tensor x);
"""

extension = load_inline(
    name="kernelmut_cumsum",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["cumsum_forward"],
)


def cumsum(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.cumsum_forward(x.contiguous())
    return y


def cumsum_reference(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(dim=1)


TILE = 2048  # kTile

CUMSUM = Substrate(
    name="cumsum",
    launcher="cumsum",
    reference="cumsum_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=TILE)},
    tensors={"x": Tensor(("rows", "cols"))},
    reduces=("cols",),
    supports=("strides", "huge-tensors"),
    problems=[
        Problem(
            "cuda/L1/89",
            "Cumulative sum",
            official={
                "current": Official({"rows": 32768, "cols": 32768}),
                "v0": Official({"rows": 128, "cols": 4000}, "normal"),
            },
        )
    ],
)
