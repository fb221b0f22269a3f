"""Compile a program without a GPU, by running its launcher on meta tensors with every launch left out.

The binaries land in Triton's cache, where the worker that runs the program finds them.
"""

import ast
import contextlib
import functools
import hashlib
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia_driver
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.jit import JITFunction

from kernelmut.runtime.messages import Build, BuildJob, BuildScope
from kernelmut.substrate import Substrate
from kernelmut.support import hashing
from kernelmut.worker.inputs import blank_inputs, keyword_options
from kernelmut.worker.launcher_calls import Launcher, as_probed, with_first_config
from kernelmut.worker.programs.loading import describe_error, load_program
from kernelmut.worker.triton_backend.machine_errors import require_disk

_NICENESS = 10


class _DoesNotCompile(Exception):
    pass


class CompileOnlyDriver:
    """As much of a driver as Triton asks for when it only compiles."""

    def __init__(self, capability: int) -> None:
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self) -> GPUTarget:
        return self._target

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("meta")

    def get_current_stream(self, device: int) -> int:
        return 0


def build(job: BuildJob) -> Iterator[Build]:
    # The worker that feeds the GPU must never wait for a core.
    os.setpriority(os.PRIO_PROCESS, 0, max(_NICENESS, os.getpriority(os.PRIO_PROCESS, 0)))
    triton.runtime.driver.set_active(CompileOnlyDriver(job.capability))
    error = None
    for scope in job.scopes:
        if error:
            # What compiles for none of the pool's probes is never run.
            yield Build(scope.key, error=error)
            continue
        kernel_lines: set[tuple[str, int]] = set()
        host_lines: set[int | tuple[str, int]] = set()
        with contextlib.ExitStack() as tracing:
            if job.trace and scope.probes:
                tracing.enter_context(_tracing_kernels(kernel_lines))
            if job.trace:
                tracing.enter_context(_tracing_host(str(job.program.path), host_lines))
            built = _build_scope(job, scope)
        error = built.error if scope.key == job.pool else None
        yield built._replace(kernel_lines=frozenset(kernel_lines), host_lines=frozenset(host_lines))


def _build_scope(job: BuildJob, scope: BuildScope) -> Build:
    substrate = job.subject.substrate
    launched: list[Any] = []
    errors: dict[object, str] = {}
    try:
        module = load_program(job.subject, job.program, specialised=scope.specialised)
        launcher = getattr(module, substrate.launcher)
        with _compiling_only(launched):
            for name, call in _calls(launcher, substrate, scope):
                try:
                    call()
                except _DoesNotCompile as error:
                    errors[name] = describe_error(error)
    except Exception:
        # It may need real values or a real device. Running it will tell.
        return Build(scope.key)
    if errors:
        # A backward kernel is compiled only for the backward probes.
        telling = [probe for probe in scope.probes if probe.backward] or scope.probes
        never_compiles = all(name in errors for name in (*scope.calls, *(probe.recipe for probe in telling)))
        return Build(scope.key, error=next(iter(errors.values())) if never_compiles else None)
    distinct = {id(kernel): kernel for kernel in launched}
    if job.on_gpu:
        for kernel in distinct.values():
            _build_launch_stub(kernel)
    hashes = {key: hashlib.sha256(kernel.asm["cubin"]).hexdigest() for key, kernel in distinct.items()}
    return Build(scope.key, hashing.digest([hashes[id(kernel)] for kernel in launched]))


def _calls(
    launcher: Launcher, substrate: Substrate, scope: BuildScope
) -> Iterator[tuple[object, Callable[[], object]]]:
    for probe in scope.probes:
        call = as_probed(launcher, substrate, probe, cold_tuner=scope.specialised)
        inputs, options = blank_inputs(substrate, probe, "meta"), keyword_options(substrate, probe)
        yield probe.recipe, functools.partial(call, *inputs, **options)
    for signature in scope.calls:
        inputs = [
            torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
            for shape, strides, dtype in signature.layouts
        ]
        yield signature, functools.partial(with_first_config(launcher), *inputs, **dict(signature.options))


@contextlib.contextmanager
def _compiling_only(launched: list[Any]) -> Iterator[None]:
    real_run, real_compile = JITFunction.run, JITFunction._do_compile
    failures: dict[tuple[int, str], Exception] = {}

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        # A warm-up never calls the grid, whose lines would then pass for unreached.
        if callable(grid):
            defaults = {each.name: each.default for each in kernel.params if each.has_default}
            grid(defaults | dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        launched.append(real_run(kernel, *args, grid=grid, warmup=True, **kwargs))
        return launched[-1]

    def compile_once(kernel: JITFunction, key: str, *args: Any, **kwargs: Any) -> Any:
        """Triton caches no failure, and would try again for every probe."""
        if (id(kernel), key) not in failures:
            try:
                return real_compile(kernel, key, *args, **kwargs)
            except Exception as error:
                require_disk(error)
                failures[id(kernel), key] = error
        raise _DoesNotCompile from failures[id(kernel), key]

    with mock.patch.multiple(JITFunction, run=run, _do_compile=compile_once):
        yield


def _build_launch_stub(kernel: Any) -> None:
    """Triton 3.6 runs a C compiler for each new signature, at the first launch unless it is done here."""
    if hasattr(nvidia_driver, "make_launcher"):
        try:
            nvidia_driver.CudaLauncher(kernel.src, kernel.metadata)
        except Exception as error:
            require_disk(error)
            raise


@contextlib.contextmanager
def _tracing_kernels(lines: set[tuple[str, int]]) -> Iterator[None]:
    """Record the statements that Triton compiles."""
    real_visit = CodeGenerator.visit

    def visit(generator: CodeGenerator, node: ast.AST | None) -> Any:
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            lines.add((generator.jit_fn.fn.__name__, node.lineno - 1))
        return real_visit(generator, node)

    with mock.patch.object(CodeGenerator, "visit", visit), triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        yield


@contextlib.contextmanager
def _tracing_host(file: str, lines: set[int | tuple[str, int]]) -> Iterator[None]:
    """Record the lines that Python runs of the file, or of the copies beside it of a project's files."""
    copies = str(Path(file).with_name("source_"))

    def trace(frame: types.FrameType, event: str, _: object) -> Any:
        if frame.f_code.co_filename.startswith(copies):
            lines.add((frame.f_globals["__file__"], frame.f_lineno))
            return trace
        if frame.f_code.co_filename != file:
            return None
        lines.add(frame.f_lineno)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
