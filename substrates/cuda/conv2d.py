"""Direct 2D convolution of NCHW tensors.

A block computes a tile of output pixels for a group of filters. For each input channel in turn, it copies
that tile's inputs, halo included, and the group's weights to shared memory.
"""

import torch
import torch.nn.functional as F
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cstdint>

constexpr int kTileH = 8;
constexpr int kTileW = 32;
constexpr int kTileFilters = 32;
// Each thread keeps one column of the tile, for kThreadFilters filters, in registers.
constexpr int kThreadFilters = 8;
constexpr int kThreadsY = kTileFilters / kThreadFilters;
constexpr int kThreads = kTileW * kThreadsY;
// Weights are stored transposed, and padded to reduce the bank conflicts of those stores.
constexpr int kWeightPitch = kTileFilters + 4;

__global__ void conv2d_kernel(
    const float* __restrict__ x, const float* __restrict__ weight, const float* __restrict__ bias,
    float* __restrict__ y, int in_channels, int height, int width, int out_channels, int out_height,
    int out_width, int filter_height, int filter_width, int stride, int padding, int patch_height,
    int patch_width, int filter_tiles, int row_tiles, int col_tiles) {
    extern __shared__ float buffer[];
    const int n_taps = filter_height * filter_width;
    float* weights = buffer;
    float* patch = buffer + n_taps * kWeightPitch;

    // Adjacent blocks apply different filters to the same inputs, and so share them in the cache.
    const int first_filter = blockIdx.x % filter_tiles * kTileFilters;
    const int tile = blockIdx.x / filter_tiles;
    const int first_col = tile % col_tiles * kTileW;
    const int first_row = tile / col_tiles % row_tiles * kTileH;
    const int64_t image = tile / col_tiles / row_tiles;
    const int top = first_row * stride - padding;
    const int left = first_col * stride - padding;
    const int thread = threadIdx.y * kTileW + threadIdx.x;

    float sums[kThreadFilters][kTileH] = {};
    for (int channel = 0; channel < in_channels; ++channel) {
        const int64_t plane = image * in_channels + channel;
        for (int i = thread; i < patch_height * patch_width; i += kThreads) {
            const int row = top + i / patch_width;
            const int col = left + i % patch_width;
            const bool inside = row >= 0 && row < height && col >= 0 && col < width;
            patch[i] = inside ? x[(plane * height + row) * width + col] : 0.0f;
        }
        for (int i = thread; i < kTileFilters * n_taps; i += kThreads) {
            const int slot = i / n_taps;
            const int tap = i % n_taps;
            const int64_t filter = first_filter + slot;
            weights[tap * kWeightPitch + slot] =
                filter < out_channels ? weight[(filter * in_channels + channel) * n_taps + tap] : 0.0f;
        }
        __syncthreads();

        for (int dy = 0; dy < filter_height; ++dy) {
            for (int dx = 0; dx < filter_width; ++dx) {
                float inputs[kTileH];
                #pragma unroll
                for (int r = 0; r < kTileH; ++r) {
                    inputs[r] = patch[(r * stride + dy) * patch_width + threadIdx.x * stride + dx];
                }
                const int tap = dy * filter_width + dx;
                const float* tap_weights = weights + tap * kWeightPitch + threadIdx.y * kThreadFilters;
                #pragma unroll
                for (int f = 0; f < kThreadFilters; ++f) {
                    #pragma unroll
                    for (int r = 0; r < kTileH; ++r) {
                        sums[f][r] += tap_weights[f] * inputs[r];
                    }
                }
            }
        }
        __syncthreads();
    }

    const int out_col = first_col + threadIdx.x;
    #pragma unroll
    for (int f = 0; f < kThreadFilters; ++f) {
        const int filter = first_filter + threadIdx.y * kThreadFilters + f;
        if (filter < out_channels && out_col < out_width) {
            const float shift = bias != nullptr ? bias[filter] : 0.0f;
            const int64_t out_plane = image * out_channels + filter;
            #pragma unroll
            for (int r = 0; r < kTileH; ++r) {
                const int out_row = first_row + r;
                if (out_row < out_height) {
                    y[(out_plane * out_height + out_row) * out_width + out_col] = sums[f][r] + shift;
                }
            }
        }
    }
}

// `bias` may be null.
torch::Tensor convolve(torch::Tensor x, torch::Tensor weight, const float* bias, int stride, int padding) {
    const int n_images = x.size(0);
    const int in_channels = x.size(1);
    const int height = x.size(2);
    const int width = x.size(3);
    const int out_channels = weight.size(0);
    const int filter_height = weight.size(2);
    const int filter_width = weight.size(3);
    const int out_height = (height + 2 * padding - filter_height) / stride + 1;
    const int out_width = (width + 2 * padding - filter_width) / stride + 1;
    auto y = torch::empty({n_images, out_channels, out_height, out_width}, x.options());

    const int filter_tiles = (out_channels + kTileFilters - 1) / kTileFilters;
    const int row_tiles = (out_height + kTileH - 1) / kTileH;
    const int col_tiles = (out_width + kTileW - 1) / kTileW;
    const int blocks = n_images * row_tiles * col_tiles * filter_tiles;
    const dim3 threads(kTileW, kThreadsY);
    const int patch_height = (kTileH - 1) * stride + filter_height;
    const int patch_width = (kTileW - 1) * stride + filter_width;
    const int shared_floats = filter_height * filter_width * kWeightPitch + patch_height * patch_width;
    const int shared_bytes = shared_floats * sizeof(float);
    conv2d_kernel<<<blocks, threads, shared_bytes>>>(
        x.data_ptr<float>(), weight.data_ptr<float>(), bias, y.data_ptr<float>(), in_channels, height, width,
        out_channels, out_height, out_width, filter_height, filter_width, stride, padding, patch_height,
        patch_width, filter_tiles, row_tiles, col_tiles);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}

torch::Tensor conv2d_forward(
    torch::Tensor x, torch::Tensor weight, torch::Tensor bias, int stride, int padding) {
    return convolve(x, weight, bias.data_ptr<float>(), stride, padding);
}

torch::Tensor conv2d_no_bias_forward(torch::Tensor x, torch::Tensor weight, int stride, int padding) {
    return convolve(x, weight, nullptr, stride, padding);
}
"""

CPP_SOURCE = """
torch::Tensor conv2d_forward(
    torch::Tensor x, torch::Tensor weight, torch::Tensor bias, int stride, int padding);
torch::Tensor conv2d_no_bias_forward(torch::Tensor x, torch::Tensor weight, int stride, int padding);
"""

extension = load_inline(
    name="kernelmut_conv2d",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["conv2d_forward", "conv2d_no_bias_forward"],
)


def conv2d(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, stride: int, padding: int
) -> torch.Tensor:
    y: torch.Tensor = extension.conv2d_forward(
        x.contiguous(), weight.contiguous(), bias.contiguous(), stride, padding
    )
    return y


def conv2d_no_bias(x: torch.Tensor, weight: torch.Tensor, *, stride: int, padding: int) -> torch.Tensor:
    y: torch.Tensor = extension.conv2d_no_bias_forward(x.contiguous(), weight.contiguous(), stride, padding)
    return y


def conv2d_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, stride: int, padding: int
) -> torch.Tensor:
    return F.conv2d(x, weight, bias, stride, padding)


def conv2d_no_bias_reference(
    x: torch.Tensor, weight: torch.Tensor, *, stride: int, padding: int
) -> torch.Tensor:
    return F.conv2d(x, weight, None, stride, padding)


# As kTileH, kTileW and kTileFilters. The first two count outputs.
TILE_H = 8
TILE_W = 32
TILE_FILTERS = 32
TAPS = ("in_channels", "filter_height", "filter_width")
BATCH_AND_CHANNELS = {
    "batch": Dim(independent=True),
    "in_channels": Dim(),
    "out_channels": Dim(tile=TILE_FILTERS),
}
INPUT_AND_WEIGHT = {
    "x": Tensor(("batch", "in_channels", "height", "width")),
    "weight": Tensor(
        ("out_channels", "in_channels", "filter_height", "filter_width"), initialiser="fan-in", fan_in=TAPS
    ),
}
OPTIONS = {"stride": 1, "padding": 1}
FILTER = {"filter_height": 3, "filter_width": 3}
SUPPORTS = ("strides", "huge-tensors")

CONV2D = Substrate(
    name="conv2d",
    launcher="conv2d",
    reference="conv2d_reference",
    # At stride 4, a tile covers four times as many inputs. The extra sizes give one output more than a tile.
    dims={
        **BATCH_AND_CHANNELS,
        "height": Dim(tile=4 * TILE_H, extra_sizes=(4 * TILE_H + 7,)),
        "width": Dim(tile=4 * TILE_W, extra_sizes=(4 * TILE_W + 7,)),
    },
    tensors={**INPUT_AND_WEIGHT, "bias": Tensor(("out_channels",), initialiser="fan-in", fan_in=TAPS)},
    options=OPTIONS,
    constants=FILTER,
    reduces=TAPS,
    supports=SUPPORTS,
    problems=[
        Problem(
            "cuda/L1/50",
            "Convolution, 2D, strided and padded",
            official={
                "current": Official(
                    {"batch": 256, "in_channels": 3, "out_channels": 96, "height": 224, "width": 224}
                )
            },
            options={"filter_height": 11, "filter_width": 11, "stride": 4, "padding": 2},
            minimum={"height": 7, "width": 7},
        )
    ],
)

CONV2D_NO_BIAS = Substrate(
    name="conv2d_no_bias",
    launcher="conv2d_no_bias",
    reference="conv2d_no_bias_reference",
    # The extra sizes give one output more than a tile.
    dims={
        **BATCH_AND_CHANNELS,
        "height": Dim(tile=TILE_H, extra_sizes=(TILE_H + 5,)),
        "width": Dim(tile=TILE_W, extra_sizes=(TILE_W + 9,)),
    },
    tensors=INPUT_AND_WEIGHT,
    options=OPTIONS,
    constants=FILTER,
    reduces=TAPS,
    supports=SUPPORTS,
    problems=[
        Problem(
            "cuda/L1/62",
            "Convolution, 2D, with an oblong filter",
            official={
                "current": Official(
                    {"batch": 8, "in_channels": 32, "out_channels": 64, "height": 512, "width": 512}
                )
            },
            options={"filter_height": 5, "filter_width": 9, "stride": 1, "padding": 0},
            minimum={"height": 5, "width": 9},
        )
    ],
)
