"""Layer normalisation of rows that fit one block, with gradients.

Each row adds its share of the weight's and the bias's gradients into one of a few partial buffers, under that
buffer's lock. A last kernel sums the buffers.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

GROUP_COUNT = 4
BLOCK_COLS = 128


@triton.jit
def _layer_norm_forward_kernel(
    x_ptr, weight_ptr, bias_ptr, y_ptr, mean_ptr, rstd_ptr, n_cols, eps, BLOCK: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    offsets = row * n_cols + cols
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=mask).to(tl.float32)
    bias = tl.load(bias_ptr + cols, mask=mask).to(tl.float32)
    mean = tl.sum(x, axis=0) / n_cols
    centred = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, axis=0) / n_cols + eps)
    tl.store(y_ptr + offsets, centred * rstd * weight + bias, mask=mask)
    tl.store(mean_ptr + row, mean)
    tl.store(rstd_ptr + row, rstd)


@triton.jit
def _layer_norm_backward_kernel(
    x_ptr,
    weight_ptr,
    mean_ptr,
    rstd_ptr,
    dy_ptr,
    dx_ptr,
    partial_dweight_ptr,
    partial_dbias_ptr,
    locks_ptr,
    counts_ptr,
    n_cols,
    n_groups,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    mask = cols < n_cols
    offsets = row * n_cols + cols
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + cols, mask=mask, other=0.0).to(tl.float32)
    rstd = tl.load(rstd_ptr + row)
    normed = (x - tl.load(mean_ptr + row)) * rstd
    dnormed = dy * weight
    correction = (normed * tl.sum(dnormed * normed, axis=0) + tl.sum(dnormed, axis=0)) / n_cols
    tl.store(dx_ptr + offsets, (dnormed - correction) * rstd, mask=mask)

    dweight = dy * normed
    dbias = dy
    group = row % n_groups
    partials = group * n_cols + cols
    # The holder of a lock is running and waits for no other program, so this cannot deadlock.
    while tl.atomic_cas(locks_ptr + group, 0, 1) == 1:
        pass
    # An atomic gives all warps one answer. With a load and a store, a slow warp could read the new count.
    count = tl.atomic_add(counts_ptr + group, 1, sem="relaxed")
    if count != 0:
        dweight += tl.load(partial_dweight_ptr + partials, mask=mask)
        dbias += tl.load(partial_dbias_ptr + partials, mask=mask)
    tl.store(partial_dweight_ptr + partials, dweight, mask=mask)
    tl.store(partial_dbias_ptr + partials, dbias, mask=mask)
    # One thread frees the lock, so it must wait for every warp's stores.
    tl.debug_barrier()
    tl.atomic_xchg(locks_ptr + group, 0)


@triton.jit
def _sum_partials_kernel(partials_ptr, total_ptr, n_cols, n_groups, BLOCK: tl.constexpr):
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < n_cols
    total = tl.zeros((BLOCK,), dtype=tl.float32)
    for group in range(n_groups):
        total += tl.load(partials_ptr + group * n_cols + cols, mask=mask)
    tl.store(total_ptr + cols, total, mask=mask)


def _sum_partials(partials: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    n_groups, n_cols = partials.shape
    total = partials.new_empty(n_cols, dtype=dtype)
    grid = (triton.cdiv(n_cols, BLOCK_COLS),)
    _sum_partials_kernel[grid](partials, total, n_cols, n_groups, BLOCK=BLOCK_COLS)
    return total


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        x = x.contiguous()
        weight = weight.contiguous()
        bias = bias.contiguous()
        n_rows, n_cols = x.shape
        y = torch.empty_like(x)
        mean = x.new_empty(n_rows, dtype=torch.float32)
        rstd = x.new_empty(n_rows, dtype=torch.float32)
        _layer_norm_forward_kernel[(n_rows,)](
            x, weight, bias, y, mean, rstd, n_cols, eps, BLOCK=triton.next_power_of_2(n_cols)
        )
        ctx.save_for_backward(x, weight, mean, rstd)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, mean, rstd = ctx.saved_tensors
        dy = dy.contiguous()
        n_rows, n_cols = x.shape
        # No buffer is cleared, so each needs a first row to write it.
        n_groups = min(GROUP_COUNT, n_rows)
        partial_dweight = weight.new_empty((n_groups, n_cols), dtype=torch.float32)
        partial_dbias = weight.new_empty((n_groups, n_cols), dtype=torch.float32)
        locks = torch.zeros(n_groups, dtype=torch.int32, device=x.device)
        counts = torch.zeros(n_groups, dtype=torch.int32, device=x.device)
        dx = torch.empty_like(dy)
        _layer_norm_backward_kernel[(n_rows,)](
            x,
            weight,
            mean,
            rstd,
            dy,
            dx,
            partial_dweight,
            partial_dbias,
            locks,
            counts,
            n_cols,
            n_groups,
            BLOCK=triton.next_power_of_2(n_cols),
        )
        dweight = _sum_partials(partial_dweight, weight.dtype)
        dbias = _sum_partials(partial_dbias, weight.dtype)
        return dx, dweight, dbias, None


def layer_norm_train(x, weight, bias, *, eps):
    return _LayerNorm.apply(x, weight, bias, eps)


def layer_norm_train_reference(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float
) -> torch.Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


MATRIX = Tensor(("rows", "hidden"))

LAYER_NORM_TRAIN = Substrate(
    name="layer_norm_train",
    launcher="layer_norm_train",
    reference="layer_norm_train_reference",
    # At the extra size, dozens of programs contend for each lock.
    dims={"rows": Dim(tile=GROUP_COUNT, independent=True, extra_sizes=(150,))},
    tensors={
        "x": MATRIX,
        "weight": Tensor(("hidden",), initialiser="ones"),
        "bias": Tensor(("hidden",), initialiser="zeros"),
    },
    options={"eps": 1e-5},
    constants={"hidden": 456},
    reduces=("hidden",),
    supports=("float16", "bfloat16", "strides"),
    backward=Backward(of=("x", "weight", "bias"), upstream={"dy": MATRIX}, reduces=("rows",)),
    problems=[Problem("layer_norm_train", "Layer norm, with gradients")],
)
