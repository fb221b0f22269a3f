"""Normalisation of each group of features in a (batch, groups, features) tensor, for many short groups.

With one group it is layer normalisation. A program takes several groups, which stay in the cache between
its three passes.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_ROWS = 16
BLOCK_COLS = 32


@triton.jit
def _feature_norm_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    n_rows,
    n_groups,
    n_cols,
    eps,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    lanes = tl.arange(0, BLOCK_C)[None, :]
    row_mask = rows < n_rows
    x_ptrs = x_ptr + rows * n_cols

    sums = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + lanes
        sums += tl.load(x_ptrs + cols, mask=row_mask & (cols < n_cols), other=0.0)
    mean = tl.sum(sums, axis=1, keep_dims=True) / n_cols

    squares = tl.zeros((BLOCK_R, BLOCK_C), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK_C):
        cols = start + lanes
        mask = row_mask & (cols < n_cols)
        centred = tl.where(mask, tl.load(x_ptrs + cols, mask=mask) - mean, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, axis=1, keep_dims=True) / n_cols + eps)

    group_starts = rows % n_groups * n_cols
    for start in range(0, n_cols, BLOCK_C):
        cols = start + lanes
        mask = row_mask & (cols < n_cols)
        x = tl.load(x_ptrs + cols, mask=mask)
        weight = tl.load(weight_ptr + group_starts + cols, mask=mask)
        bias = tl.load(bias_ptr + group_starts + cols, mask=mask)
        tl.store(y_ptr + rows * n_cols + cols, (x - mean) * rstd * weight + bias, mask=mask)


def feature_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float) -> torch.Tensor:
    x = x.contiguous()
    weight = weight.contiguous()
    bias = bias.contiguous()
    n_samples, n_groups, n_cols = x.shape
    n_rows = n_samples * n_groups
    y = torch.empty_like(x)
    grid = (triton.cdiv(n_rows, BLOCK_ROWS),)
    _feature_norm_kernel[grid](
        x, weight, bias, y, n_rows, n_groups, n_cols, eps, BLOCK_R=BLOCK_ROWS, BLOCK_C=BLOCK_COLS
    )
    return y


def feature_norm_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float
) -> torch.Tensor:
    return F.layer_norm(x, x.shape[2:], eps=eps) * weight + bias


FEATURE_NORM = Substrate(
    name="feature_norm",
    launcher="feature_norm",
    reference="feature_norm_reference",
    dims={
        "batch": Dim(tile=BLOCK_ROWS, independent=True),
        "groups": Dim(independent=True),
        # The oracle cannot judge the norm of one value: see the limits in docs/oracle.md.
        "features": Dim(tile=BLOCK_COLS, minimum=2),
    },
    tensors={
        "x": Tensor(("batch", "groups", "features")),
        "weight": Tensor(("groups", "features"), initialiser="ones"),
        "bias": Tensor(("groups", "features"), initialiser="zeros"),
    },
    options={"eps": 1e-5},
    reduces=("features",),
    subtracts_sums=True,
    supports=("strides",),
)
