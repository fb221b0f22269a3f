"""Whether Triton interprets, and a repair to its interpreter."""

import functools
from typing import Any

import triton
from triton.runtime import jit


def is_interpreting() -> bool:
    """Whether this process runs kernels on the interpreter."""
    return bool(triton.knobs.runtime.interpret)


@functools.cache
def read_constexpr_under_any_alias() -> None:
    """Make the interpreter take any annotation that names `constexpr`, as the compiler does."""
    normalise = jit._normalize_ty

    def normalised(hint: object) -> Any:
        return "constexpr" if str(hint).endswith(".constexpr") else normalise(hint)

    jit._normalize_ty = normalised
