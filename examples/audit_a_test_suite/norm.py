"""RMS normalisation of the rows of a matrix."""

import torch
import triton
import triton.language as tl

WIDEST_TILE = 128


@triton.jit
def rms_norm_kernel(x_ptr, weight_ptr, y_ptr, n_cols, eps, BLOCK: tl.constexpr):
    row_start = tl.program_id(0) * n_cols
    squares = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row_start + cols, mask=cols < n_cols, other=0.0)
        squares += x * x
    scale = tl.rsqrt(tl.sum(squares) / n_cols + eps)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + row_start + cols, mask=cols < n_cols)
        weight = tl.load(weight_ptr + cols, mask=cols < n_cols)
        tl.store(y_ptr + row_start + cols, x * scale * weight, mask=cols < n_cols)


def rms_norm(x, weight, eps=1e-6):
    x, weight = x.contiguous(), weight.contiguous()
    n_rows, n_cols = x.shape
    y = torch.empty_like(x)
    block = min(WIDEST_TILE, triton.next_power_of_2(n_cols))
    rms_norm_kernel[(n_rows,)](x, weight, y, n_cols, eps, BLOCK=block)
    return y
