"""Record the launches that a launcher makes, with or without running them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from triton.runtime.autotuner import Autotuner
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction


class RecordedLaunch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    constants: dict[str, int]
    """Its whole-number constexprs."""
    configs: int


@contextlib.contextmanager
def recording_launches(*, run_them: bool) -> Iterator[list[RecordedLaunch]]:
    launches: list[RecordedLaunch] = []
    configs = [0]
    real_pruning = Autotuner.prune_configs

    def prune(tuner: Any, kwargs: Any) -> Any:
        configs[0] = len(kept := list(real_pruning(tuner, kwargs)))
        return kept

    def run(real: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        parameters = inspect.signature(kernel.fn).parameters
        named = {name: each.default for name, each in parameters.items()}
        named |= dict(zip(parameters, args, strict=False)) | kwargs
        fixed = (name for name, each in parameters.items() if "constexpr" in str(each.annotation))
        constants = {name: named[name] for name in fixed if type(named[name]) is int}
        extents = tuple(map(int, grid(named) if callable(grid) else grid or ()))
        launches.append(RecordedLaunch(kernel.fn.__name__, extents, constants, configs[0]))
        configs[0] = 0
        return real(kernel, *args, grid=grid, warmup=warmup, **kwargs) if run_them or warmup else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Autotuner, "prune_configs", prune))
        for kind in (JITFunction, InterpretedFunction):
            stack.enter_context(mock.patch.object(kind, "run", _as_method(functools.partial(run, kind.run))))
        yield launches


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*args, **kwargs)
