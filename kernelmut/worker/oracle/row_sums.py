"""Allow for the rounding of the row sums in a softmax's gradient, as flash attention computes them.

That gradient is `p * (g - sum(p * g))`. Flash attention takes the sum from its rounded output, and not from
`p` and `g`. So where a row of `p` is nearly one-hot, the two terms do not cancel as the reference's do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelmut.spec.allowance import FP32_EPSILON, NOISE_FACTOR
from kernelmut.worker.oracle.arithmetic import Arithmetic
from kernelmut.worker.oracle.exact import Move, Reference, rounding_moves
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode

ROW_SUMS = "rounding the row sums of a softmax's gradient decides it"
_LEAST_EPSILON = 4 * FP32_EPSILON
"""In fp32 the error comes from summing over a head, and is a few ULPs."""


def has_row_sums(arithmetic: Arithmetic) -> bool:
    """Whether a reference differentiates a softmax, alone or in a fused attention."""
    return any(
        name == "_softmax_backward_data" or ("attention" in name and "backward" in name)
        for name in arithmetic.operators
    )


class RowSumErrors:
    """For each row of each output, the error that rounded row sums may cause."""

    def __init__(self, reference: Reference, exact: Sequence[torch.Tensor], epsilon: float) -> None:
        self._exact = exact
        self._limits = [torch.zeros((), dtype=torch.float64, device=y.device) for y in exact]
        for move in rounding_moves(exact[0].device):
            with sdpa_kernel(SDPBackend.MATH):
                moved = reference.under(_RoundedRowSums(max(epsilon, _LEAST_EPSILON), move)).exact()
            for at, (y, own) in enumerate(zip(moved, exact, strict=True)):
                if y.dtype == torch.float64 and y.numel():
                    change = (y - own).abs().nan_to_num(0, 0).amax(-1, keepdim=True)
                    self._limits[at] = torch.maximum(self._limits[at], NOISE_FACTOR * change)

    def settled(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs, with the exact answer in each element whose error is within its row's limit."""
        return [
            torch.where((y - own).abs() <= limit, own, y) if limit.any() else y
            for y, own, limit in zip(outputs, self._exact, self._limits, strict=True)
        ]


class _RoundedRowSums(EagerDispatchMode):
    def __init__(self, epsilon: float, move: Move) -> None:
        super().__init__()
        self._epsilon, self._move = epsilon, move

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is not torch.ops.aten._softmax_backward_data.default or not result.numel():
            return result
        g, p, dim = args[:3]
        # The terms of a sum may be far larger than the sum. All of `g` shows their size if the row is short.
        squares = g.nan_to_num(0, 0, 0).square()
        terms = torch.maximum(squares.mean(dim, keepdim=True), squares.mean()).sqrt()
        size = (p * g).sum(dim, keepdim=True).abs() + terms * p.norm(dim=dim, keepdim=True)
        return result + p * size * self._epsilon * self._move(size)
