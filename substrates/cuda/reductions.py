"""Sum, mean, maximum and argmax over the middle axis of a (batch, rows, cols) tensor.

A block walks down a strip of columns, so that its loads are contiguous.
"""

import torch
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cmath>
#include <cstdint>

// A strip has kCols columns, and kSlices threads share each column's rows.
constexpr int kCols = 64;
constexpr int kSlices = 8;
// With this padding, a warp that reads down four columns of a shared tile has no bank conflict.
constexpr int kPadding = 4;

// Returns a column's sum to the thread of its first slice.
__device__ float column_sum(const float* __restrict__ matrix, int64_t col, int n_rows, int64_t n_cols) {
    __shared__ float sums[kSlices][kCols];
    float sum = 0.0f;
    if (col < n_cols) {
        #pragma unroll 8
        for (int row = threadIdx.y; row < n_rows; row += kSlices) {
            sum += matrix[row * n_cols + col];
        }
    }
    sums[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();
    for (int active = kSlices / 2; active > 0; active >>= 1) {
        if (threadIdx.y < active) {
            sum += sums[threadIdx.y + active][threadIdx.x];
            sums[threadIdx.y][threadIdx.x] = sum;
        }
        __syncthreads();
    }
    return sum;
}

__global__ void sum_kernel(
    const float* __restrict__ x, float* __restrict__ y, int n_rows, int64_t n_cols, int strips) {
    const int64_t batch = blockIdx.x / strips;
    const int64_t col = static_cast<int64_t>(blockIdx.x % strips) * kCols + threadIdx.x;
    const float sum = column_sum(x + batch * n_rows * n_cols, col, n_rows, n_cols);
    if (threadIdx.y == 0 && col < n_cols) {
        y[batch * n_cols + col] = sum;
    }
}

__global__ void mean_kernel(
    const float* __restrict__ x, float* __restrict__ y, int n_rows, int64_t n_cols, int strips) {
    const int64_t batch = blockIdx.x / strips;
    const int64_t col = static_cast<int64_t>(blockIdx.x % strips) * kCols + threadIdx.x;
    const float sum = column_sum(x + batch * n_rows * n_cols, col, n_rows, n_cols);
    if (threadIdx.y == 0 && col < n_cols) {
        y[batch * n_cols + col] = sum / n_rows;
    }
}

__global__ void max_kernel(
    const float* __restrict__ x, float* __restrict__ y, int n_rows, int64_t n_cols, int strips) {
    __shared__ float maxima[kSlices][kCols + kPadding];
    const int64_t batch = blockIdx.x / strips;
    const int64_t first_col = static_cast<int64_t>(blockIdx.x % strips) * kCols;
    const int64_t col = first_col + threadIdx.x;
    const float* matrix = x + batch * n_rows * n_cols;

    float best = -INFINITY;
    if (col < n_cols) {
        #pragma unroll 8
        for (int row = threadIdx.y; row < n_rows; row += kSlices) {
            best = fmaxf(best, matrix[row * n_cols + col]);
        }
    }
    maxima[threadIdx.y][threadIdx.x] = best;
    __syncthreads();

    // The tile is read back transposed, which puts a column's slices in adjacent lanes.
    const int thread = threadIdx.y * kCols + threadIdx.x;
    const int slice = thread % kSlices;
    const int strip_col = thread / kSlices;
    best = maxima[slice][strip_col];
    for (int offset = kSlices / 2; offset > 0; offset >>= 1) {
        best = fmaxf(best, __shfl_down_sync(0xffffffff, best, offset, kSlices));
    }
    if (slice == 0 && first_col + strip_col < n_cols) {
        y[batch * n_cols + first_col + strip_col] = best;
    }
}

__global__ void argmax_kernel(
    const float* __restrict__ x, int64_t* __restrict__ y, int n_rows, int64_t n_cols, int strips) {
    __shared__ float maxima[kSlices][kCols + kPadding];
    __shared__ int positions[kSlices][kCols + kPadding];
    const int64_t batch = blockIdx.x / strips;
    const int64_t first_col = static_cast<int64_t>(blockIdx.x % strips) * kCols;
    const int64_t col = first_col + threadIdx.x;
    const float* matrix = x + batch * n_rows * n_cols;

    // The first of tied rows wins: within a slice by the strict comparison, across slices by its index.
    float best = -INFINITY;
    int best_row = 0;
    if (col < n_cols) {
        #pragma unroll 8
        for (int row = threadIdx.y; row < n_rows; row += kSlices) {
            const float value = matrix[row * n_cols + col];
            if (value > best) {
                best = value;
                best_row = row;
            }
        }
    }
    maxima[threadIdx.y][threadIdx.x] = best;
    positions[threadIdx.y][threadIdx.x] = best_row;
    __syncthreads();

    // The tiles are read back transposed, which puts a column's slices in adjacent lanes.
    const int thread = threadIdx.y * kCols + threadIdx.x;
    const int slice = thread % kSlices;
    const int strip_col = thread / kSlices;
    best = maxima[slice][strip_col];
    best_row = positions[slice][strip_col];
    for (int offset = kSlices / 2; offset > 0; offset >>= 1) {
        const float other = __shfl_down_sync(0xffffffff, best, offset, kSlices);
        const int other_row = __shfl_down_sync(0xffffffff, best_row, offset, kSlices);
        if (other > best || (other == best && other_row < best_row)) {
            best = other;
            best_row = other_row;
        }
    }
    if (slice == 0 && first_col + strip_col < n_cols) {
        y[batch * n_cols + first_col + strip_col] = best_row;
    }
}

torch::Tensor sum_reduction_forward(torch::Tensor x) {
    const int64_t n_batches = x.size(0);
    const int n_rows = x.size(1);
    const int64_t n_cols = x.size(2);
    auto y = torch::empty({n_batches, 1, n_cols}, x.options());
    const int strips = (n_cols + kCols - 1) / kCols;
    const int blocks = n_batches * strips;
    const dim3 threads(kCols, kSlices);
    sum_kernel<<<blocks, threads>>>(x.data_ptr<float>(), y.data_ptr<float>(), n_rows, n_cols, strips);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor mean_reduction_forward(torch::Tensor x) {
    const int64_t n_batches = x.size(0);
    const int n_rows = x.size(1);
    const int64_t n_cols = x.size(2);
    auto y = torch::empty({n_batches, n_cols}, x.options());
    const int strips = (n_cols + kCols - 1) / kCols;
    const int blocks = n_batches * strips;
    const dim3 threads(kCols, kSlices);
    mean_kernel<<<blocks, threads>>>(x.data_ptr<float>(), y.data_ptr<float>(), n_rows, n_cols, strips);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor max_reduction_forward(torch::Tensor x) {
    const int64_t n_batches = x.size(0);
    const int n_rows = x.size(1);
    const int64_t n_cols = x.size(2);
    auto y = torch::empty({n_batches, n_cols}, x.options());
    const int strips = (n_cols + kCols - 1) / kCols;
    const int blocks = n_batches * strips;
    const dim3 threads(kCols, kSlices);
    max_kernel<<<blocks, threads>>>(x.data_ptr<float>(), y.data_ptr<float>(), n_rows, n_cols, strips);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor argmax_forward(torch::Tensor x) {
    const int64_t n_batches = x.size(0);
    const int n_rows = x.size(1);
    const int64_t n_cols = x.size(2);
    auto y = torch::empty({n_batches, n_cols}, x.options().dtype(torch::kInt64));
    const int strips = (n_cols + kCols - 1) / kCols;
    const int blocks = n_batches * strips;
    const dim3 threads(kCols, kSlices);
    argmax_kernel<<<blocks, threads>>>(x.data_ptr<float>(), y.data_ptr<int64_t>(), n_rows, n_cols, strips);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor sum_reduction_forward(torch::Tensor x);
torch::Tensor mean_reduction_forward(torch::Tensor x);
torch::Tensor max_reduction_forward(torch::Tensor x);
torch::Tensor argmax_forward(torch::Tensor x);
"""

extension = load_inline(
    name="kernelmut_reductions",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["sum_reduction_forward", "mean_reduction_forward", "max_reduction_forward", "argmax_forward"],
)


def sum_reduction(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.sum_reduction_forward(x.contiguous())
    return y


def mean_reduction(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.mean_reduction_forward(x.contiguous())
    return y


def max_reduction(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.max_reduction_forward(x.contiguous())
    return y


def argmax(x: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.argmax_forward(x.contiguous())
    return y


def sum_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.sum(dim=1, keepdim=True)


def mean_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.mean(dim=1)


def max_reduction_reference(x: torch.Tensor) -> torch.Tensor:
    return x.max(dim=1).values


def argmax_reference(x: torch.Tensor) -> torch.Tensor:
    return x.argmax(dim=1)


# As kSlices and kCols.
TILE_ROWS = 8
TILE_COLS = 64
DIMS = {
    "batch": Dim(independent=True),
    "rows": Dim(tile=TILE_ROWS),
    "cols": Dim(tile=TILE_COLS, independent=True),
}
TENSORS = {"x": Tensor(("batch", "rows", "cols"))}
OFFICIAL = {
    "current": Official({"batch": 128, "rows": 4096, "cols": 4095}),
    "v0": Official({"batch": 16, "rows": 256, "cols": 256}, "normal"),
}
SUPPORTS = ("strides", "huge-tensors")

SUM_REDUCTION = Substrate(
    name="sum_reduction",
    launcher="sum_reduction",
    reference="sum_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows",),
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/47", "Sum over an axis", OFFICIAL)],
)

MEAN_REDUCTION = Substrate(
    name="mean_reduction",
    launcher="mean_reduction",
    reference="mean_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    reduces=("rows",),
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/48", "Mean over an axis", OFFICIAL)],
)

MAX_REDUCTION = Substrate(
    name="max_reduction",
    launcher="max_reduction",
    reference="max_reduction_reference",
    dims=DIMS,
    tensors=TENSORS,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/49", "Maximum over an axis", OFFICIAL)],
)

ARGMAX = Substrate(
    name="argmax",
    launcher="argmax",
    reference="argmax_reference",
    dims=DIMS,
    tensors=TENSORS,
    defines_ties=True,
    supports=SUPPORTS,
    problems=[Problem("cuda/L1/51", "Argmax over an axis", OFFICIAL)],
)
