"""Dispatch modes, and what PyTorch's dispatcher knows of an operator."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

Context = contextlib.AbstractContextManager[Any]


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that does not import torch._dynamo, which would cost each new worker seconds."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class OpaqueTensor(torch.Tensor):
    """A base for a tensor subclass with no data of its own, whose `__torch_dispatch__` sees every use."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, like: torch.Tensor, device: torch.device) -> Any:
        return torch.Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)


def without_dispatch_modes() -> Context:
    """Turn every dispatch mode off for a block."""
    return _python_dispatch._disable_current_modes()


def without_innermost_mode() -> Context:
    """Turn the dispatch mode that was entered last off for a block."""
    return _python_dispatch._pop_mode_temporarily()


@contextlib.contextmanager
def without_any_mode() -> Iterator[None]:
    """Hide a block's operators from dispatch modes, function modes and tensor subclasses."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def has_dispatch_modes() -> bool:
    """Whether any dispatch mode is active."""
    return torch._C._len_torch_dispatch_stack() > 0


def active_modes() -> list[Any]:
    """The active dispatch modes, the one that was entered last at the end."""
    return _python_dispatch._get_current_dispatch_mode_stack()


@contextlib.contextmanager
def beneath_other_modes(mode: EagerDispatchMode) -> Iterator[None]:
    """Enter a mode at the bottom of the stack of dispatch modes.

    It sees each operator after the other active modes, and each result before them.
    """
    modes = active_modes()
    _set_modes([mode, *modes])
    try:
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_dispatch_stack()):
        _python_dispatch._pop_mode()
    for mode in modes:
        _python_dispatch._push_mode(mode)


def returns_alias(operator: Any) -> bool:
    """Whether an operator returns a view of an argument, or an argument that it has written to."""
    return any(returned.alias_info for returned in operator._schema.returns)


def writes_arguments(operator: Any) -> bool:
    """Whether an operator writes to any of its arguments."""
    return bool(operator._schema.is_mutable)


def parameters_of(operator: Any) -> list[Any]:
    """An operator's declared parameters, each with a `name`, a `default_value` and `alias_info`."""
    return list(operator._schema.arguments)


def is_overload(function: object) -> bool:
    """Whether this is one overload of an operator, such as `aten.add.Tensor`."""
    return isinstance(function, torch._ops.OpOverload)


def has_kernel(operator: Any, key: torch.DispatchKey) -> bool:
    """Whether an operator has an implementation for this backend."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), key.name)
