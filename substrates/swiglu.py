"""SwiGLU. Its inputs are usually two halves of one projection, so they are read through their strides."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_COLS = 256


@triton.jit
def _swiglu_forward_kernel(
    gate_ptr,
    up_ptr,
    y_ptr,
    gate_row_stride,
    gate_col_stride,
    up_row_stride,
    up_col_stride,
    n_cols,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < n_cols
    gate = tl.load(gate_ptr + row * gate_row_stride + cols * gate_col_stride, mask).to(tl.float32)
    up = tl.load(up_ptr + row * up_row_stride + cols * up_col_stride, mask).to(tl.float32)
    tl.store(y_ptr + row * n_cols + cols, gate * tl.sigmoid(gate) * up, mask)


@triton.jit
def _swiglu_backward_kernel(
    gate_ptr,
    up_ptr,
    dy_ptr,
    dgate_ptr,
    dup_ptr,
    gate_row_stride,
    gate_col_stride,
    up_row_stride,
    up_col_stride,
    n_cols,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = cols < n_cols
    offsets = row * n_cols + cols
    gate = tl.load(gate_ptr + row * gate_row_stride + cols * gate_col_stride, mask).to(tl.float32)
    up = tl.load(up_ptr + row * up_row_stride + cols * up_col_stride, mask).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    silu = gate * sigmoid
    tl.store(dgate_ptr + offsets, dy * up * (sigmoid + silu * (1.0 - sigmoid)), mask)
    tl.store(dup_ptr + offsets, dy * silu, mask)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, up):
        n_rows, n_cols = gate.shape
        y = gate.new_empty(gate.shape)
        grid = (n_rows, triton.cdiv(n_cols, BLOCK_COLS))
        _swiglu_forward_kernel[grid](
            gate, up, y, gate.stride(0), gate.stride(1), up.stride(0), up.stride(1), n_cols, BLOCK=BLOCK_COLS
        )
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx, dy):
        gate, up = ctx.saved_tensors
        dy = dy.contiguous()
        n_rows, n_cols = dy.shape
        dgate = torch.empty_like(dy)
        dup = torch.empty_like(dy)
        grid = (n_rows, triton.cdiv(n_cols, BLOCK_COLS))
        _swiglu_backward_kernel[grid](
            gate, up, dy, dgate, dup, *gate.stride(), *up.stride(), n_cols, BLOCK=BLOCK_COLS
        )
        return dgate, dup


def swiglu(gate, up):
    return _SwiGLU.apply(gate, up)


def swiglu_reference(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


MATRIX = Tensor(("rows", "cols"))

SWIGLU = Substrate(
    name="swiglu",
    launcher="swiglu",
    reference="swiglu_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_COLS, independent=True)},
    tensors={"gate": MATRIX, "up": MATRIX},
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("gate", "up"), upstream={"dy": MATRIX}),
    problems=[Problem("swiglu", "SwiGLU")],
)
