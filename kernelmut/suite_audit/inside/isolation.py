"""Make a test's result independent of the tests and the mutants that ran before it."""

import contextlib
import functools
import gc
import math
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.utils import _python_dispatch as dispatch
from torch.utils._device import _device_constructors
from triton.runtime.autotuner import Autotuner

from kernelmut.export.pytest_helpers import Mode

_TRIALS = 2
"""A tuner must try two configs for a missing reset to show. Each more would cost every mutant a compile."""
_ALLOCATORS = [(torch, "empty"), (torch, "empty_like"), (torch, "empty_strided"), (torch.Tensor, "new_empty")]


class Isolation:
    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._zeroing = False
        self._tuners: dict[int, Any] = {}
        self._take_timing_out_of_tuning()
        # The suite is imported later, so if it fills fresh tensors itself, it has the last word.
        self._wrap_allocators()

    @property
    def has_tuned(self) -> bool:
        return bool(self._tuners)

    def reset(self, seed: int) -> None:
        seed_everything(seed)
        for tuner in self._tuners.values():
            tuner.cache.clear()
        self._tuners.clear()

    @contextlib.contextmanager
    def for_a_test(self) -> Iterator[None]:
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._zeroing = True
        try:
            yield
        finally:
            self._zeroing = False

    def release(self) -> bool:
        """Gives the GPU's memory back, and tells if it could. Raises if a kernel has broken the context."""
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):
            vars(sys).pop(name, None)
        if self._on_gpu:
            torch.cuda.synchronize()
            # A failure's traceback keeps the test's tensors in a cycle.
            if torch.cuda.memory_allocated() > 2**27:
                gc.collect()
            torch.cuda.empty_cache()
        return not self._on_gpu or torch.cuda.memory_allocated() < 2**30

    def _wrap_allocators(self) -> None:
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
            if torch.compiler.is_compiling() or not self._zeroing or _filled_by_torch():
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

    def _take_timing_out_of_tuning(self) -> None:
        """A tuner always chooses the first config that fits."""
        real_run, real_bench = Autotuner.run, Autotuner._bench

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            self._tuners[id(tuner)] = tuner
            tuner.cache_results, tuner.kernelmut_trials = False, 0

            def call_once(call: Callable[[], object], **_: object) -> list[float]:
                call()
                tuner.kernelmut_trials += 1
                return [float(tuner.kernelmut_trials)] * 3

            tuner.do_bench = call_once
            return real_run(tuner, *args, **kwargs)

        def bench(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(tuner, "kernelmut_trials", 0) >= _TRIALS:
                return [math.inf] * 3
            return real_bench(tuner, *args, **kwargs)

        Autotuner.run, Autotuner._bench = run, bench


def seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)


def _zero(tensor: torch.Tensor) -> torch.Tensor:
    # A subclass need not implement it.
    with contextlib.suppress(RuntimeError, TypeError):
        tensor.data.zero_()
    return tensor


class _Zeroing(Mode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return _zero(result) if "empty" in func.__name__ else result


@contextlib.contextmanager
def _zeroing_beneath_modes() -> Iterator[None]:
    """A suite's mode may fill fresh tensors, as a generated test's does, so the zeros must come first."""
    modes = dispatch._get_current_dispatch_mode_stack()
    _set_modes([_Zeroing(), *modes])  # type: ignore[no-untyped-call]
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
