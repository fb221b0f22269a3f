"""Watch a candidate's call: its launches, autotuners and narrow types, and how long it takes."""

import collections
import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelmut.check.worker import precision
from kernelmut.check.worker.precision import BFLOAT16, FLOAT8, TF32, Narrowing, kinds_of
from kernelmut.oracle.exact import EagerDispatchMode

_HOLD_UP_CYCLES = 2 * 10**8


class OutOfTime(BaseException):
    """Not an `Exception`, so that a launcher's own handlers let it through."""

    def __init__(self, *, stuck: bool) -> None:
        self.stuck = stuck
        """The interpreter was not getting from one program to the next."""


class Watch:
    """What one step has shown so far. Only one is ever active."""

    active: "Watch | None" = None

    def __init__(self, *, specialised: bool = True) -> None:
        self.specialised = specialised
        self.hold_ups = 0
        """How many more launches on a side stream are made to wait."""
        self.launches = self.configs = 0
        self.pinned: dict[str, str] = {}
        """By kernel, for those that have several configs."""
        self.tuners: set[int] = set()
        self.narrowing = Narrowing()
        self.ignored_tf32 = self.has_backward = self.wants_binary = False
        self.libraries: set[str] = set()
        """Those of cuDNN and cuBLAS that it called in fp32."""
        self.allowed_tf32: set[str] = set()
        self.last_program = 0.0

    @contextlib.contextmanager
    def watching(self, seconds: float, *, on_gpu: bool) -> Iterator[None]:
        """On a GPU the alarm ends the process, since no handler could interrupt a wait for the device."""

        def interrupt(*_: object) -> None:
            raise OutOfTime(stuck=time.monotonic() - self.last_program > seconds / 2)

        signal.signal(signal.SIGALRM, signal.SIG_DFL if on_gpu else interrupt)
        Watch.active, self.last_program = self, time.monotonic()
        signal.setitimer(signal.ITIMER_REAL, seconds)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            Watch.active = None

    def saw(self, narrowing: Narrowing) -> None:
        self.narrowing = self.narrowing.joined(narrowing)

    def saw_arguments(self, arguments: Any) -> None:
        tensors = (getattr(each, "base", each) for each in arguments)
        self.saw(Narrowing(kinds_of(getattr(each, "dtype", None) for each in tensors)))

    @property
    def defeats_interpreter(self) -> bool:
        """Its bfloat16 casts truncate, and its products of those are garbage."""
        return bool({BFLOAT16, FLOAT8} & self.narrowing.computed)


class WatchingOperators(EagerDispatchMode):
    """PyTorch's own products are not on trial, so they run with TF32 off, whatever the candidate allows."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten" or precision.is_product(func):
            allowed = zip(("cuDNN", "cuBLAS"), precision.tf32_settings(), strict=True)
            if libraries := {library for library, is_allowed in allowed if is_allowed}:
                self._watch.allowed_tf32 |= libraries
                precision.forbid_tf32()
            is_library = func.namespace == "aten" and "attention" not in func.name()
            if is_library and getattr(args[0], "dtype", None) == torch.float32:
                self._watch.libraries.add("cuBLAS" if "mm" in func.name() else "cuDNN")
        result = func(*args, **kwargs or {})
        tensors = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
        if kinds := kinds_of(each.dtype for each in tensors if isinstance(each, torch.Tensor)):
            self._watch.saw(Narrowing(kinds))
        return result


def _hook(owner: Any, name: str, watched: Callable[..., Any]) -> None:
    """While a watch is active, a method's calls go to `watched`, after the watch and the real method."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        return watched(Watch.active, real, *args, **kwargs) if Watch.active else real(*args, **kwargs)

    setattr(owner, name, method)


def install_hooks(*, on_gpu: bool) -> None:
    """For the life of the worker, since a candidate may bind a method as it is imported."""
    _hook(Autotuner, "prune_configs", _prune)
    _hook(Autotuner, "run", _tune)
    real_apply: Any = vars(torch.autograd.Function)["apply"].__func__

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if Watch.active and function.backward is not torch.autograd.Function.backward:
            Watch.active.has_backward = True
        return real_apply(function, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
    if on_gpu:
        _hook(JITFunction, "run", _run_compiled)
        _hook(JITFunction, "_do_compile", _compile)
        _hook(CompiledKernel, "launch_metadata", _launch)
        return
    from triton.runtime import interpreter

    _hook(interpreter.InterpretedFunction, "run", _run_interpreted)
    _hook(interpreter.InterpreterBuilder, "set_grid_idx", _start_program)
    _hook(interpreter.InterpreterBuilder, "create_dot", _dot)
    _hook(interpreter.InterpreterBuilder, "binary_op", _binary)
    _hook(interpreter.InterpreterBuilder, "cast_impl", _cast)
    _hook(interpreter.ReduceOps, "sum", _sum)


def _prune(watch: Watch, /, real: Any, tuner: Any, kwargs: Any) -> Any:
    configs = list(real(tuner, kwargs))
    watch.configs = max(watch.configs, len(configs))
    watch.tuners.add(id(tuner))
    return configs


def _tune(watch: Watch, real: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(tuner) in watch.tuners:
        [config, *_] = tuner.configs
        settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
        watch.pinned[tuner.base_fn.__name__] = ", ".join(
            f"{name}={value}" for name, value in settings.items()
        )
    return real(tuner, *args, **kwargs)


def _run_compiled(watch: Watch, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if watch.specialised:
        return real(kernel, *args, **kwargs)
    # One binary then serves every size. A kernel's binder is made from its parameters, once for each cache.
    caches = vars(kernel).setdefault("caches_for_any_size", collections.defaultdict(kernel.create_binder))
    own, freed = (
        kernel.device_caches,
        [p for p in kernel.params if not (p.is_constexpr or p.do_not_specialize)],
    )
    kernel.device_caches = caches
    for parameter in freed:
        parameter.do_not_specialize = True
    try:
        return real(kernel, *args, **kwargs)
    finally:
        kernel.device_caches = own
        for parameter in freed:
            parameter.do_not_specialize = False


def _compile(_: Watch, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Compiling is not on the candidate's clock."""
    left, _interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        return real(*args, **kwargs)
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)


def _launch(watch: Watch, real: Any, compiled: Any, grid: Any, stream: Any, /, *args: Any) -> Any:
    watch.launches += 1
    if "narrowing" not in vars(compiled):
        compiled.narrowing = precision.narrowing_in(compiled.asm.get("ttir", ""))
    watch.saw(compiled.narrowing)
    watch.saw_arguments(args)
    if watch.hold_ups and torch.cuda.current_stream() != torch.cuda.default_stream():
        watch.hold_ups -= 1
        torch.cuda._sleep(_HOLD_UP_CYCLES)
    return real(compiled, grid, stream, *args)


def _run_interpreted(watch: Watch, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    watch.wants_binary |= kwargs["warmup"]
    watch.launches += not kwargs["warmup"]
    watch.saw_arguments([*args, *kwargs.values()])
    # The interpreter's own views of the arguments are no work of the candidate's.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return real(kernel, *args, **kwargs)


def _start_program(watch: Watch, real: Any, /, *args: Any) -> Any:
    watch.last_program = time.monotonic()
    return real(*args)


def _dot(
    watch: Watch, real: Any, builder: Any, a: Any, b: Any, total: Any, input_precision: Any, *rest: Any
) -> Any:
    watch.saw(Narrowing(kinds_of([a.dtype.scalar])))
    watch.ignored_tf32 |= a.dtype.scalar.is_fp32() and str(input_precision).endswith(f".{TF32}")
    return real(builder, a, b, total, input_precision, *rest)


def _binary(watch: Watch, real: Any, builder: Any, left: Any, *rest: Any) -> Any:
    if left.data.itemsize <= 2:
        watch.saw(Narrowing(kinds_of([left.dtype.scalar])))
    return real(builder, left, *rest)


def _sum(watch: Watch, real: Any, reduction: Any, values: Any) -> Any:
    watch.saw(Narrowing(kinds_of([values.dtype.scalar])))
    return real(reduction, values)


def _cast(watch: Watch, real: Any, builder: Any, values: Any, dtype: Any) -> Any:
    watch.saw(Narrowing(cast=kinds_of([dtype.scalar])))
    return real(builder, values, dtype)
