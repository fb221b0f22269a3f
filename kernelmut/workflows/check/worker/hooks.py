"""Hooks in Triton, autograd and CUDA graphs, which tell the current `LaunchLog` what a candidate does."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from kernelmut.worker.triton_backend import compilation, launches
from kernelmut.worker.triton_backend.interpreter import is_interpreting
from kernelmut.workflows.check.worker.launch_log import LaunchLog


def install_hooks(*, on_gpu: bool) -> None:
    """Install the hooks for the life of the worker.

    They stay in place because a candidate may save a reference to a hooked method when it is imported.
    """
    # A kernel's IR shows its precision.
    compilation.keep_ir()
    launches.install(LaunchLog)
    _hook_autograd()
    if on_gpu:
        _hook_graph("capture_begin", _begin_capture)
        _hook_graph("capture_end", _end_capture)
        _hook_graph("replay", _replay)
    elif not is_interpreting():
        LaunchLog.compiles_only = True
        compilation.compile_without_device()


def _hook_autograd() -> None:
    real_apply: Any = vars(torch.autograd.Function)["apply"].__func__

    def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (log := LaunchLog.current()) and function.backward is not torch.autograd.Function.backward:
            log.has_backward = True
        return real_apply(function, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(apply)  # type: ignore[method-assign, assignment]


def _hook_graph(name: str, hook: Callable[..., None]) -> None:
    """Patch a method of `CUDAGraph`, so that `hook` gets its calls while a `LaunchLog` is current."""
    real = getattr(torch.cuda.CUDAGraph, name)

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        log = LaunchLog.current()
        return hook(log, real, *args, **kwargs) if log else real(*args, **kwargs)

    setattr(torch.cuda.CUDAGraph, name, method)


def _begin_capture(launch_log: LaunchLog, real: Any, graph: Any, /, *args: Any, **kwargs: Any) -> None:
    real(graph, *args, **kwargs)
    graph.launches_before = launch_log.launches


def _end_capture(launch_log: LaunchLog, real: Any, graph: Any) -> None:
    graph.own_launches = launch_log.launches - vars(graph).get("launches_before", 0)
    real(graph)


def _replay(launch_log: LaunchLog, real: Any, graph: Any) -> None:
    """Add a CUDA graph's captured launches to the count on each replay.

    A graph that captured none of the candidate's kernels counts as PyTorch's work.
    """
    own = vars(graph).get("own_launches", 0)
    launch_log.launches += own
    if launch_log.poisoner is None or own:
        real(graph)
    else:
        launch_log.poisoner.before_graph()
        real(graph)
        launch_log.poisoner.after_graph()
