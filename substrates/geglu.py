"""GeGLU with the tanh form of GELU, on one projection whose rows hold the gate and then the value."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Backward, Dim, Problem, Substrate, Tensor

BLOCK_SIZE = 256


@triton.jit
def _gaussian_cdf(x):
    # (1 + tanh(t)) / 2 is sigmoid(2t), which does not cancel for negative t.
    return tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # 2 sqrt(2 / pi)


@triton.jit
def _geglu_forward_kernel(x_ptr, y_ptr, n_elements, n_cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_elements
    gate_offsets = offsets // n_cols * 2 * n_cols + offsets % n_cols
    gate = tl.load(x_ptr + gate_offsets, mask=mask).to(tl.float32)
    up = tl.load(x_ptr + gate_offsets + n_cols, mask=mask).to(tl.float32)
    tl.store(y_ptr + offsets, gate * _gaussian_cdf(gate) * up, mask=mask)


@triton.jit
def _geglu_backward_kernel(x_ptr, dy_ptr, dx_ptr, n_elements, n_cols, BLOCK: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n_elements
    gate_offsets = offsets // n_cols * 2 * n_cols + offsets % n_cols
    gate = tl.load(x_ptr + gate_offsets, mask=mask).to(tl.float32)
    up = tl.load(x_ptr + gate_offsets + n_cols, mask=mask).to(tl.float32)
    dy = tl.load(dy_ptr + offsets, mask=mask).to(tl.float32)
    cdf = _gaussian_cdf(gate)
    gelu = gate * cdf
    inner_slope = 1.5957691216057308 * (1.0 + 0.134145 * gate * gate)
    slope = cdf + gelu * (1.0 - cdf) * inner_slope
    tl.store(dx_ptr + gate_offsets, dy * up * slope, mask=mask)
    tl.store(dx_ptr + gate_offsets + n_cols, dy * gelu, mask=mask)


class _GeGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.contiguous()
        n_cols = x.shape[1] // 2
        y = x.new_empty((x.shape[0], n_cols))
        grid = (triton.cdiv(y.numel(), BLOCK_SIZE),)
        _geglu_forward_kernel[grid](x, y, y.numel(), n_cols, BLOCK=BLOCK_SIZE)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, dy):
        (x,) = ctx.saved_tensors
        dy = dy.contiguous()
        dx = torch.empty_like(x)
        grid = (triton.cdiv(dy.numel(), BLOCK_SIZE),)
        _geglu_backward_kernel[grid](x, dy, dx, dy.numel(), dy.shape[1], BLOCK=BLOCK_SIZE)
        return dx


def geglu(x):
    return _GeGLU.apply(x)


def geglu_reference(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=1)
    return F.gelu(gate, approximate="tanh") * up


GEGLU = Substrate(
    name="geglu",
    launcher="geglu",
    reference="geglu_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_SIZE)},
    tensors={"x": Tensor(("rows", "2*cols"))},
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    backward=Backward(of=("x",), upstream={"dy": Tensor(("rows", "cols"))}),
    problems=[Problem("geglu", "GeGLU")],
)
