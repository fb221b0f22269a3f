"""Softmax over rows of any length, with a backward pass that works from the saved output."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_COLS = 256


@triton.jit
def _softmax_forward_kernel(x_ptr, y_ptr, n_cols, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * n_cols
    x_ptr += row_start
    y_ptr += row_start

    row_max = float("-inf")
    row_sum = 0.0
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, cols < n_cols, float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max

    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        x = tl.load(x_ptr + cols, mask).to(tl.float32)
        tl.store(y_ptr + cols, tl.exp(x - row_max) / row_sum, mask)


@triton.jit
def _softmax_backward_kernel(y_ptr, dy_ptr, dx_ptr, n_cols, BLOCK: tl.constexpr):
    row_start = tl.program_id(0).to(tl.int64) * n_cols

    products = tl.zeros((BLOCK,), dtype=tl.float32)
    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        y = tl.load(y_ptr + row_start + cols, mask, 0.0).to(tl.float32)
        dy = tl.load(dy_ptr + row_start + cols, mask, 0.0).to(tl.float32)
        products += y * dy
    expected_dy = tl.sum(products)

    for start in range(0, n_cols, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < n_cols
        y = tl.load(y_ptr + row_start + cols, mask).to(tl.float32)
        dy = tl.load(dy_ptr + row_start + cols, mask).to(tl.float32)
        tl.store(dx_ptr + row_start + cols, y * (dy - expected_dy), mask)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        n_rows, n_cols = x.shape
        y = torch.empty_like(x)
        _softmax_forward_kernel[(n_rows,)](x, y, n_cols, BLOCK=BLOCK_COLS)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dy = dy.contiguous()
        n_rows, n_cols = y.shape
        dx = torch.empty_like(dy)
        _softmax_backward_kernel[(n_rows,)](y, dy, dx, n_cols, BLOCK=BLOCK_COLS)
        return dx


def softmax_train(x):
    return _Softmax.apply(x)


def softmax_train_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=1)


MATRIX = Tensor(("rows", "cols"))

SOFTMAX_TRAIN = Substrate(
    name="softmax_train",
    launcher="softmax_train",
    reference="softmax_train_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS)},
    tensors={"x": MATRIX},
    reduces=("cols",),
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("x",), upstream={"dy": MATRIX}),
    problems=[Problem("softmax_train", "Softmax, with gradients")],
    excludes=["minus-infinity"],
)
