"""Whether Triton interprets, and our changes to its interpreter."""

import dataclasses
import functools
from typing import Any

import triton
import triton.language as tl
from triton.runtime import interpreter, jit

from kernelmut.worker.standalone import mend_interpreter
from kernelmut.worker.triton_backend.float8 import convert_float8_as_a_gpu_does


def is_interpreting() -> bool:
    """Whether this process runs kernels on the interpreter."""
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def prepare_interpreter() -> None:
    """Patch the interpreter to treat `constexpr` and fp8 as the compiler does, and to skip needless work."""
    mend_interpreter(interpreter)
    _read_constexpr_under_any_alias()
    convert_float8_as_a_gpu_does()
    _skip_overflow_checks()
    _patch_builtins_once()
    _cache_numpy_dtypes()


def _read_constexpr_under_any_alias() -> None:
    """Make the interpreter take any annotation that names `constexpr`, as the compiler does."""
    normalise = jit._normalize_ty

    def normalised(hint: object) -> Any:
        return "constexpr" if str(hint).endswith(".constexpr") else normalise(hint)

    jit._normalize_ty = normalised


def _skip_overflow_checks() -> None:
    """Turn off the interpreter's overflow checks, which redo each integer operation to no effect."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_builtins_once() -> None:
    """Patch `tl`'s builtins once per launch. The interpreter would rescan them at each call of a helper."""
    patch = interpreter._patch_builtin
    one_builtin: dict[object, str | None] = {}

    def patch_unless_done(owner: object, *others: Any) -> None:
        if owner not in one_builtin:
            names = (name for name in dir(owner) if tl.core.is_builtin(getattr(owner, name, None)))
            one_builtin[owner] = next(names, None)
        if (name := one_builtin[owner]) is None or tl.core.is_builtin(getattr(owner, name)):
            patch(owner, *others)

    interpreter._patch_builtin = patch_unless_done


def _cache_numpy_dtypes() -> None:
    """Cache the NumPy dtype of each plain Triton dtype. The interpreter rebuilds its table each time."""
    look_up = interpreter._get_np_dtype
    cached = functools.cache(look_up)
    # Pointer and block types cannot be hashed.
    interpreter._get_np_dtype = lambda dtype: cached(dtype) if type(dtype) is tl.dtype else look_up(dtype)
