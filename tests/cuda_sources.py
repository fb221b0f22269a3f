"""CUDA extensions for the tests, as the text of Python files."""

EVERY_FORM = r"""
////////////////////////////////////////////////////////////////////////////////
#include <torch/extension.h>
#include <cfloat>
#include <limits>
#include <vector>

#define THREADS 64
#define LAUNCH(name, ...) name##_kernel<<<1, THREADS>>>(__VA_ARGS__)

using namespace torch::indexing;
using Tensors = std::vector<torch::Tensor>;
constexpr int kPair = 2;
const float kHalf = 0.5f;
enum Mode { kAdd, kSubtract };

constexpr int blocks_for(int n, int threads) { return (n + threads - 1) / threads; }

struct Span {
    float* data;
    int size;
    static Span of(torch::Tensor x) { return {x.data_ptr<float>(), static_cast<int>(x.numel())}; }
    __device__ float& operator[](int at) const { return data[at]; }
};

namespace {
struct Square {
    __device__ Square() : factor(1.0f) {}
    __device__ float operator()(float x) const { return factor * x * x; }
    float factor;
};

template <class Function, int Threads, bool Negates = false>
__global__ void __launch_bounds__(Threads) map_kernel(Span span) {
    const int at = blockIdx.x * Threads + threadIdx.x;  // Not a launch: f<<<1, 1>>>().
    if (at < span.size) span[at] = (Negates ? -1 : 1) * Function()(span[at]);
}
}  // namespace

namespace inner {
static __global__ void shift_kernel(float* __restrict__ y, int n, float by = kHalf);

static __global__ void shift_kernel(float* __restrict__ y, int n, float by) {
    for (int at = threadIdx.x; at < n; at += blockDim.x) y[at] += by;
}
}  // namespace inner

template <typename scalar_t, Mode M>
__global__ void combine_kernel(const scalar_t* x, scalar_t* y, int64_t n) {
    const int64_t at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < n) y[at] = M == kAdd ? x[at] * kPair + x[at] : x[at] * kPair - x[at];
}

extern "C" __global__ void subtract_maximum_kernel(float* y, int n) {
    extern __shared__ float maxima[];
    float most = -std::numeric_limits<float>::infinity();
    for (int at = threadIdx.x; at < n; at += THREADS) most = std::max(most, y[at]);
    maxima[threadIdx.x] = most;
    __syncthreads();
    for (int at = 0; at < THREADS; ++at) most = max(most, maxima[at]);
    for (int at = threadIdx.x; at < n; at += THREADS) y[at] -= most;
}

__global__ void scale_kernel(float* y, int n) {
    for (int at = 0; at < blocks_for(n, THREADS); ++at) {
        if (at * THREADS + threadIdx.x < n) y[at * THREADS + threadIdx.x] *= pow(kHalf, 2.0);
    }
}

torch::Tensor triple(torch::Tensor x) {
    auto y = torch::empty_like(x);
    const int threads = min(128, 1024);
    const int blocks = (x.numel() + threads - 1) / threads;
    AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "triple", ([&] {
        combine_kernel<scalar_t, kAdd><<<blocks, threads>>>(
            x.data_ptr<scalar_t>(), y.data_ptr<scalar_t>(), x.numel());
    }));
    return y;
}

torch::Tensor chain(torch::Tensor x) {
    auto y = triple(x);
    const int n = y.numel();
    if (n) map_kernel<Square, 32> <<< dim3(blocks_for(n, 32), 1), 32, 0, 0 >>> (Span::of(y));
    inner::shift_kernel<<<1, 96>>>(y.data_ptr<float>(), n);
    subtract_maximum_kernel<<<1, THREADS, THREADS * sizeof(float)>>>(y.data_ptr<float>(), n);
    LAUNCH(scale, y.data_ptr<float>(), n);
    return y;
}
"""
EVERY_FORM_ARGUMENTS = {
    "name": "every_form",
    "cpp_sources": "torch::Tensor triple(torch::Tensor x); torch::Tensor chain(torch::Tensor x);",
    "cuda_sources": EVERY_FORM,
    "functions": ["triple", "chain"],
}

ROW_SUM_PROBLEM = """
import torch

rows, cols = 24, 1024


class Model(torch.nn.Module):
    def forward(self, x):
        return x.sum(dim=1)


def get_inputs():
    return [torch.randn(rows, cols)]


def get_init_inputs():
    return []
"""

ROW_SUM = '''
import torch
from torch.utils.cpp_extension import load_inline

SOURCE = """
#include <torch/extension.h>

__global__ void row_sum_kernel(const float* x, float* y, int cols) {
    __shared__ float partial[256];
    const float* row = x + (int64_t)blockIdx.x * cols;
    float sum = 0.0f;
    for (int col = threadIdx.x; col < cols; col += blockDim.x) sum += row[col];
    partial[threadIdx.x] = sum;
    __syncthreads();
    for (int step = 128; step > 0; step >>= 1) {
        if (threadIdx.x < step) partial[threadIdx.x] += partial[threadIdx.x + step];
        __syncthreads();
    }
    if (threadIdx.x == 0) y[blockIdx.x] = partial[0];
}

torch::Tensor row_sum(torch::Tensor x) {
    auto y = torch::empty({x.size(0)}, x.options());
    const int blocks = x.size(0);
    row_sum_kernel<<<blocks, 256>>>(x.data_ptr<float>(), y.data_ptr<float>(), x.size(1));
    cudaDeviceSynchronize();
    return y;
}
"""
extension = load_inline("row_sum", "torch::Tensor row_sum(torch::Tensor x);", SOURCE, functions=["row_sum"])


class ModelNew(torch.nn.Module):
    def forward(self, x):
        return extension.row_sum(x.contiguous())
'''


def row_sum_files(folder, old="", new=""):
    """Write the row sum with one change, and its problem. Returns both paths."""
    assert not old or ROW_SUM.count(old) == 1
    solution, problem = folder / "solution.py", folder / "problem.py"
    solution.write_text(ROW_SUM.replace(old, new) if old else ROW_SUM)
    problem.write_text(ROW_SUM_PROBLEM)
    return solution, problem
