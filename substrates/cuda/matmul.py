"""Matrix products in full fp32 precision: tiled, and with the inner dimension split among blocks."""

import torch
from torch.utils.cpp_extension import load_inline

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

CUDA_SOURCE = """
#include <torch/extension.h>
#include <cuda_runtime.h>
#include <cstdint>

constexpr int kTileM = 128;
constexpr int kTileN = 128;
constexpr int kTileK = 16;
// Each thread keeps kThreadM x kThreadN outputs in registers.
constexpr int kThreadM = 8;
constexpr int kThreadN = 8;
constexpr int kThreadsX = kTileN / kThreadN;
constexpr int kThreadsY = kTileM / kThreadM;
constexpr int kThreads = kThreadsX * kThreadsY;
constexpr int kMinSplitLength = 1024;
// Each split rounds the output once more with its atomic, so their number is limited.
constexpr int kMaxSplits = 256;

// Returns matrix[row][col:col + 4], with zeros from row_end and col_end on.
__device__ __forceinline__ float4 load_four(
    const float* __restrict__ matrix, int row_stride, int row, int col, int row_end, int col_end) {
    float4 v = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
    if (row < row_end && col < col_end) {
        const float* source = matrix + static_cast<int64_t>(row) * row_stride + col;
        if (col + 3 < col_end && reinterpret_cast<uintptr_t>(source) % sizeof(float4) == 0) {
            v = *reinterpret_cast<const float4*>(source);
        } else {
            v.x = source[0];
            v.y = col + 1 < col_end ? source[1] : 0.0f;
            v.z = col + 2 < col_end ? source[2] : 0.0f;
            v.w = col + 3 < col_end ? source[3] : 0.0f;
        }
    }
    return v;
}

// Adds this thread's part of one tile of a[:, k_begin:k_end] @ b[k_begin:k_end, :] to `sums`.
// A thread's rows are adjacent. Its columns are kThreadsX apart, so that a warp's stores coalesce.
__device__ __forceinline__ void multiply_tile(
    const float* __restrict__ a, const float* __restrict__ b, int m, int n, int k, int first_row,
    int first_col, int k_begin, int k_end, float sums[kThreadM][kThreadN]) {
    // The tile of a is stored transposed, and padded to reduce the bank conflicts of those stores.
    __shared__ float a_tile[kTileK][kTileM + 4];
    __shared__ float b_tile[kTileK][kTileN];
    const int thread = threadIdx.y * kThreadsX + threadIdx.x;

    for (int start = k_begin; start < k_end; start += kTileK) {
        for (int i = thread * 4; i < kTileM * kTileK; i += kThreads * 4) {
            const int row = i / kTileK;
            const int inner = i % kTileK;
            const float4 v = load_four(a, k, first_row + row, start + inner, m, k_end);
            a_tile[inner][row] = v.x;
            a_tile[inner + 1][row] = v.y;
            a_tile[inner + 2][row] = v.z;
            a_tile[inner + 3][row] = v.w;
        }
        for (int i = thread * 4; i < kTileK * kTileN; i += kThreads * 4) {
            const int inner = i / kTileN;
            const int col = i % kTileN;
            const float4 v = load_four(b, n, start + inner, first_col + col, k_end, n);
            b_tile[inner][col] = v.x;
            b_tile[inner][col + 1] = v.y;
            b_tile[inner][col + 2] = v.z;
            b_tile[inner][col + 3] = v.w;
        }
        __syncthreads();

        #pragma unroll 4
        for (int inner = 0; inner < kTileK; ++inner) {
            float b_values[kThreadN];
            #pragma unroll
            for (int j = 0; j < kThreadN; ++j) {
                b_values[j] = b_tile[inner][j * kThreadsX + threadIdx.x];
            }
            #pragma unroll
            for (int i = 0; i < kThreadM; ++i) {
                const float a_value = a_tile[inner][threadIdx.y * kThreadM + i];
                #pragma unroll
                for (int j = 0; j < kThreadN; ++j) {
                    sums[i][j] += a_value * b_values[j];
                }
            }
        }
        __syncthreads();
    }
}

__global__ void matmul_kernel(
    const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int m, int n, int k,
    int col_tiles) {
    const int first_row = blockIdx.x / col_tiles * kTileM;
    const int first_col = blockIdx.x % col_tiles * kTileN;
    float sums[kThreadM][kThreadN] = {};
    multiply_tile(a, b, m, n, k, first_row, first_col, 0, k, sums);

    #pragma unroll
    for (int i = 0; i < kThreadM; ++i) {
        const int row = first_row + threadIdx.y * kThreadM + i;
        #pragma unroll
        for (int j = 0; j < kThreadN; ++j) {
            const int col = first_col + j * kThreadsX + threadIdx.x;
            if (row < m && col < n) {
                c[static_cast<int64_t>(row) * n + col] = sums[i][j];
            }
        }
    }
}

__global__ void split_k_matmul_kernel(
    const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, int m, int n, int k,
    int col_tiles, int split_length) {
    const int first_row = blockIdx.x / col_tiles * kTileM;
    const int first_col = blockIdx.x % col_tiles * kTileN;
    const int k_begin = blockIdx.y * split_length;
    const int k_end = k_begin + min(split_length, k - k_begin);
    float sums[kThreadM][kThreadN] = {};
    multiply_tile(a, b, m, n, k, first_row, first_col, k_begin, k_end, sums);

    #pragma unroll
    for (int i = 0; i < kThreadM; ++i) {
        const int row = first_row + threadIdx.y * kThreadM + i;
        #pragma unroll
        for (int j = 0; j < kThreadN; ++j) {
            const int col = first_col + j * kThreadsX + threadIdx.x;
            if (row < m && col < n) {
                atomicAdd(&c[static_cast<int64_t>(row) * n + col], sums[i][j]);
            }
        }
    }
}

torch::Tensor matmul_forward(torch::Tensor a, torch::Tensor b) {
    const int m = a.size(0);
    const int k = a.size(1);
    const int n = b.size(1);
    auto c = torch::empty({m, n}, a.options());
    const int row_tiles = (m + kTileM - 1) / kTileM;
    const int col_tiles = (n + kTileN - 1) / kTileN;
    const int blocks = row_tiles * col_tiles;
    const dim3 threads(kThreadsX, kThreadsY);
    matmul_kernel<<<blocks, threads>>>(
        a.data_ptr<float>(), b.data_ptr<float>(), c.data_ptr<float>(), m, n, k, col_tiles);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return c;
}

// For a long inner dimension and an output with too few tiles to fill a GPU.
torch::Tensor split_k_matmul_forward(torch::Tensor a, torch::Tensor b) {
    const int m = a.size(0);
    const int k = a.size(1);
    const int n = b.size(1);
    auto c = torch::zeros({m, n}, a.options());
    const int row_tiles = (m + kTileM - 1) / kTileM;
    const int col_tiles = (n + kTileN - 1) / kTileN;
    const int split_length = (1 + (k - 1) / (kMinSplitLength * kMaxSplits)) * kMinSplitLength;
    const int splits = (k + split_length - 1) / split_length;
    const dim3 blocks(row_tiles * col_tiles, splits);
    const dim3 threads(kThreadsX, kThreadsY);
    split_k_matmul_kernel<<<blocks, threads>>>(
        a.data_ptr<float>(), b.data_ptr<float>(), c.data_ptr<float>(), m, n, k, col_tiles, split_length);
    TORCH_CHECK(cudaGetLastError() == cudaSuccess, "the launch failed");
    return c;
}
"""

CPP_SOURCE = """
torch::Tensor matmul_forward(torch::Tensor a, torch::Tensor b);
torch::Tensor split_k_matmul_forward(torch::Tensor a, torch::Tensor b);
"""

extension = load_inline(
    name="kernelmut_matmul",
    cpp_sources=CPP_SOURCE,
    cuda_sources=CUDA_SOURCE,
    functions=["matmul_forward", "split_k_matmul_forward"],
)


def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.matmul_forward(a.contiguous(), b.contiguous())
    return y


def split_k_matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    y: torch.Tensor = extension.split_k_matmul_forward(a.contiguous(), b.contiguous())
    return y


def matmul_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


# As kTileM, kTileN, kTileK and kMinSplitLength.
TILE_M = 128
TILE_N = 128
TILE_K = 16
SPLIT_LENGTH = 1024
TENSORS = {"a": Tensor(("m", "k")), "b": Tensor(("k", "n"))}
IRREGULAR_SIZES = {"m": 8205, "k": 2949, "n": 5921}
SUPPORTS = ("strides",)

MATMUL = Substrate(
    name="matmul",
    launcher="matmul",
    reference="matmul_reference",
    dims={
        "m": Dim(tile=TILE_M, independent=True),
        "k": Dim(tile=TILE_K),
        "n": Dim(tile=TILE_N, independent=True),
    },
    tensors=TENSORS,
    reduces=("k",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "cuda/L1/1",
            "Square matmul",
            official={
                "current": Official({"m": 4096, "k": 4096, "n": 4096}),
                "v0": Official({"m": 2048, "k": 2048, "n": 2048}, "normal"),
            },
        ),
        Problem(
            "cuda/L1/2",
            "Rectangular matmul",
            official={
                "current": Official({"m": 2048, "k": 8192, "n": 4096}),
                "v0": Official({"m": 1024, "k": 4096, "n": 2048}, "normal"),
            },
        ),
        Problem(
            "cuda/L1/8",
            "Matmul of irregular sizes",
            official={"current": Official(IRREGULAR_SIZES), "v0": Official(IRREGULAR_SIZES, "normal")},
        ),
    ],
)

SPLIT_K_MATMUL = Substrate(
    name="split_k_matmul",
    launcher="split_k_matmul",
    reference="matmul_reference",
    dims={
        "m": Dim(tile=TILE_M, independent=True),
        "k": Dim(tile=TILE_K, extra_sizes=(SPLIT_LENGTH + 1, 3 * SPLIT_LENGTH + 37)),
        "n": Dim(tile=TILE_N, independent=True),
    },
    tensors=TENSORS,
    reduces=("k",),
    supports=SUPPORTS,
    problems=[
        Problem(
            "cuda/L1/6",
            "Matmul with a long inner dimension",
            official={
                "current": Official({"m": 256, "k": 524288, "n": 256}),
                "v0": Official({"m": 256, "k": 131072, "n": 256}, "normal"),
            },
        )
    ],
)
