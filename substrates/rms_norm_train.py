"""RMS normalisation of each group of a row's columns, with a weight and gradients."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_ROWS = 16


@triton.jit
def _locate(n_rows, n_cols, group_size, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr):
    """This program's chunk of rows in its group: the columns, the elements, and a mask for each."""
    rows = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    lanes = tl.arange(0, BLOCK_C)
    cols = tl.program_id(1) * group_size + lanes
    col_mask = lanes < group_size
    offsets = rows[:, None] * n_cols + cols[None, :]
    mask = (rows[:, None] < n_rows) & col_mask[None, :]
    return cols, col_mask, offsets, mask


@triton.jit
def _inverse_rms(x, group_size, eps):
    return tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / group_size + eps)


@triton.jit
def _rms_norm_forward_kernel(
    x_ptr, weight_ptr, y_ptr, n_rows, n_cols, group_size, eps, BLOCK_R: tl.constexpr, BLOCK_C: tl.constexpr
):
    cols, col_mask, offsets, mask = _locate(n_rows, n_cols, group_size, BLOCK_R, BLOCK_C)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=col_mask).to(tl.float32)
    tl.store(y_ptr + offsets, x * _inverse_rms(x, group_size, eps) * weight[None, :], mask=mask)


@triton.jit
def _rms_norm_backward_kernel(
    x_ptr,
    weight_ptr,
    dy_ptr,
    dx_ptr,
    dweight_ptr,
    n_rows,
    n_cols,
    group_size,
    eps,
    BLOCK_R: tl.constexpr,
    BLOCK_C: tl.constexpr,
):
    cols, col_mask, offsets, mask = _locate(n_rows, n_cols, group_size, BLOCK_R, BLOCK_C)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=col_mask, other=0.0).to(tl.float32)
    rstd = _inverse_rms(x, group_size, eps)
    normed = x * rstd
    dnormed = dy * weight[None, :]
    projection = tl.sum(dnormed * normed, axis=1, keep_dims=True) / group_size
    tl.store(dx_ptr + offsets, (dnormed - normed * projection) * rstd, mask=mask)
    tl.atomic_add(dweight_ptr + cols, tl.sum(dy * normed, axis=0), mask=col_mask, sem="relaxed")


def _normalise(
    x: torch.Tensor, weight: torch.Tensor, eps: float, group_size: int | None = None
) -> torch.Tensor:
    n_rows, n_cols = x.shape
    group_size = group_size or n_cols
    y = torch.empty_like(x)
    grid = (triton.cdiv(n_rows, BLOCK_ROWS), n_cols // group_size)
    width = triton.next_power_of_2(group_size)
    _rms_norm_forward_kernel[grid](
        x, weight, y, n_rows, n_cols, group_size, eps, BLOCK_R=BLOCK_ROWS, BLOCK_C=width
    )
    return y


def _gradients(
    x: torch.Tensor, weight: torch.Tensor, dy: torch.Tensor, eps: float, group_size: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    dy = dy.contiguous()
    n_rows, n_cols = x.shape
    group_size = group_size or n_cols
    dx = torch.empty_like(dy)
    # Every chunk of rows rounds the total once more, which half precision would not bear.
    dweight = torch.zeros_like(weight, dtype=torch.float32)
    grid = (triton.cdiv(n_rows, BLOCK_ROWS), n_cols // group_size)
    width = triton.next_power_of_2(group_size)
    _rms_norm_backward_kernel[grid](
        x, weight, dy, dx, dweight, n_rows, n_cols, group_size, eps, BLOCK_R=BLOCK_ROWS, BLOCK_C=width
    )
    return dx, dweight.to(weight.dtype)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps, group_size):
        x = x.contiguous()
        weight = weight.contiguous()
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        ctx.group_size = group_size
        return _normalise(x, weight, eps, group_size=group_size)

    @staticmethod
    def backward(ctx, dy):
        x, weight = ctx.saved_tensors
        dx, dweight = _gradients(x, weight, dy, ctx.eps, group_size=ctx.group_size)
        return dx, dweight, None, None


def rms_norm_train(x, weight, *, eps, group_size=None):
    """Without a `group_size`, a whole row is one group."""
    return _RMSNorm.apply(x, weight, eps, group_size)


def rms_norm_train_reference(
    x: torch.Tensor, weight: torch.Tensor, *, eps: float, group_size: int | None = None
) -> torch.Tensor:
    groups = x.float().reshape(len(x), -1, group_size or x.shape[1])
    normed = groups * (groups.square().mean(dim=2, keepdim=True) + eps).rsqrt()
    return (normed.flatten(1) * weight.float()).to(x.dtype)


MATRIX = Tensor(("rows", "groups*group_size"))

RMS_NORM_TRAIN = Substrate(
    name="rms_norm_train",
    launcher="rms_norm_train",
    reference="rms_norm_train_reference",
    dims={"rows": Dim(tile=BLOCK_ROWS, independent=True), "groups": Dim()},
    tensors={"x": MATRIX, "weight": Tensor(("groups*group_size",), initialiser="ones")},
    options={"eps": 1e-5, "group_size": 24},
    reduces=("group_size",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("x", "weight"), upstream={"dy": MATRIX}, reduces=("rows",)),
    problems=[Problem("rms_norm_train", "Grouped RMS norm, with gradients")],
)
