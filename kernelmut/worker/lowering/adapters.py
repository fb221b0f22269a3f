"""The table from PyTorch's operators to the adapters in `operators/`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Protocol, TypeVar

import torch

from kernelmut.substrate import Option
from kernelmut.worker.lowering import operators


class KernelLaunch(Protocol):
    """Calls a bundled substrate, on tensors that fit its schema and with all of its options."""

    def __call__(self, substrate: str, /, *tensors: torch.Tensor, **options: Option) -> torch.Tensor: ...


Adapter = Callable[..., torch.Tensor | tuple[torch.Tensor, ...] | None]
_AdapterT = TypeVar("_AdapterT", bound=Adapter)
_ADAPTERS: dict[object, Adapter] = {}


def lowers(*functions: object) -> Callable[[_AdapterT], _AdapterT]:
    """Register an adapter for ATen overloads, or for a whole function such as `torch.lstm`.

    Register a function if PyTorch would otherwise split it into many small operators. An adapter takes a
    `KernelLaunch` and the operator's own arguments, as meta tensors. It returns the operator's first output
    (all outputs, for a function), or None to leave this call in PyTorch. ATen operators that an adapter calls
    are lowered too, and an in-place form needs no adapter of its own.
    """

    def register(adapter: _AdapterT) -> _AdapterT:
        _ADAPTERS.update(dict.fromkeys(functions, adapter))
        return adapter

    return register


@functools.cache
def adapters() -> dict[object, Adapter]:
    """The adapter of each operator that can be lowered."""
    for module in pkgutil.iter_modules(operators.__path__):
        importlib.import_module(f"{operators.__name__}.{module.name}")
    return _ADAPTERS
