"""Compile kernels without a GPU, and inspect the result: binaries, IR and the statements compiled."""

import ast
import collections
import contextlib
import functools
import hashlib
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.runtime.cache import triton_key

from kernelmut.runtime.triton_settings import compile_cache

CAPABILITY_WITHOUT_GPU = 90
"""The compute capability that kernels are compiled for when there is no GPU: an H100's."""
BINARY_ATTRIBUTES = ("asm", "metadata", "n_regs", "n_spills", "run", "_init_handles")
"""The attributes that launchers read from a compiled kernel.

On the interpreter a launch returns None, so reading one fails.
"""
_BACK_END = ("llir", "ptx", "cubin")


class _CompileOnlyDriver:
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


def compile_without_device(capability: int = CAPABILITY_WITHOUT_GPU) -> None:
    """Make this process compile for a GPU of this capability, which it need not have."""
    triton.runtime.driver.set_active(_CompileOnlyDriver(capability))


def hash_compiler() -> None:
    """Compute Triton's hash of its own code, which keys its cache.

    That takes a second, so the fork server does it once and its workers inherit the result.
    """
    triton_key()


def keep_ir() -> None:
    """Make this process keep each kernel's IR, in a separate cache. The shared cache holds only binaries."""
    triton.knobs.cache.dir = str(compile_cache() / "with-ir")
    triton.knobs.compilation.store_binary_only = False


def ir_of(binary: Any) -> str:
    """A binary's Triton IR, if `keep_ir` was called before it was compiled."""
    return str(binary.asm.get("ttir", ""))


def is_binary(result: object) -> bool:
    """Whether a compilation's result is a binary, and not the promise of one from another thread."""
    return isinstance(result, triton.compiler.CompiledKernel)


def threads_of(binary: Any) -> int:
    """The number of threads in each of a binary's programs."""
    return int(binary.metadata.num_warps * binary.metadata.target.warp_size)


def hash_of(binary: Any) -> str:
    """The SHA-256 of a binary's machine code."""
    return hashlib.sha256(binary.kernel).hexdigest()


def build_launch_stub(binary: Any) -> None:
    """Run the C compiler that Triton 3.6 would otherwise run at the first launch of each new signature."""
    from triton.backends.nvidia import driver

    if hasattr(driver, "make_launcher"):
        driver.CudaLauncher(binary.src, binary.metadata)


@contextlib.contextmanager
def tracing_statements(note: Callable[[Any, int], None]) -> Iterator[None]:
    """Bypass Triton's disk cache inside a `with` block, and call `note` for each statement compiled.

    `note` gets the Python function, and the statement's line as an offset from the `def`.
    """
    real_visit = CodeGenerator.visit

    def visit(generator: Any, node: ast.AST | None) -> Any:
        if isinstance(node, ast.stmt) and hasattr(node, "lineno"):
            note(generator.jit_fn.fn, node.lineno - 1)
        return real_visit(generator, node)

    with mock.patch.object(CodeGenerator, "visit", visit), triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        yield


@contextlib.contextmanager
def _editing_stages(edit: Callable[[Any, dict[str, Any], Any], None], target: Any = None) -> Iterator[None]:
    """Inside a `with` block, call `edit` with each compilation's backend, stages by name, and options."""
    backend = type(triton.compiler.make_backend(target or triton.runtime.driver.active.get_current_target()))
    real_add_stages = backend.add_stages

    def add_stages(self: Any, stages: dict[str, Any], options: Any, *args: Any, **kwargs: Any) -> None:
        real_add_stages(self, stages, options, *args, **kwargs)
        edit(self, stages, options)

    with mock.patch.object(backend, "add_stages", add_stages):
        yield


def after_front_end(
    callback: Callable[[str, int], None], target: Any = None
) -> contextlib.AbstractContextManager[None]:
    """Inside a `with` block, call `callback` after each compilation's first stage, which is quick.

    It gets the kernel's IR and its number of threads. It may raise, to save the slow stages.
    """

    def edit(backend: Any, stages: dict[str, Any], options: Any) -> None:
        name, first_stage = next(iter(stages.items()))

        def stage(*inputs: Any) -> Any:
            module = first_stage(*inputs)
            callback(module.str_nodebug(), options.num_warps * backend.target.warp_size)
            return module

        stages[name] = stage

    return _editing_stages(edit, target)


def sharing_back_end() -> contextlib.AbstractContextManager[None]:
    """Inside a `with` block, run the slow stages once for compilations that differ only in `num_stages`.

    That option only pipelines loops. Where it leaves the GPU IR unchanged, the binary is the same too.
    """
    locks: dict[object, threading.Lock] = {}
    results: dict[object, tuple[Any, dict[str, Any]]] = {}

    def shared(name: str, stage: Any, options: str, source: Any, metadata: dict[str, Any]) -> Any:
        key = name, options, hashlib.sha256(str(source).encode()).digest()
        with locks.setdefault(key, threading.Lock()):
            if key not in results:
                written: dict[str, Any] = {}
                results[key] = stage(source, collections.ChainMap(written, metadata)), written
        output, written = results[key]
        metadata.update(written)
        return output

    def edit(backend: Any, stages: dict[str, Any], options: Any) -> None:
        # Only NVIDIA's later stages are known to ignore `num_stages`.
        for name in _BACK_END if backend.target.backend == "cuda" else ():
            others = repr({**vars(options), "num_stages": None})
            stages[name] = functools.partial(shared, name, stages[name], others)

    return _editing_stages(edit)


def kernel_name(ir: str) -> str:
    """The name of the kernel that this Triton IR defines."""
    found = re.search(r"tt\.func public @(\w+)", ir)
    return found[1] if found else "a kernel"


def tile_shapes(ir: str) -> set[tuple[int, ...]]:
    """The shapes of the tensors in a kernel's Triton IR."""
    return {tuple(map(int, each.split("x"))) for each in re.findall(r"tensor<(\d+(?:x\d+)*)x", ir)}


@contextlib.contextmanager
def before_each_load(callback: Callable[[], None]) -> Iterator[None]:
    """Inside a `with` block, call `callback` just before each binary is loaded onto the device."""

    def hook(*_: object) -> None:
        callback()

    triton.knobs.runtime.kernel_load_start_hook.add(hook)
    try:
        yield
    finally:
        triton.knobs.runtime.kernel_load_start_hook.remove(hook)
