"""Max pooling in two dimensions, and average pooling in one.

A block first copies the inputs that its tile of outputs needs, halo included, to shared memory.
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

// Max pooling takes kTileH x kTileW outputs with kThreadRows x kTileW threads.
constexpr int kTileH = 32;
constexpr int kTileW = 32;
constexpr int kThreadRows = 8;
// Average pooling takes kTileLength outputs with kThreads threads.
constexpr int kTileLength = 1024;
constexpr int kThreads = 256;

__global__ void max_pool2d_kernel(
    const float* __restrict__ x, float* __restrict__ y, int height, int width, int out_height, int out_width,
    int window, int stride, int padding, int dilation, int patch_height, int patch_width, int row_tiles,
    int col_tiles) {
    extern __shared__ float buffer[];
    float* patch = buffer;
    float* row_maxima = buffer + patch_height * patch_width;
    const int first_col = blockIdx.x % col_tiles * kTileW;
    const int first_row = blockIdx.x / col_tiles % row_tiles * kTileH;
    const int64_t plane = blockIdx.x / col_tiles / row_tiles;
    const int top = first_row * stride - padding;
    const int left = first_col * stride - padding;

    const int thread = threadIdx.y * kTileW + threadIdx.x;
    for (int i = thread; i < patch_height * patch_width; i += kThreadRows * kTileW) {
        const int row = top + i / patch_width;
        const int col = left + i % patch_width;
        const bool inside = row >= 0 && row < height && col >= 0 && col < width;
        patch[i] = inside ? x[(plane * height + row) * width + col] : -INFINITY;
    }
    __syncthreads();

    // A window's maximum is the maximum of its rows' maxima, which windows above and below it share.
    for (int row = threadIdx.y; row < patch_height; row += kThreadRows) {
        float best = -INFINITY;
        for (int j = 0; j < window; ++j) {
            best = fmaxf(best, patch[row * patch_width + threadIdx.x * stride + j * dilation]);
        }
        row_maxima[row * kTileW + threadIdx.x] = best;
    }
    __syncthreads();

    const int out_col = first_col + threadIdx.x;
    for (int row = threadIdx.y; row < kTileH; row += kThreadRows) {
        float best = -INFINITY;
        for (int i = 0; i < window; ++i) {
            best = fmaxf(best, row_maxima[(row * stride + i * dilation) * kTileW + threadIdx.x]);
        }
        const int out_row = first_row + row;
        if (out_row < out_height && out_col < out_width) {
            y[(plane * out_height + out_row) * out_width + out_col] = best;
        }
    }
}

__global__ void avg_pool1d_kernel(
    const float* __restrict__ x, float* __restrict__ y, int64_t length, int64_t out_length, int window,
    int stride, int padding, int segment_length, int tiles) {
    extern __shared__ float segment[];
    const int64_t signal = blockIdx.x / tiles;
    const int64_t first = static_cast<int64_t>(blockIdx.x % tiles) * kTileLength;
    const int64_t left = first * stride - padding;

    for (int i = threadIdx.x; i < segment_length; i += kThreads) {
        const int64_t position = left + i;
        segment[i] = position >= 0 && position < length ? x[signal * length + position] : 0.0f;
    }
    __syncthreads();

    for (int i = threadIdx.x; i < kTileLength && first + i < out_length; i += kThreads) {
        float sum = 0.0f;
        for (int j = 0; j < window; ++j) {
            sum += segment[i * stride + j];
        }
        // Padding counts towards the divisor, as it does by default in PyTorch.
        y[signal * out_length + first + i] = sum / window;
    }
}

torch::Tensor max_pool2d_forward(torch::Tensor x, int window, int stride, int padding, int dilation) {
    const int height = x.size(2);
    const int width = x.size(3);
    const int span = dilation * (window - 1) + 1;
    const int out_height = (height + 2 * padding - span) / stride + 1;
    const int out_width = (width + 2 * padding - span) / stride + 1;
    auto y = torch::empty({x.size(0), x.size(1), out_height, out_width}, x.options());

    const int planes = x.size(0) * x.size(1);
    const int row_tiles = (out_height + kTileH - 1) / kTileH;
    const int col_tiles = (out_width + kTileW - 1) / kTileW;
    const int blocks = planes * row_tiles * col_tiles;
    const dim3 threads(kTileW, kThreadRows);
    const int patch_height = (kTileH - 1) * stride + span;
    const int patch_width = (kTileW - 1) * stride + span;
    const int shared_bytes = patch_height * (patch_width + kTileW) * sizeof(float);
    max_pool2d_kernel<<<blocks, threads, shared_bytes>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), height, width, out_height, out_width, window, stride,
        padding, dilation, patch_height, patch_width, row_tiles, col_tiles);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor avg_pool1d_forward(torch::Tensor x, int window, int stride, int padding) {
    const int64_t length = x.size(2);
    const int64_t out_length = (length + 2 * padding - window) / stride + 1;
    auto y = torch::empty({x.size(0), x.size(1), out_length}, x.options());

    const int signals = x.size(0) * x.size(1);
    const int tiles = (out_length + kTileLength - 1) / kTileLength;
    const int blocks = signals * tiles;
    const int segment_length = (kTileLength - 1) * stride + window;
    const int shared_bytes = segment_length * sizeof(float);
    avg_pool1d_kernel<<<blocks, kThreads, shared_bytes>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), length, out_length, window, stride, padding,
        segment_length, tiles);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor max_pool2d_forward(torch::Tensor x, int window, int stride, int padding, int dilation);
torch::Tensor avg_pool1d_forward(torch::Tensor x, int window, int stride, int padding);
"""

extension = load_inline(
    name="kernelmut_pooling",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["max_pool2d_forward", "avg_pool1d_forward"],
)


def max_pool2d(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    y: torch.Tensor = extension.max_pool2d_forward(x.contiguous(), kernel_size, stride, padding, dilation)
    return y


def avg_pool1d(x: torch.Tensor, *, kernel_size: int, stride: int, padding: int) -> torch.Tensor:
    y: torch.Tensor = extension.avg_pool1d_forward(x.contiguous(), kernel_size, stride, padding)
    return y


def max_pool2d_reference(
    x: torch.Tensor, *, kernel_size: int, stride: int, padding: int, dilation: int
) -> torch.Tensor:
    return F.max_pool2d(x, kernel_size, stride, padding, dilation)


def avg_pool1d_reference(x: torch.Tensor, *, kernel_size: int, stride: int, padding: int) -> torch.Tensor:
    return F.avg_pool1d(x, kernel_size, stride, padding)


# As kTileH, kTileW and kTileLength.
TILE_H = 32
TILE_W = 32
TILE_LENGTH = 1024
SUPPORTS = ("strides", "huge-tensors")

MAX_POOL2D = Substrate(
    name="max_pool2d",
    launcher="max_pool2d",
    reference="max_pool2d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        # The extra sizes give one output more than a tile holds.
        "height": Dim(tile=TILE_H, extra_sizes=(TILE_H + 2,)),
        "width": Dim(tile=TILE_W, extra_sizes=(TILE_W + 2,)),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    options={"kernel_size": 2, "stride": 2, "padding": 1, "dilation": 1},
    supports=SUPPORTS,
    problems=[
        Problem(
            "cuda/L1/42",
            "Max pooling, 2D",
            official={"current": Official({"batch": 32, "channels": 64, "height": 512, "width": 512})},
            options={"kernel_size": 4, "stride": 1, "padding": 1, "dilation": 1},
            minimum={"height": 2, "width": 2},
        )
    ],
)

AVG_POOL1D = Substrate(
    name="avg_pool1d",
    launcher="avg_pool1d",
    reference="avg_pool1d_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(independent=True),
        "length": Dim(tile=TILE_LENGTH),
    },
    tensors={"x": Tensor(("batch", "channels", "length"))},
    options={"kernel_size": 3, "stride": 1, "padding": 1},
    reduces=("kernel_size",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "cuda/L1/44",
            "Average pooling, 1D",
            official={"current": Official({"batch": 64, "channels": 128, "length": 65536})},
            options={"kernel_size": 8, "stride": 1, "padding": 4},
        )
    ],
)
