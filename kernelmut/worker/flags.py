"""Evaluate a condition on many tensors with a single GPU synchronisation.

A deep model has hundreds of tensors, and each synchronisation takes a millisecond or more when workers share
a GPU.
"""

from collections.abc import Iterable

import torch

from kernelmut.worker.low_bit import computable

_MOST_AT_ONCE = 2**22
"""Tensors with more elements than this first try `torch.equal`, which waits but needs no temporaries."""


def read_flags(flags: Iterable[torch.Tensor]) -> list[bool]:
    """Read scalar boolean tensors into a list, with one transfer from the device."""
    listed = list(flags)
    device = next((flag.device for flag in listed if flag.is_cuda), "cpu")
    return torch.stack([flag.to(device) for flag in listed]).tolist() if listed else []


def are_identical(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """For each pair of tensors, whether they are equal. A NaN equals a NaN."""

    def flag(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return torch.tensor(False)
        a, b = computable(a), computable(b)
        if a.numel() > _MOST_AT_ONCE and torch.equal(a, b):
            return torch.tensor(True)
        return ((a == b) | (a.isnan() & b.isnan())).all()

    return read_flags(flag(a, b) for a, b in pairs)
