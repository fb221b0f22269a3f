"""Split a result into real-valued tensors, which the oracle compares, and a text outline of its structure."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_CONSTANTS = (str, bytes, type(None), torch.dtype)


class Incomparable(Exception):
    """The reference's and the candidate's results cannot be compared."""


class WithState(NamedTuple):
    """What a call returned, and the buffers and inputs that it wrote to."""

    returned: object
    written: Sequence[torch.Tensor]


class Flattened:
    """Wraps a function so that it returns a flat list of real-valued tensors.

    The attributes describe the result of the last call.
    """

    def __init__(self, function: Callable[..., object], device: torch.device) -> None:
        self._function, self._device = function, device
        self.outline = ""
        """The result as text, with a word in place of each tensor and number."""
        self.numbers: list[int] = []
        """The positions of the tensors that were plain numbers."""
        self.returned = 0
        """How many of the tensors the function returned. The rest are buffers and inputs that it wrote to."""
        self.subclass: str | None = None
        """The name of a tensor's class, if that is not PyTorch's own."""
        self.unknown: str | None = None
        """The name of a class whose objects cannot be compared."""

    def __call__(self, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
        result = self._function(*args, **kwargs)
        returned, written = result if isinstance(result, WithState) else (result, ())
        tensors: list[torch.Tensor] = []
        self.numbers, self.subclass, self.unknown = [], None, None
        self.outline = self._outlined(returned, tensors)
        self.returned = len(tensors)
        return [*tensors, *map(as_real, written)]

    def _outlined(self, value: Any, tensors: list[torch.Tensor]) -> str:
        if isinstance(value, np.ndarray | np.generic):
            value = torch.tensor(value, device=self._device) if value.ndim else value.item()
        if isinstance(value, torch.Tensor):
            if type(value) not in (torch.Tensor, torch.nn.Parameter):
                self.subclass = type(value).__name__
            tensors.append(as_real(value if value.layout == torch.strided else value.to_dense()))
            return "complex tensor" if value.is_complex() else "tensor"
        if isinstance(value, int | float | complex):
            for part in (value.real, value.imag) if isinstance(value, complex) else (value,):
                self.numbers.append(len(tensors))
                dtype = torch.int64 if isinstance(part, int) else torch.float64
                tensors.append(torch.full((), part, dtype=dtype, device=self._device))
            return "complex number" if isinstance(value, complex) else "number"
        if dataclasses.is_dataclass(value):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            entries = (f"{key!r}: {self._outlined(value[key], tensors)}" for key in sorted(value, key=repr))
            return f"{{{', '.join(entries)}}}"
        if isinstance(value, list | tuple):
            return f"({', '.join(self._outlined(item, tensors) for item in value)})"
        if isinstance(value, _CONSTANTS):
            return repr(value)
        self.unknown = type(value).__name__
        return self.unknown


def as_real(x: torch.Tensor) -> torch.Tensor:
    """A tensor with real elements. A complex one gains a last axis for its two parts."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
