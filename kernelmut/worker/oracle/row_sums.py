"""Allow for the rounding of the row sums in attention's gradient, as flash attention computes them.

The gradient of its softmax is `p * (g - sum(p * g))`. Flash attention takes the sum from its rounded output,
and not from `p` and `g`. So where a row of `p` is nearly one-hot, the two terms do not cancel as the
reference's do.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelmut.spec.allowance import FP32_EPSILON, NOISE_FACTOR
from kernelmut.worker.oracle.arithmetic import MATRIX_PRODUCTS, Arithmetic, operator_name
from kernelmut.worker.oracle.exact import Move, Reference, rounding_moves
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode

ROW_SUMS = "rounding the row sums of a softmax's gradient decides it"
_GRADIENT = "_softmax_backward_data"
_CONTRACTIONS = (*MATRIX_PRODUCTS, "mv", "sum")
_ELEMENTWISE = ("clone", "_to_copy", "mul", "native_dropout_backward", "masked_fill")
"""The operators that may lie between `dout @ v.T` and the softmax's backward pass, as dropout's do."""
_LEAST_EPSILON = 4 * FP32_EPSILON
"""In fp32 the error comes from summing over a head, and is a few ULPs."""


def has_row_sums(arithmetic: Arithmetic) -> bool:
    """Whether a reference differentiates a softmax, alone or in a fused attention."""
    return any(
        name == _GRADIENT or ("attention" in name and "backward" in name) for name in arithmetic.operators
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
    """Perturbs the row sums where `g` is a sum of products, as `dout @ v.T` is in attention."""

    def __init__(self, epsilon: float, move: Move) -> None:
        super().__init__()
        self._epsilon, self._move = epsilon, move
        self._contracted: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The storages that hold the result of a contraction, or an elementwise function of one."""

    def _is_contracted(self, x: object) -> bool:
        return isinstance(x, torch.Tensor) and x.untyped_storage() in self._contracted

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), operator_name(func)
        if name in _CONTRACTIONS or (name in _ELEMENTWISE and any(map(self._is_contracted, args[:2]))):
            self._contracted.add(result.untyped_storage())
        if name != _GRADIENT or not result.numel() or not self._is_contracted(args[0]):
            return result
        g, p, dim = args[:3]
        # A sum's error follows the size of its terms, which the RMS of `g` estimates. A short row may be
        # small by chance, so the whole tensor sets a floor: twice the median square is about the mean square.
        squares = g.nan_to_num(0, 0, 0).square()
        terms = torch.maximum(squares.mean(dim, keepdim=True), 2 * squares.median()).sqrt()
        size = (p * g).sum(dim, keepdim=True).abs() + terms * p.norm(dim=dim, keepdim=True)
        return result + p * size * self._epsilon * self._move(size)
