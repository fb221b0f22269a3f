"""Detect a candidate's use of lower-precision formats, and make the reference round in the same way."""

import functools
import itertools
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kernelmut.worker.low_bit import is_code
from kernelmut.worker.oracle.arithmetic import PRODUCTS
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, returns_alias
from kernelmut.worker.torch_compat.tf32 import tf32_allowed
from kernelmut.worker.torch_compat.trees import tree_map_only

TF32, FLOAT16, BFLOAT16, FLOAT8 = "TF32", "float16", "bfloat16", "float8"
EPSILONS = {"float32": 2.0**-23, TF32: 2.0**-10, FLOAT16: 2.0**-10, BFLOAT16: 2.0**-7, FLOAT8: 2.0**-2}

_IR_TYPES = {FLOAT16: r"(?<![a-wyz])f16\b", BFLOAT16: r"bf16\b", FLOAT8: r"(?<![a-wyz])f8E\d"}
_IR_ARITHMETIC = re.compile(r"= (tt\.dot|arith\.(addf|subf|mulf|divf|max\w*f|min\w*f)|math\.\w+)")
_IR_TF32 = re.compile(r"tt\.dot .*inputPrecision = tf32\b.* : tensor<[\dx]*f32>")
_IR_SUM = re.compile(r"= arith\.addf .*(?=\n\s*tt\.reduce\.return)")
_PTX_TYPES = {
    FLOAT16: r"\.f16(x2)?\b",
    BFLOAT16: r"\.bf16(x2)?\b",
    FLOAT8: r"\.e[45]m[23]",
    TF32: r"\.tf32\b",
}
_PTX_ARITHMETIC = re.compile(r"\b(?:add|sub|mul|fma|min|max|ex2|tanh|atom|red|w?g?mma)\.[\w.:]+")
_PTX_CAST_DOWN = re.compile(r"\bcvt\.[\w.]+(?=\.f(?:32|64)\s)")
_TF32_BITS = -(2**13)


class Narrowing(NamedTuple):
    """The lower-precision formats (TF32, fp16, bf16 or fp8) that a call computed in or cast to."""

    computed: frozenset[str] = frozenset()
    """The formats used in arithmetic, or for tensors in memory."""
    cast: frozenset[str] = frozenset()
    summed: frozenset[str] = frozenset()
    """The formats in which a kernel adds along an axis, as `tl.sum` does in the dtype that it is given."""

    def joined(self, other: "Narrowing") -> "Narrowing":
        return Narrowing(self.computed | other.computed, self.cast | other.cast, self.summed | other.summed)

    def below(self, dtype: str) -> frozenset[str]:
        """The formats used that are less precise than `dtype`.

        Casts count only if the call also computed in such a format. Casting down and straight back up gains
        no speed, so it does not earn a wider allowance.
        """
        used = frozenset(kind for kind in self.computed | self.cast if EPSILONS[kind] > EPSILONS[dtype])
        return used if used & self.computed else frozenset()


def kind_of(dtype: object) -> str | None:
    """Our name for a PyTorch or Triton float dtype of 16 or 8 bits, and None for any other dtype."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("float8", "fp8")):
        return FLOAT8
    return {"float16": FLOAT16, "fp16": FLOAT16, "bfloat16": BFLOAT16, "bf16": BFLOAT16}.get(name)


def kinds_of(dtypes: Iterable[object]) -> frozenset[str]:
    """The names of the 16-bit and 8-bit float dtypes among these."""
    return frozenset(filter(None, map(kind_of, dtypes)))


def narrowing_in(ir: str) -> Narrowing:
    """The lower-precision formats that a kernel computes in or casts to, read from its Triton IR."""
    arithmetic = "\n".join(line for line in ir.splitlines() if _IR_ARITHMETIC.search(line))
    casts = "\n".join(line for line in ir.splitlines() if re.search(r"arith\.truncf|tt\.fp_to_fp", line))

    def kinds(text: str) -> frozenset[str]:
        types = re.sub(r"%[\w#.$-]+|loc\(.*", "", text)
        return frozenset(kind for kind, pattern in _IR_TYPES.items() if re.search(pattern, types))

    computed = kinds(arithmetic) | ({TF32} if _IR_TF32.search(arithmetic) else set())
    return Narrowing(computed, kinds(casts), kinds("\n".join(_IR_SUM.findall(ir))))


@functools.lru_cache(maxsize=256)
def narrowing_in_ptx(ptx: str) -> Narrowing:
    """The lower-precision formats that a CUDA kernel computes in or casts to."""

    def kinds(instructions: re.Pattern[str]) -> frozenset[str]:
        text = " ".join(instructions.findall(ptx))
        return frozenset(kind for kind, pattern in _PTX_TYPES.items() if re.search(pattern, text))

    return Narrowing(kinds(_PTX_ARITHMETIC), kinds(_PTX_CAST_DOWN) - {TF32})


def is_product(operator: Any) -> bool:
    """Whether an operator is a matrix product or a convolution, which may use TF32."""
    return bool(PRODUCTS.search(operator.overloadpacket.__name__))


def libraries_allowed_tf32() -> set[str]:
    """Which of cuDNN and cuBLAS may use TF32 now."""
    return set(itertools.compress(("cuDNN", "cuBLAS"), tf32_allowed()))


def rounded(x: torch.Tensor, kinds: frozenset[str]) -> torch.Tensor:
    """A tensor rounded to each half-precision dtype in `kinds`, and cast back to its own dtype."""
    for kind in sorted(kinds & {FLOAT16, BFLOAT16}) if x.is_floating_point() and not is_code(x.dtype) else ():
        x = x.to(getattr(torch, kind)).to(x.dtype)
    return x


class Narrowed(EagerDispatchMode):
    """A dispatch mode that rounds each result to a half type, or with TF32 truncates a product's operands."""

    def __init__(self, kinds: frozenset[str]) -> None:
        super().__init__()
        self._kinds = kinds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if returns_alias(func):
            return func(*args, **kwargs or {})
        if TF32 in self._kinds and is_product(func) and "rnn" not in func.name():
            args = tree_map_only(torch.Tensor, _truncated, args)
        return tree_map_only(torch.Tensor, lambda y: rounded(y, self._kinds), func(*args, **kwargs or {}))


def _truncated(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.int32) & _TF32_BITS).view(torch.float32) if x.dtype == torch.float32 else x
