"""Ask one question of many tensors with one wait for the device.

A deep model has hundreds, and each wait takes a millisecond or more when workers share a GPU.
"""

from collections.abc import Iterable

import torch

_MOST_AT_ONCE = 2**22
"""A larger tensor is compared by itself, which needs no temporaries."""


def read_flags(flags: Iterable[torch.Tensor]) -> list[bool]:
    """The values of scalar boolean tensors."""
    listed = list(flags)
    device = next((flag.device for flag in listed if flag.is_cuda), "cpu")
    return torch.stack([flag.to(device) for flag in listed]).tolist() if listed else []


def are_identical(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """For each pair of tensors, whether they are equal. A NaN equals a NaN."""

    def flag(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
            return torch.tensor(False)
        if a.numel() > _MOST_AT_ONCE and torch.equal(a, b):
            return torch.tensor(True)
        return ((a == b) | (a.isnan() & b.isnan())).all()

    return read_flags(flag(a, b) for a, b in pairs)
