"""Zero the memory that PyTorch leaves uninitialised, unless the user's test suite fills it itself.

An allocator may otherwise hand back the block in which an earlier run left the right answer. The CPU's
allocator has a switch for this. CUDA's has none, so each function that gives such memory is wrapped.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._device import _device_constructors

from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, beneath_other_modes, has_dispatch_modes

_FUNCTIONS = ("empty", "empty_like", "empty_strided", "empty_permuted")
_METHODS = ("new_empty", "new_empty_strided")
_RESIZERS = [
    (torch, "resize_as_"),
    (torch.Tensor, "resize_"),
    (torch.Tensor, "resize_as_"),
    (torch.UntypedStorage, "resize_"),
]
_Function = Callable[..., Any]


class Zeroing:
    """Wraps PyTorch's allocating functions once, so that `switched_on` can make them give zeros."""

    def __init__(self) -> None:
        self._is_on = False
        # This cached set lists the functions that obey the default device. It must hold both the real
        # functions, for eager code, and the wrappers, for `torch.compile`.
        take_default_device = _device_constructors()
        allocators = [*((torch, name) for name in _FUNCTIONS), *((torch.Tensor, name) for name in _METHODS)]
        for owner, name in (*allocators, *_RESIZERS):
            real = getattr(owner, name)
            wrapper = self._allocating(real) if (owner, name) in allocators else self._resizing(real)
            setattr(owner, name, wrapper)
            if real in take_default_device:
                take_default_device.add(wrapper)
            # Register the wrapper as a builtin, or TorchScript would try to compile its source.
            _register_builtin(wrapper, f"aten::{name}")
        for name in (*_FUNCTIONS, *_METHODS):
            packet = getattr(torch.ops.aten, name)
            for operator in (packet, *(getattr(packet, each) for each in packet.overloads())):
                operator._op = _ZeroingOperator(operator._op, self._is_due)
                _register_builtin(operator._op, f"aten::{name}")
        self._wrap_constructors()

    @contextlib.contextmanager
    def switched_on(self) -> Iterator[None]:
        on_cpu = ctypes.c_bool.in_dll(
            ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_cpu_allocator_do_zero_fill"
        )
        self._is_on = on_cpu.value = True
        try:
            yield
        finally:
            self._is_on = on_cpu.value = False

    def _is_due(self, depth: int = 1) -> bool:
        """Whether to zero an allocation whose caller is `depth` frames above the wrapper."""
        if torch.compiler.is_compiling() or not self._is_on or _filled_by_torch():
            return False
        caller: str = sys._getframe(depth + 1).f_globals.get("__name__", "")
        return not caller.startswith(("torch.", "triton.", __name__))

    def _allocating(self, allocate: _Function) -> _Function:
        @functools.wraps(allocate)
        def zeroed(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return allocate(*args, **kwargs)
            is_due, call = self._is_due() and kwargs.get("out") is None, allocate
            # The `None` keeps the tuple non-empty, so that an active function mode is always detected.
            if is_overridden := has_torch_function(values := (None, *args, *kwargs.values())):
                # Pass the wrapper, since an override may test `func is torch.empty`, which is the wrapper.
                call = functools.partial(handle_torch_function, zeroed, values)
            if is_due and (is_overridden or has_dispatch_modes()):
                # Zero first, so that a test suite's own mode can still fill the tensor, as with NaN.
                with beneath_other_modes(_ZeroingMode()):
                    return call(*args, **kwargs)
            if kwargs.get("out") is not None and self._is_due():
                with _zeroing_growth(kwargs["out"]):
                    return call(*args, **kwargs)
            return _zero(call(*args, **kwargs)) if is_due else call(*args, **kwargs)

        return zeroed

    def _resizing(self, resize: _Function) -> _Function:
        @functools.wraps(resize)
        def zeroed(*args: Any, **kwargs: Any) -> Any:
            if not (args and self._is_due()):
                return resize(*args, **kwargs)
            with _zeroing_growth(args[0]):
                return resize(*args, **kwargs)

        return zeroed

    def _wrap_constructors(self) -> None:
        """Wrap the constructors that take either sizes or values. Only sizes leave memory uninitialised."""
        real_new = torch.Tensor.new

        @functools.wraps(real_new)
        def new(like: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            result = real_new(like, *args, **kwargs)
            is_sized = all(isinstance(each, int | torch.Size) for each in args)
            return _zero(result) if is_sized and self._is_due() else result

        def initialise(storage: torch.UntypedStorage, *args: Any, **_: Any) -> None:
            if args and isinstance(args[0], int) and storage.device.type != "meta" and self._is_due():
                storage[:] = 0

        torch.Tensor.new = new  # type: ignore[method-assign, assignment]
        torch.UntypedStorage.__init__ = initialise  # type: ignore[method-assign, assignment]


class _ZeroingOperator:
    """Wraps the native function behind `torch.ops.aten.empty` or an operator like it."""

    def __init__(self, native: _Function, is_due: Callable[[int], bool]) -> None:
        functools.update_wrapper(self, native)
        self._native, self._is_due = native, is_due

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._native(*args, **kwargs)
        is_plain = type(result) is torch.Tensor and not has_dispatch_modes()
        # The depth is 2, since the operator's own `__call__` lies between this frame and the caller's.
        return _zero(result) if is_plain and "out" not in kwargs and self._is_due(2) else result

    def __hash__(self) -> int:
        """An operator takes its hash from this, and is already a key in tables such as the decompositions."""
        return hash(self._native)


@contextlib.contextmanager
def _zeroing_growth(resized: Any) -> Iterator[None]:
    """Zero any bytes by which a tensor's or a storage's memory grows inside the `with` block."""
    is_dense = type(resized) in (torch.Tensor, torch.nn.Parameter) and resized.layout == torch.strided
    storage = resized.untyped_storage() if is_dense else resized
    before = storage.nbytes() if type(storage) is torch.UntypedStorage else None
    yield
    if before is not None and storage.nbytes() > before and storage.device.type != "meta":
        storage[before:].fill_(0)


def _zero(tensor: torch.Tensor) -> torch.Tensor:
    # A tensor subclass may not implement `zero_`.
    with contextlib.suppress(RuntimeError, TypeError):
        tensor.data.zero_()
    return tensor


class _ZeroingMode(EagerDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return _zero(result) if "empty" in func.__name__ else result


def _filled_by_torch() -> bool:
    """Whether PyTorch's deterministic mode is filling fresh tensors with NaN."""
    fills: bool = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    return fills and torch.are_deterministic_algorithms_enabled()
