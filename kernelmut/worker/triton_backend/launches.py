"""`LaunchObserver`, which lets the rest of kernelmut watch and control Triton's compilations and launches."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from triton.compiler.compiler import CompiledKernel
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps
from triton.runtime.jit import JITFunction

from kernelmut.worker.cuda_backend.calls import CudaLaunch, ExtensionCall
from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.worker.triton_backend.kernels import unspecialised


class KernelCall(NamedTuple):
    """One call of a kernel, after any tuner has chosen its config. Nothing has been compiled for it yet."""

    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """The keyword arguments, including Triton's own `grid` and `warmup`."""
    real_run: Callable[..., Any]

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def is_interpreted(self) -> bool:
        return isinstance(self.kernel, InterpretedFunction)

    @property
    def is_warm_up(self) -> bool:
        """Whether the caller asks only for a binary, and no launch."""
        return bool(self.kwargs["warmup"])

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        return dict(_signature(self.kernel.fn).parameters)

    @property
    def arguments(self) -> dict[str, Any]:
        """The arguments that the caller passed, by parameter name."""
        return dict(zip(self.kernel.arg_names, self.args, strict=False)) | self.kwargs

    @property
    def with_defaults(self) -> dict[str, Any]:
        """`arguments`, and the default of each parameter that was left out."""
        defaults = {name: p.default for name, p in self.parameters.items() if p.default is not p.empty}
        return defaults | self.arguments

    @property
    def tensors(self) -> list[torch.Tensor]:
        return _tensors_in([*self.args, *self.kwargs.values()])

    def grid(self) -> tuple[Any, ...]:
        """The grid's sizes. This calls the grid if it is a function."""
        grid = self.kwargs["grid"]
        return tuple(grid(self.with_defaults) if callable(grid) else grid or ())

    def run(self, *, specialised: bool = True, ieee: bool = False) -> Any:
        """Launch the kernel.

        Both options apply only to a compiled kernel. `ieee` computes `tl.dot` without TF32, and needs the
        active observer's `ieee` to be set too.
        """
        # This option also changes Triton's cache key, so IEEE and TF32 binaries are cached separately.
        kwargs = self.kwargs | {"default_dot_input_precision": "ieee"} if ieee else self.kwargs
        if specialised:
            return self.real_run(self.kernel, *self.args, **kwargs)
        with unspecialised(self.kernel):
            return self.real_run(self.kernel, *self.args, **kwargs)

    def compile(self) -> Any:
        """Compile the kernel and return its binary, without launching it."""
        return self.real_run(self.kernel, *self.args, **self.kwargs | {"warmup": True})


class LaunchObserver:
    """A base for classes that are told what Triton and CUDA extensions do.

    Only one observer is active at a time. Triton is patched only for the methods that a subclass overrides.
    The patches are never removed, since code under test may keep a reference to a Triton method when it is
    imported.
    """

    active: ClassVar["LaunchObserver | None"] = None
    ieee = False
    """Whether a TF32 `tl.dot` is compiled in full fp32. This works only if `on_launch` is overridden."""
    configs_ahead = 0
    """How many of a tuner's configs to compile in parallel, ahead of the later calls that will use them."""
    skips_launches = False
    """Whether an extension's CUDA launches are only reported, and not made."""

    def on_extension_call(self, call: ExtensionCall) -> Any:
        """Called in place of each call of a CUDA extension's function."""
        return call.run()

    def on_cuda_launch(self, launch: CudaLaunch) -> None:
        """Called just before an extension launches a CUDA kernel."""

    def on_call(self, call: KernelCall) -> Any:
        """Called in place of each launch, compiled or interpreted."""
        return call.run()

    def on_compile(self, key: object, compile_it: Callable[[], Any]) -> Any:
        """Called in place of each compilation. `key` identifies the kernel and its specialisation."""
        return compile_it()

    def on_launch(self, binary: Any, tensors: list[torch.Tensor]) -> None:
        """Called just before Triton launches a binary that has loaded."""

    def on_binary_used(self, binary: Any) -> None:
        """Called when any code gets a binary's `run` function, as Inductor does to launch it directly."""

    def on_tuner(self, kernel: str, configs: int, pinned: str) -> None:
        """Called when a tuner with several configs is forced to use one of them.

        `configs` is the number left after pruning, and `pinned` describes the config that runs.
        """

    def compiling_ahead(self) -> contextlib.AbstractContextManager[object]:
        """A context manager that is active while the `configs_ahead` configs are compiled."""
        return contextlib.nullcontext()

    def on_program(self) -> None:
        """Called when the interpreter starts a program of the grid."""

    def on_arithmetic(
        self, dtype: object, *, is_cast: bool = False, is_sum: bool = False, asks_for_tf32: bool = False
    ) -> None:
        """Called when the interpreter computes in this Triton dtype, or casts to it."""


@contextlib.contextmanager
def observing(observer: LaunchObserver | None) -> Iterator[None]:
    """Make this the active observer for a block."""
    if observer:
        install(type(observer))
    before, LaunchObserver.active = LaunchObserver.active, observer
    try:
        yield
    finally:
        LaunchObserver.active = before


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Hide our own launches from the active observer."""
    return observing(None)


def install(kind: type[LaunchObserver]) -> None:
    """Patch Triton for this kind of observer. `observing` calls this automatically."""
    for event, hooks in _HOOKS.items():
        if getattr(kind, event) is not getattr(LaunchObserver, event):
            for hook in hooks:
                _patch(*hook)


@functools.cache
def _patch(owner: type, name: str, hook: Callable[..., Any]) -> None:
    """Patch one of Triton's methods.

    While an observer is active, each call becomes `hook(observer, real_method, *args, **kwargs)`.
    """
    declared = vars(owner)[name]
    real: Any = declared.fget if isinstance(declared, property) else declared

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        observer = LaunchObserver.active
        return hook(observer, real, *args, **kwargs) if observer else real(*args, **kwargs)

    setattr(owner, name, property(method) if isinstance(declared, property) else method)


def _run(observer: LaunchObserver, real: Any, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    return observer.on_call(KernelCall(kernel, args, kwargs, real))


def _compile(observer: LaunchObserver, real: Any, kernel: Any, key: str, /, *args: Any, **kwargs: Any) -> Any:
    return observer.on_compile((id(kernel), key), lambda: real(kernel, key, *args, **kwargs))


def _launch(observer: LaunchObserver, real: Any, binary: Any, grid: Any, stream: Any, /, *args: Any) -> Any:
    # This is where a kernel that does not fit the device raises.
    metadata = real(binary, grid, stream, *args)
    observer.on_launch(binary, _tensors_in(args))
    return metadata


def _launcher(observer: LaunchObserver, real: Any, binary: Any) -> Any:
    observer.on_binary_used(binary)
    return real(binary)


def _dot_precision(observer: LaunchObserver, real: Any, semantic: Any, name: str) -> Any:
    return real(semantic, "ieee" if observer.ieee and name.lower() == "tf32" else name)


def _start_program(observer: LaunchObserver, real: Any, /, *args: Any) -> Any:
    observer.on_program()
    return real(*args)


def _dot(observer: LaunchObserver, real: Any, builder: Any, a: Any, b: Any, total: Any, *rest: Any) -> Any:
    asks_for_tf32 = a.dtype.scalar.is_fp32() and str(rest[0]).endswith(".TF32")
    observer.on_arithmetic(a.dtype.scalar, asks_for_tf32=asks_for_tf32)
    return real(builder, a, b, total, *rest)


def _binary(observer: LaunchObserver, real: Any, builder: Any, left: Any, *rest: Any) -> Any:
    # Report only dtypes of up to 16 bits. Most operations are wider, and no observer needs those.
    if left.data.itemsize <= 2:
        observer.on_arithmetic(left.dtype.scalar)
    return real(builder, left, *rest)


def _sum(observer: LaunchObserver, real: Any, reduction: Any, values: Any) -> Any:
    observer.on_arithmetic(values.dtype.scalar, is_sum=True)
    return real(reduction, values)


def _cast(observer: LaunchObserver, real: Any, builder: Any, values: Any, dtype: Any) -> Any:
    observer.on_arithmetic(dtype.scalar, is_cast=True)
    return real(builder, values, dtype)


_HOOKS: dict[str, list[Any]] = {
    "on_call": [(JITFunction, "run", _run), (InterpretedFunction, "run", _run)],
    "on_compile": [(JITFunction, "_do_compile", _compile)],
    "on_launch": [
        (CompiledKernel, "launch_metadata", _launch),
        (TritonSemantic, "_str_to_dot_input_precision", _dot_precision),
    ],
    "on_binary_used": [(CompiledKernel, "run", _launcher)],
    "on_program": [(InterpreterBuilder, "set_grid_idx", _start_program)],
    "on_arithmetic": [
        (InterpreterBuilder, "create_dot", _dot),
        (InterpreterBuilder, "binary_op", _binary),
        (InterpreterBuilder, "cast_impl", _cast),
        (ReduceOps, "sum", _sum),
    ],
}
_signature = functools.lru_cache(maxsize=256)(inspect.signature)


def _tensors_in(arguments: Iterable[object]) -> list[torch.Tensor]:
    """The tensors among a launch's arguments, also those inside descriptors and reinterpreted tensors."""
    leaves = (each for one in arguments for each in (tree_leaves(one) if isinstance(one, tuple) else [one]))
    return [x for each in leaves if isinstance(x := getattr(each, "base", each), torch.Tensor)]
