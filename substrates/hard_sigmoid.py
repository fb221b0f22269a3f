"""The hard sigmoid: a straight line from 0 at -3 to 1 at +3."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from kernelmut.substrate import Dim, Official, Problem, Substrate, Tensor

BLOCK_SIZE = 1024


@triton.jit
def _hard_sigmoid_kernel(x_ptr, y_ptr, n_elements, BLOCK: tl.constexpr):
    start = tl.program_id(axis=0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    in_bounds = offsets < n_elements
    x = tl.load(x_ptr + offsets, in_bounds).to(tl.float32)
    tl.store(y_ptr + offsets, tl.clamp(x + 3.0, 0.0, 6.0) / 6.0, in_bounds)


def hard_sigmoid(x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    _hard_sigmoid_kernel[(triton.cdiv(x.numel(), BLOCK_SIZE),)](x, y, x.numel(), BLOCK=BLOCK_SIZE)
    return y


def hard_sigmoid_reference(x: torch.Tensor) -> torch.Tensor:
    return F.hardsigmoid(x)


HARD_SIGMOID = Substrate(
    name="hard_sigmoid",
    launcher="hard_sigmoid",
    reference="hard_sigmoid_reference",
    dims={"rows": Dim(independent=True), "cols": Dim(tile=BLOCK_SIZE, independent=True)},
    tensors={"x": Tensor(("rows", "cols"))},
    supports=("float16", "bfloat16", "strides", "huge-tensors"),
    problems=[
        Problem(
            "L1/28",
            "Hard sigmoid",
            official={
                "current": Official({"rows": 4096, "cols": 393216}),
                "v0": Official({"rows": 16, "cols": 16384}, "normal"),
            },
        )
    ],
)
