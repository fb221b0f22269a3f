"""Watch Triton compile and launch, and compile a mutant as the original was compiled, with no test running.

A specialisation is one binary of one kernel: its dtypes, constants, alignments and options.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton.compiler
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.interpreter import InterpretedFunction

from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path
from kernelmut.workflows.pytest_audit.worker.mutant_swap import Swapper

Lines = set[tuple[str, int]]


class _Origin(NamedTuple):
    source: Any
    target: Any
    options: dict[str, Any]
    mutant: str | None


class _Specialisation(NamedTuple):
    lines: Lines
    """The statements that it compiles, of the mutated files."""
    ir: str
    binary: str
    recipe: bytes | None
    """None if it cannot be pickled, as when a constant is itself a kernel."""


class _FrontEndDone(Exception):
    """Holds the hash of the first, cheap stage of the compiler."""


class Compiler:
    def __init__(
        self, folder: Path, files: Collection[str], swapper: Swapper, announce: Callable[[bool], None]
    ) -> None:
        self.launches = 0
        self.launched: dict[int, Any] = {}
        self.stale = False
        """A binary was launched that other code had compiled, so the project keeps a cache of its own."""
        self._folder, self._files, self._swapper, self._announce = folder, files, swapper, announce
        self._real_compile = triton.compiler.compile
        self._known: dict[str, _Specialisation] = {}
        triton.compiler.compile = self._compile
        self._watch_launches()

    def specialisations(self) -> dict[str, list[tuple[str, int]]]:
        """The lines of each that the original has launched. Its recipe is left for every worker to find."""
        kernels = {kernel.hash: kernel for kernel in self.launched.values()}
        for key, kernel in kernels.items():
            if not (self._folder / key).exists():
                temporary = self._folder / f"{key}.{os.getpid()}"
                temporary.write_bytes(pickle.dumps(tuple(self._describe(kernel))))
                temporary.replace(self._folder / key)
        return {key: sorted(lines) for key in kernels if (lines := self._load(key).lines)}

    def changes(self, key: str) -> bool:
        """Compiles the mutant in place as this specialisation. Is its binary not the original's?"""
        original = self._load(key)
        if original.recipe is None:
            return True
        name, signature, constants, attributes, target, options = pickle.loads(original.recipe)
        kernels = [kernel for kernel in self._swapper.kernels.values() if _name(kernel) == name]
        if len(kernels) != 1:
            return True
        source = triton.compiler.ASTSource(kernels[0], signature, constants, attributes)
        try:
            with _stopping_early(target, lambda ir: ir == original.ir):
                return _hash(self._compile(source, target, options).kernel) != original.binary
        except _FrontEndDone:
            return False

    def _load(self, key: str) -> _Specialisation:
        if key not in self._known:
            self._known[key] = _Specialisation(*pickle.loads((self._folder / key).read_bytes()))
        return self._known[key]

    def _compile(self, source: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        self._announce(True)
        try:
            kernel = self._real_compile(source, target=target, options=options, **others)
        finally:
            self._announce(False)
        if id(getattr(source, "fn", None)) in self._swapper.kernels or not self._swapper.kernel_mutant:
            kernel.kernelmut_origin = _Origin(
                source, target, dict(options or {}), self._swapper.kernel_mutant
            )
        return kernel

    def _watch_launches(self) -> None:
        get_launcher, interpret = triton.compiler.CompiledKernel.run.fget, InterpretedFunction.run

        def launcher(kernel: Any) -> Any:
            self.launches += 1
            if (origin := getattr(kernel, "kernelmut_origin", None)) and hasattr(origin.source, "fn"):
                self.launched[id(kernel)] = kernel
                is_swapped = id(origin.source.fn) in self._swapper.kernels
                self.stale |= is_swapped and origin.mutant != self._swapper.kernel_mutant
            return get_launcher(kernel)

        def run(*args: Any, **kwargs: Any) -> Any:
            self.launches += 1
            return interpret(*args, **kwargs)

        triton.compiler.CompiledKernel.run, InterpretedFunction.run = property(launcher), run

    def _describe(self, kernel: Any) -> _Specialisation:
        source, target, options, _ = kernel.kernelmut_origin
        lines: Lines = set()
        real_visit, ir = CodeGenerator.visit, ""

        def visit(generator: Any, node: Any) -> Any:
            if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
                file = real_path(generator.jit_fn.fn.__code__.co_filename)
                if file in self._files:
                    lines.add((file, _def_line(generator.jit_fn.fn) + node.lineno - 1))
            return real_visit(generator, node)

        with mock.patch.object(CodeGenerator, "visit", visit), triton.knobs.compilation.scope():
            triton.knobs.compilation.always_compile = True
            try:
                with _stopping_early(target, lambda _: True):
                    self._compile(source, target, options)
            except _FrontEndDone as done:
                [ir] = done.args
        recipe = None
        with contextlib.suppress(Exception):
            parts = _name(source.fn), source.signature, source.constants, source.attrs, target, options
            recipe = pickle.dumps(parts)
        return _Specialisation(lines, ir, _hash(kernel.kernel), recipe)


def has_copied_kernels() -> bool:
    """Whether `torch.compile` has captured a Triton kernel in this process. It runs a copy of the source."""
    capturing = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    return bool(capturing and capturing.kernel_side_table.id_to_kernel)


def _name(kernel: Any) -> tuple[str, str]:
    return kernel.fn.__module__, kernel.fn.__qualname__


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


@functools.cache
def _def_line(function: Callable[..., object]) -> int:
    lines, first = inspect.getsourcelines(function)
    return first + next(at for at, line in enumerate(lines) if line.lstrip().startswith("def "))


@contextlib.contextmanager
def _stopping_early(target: Any, is_enough: Callable[[str], bool]) -> Iterator[None]:
    backend = type(triton.compiler.make_backend(target))
    real_add_stages = backend.add_stages

    def add_stages(self: Any, stages: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        real_add_stages(self, stages, *args, **kwargs)
        name, first_stage = next(iter(stages.items()))

        def stage(*inputs: Any) -> Any:
            module = first_stage(*inputs)
            if is_enough(ir := _hash(module.str_nodebug().encode())):
                raise _FrontEndDone(ir)
            return module

        stages[name] = stage

    with mock.patch.object(backend, "add_stages", add_stages):
        yield
