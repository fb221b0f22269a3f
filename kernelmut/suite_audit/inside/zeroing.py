"""Make `torch.empty` and its kin give zeros, unless the suite fills their tensors itself."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.utils import _python_dispatch as dispatch
from torch.utils._device import _device_constructors

from kernelmut.export.pytest_helpers import Mode

_ALLOCATORS = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")]


class Zeroing:
    def __init__(self) -> None:
        self.is_on = False
        # Eager code looks for the real functions in this cached set, and `torch.compile` for the wrappers.
        take_default_device = _device_constructors()
        for owner, name in _ALLOCATORS:
            real = getattr(owner, name)
            zeroed = self._zeroed(real)
            setattr(owner, name, zeroed)
            if real in take_default_device:
                take_default_device.add(zeroed)
            # TorchScript would otherwise look for its source.
            _register_builtin(zeroed, f"aten::{name}")

    def _zeroed(self, allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        """An allocator may hand back the block in which an earlier run left the right answer."""

        @functools.wraps(allocate)
        def zeroed(*args: Any, **kwargs: Any) -> torch.Tensor:
            if torch.compiler.is_compiling() or not self.is_on or _filled_by_torch():
                return allocate(*args, **kwargs)
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if caller.startswith(("torch.", "triton.")) or kwargs.get("out") is not None:
                return allocate(*args, **kwargs)
            # Given any value at all, the second tells of a function mode as well as of a subclass.
            if torch._C._len_torch_dispatch_stack() or torch.overrides.has_torch_function((None, *args)):
                with _zeroing_beneath_modes():
                    return allocate(*args, **kwargs)
            return _zero(allocate(*args, **kwargs))

        return zeroed


def _zero(tensor: torch.Tensor) -> torch.Tensor:
    # A subclass need not implement it.
    with contextlib.suppress(RuntimeError, TypeError):
        tensor.data.zero_()
    return tensor


class _ZeroingMode(Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return _zero(result) if "empty" in func.__name__ else result


@contextlib.contextmanager
def _zeroing_beneath_modes() -> Iterator[None]:
    """A suite's mode may fill fresh tensors, as a generated test's does, so the zeros must come first."""
    modes = dispatch._get_current_dispatch_mode_stack()
    _set_modes([_ZeroingMode(), *modes])  # type: ignore[no-untyped-call]
    try:
        yield
    finally:
        _set_modes(modes)


def _set_modes(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_dispatch_stack()):
        dispatch._pop_mode()
    for mode in modes:
        dispatch._push_mode(mode)


def _filled_by_torch() -> bool:
    """In its deterministic mode a fresh tensor holds NaN."""
    fills: bool = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    return fills and torch.are_deterministic_algorithms_enabled()
