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
from kernelmut.worker.oracle.arithmetic import Arithmetic, operator_name
from kernelmut.worker.oracle.exact import Move, Reference, rounding_moves
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode

ROW_SUMS = "rounding the row sums of a softmax's gradient decides it"
_GRADIENT = "_softmax_backward_data"
_CONTRACTIONS = ("mm", "bmm", "addmm", "baddbmm", "mv", "sum")
_ELEMENTWISE = ("clone", "_to_copy", "mul", "native_dropout_backward", "masked_fill")
"""The operators that may lie between `dout @ v.T` and the softmax's backward pass, as dropout's do."""
_LEAST_ROUNDING = 4 * FP32_EPSILON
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
        rounding = max(epsilon / 2, _LEAST_ROUNDING)
        for move in rounding_moves(exact[0].device):
            with sdpa_kernel(SDPBackend.MATH):
                moved = reference.under(_RoundedRowSums(rounding, move)).exact()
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

    def __init__(self, rounding: float, move: Move) -> None:
        super().__init__()
        self._rounding, self._move = rounding, move
        self._norms = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor]()
        """For the storage of a contraction's result, the 2-norm of each element's terms, laid out alike."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        result = func(*args, **kwargs)
        if "out" in kwargs:
            return result
        if name in _CONTRACTIONS and result.is_floating_point():
            squares = (x.square() if isinstance(x, torch.Tensor) else x for x in args)
            self._remember(result, func(*squares, **kwargs).abs().sqrt())
        elif name in _ELEMENTWISE and any(map(self._has_norms, args[:2])):
            self._remember(result, func(*(self._norms_of(x) for x in args[:2]), *args[2:], **kwargs))
        elif name == _GRADIENT and self._has_norms(args[0]):
            g, p, dim = args[:3]
            # Rounding the output moves each term of `dout . out`, and rounding `p` each term of `p . g`.
            squares = (self._norms_of(g).square() + g.square()).nan_to_num(0, 0, 0)
            size = (p * squares).sum(dim, keepdim=True).sqrt()
            return result + p * size * self._rounding * self._move(size)
        return result

    def _remember(self, result: torch.Tensor, norms: torch.Tensor) -> None:
        self._norms[result.untyped_storage()] = torch.empty_like(result).copy_(norms)

    def _has_norms(self, x: object) -> bool:
        if not isinstance(x, torch.Tensor) or x.untyped_storage() not in self._norms:
            return False
        # A view in another dtype, as of pairs as complex numbers, has strides that do not fit the norms.
        return x.is_floating_point() and x.dtype == self._norms[x.untyped_storage()].dtype

    def _norms_of(self, x: Any) -> Any:
        """The norms for this view of a contraction's result. Anything else is returned as it is."""
        if not self._has_norms(x):
            return x
        return self._norms[x.untyped_storage()].as_strided(x.shape, x.stride(), x.storage_offset())
