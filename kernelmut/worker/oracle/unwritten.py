"""Find the elements that a reference leaves uninitialised, such as padding rows. Any value is right there."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelmut.worker.low_bit import computable
from kernelmut.worker.memory.fresh import UNINITIALISED
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode

_LEAST_CHANGE = 1e-6
"""A smaller change between two fp64 runs may come from the order of atomic additions."""


class _FillingWithOnes(EagerDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.fill_(1) if func in UNINITIALISED else result


def unwritten_elements(reference: Reference, exact: Sequence[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By output, a mask of the elements that change when fresh memory holds ones, and not zeros."""
    pairs = enumerate(zip(exact, reference.under(_FillingWithOnes()).exact(), strict=False))
    masks = {at: _changed(first, second) for at, (first, second) in pairs if first.shape == second.shape}
    return {at: mask for at, mask in masks.items() if mask.any()}


def _changed(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if not first.is_floating_point():
        return first != second
    return ~torch.isclose(computable(first), computable(second), _LEAST_CHANGE, _LEAST_CHANGE, equal_nan=True)
