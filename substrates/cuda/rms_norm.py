"""RMS normalisation over the channels of an NCHW tensor, without a weight."""

import torch
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cmath>
#include <cstdint>

// A block takes kPixels adjacent pixels, and kSlices threads share each pixel's channels.
constexpr int kPixels = 64;
constexpr int kSlices = 4;

__global__ void rms_norm_kernel(
    const float* __restrict__ x, float* __restrict__ y, int n_channels, int64_t n_pixels,
    int tiles_per_image, float eps) {
    __shared__ float squares[kSlices][kPixels];
    __shared__ float inverse_rms[kPixels];
    const int64_t image = blockIdx.x / tiles_per_image;
    const int64_t tile = blockIdx.x % tiles_per_image;
    const int64_t pixel = tile * kPixels + threadIdx.x;
    const int64_t first = image * n_channels * n_pixels + pixel;

    float sum = 0.0f;
    if (pixel < n_pixels) {
        #pragma unroll 4
        for (int channel = threadIdx.y; channel < n_channels; channel += kSlices) {
            const float value = x[first + channel * n_pixels];
            sum += value * value;
        }
    }
    squares[threadIdx.y][threadIdx.x] = sum;
    __syncthreads();

    if (threadIdx.y == 0) {
        for (int slice = 1; slice < kSlices; ++slice) {
            sum += squares[slice][threadIdx.x];
        }
        inverse_rms[threadIdx.x] = rsqrtf(sum / n_channels + eps);
    }
    __syncthreads();

    if (pixel < n_pixels) {
        const float scale = inverse_rms[threadIdx.x];
        #pragma unroll 4
        for (int channel = threadIdx.y; channel < n_channels; channel += kSlices) {
            const int64_t offset = first + channel * n_pixels;
            y[offset] = x[offset] * scale;
        }
    }
}

torch::Tensor rms_norm_forward(torch::Tensor x, float eps) {
    auto y = torch::empty_like(x);
    const int n_images = x.size(0);
    const int n_channels = x.size(1);
    const int64_t n_pixels = x.size(2) * x.size(3);
    const int tiles_per_image = (n_pixels + kPixels - 1) / kPixels;
    const int blocks = n_images * tiles_per_image;
    const dim3 threads(kPixels, kSlices);
    rms_norm_kernel<<<blocks, threads>>>(
        x.data_ptr<float>(), y.data_ptr<float>(), n_channels, n_pixels, tiles_per_image, eps);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return y;
}
"""

CPP_SOURCE = """
torch::Tensor rms_norm_forward(torch::Tensor x, float eps);
"""

extension = load_inline(
    name="kernelmut_rms_norm",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["rms_norm_forward"],
)


def rms_norm(x: torch.Tensor, *, eps: float) -> torch.Tensor:
    y: torch.Tensor = extension.rms_norm_forward(x.contiguous(), eps)
    return y


def rms_norm_reference(x: torch.Tensor, *, eps: float) -> torch.Tensor:
    mean_square = x.pow(2).mean(dim=1, keepdim=True)
    return x / (mean_square + eps).sqrt()


# As kSlices and kPixels.
TILE_CHANNELS = 4
TILE_PIXELS = 64

RMS_NORM = Substrate(
    name="rms_norm",
    launcher="rms_norm",
    reference="rms_norm_reference",
    dims={
        "batch": Dim(independent=True),
        "channels": Dim(tile=TILE_CHANNELS),
        "height": Dim(independent=True),
        "width": Dim(tile=TILE_PIXELS, independent=True),
    },
    tensors={"x": Tensor(("batch", "channels", "height", "width"))},
    options={"eps": 1e-5},
    reduces=("channels",),
    supports=("strides", "huge-tensors"),
    problems=[
        Problem(
            "cuda/L1/36",
            "RMS norm",
            official={
                "current": Official({"batch": 112, "channels": 64, "height": 512, "width": 512}),
                "v0": Official({"batch": 16, "channels": 64, "height": 256, "width": 256}, "normal"),
            },
        )
    ],
)
