"""Run a reference as another correct implementation might, with other roundings."""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelmut.spec.allowance import FP32_EPSILON
from kernelmut.worker.oracle.exact import Move, Reference
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, returns_alias
from kernelmut.worker.torch_compat.trees import tree_map_only


def with_other_roundings(reference: Reference, move: Move) -> list[torch.Tensor]:
    """The answer when each operator's result is perturbed by up to one fp32 epsilon and rounded to fp32.

    Perturbing only the inputs would miss the rounding of a large intermediate value, such as a logit.
    """
    # A fused attention would hide its logits.
    with sdpa_kernel(SDPBackend.MATH):
        return reference.under(_Rounding(move)).exact()


class _Rounding(EagerDispatchMode):
    def __init__(self, move: Move) -> None:
        super().__init__()
        self._move = move

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if returns_alias(func):
            return result
        return tree_map_only(torch.Tensor, self._rounded, result)

    def _rounded(self, y: torch.Tensor) -> torch.Tensor:
        """Perturb an fp64 result and round it to fp32's precision.

        Values that fp32 holds exactly, such as a maximum, stay unchanged, since no implementation rounds
        them.
        """
        if y.dtype != torch.float64:
            return y
        # Round only the mantissa. This formula may overflow fp32 where another correct one would not.
        digits, _ = torch.frexp(y)
        moved = (digits * (1 + FP32_EPSILON * self._move(y))).float()
        return torch.where(digits.float() == digits, y, y * (moved / digits))
