"""Functions of two elements, over three axes. An operand is broadcast along an axis by a stride of 0."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Substrate, Tensor

BLOCK_SIZE = 512


@triton.jit
def _binary_kernel(
    a_ptr,
    b_ptr,
    y_ptr,
    a_plane_stride,
    a_row_stride,
    a_col_stride,
    b_plane_stride,
    b_row_stride,
    b_col_stride,
    n_rows,
    n_cols,
    n_elements,
    scalars,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    # Tiles run over the flat output, so that short rows waste no lanes.
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_elements
    col = offsets % n_cols
    line = offsets // n_cols
    row = line % n_rows
    plane = line // n_rows
    a = tl.load(a_ptr + (plane * a_plane_stride + row * a_row_stride + col * a_col_stride), mask)
    b = tl.load(b_ptr + (plane * b_plane_stride + row * b_row_stride + col * b_col_stride), mask)
    tl.store(y_ptr + offsets, FUNCTION(a, b, *scalars), mask)


@triton.jit
def _add(a, b, alpha):
    return a + alpha * b


@triton.jit
def _multiply(a, b):
    return a * b


@triton.jit
def _divide(a, b):
    return a / b


@triton.jit
def _minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _fill(a, is_filled, value):
    return tl.where(is_filled, value, a)


def _combine(function: triton.JITFunction, a: torch.Tensor, b: torch.Tensor, *scalars: float) -> torch.Tensor:
    _, n_rows, n_cols = a.shape
    y = a.new_empty(a.shape)
    grid = (triton.cdiv(y.numel(), BLOCK_SIZE),)
    _binary_kernel[grid](
        a,
        b,
        y,
        *a.stride(),
        *b.stride(),
        n_rows,
        n_cols,
        y.numel(),
        scalars,
        FUNCTION=function,
        BLOCK=BLOCK_SIZE,
    )
    return y


def broadcast_add(a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> torch.Tensor:
    return _combine(_add, a, b, alpha)


def broadcast_multiply(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _combine(_multiply, a, b)


def broadcast_divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _combine(_divide, a, b)


def broadcast_minimum(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return _combine(_minimum, a, b)


def masked_fill(a: torch.Tensor, mask: torch.Tensor, *, value: float) -> torch.Tensor:
    return _combine(_fill, a, mask, value)


def broadcast_add_reference(a: torch.Tensor, b: torch.Tensor, *, alpha: float) -> torch.Tensor:
    return torch.add(a, b, alpha=alpha)


def broadcast_multiply_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a * b


def broadcast_divide_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a / b


def broadcast_minimum_reference(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.minimum(a, b)


def masked_fill_reference(a: torch.Tensor, mask: torch.Tensor, *, value: float) -> torch.Tensor:
    return a.masked_fill(mask, value)


DIMS = {
    "planes": Dim(independent=True),
    "rows": Dim(independent=True),
    "cols": Dim(tile=BLOCK_SIZE, independent=True),
}
SHAPE = ("planes", "rows", "cols")
OPERANDS = {"a": Tensor(SHAPE), "b": Tensor(SHAPE)}

BROADCAST_ADD = Substrate(
    name="broadcast_add",
    launcher="broadcast_add",
    reference="broadcast_add_reference",
    dims=DIMS,
    tensors=OPERANDS,
    options={"alpha": -1.5},
    supports=("strides",),
)

BROADCAST_MULTIPLY = Substrate(
    name="broadcast_multiply",
    launcher="broadcast_multiply",
    reference="broadcast_multiply_reference",
    dims=DIMS,
    tensors=OPERANDS,
    supports=("strides",),
)

BROADCAST_DIVIDE = Substrate(
    name="broadcast_divide",
    launcher="broadcast_divide",
    reference="broadcast_divide_reference",
    dims=DIMS,
    tensors={"a": Tensor(SHAPE), "b": Tensor(SHAPE, domain="positive")},
    supports=("strides",),
)

BROADCAST_MINIMUM = Substrate(
    name="broadcast_minimum",
    launcher="broadcast_minimum",
    reference="broadcast_minimum_reference",
    dims=DIMS,
    tensors=OPERANDS,
    supports=("strides",),
)

MASKED_FILL = Substrate(
    name="masked_fill",
    launcher="masked_fill",
    reference="masked_fill_reference",
    dims=DIMS,
    tensors={"a": Tensor(SHAPE), "mask": Tensor(SHAPE, domain="mask")},
    options={"value": -2.5},
    supports=("strides",),
)
