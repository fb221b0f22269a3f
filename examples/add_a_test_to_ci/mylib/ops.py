import torch
import triton

from .kernels import leaky_relu_kernel


def leaky_relu(x, slope):
    assert x.is_cuda and x.is_contiguous() and x.dtype == torch.float32
    y = torch.empty_like(x)
    n = x.numel()
    leaky_relu_kernel[(triton.cdiv(n, 128),)](x, y, n, slope, BLOCK=128)
    return y
