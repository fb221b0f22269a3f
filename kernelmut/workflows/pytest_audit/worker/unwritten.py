"""Find the elements of a call's results that it leaves uninitialised, such as padding rows.

Such an element is NaN or 0 in an ordinary run, and changes when new tensors are filled with ones instead.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from kernelmut.worker.memory.fresh import UNINITIALISED, Padded

Parts = Sequence[Sequence[torch.Tensor]]
Masks = dict[tuple[int, int], torch.Tensor]
"""The unwritten elements of each result that has any, by its part and its position there."""


class Prefilled(Padded):
    """A `Padded` that also fills uninitialised tensors: as a generated test does, or `with_ones`."""

    def __init__(self, byte: int, *, with_ones: bool) -> None:
        super().__init__(byte)
        self._with_ones = with_ones

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = super().__torch_dispatch__(func, types, args, kwargs)
        if func in UNINITIALISED and type(x) is torch.Tensor and x.numel():
            x.fill_(1 if self._with_ones else math.nan if x.is_floating_point() else 0)
        return x


def may_be_unwritten(parts: Parts) -> bool:
    return any(_holds_the_fill(y).any() for part in parts for y in part)


def unwritten_in(parts: Parts, with_ones: Parts) -> Masks:
    """The elements that depend on the fill, given the results of both runs."""
    masks = {}
    for at, (part, others) in enumerate(zip(parts, with_ones, strict=True)):
        for number, (y, other) in enumerate(zip(part, others, strict=True)):
            has_changed = ~other.double().isnan() if y.is_floating_point() else other.double() == 1
            if (mask := _holds_the_fill(y) & has_changed).any():
                masks[at, number] = mask
    return masks


def cleared(parts: Parts, masks: Masks) -> list[list[torch.Tensor]]:
    """These results with 0 in each unwritten element, so that every comparison finds those equal."""

    def clear(y: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        if mask is None or mask.shape != y.shape:
            return y
        # PyTorch cannot fill every dtype through a mask, and 0 has no set bit in any.
        bits = y.view(getattr(torch, f"int{8 * y.itemsize}"))
        return bits.masked_fill(mask, 0).view(y.dtype)

    return [[clear(y, masks.get((at, n))) for n, y in enumerate(part)] for at, part in enumerate(parts)]


def _holds_the_fill(y: torch.Tensor) -> torch.Tensor:
    return y.double().isnan() if y.is_floating_point() else y.double() == 0
