"""Compiling a changed kernel exactly as its original was compiled, with no launcher running."""

import contextlib
import hashlib
import pickle
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import triton.compiler

from kernelmut.worker.triton_backend.compilation import after_front_end, hash_of, tracing_statements

_real_compile = triton.compiler.compile
_PRECISIONS = {
    "bfloat16": re.compile(r"[x< ]bf16\b"),
    # TF32 has the ten fraction bits of fp16.
    "float16": re.compile(r"[x< ]f16\b|inputPrecision = tf32 .*xf32> \*"),
}


class Specialisation(NamedTuple):
    """One binary of one kernel: its dtypes, constants, alignments and options."""

    ir: str
    """The hash of the IR after the compiler's first stage, which is cheap to compute."""
    binary: str
    recipe: bytes | None
    """The pickled arguments to compile the binary again. None if they cannot be pickled."""
    precision: str = "float32"
    """The least precise of fp32, fp16 and bf16 that the kernel computes in, whatever its arguments are."""

    def differs_now(self, kernels: Iterable[Any]) -> bool:
        """Whether the kernel's current source compiles to a different binary than this one.

        The kernel is found by name among `kernels`. The answer is also True if it cannot be found uniquely,
        or if `recipe` is None.
        """
        if self.recipe is None:
            return True
        name, signature, constants, attributes, target, options = pickle.loads(self.recipe)
        namesakes = [kernel for kernel in kernels if _name(kernel) == name]
        if len(namesakes) != 1:
            return True
        source = triton.compiler.ASTSource(namesakes[0], signature, constants, attributes)
        try:
            with _stopping_early(target, lambda ir: ir == self.ir):
                return hash_of(triton.compiler.compile(source, target, options)) != self.binary
        except _FrontEndDone:
            return False


class Compilation(NamedTuple):
    """One request to Triton's compiler."""

    source: Any
    target: Any
    options: dict[str, Any]

    @property
    def kernel(self) -> Any:
        """The kernel being compiled. None if the source is IR."""
        return getattr(self.source, "fn", None)

    def describe(self, binary: Any, note: Callable[[Any, int], None]) -> Specialisation:
        """The `Specialisation` of the binary that this request gave.

        `note` is as for `tracing_statements`.
        """
        source, ir, text = self.source, "", ""
        try:
            with tracing_statements(note), _stopping_early(self.target, lambda _: True):
                triton.compiler.compile(*self)
        except _FrontEndDone as done:
            ir, text = done.args
        recipe = None
        with contextlib.suppress(Exception):
            parts = _name(source.fn), source.signature, source.constants, source.attrs
            recipe = pickle.dumps((*parts, self.target, self.options))
        precision = next((name for name, sign in _PRECISIONS.items() if sign.search(text)), "float32")
        return Specialisation(ir, hash_of(binary), recipe, precision)


def intercept_compiler(around: Callable[[Compilation, Callable[[], Any]], Any]) -> None:
    """Replace every later compilation in this process with a call of `around(request, compile_it)`."""

    def intercepted(source: Any, target: Any = None, options: Any = None, **others: Any) -> Any:
        request = Compilation(source, target, dict(options or {}))
        return around(request, lambda: _real_compile(source, target=target, options=options, **others))

    triton.compiler.compile = intercepted


def cache_key(binary: Any) -> str:
    """The name of a binary in Triton's cache."""
    return str(binary.hash)


class _FrontEndDone(Exception):
    """Stops a compilation after its first stage. Its arguments are that stage's IR, hashed and as text."""


def _name(kernel: Any) -> tuple[str, str]:
    return kernel.fn.__module__, kernel.fn.__qualname__


def _stopping_early(target: Any, is_enough: Callable[[str], bool]) -> contextlib.AbstractContextManager[None]:
    def stop(ir: str, _: int) -> None:
        if is_enough(digest := hashlib.sha256(ir.encode()).hexdigest()):
            raise _FrontEndDone(digest, ir)

    return after_front_end(stop, target)
