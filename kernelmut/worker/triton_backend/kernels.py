"""Kernel objects: how to recognise them, and how to keep Triton from specialising them."""

import collections
import contextlib
import types
from collections.abc import Iterator
from typing import Any

from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, KernelInterface


def is_launchable(value: object) -> bool:
    """Whether this takes a grid: a kernel, compiled or interpreted, with or without a tuner around it."""
    return issubclass(type(value), KernelInterface)


def is_tritons_own(value: object) -> bool:
    """Whether this is a kernel or one of Triton's own wrappers around a kernel, such as an autotuner."""
    return type(value).__module__.startswith("triton.runtime")


def is_kernel(value: object) -> bool:
    """Whether this is a `triton.jit` function itself, compiled or interpreted."""
    return issubclass(type(value), JITFunction | InterpretedFunction)


def unspecialise_module(module: types.ModuleType) -> None:
    """Make a module's kernels compile once for all sizes.

    Triton would otherwise compile again for arguments that equal 1 or are multiples of 16.
    """
    for value in vars(module).values():
        kernel = _unwrapped(value)
        if kernel and kernel.__module__ == module.__name__ and not _makes_descriptors(kernel, set()):
            for parameter in kernel.params:
                parameter.do_not_specialize |= not parameter.is_constexpr


@contextlib.contextmanager
def unspecialised(kernel: Any) -> Iterator[None]:
    """Make a kernel use one binary for all sizes inside a `with` block. Its specialised binaries are kept."""
    # Use a separate cache, since each cache fixes how arguments are specialised when it is created.
    caches = vars(kernel).setdefault("caches_for_any_size", collections.defaultdict(kernel.create_binder))
    freed = [each for each in kernel.params if not (each.is_constexpr or each.do_not_specialize)]
    own_caches, kernel.device_caches = kernel.device_caches, caches
    for parameter in freed:
        parameter.do_not_specialize = True
    try:
        yield
    finally:
        kernel.device_caches = own_caches
        for parameter in freed:
            parameter.do_not_specialize = False


def _makes_descriptors(kernel: JITFunction, seen: set[int]) -> bool:
    """Whether a kernel makes a tensor descriptor, which compiles only with a specialised stride of 1."""
    seen.add(id(kernel))
    names, scope = kernel.fn.__code__.co_names, kernel.fn.__globals__
    modules = [vars(scope[name]) for name in names if isinstance(scope.get(name), types.ModuleType)]
    helpers = (_unwrapped(each.get(name)) for each in (scope, *modules) for name in names)
    return any(name.endswith("make_tensor_descriptor") for name in names) or any(
        _makes_descriptors(helper, seen) for helper in helpers if helper and id(helper) not in seen
    )


def _unwrapped(value: object) -> JITFunction | None:
    """The compiled kernel beneath any `autotune` and `heuristics`."""
    while is_tritons_own(value) and not isinstance(value, JITFunction):
        value = getattr(value, "fn", None)
    return value if isinstance(value, JITFunction) else None
