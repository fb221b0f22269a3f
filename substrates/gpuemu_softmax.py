"""The gpuemu corpus's softmax over the last axis: a program holds a whole row, padded to a power of two."""

import torch
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Problem, Substrate, Tensor


@triton.jit
def _softmax_kernel(x_ptr, y_ptr, width, PADDED: tl.constexpr):
    lanes = tl.arange(0, PADDED)
    inside = lanes < width
    at = tl.program_id(0) * width + lanes
    x = tl.load(x_ptr + at, mask=inside, other=float("-inf")).to(tl.float32)
    peak = tl.max(x, axis=0)
    weights = tl.exp(x - peak)
    tl.store(y_ptr + at, weights / tl.sum(weights, axis=0), mask=inside)


def softmax(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    n_rows, width = x.shape
    y = torch.empty_like(x)
    _softmax_kernel[(n_rows,)](x, y, width, PADDED=triton.next_power_of_2(width))
    return y


def softmax_reference(x: torch.Tensor) -> torch.Tensor:
    return torch.softmax(x, dim=-1)


SOFTMAX = Substrate(
    name="gpuemu_softmax",
    launcher="softmax",
    reference="softmax_reference",
    # Each power of two is another binary, and a width with no tile keeps the pool to the smallest few.
    dims={"rows": Dim(independent=True), "width": Dim()},
    tensors={"x": Tensor(("rows", "width"))},
    reduces=("width",),
    supports=("float16", "bfloat16", "strides"),
    problems=[Problem("gpuemu/softmax", "Softmax of a padded row")],
)
