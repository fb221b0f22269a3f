"""Hooks in Triton and autograd, which tell the active watch what a candidate does."""

import collections
import contextlib
import functools
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_leaves
from triton.compiler.compiler import CompiledKernel
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.language.semantic import TritonSemantic
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from kernelmut.worker.programs.loading import describe_error
from kernelmut.workflows.check.worker import precision
from kernelmut.workflows.check.worker.launch_log import LaunchLog, unseen
from kernelmut.workflows.check.worker.precision import TF32, Narrowing, kinds_of

_HOLD_UP_CYCLES = 2 * 10**8
_MOST_COMPILERS = 16


def _hook(owner: Any, name: str, watched: Callable[..., Any]) -> None:
    """While a watch is active, a method's calls go to `watched`, after the watch and the real method."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        return watched(LaunchLog.active, real, *args, **kwargs) if LaunchLog.active else real(*args, **kwargs)

    setattr(owner, name, method)


def install_hooks(*, on_gpu: bool) -> None:
    """For the life of the worker, since a candidate may bind a method as it is imported."""
    _hook(Autotuner, "prune_configs", _prune)
    _hook(Autotuner, "run", _tune)
    real_apply: Any = vars(torch.autograd.Function)["apply"].__func__

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if LaunchLog.active and function.backward is not torch.autograd.Function.backward:
            LaunchLog.active.has_backward = True
        return real_apply(function, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]
    if on_gpu:
        _hook(JITFunction, "run", _run_compiled)
        _hook(TritonSemantic, "_str_to_dot_input_precision", _dot_precision)
        _hook(JITFunction, "_do_compile", _compile)
        _hook(CompiledKernel, "launch_metadata", _launch)
        _hook(torch.cuda.CUDAGraph, "capture_begin", _begin_capture)
        _hook(torch.cuda.CUDAGraph, "capture_end", _end_capture)
        _hook(torch.cuda.CUDAGraph, "replay", _replay)
        return
    if not triton.knobs.runtime.interpret:
        _hook(JITFunction, "run", _compile_only)
        _hook(JITFunction, "_do_compile", _compile)
        return
    from triton.runtime import interpreter

    _hook(interpreter.InterpretedFunction, "run", _run_interpreted)
    _hook(interpreter.InterpreterBuilder, "set_grid_idx", _start_program)
    _hook(interpreter.InterpreterBuilder, "create_dot", _dot)
    _hook(interpreter.InterpreterBuilder, "binary_op", _binary)
    _hook(interpreter.InterpreterBuilder, "cast_impl", _cast)
    _hook(interpreter.ReduceOps, "sum", _sum)


def _prune(launch_log: LaunchLog, /, real: Any, tuner: Any, kwargs: Any) -> Any:
    configs = list(real(tuner, kwargs))
    launch_log.configs = max(launch_log.configs, len(configs))
    launch_log.tuners[id(tuner)] = configs
    return configs


def _tune(launch_log: LaunchLog, real: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if id(tuner) in launch_log.tuners:
        [config, *_] = tuner.configs
        settings = {**config.kwargs, "num_warps": config.num_warps, "num_stages": config.num_stages}
        launch_log.pinned[tuner.base_fn.__name__] = ", ".join(
            f"{name}={value}" for name, value in settings.items()
        )
        ahead = launch_log.tuners[id(tuner)][1 : launch_log.configs_ahead]
        if len(ahead) > 1 and not triton.knobs.runtime.interpret:
            _compile_at_once(tuner, ahead, args, kwargs)
    return real(tuner, *args, **kwargs)


def _compile_at_once(tuner: Any, configs: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Most of Triton's compiler lets other threads run. A config that fails does so again when pinned."""
    threads = min(_MOST_COMPILERS, len(os.sched_getaffinity(0)))
    with (
        _off_the_clock(),
        contextlib.suppress(Exception),
        ThreadPoolExecutor(threads) as pool,
        triton.AsyncCompileMode(pool, ignore_errors=True),
    ):
        for config in configs:
            options = {**kwargs, **config.all_kwargs(), "warmup": True}
            if config.pre_hook:
                config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | options)
            tuner.fn.run(*args, **options)


def _tensors_in(arguments: Iterable[object]) -> list[torch.Tensor]:
    """A descriptor and a reinterpreted tensor each hold one."""
    leaves = (each for one in arguments for each in (tree_leaves(one) if isinstance(one, tuple) else [one]))
    return [x for each in leaves if isinstance(x := getattr(each, "base", each), torch.Tensor)]


def _launched(launch_log: LaunchLog, arguments: Iterable[object]) -> None:
    launch_log.launches += 1
    launch_log.saw(Narrowing(kinds_of(x.dtype for x in _tensors_in(arguments))))


def _dot_precision(launch_log: LaunchLog, real: Any, semantic: Any, name: str) -> Any:
    return real(semantic, "ieee" if launch_log.ieee and name.lower() == "tf32" else name)


def _run_compiled(launch_log: LaunchLog, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if launch_log.ieee:
        # The option keeps these binaries apart in Triton's caches. `_dot_precision` does the rest.
        kwargs["default_dot_input_precision"] = "ieee"
    if launch_log.specialised:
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


def _compile(_: LaunchLog, real: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _off_the_clock():
        return real(*args, **kwargs)


@contextlib.contextmanager
def _off_the_clock() -> Iterator[None]:
    """Compiling does not count against the candidate's time."""
    left, _interval = signal.setitimer(signal.ITIMER_REAL, 0)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, left)


def _launch(launch_log: LaunchLog, real: Any, compiled: Any, grid: Any, stream: Any, /, *args: Any) -> Any:
    # This is where a kernel that does not fit the device raises.
    metadata = real(compiled, grid, stream, *args)
    _launched(launch_log, args)
    if "narrowing" not in vars(compiled):
        compiled.narrowing = precision.narrowing_in(compiled.asm.get("ttir", ""))
    launch_log.saw(compiled.narrowing)
    if launch_log.hold_ups and torch.cuda.current_stream() != torch.cuda.default_stream():
        launch_log.hold_ups -= 1
        torch.cuda._sleep(_HOLD_UP_CYCLES)
    return metadata


def _begin_capture(launch_log: LaunchLog, real: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
    real(graph, *args, **kwargs)
    graph.launches_before = launch_log.launches


def _end_capture(launch_log: LaunchLog, real: Any, graph: Any) -> None:
    graph.own_launches = launch_log.launches - vars(graph).get("launches_before", 0)
    real(graph)


def _replay(launch_log: LaunchLog, real: Any, graph: Any) -> None:
    """A graph repeats the launches that were captured. With none of those, its work is PyTorch's."""
    own = vars(graph).get("own_launches", 0)
    launch_log.launches += own
    if launch_log.poisoner is None or own:
        real(graph)
    else:
        launch_log.poisoner.before_graph()
        real(graph)
        launch_log.poisoner.after_graph()


def _signature(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    scalars = [(name, named[name]) for name in kernel.arg_names if isinstance(named.get(name), int | str)]
    return f"{kernel.fn.__name__}{scalars}"


def _compile_only(launch_log: LaunchLog, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Note the first launch that does not compile. Nothing runs."""
    try:
        return real(kernel, *args, **kwargs | {"warmup": True})
    except CompilationError as error:
        # A tuner passes over a config whose static assertion fails.
        if not (
            launch_log.compile_error or (launch_log.tuners and isinstance(error, CompileTimeAssertionFailure))
        ):
            launch_log.compile_error, launch_log.signatures = (
                describe_error(error),
                [_signature(kernel, args, kwargs)],
            )
        raise


def _run_interpreted(launch_log: LaunchLog, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    launch_log.wants_binary |= kwargs["warmup"]
    launch_log.signatures.append(_signature(kernel, args, kwargs))
    try:
        # The interpreter's own views of the arguments are no work of the candidate's.
        with unseen():
            result = real(kernel, *args, **kwargs)
    except Exception as error:
        *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
        # A grid function that raises, or arguments that do not bind, would fail on a GPU too.
        if frame.f_globals["__name__"].startswith("triton."):
            launch_log.interpreter_error = describe_error(error)
        raise
    if not kwargs["warmup"]:
        _launched(launch_log, [*args, *kwargs.values()])
    return result


def _start_program(launch_log: LaunchLog, real: Any, /, *args: Any) -> Any:
    launch_log.last_program = time.monotonic()
    return real(*args)


def _dot(
    launch_log: LaunchLog,
    real: Any,
    builder: Any,
    a: Any,
    b: Any,
    total: Any,
    input_precision: Any,
    *rest: Any,
) -> Any:
    launch_log.saw(Narrowing(kinds_of([a.dtype.scalar])))
    launch_log.ignored_tf32 |= a.dtype.scalar.is_fp32() and str(input_precision).endswith(f".{TF32}")
    return real(builder, a, b, total, input_precision, *rest)


def _binary(launch_log: LaunchLog, real: Any, builder: Any, left: Any, *rest: Any) -> Any:
    if left.data.itemsize <= 2:
        launch_log.saw(Narrowing(kinds_of([left.dtype.scalar])))
    return real(builder, left, *rest)


def _sum(launch_log: LaunchLog, real: Any, reduction: Any, values: Any) -> Any:
    launch_log.saw(Narrowing(kinds_of([values.dtype.scalar])))
    return real(reduction, values)


def _cast(launch_log: LaunchLog, real: Any, builder: Any, values: Any, dtype: Any) -> Any:
    launch_log.saw(Narrowing(cast=kinds_of([dtype.scalar])))
    return real(builder, values, dtype)
