"""Conversions to and from 8-bit floats for Triton's interpreter, which give the same bits as an NVIDIA GPU.

The interpreter's own lose the carry when they round up to a power of two, truncate subnormals, and do not
saturate. These use NumPy alone, so that no dispatch mode sees them.
"""

from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_SIGN, _NAN = 0x80, 0x7F


class _Format(NamedTuple):
    values: Any
    """The value of each of the 256 codes, in fp32."""
    finite: Any
    """The values of the codes from 0 to the largest finite one, which are in rising order."""


def _format(mantissa_bits: int, bias: int, specials: list[float]) -> _Format:
    exponents, mantissas = np.divmod(np.arange(_SIGN - len(specials)), 2**mantissa_bits)
    finite = (mantissas / 2**mantissa_bits + (exponents > 0)) * 2.0 ** (np.maximum(exponents, 1) - bias)
    positive = np.concatenate([finite, specials])
    return _Format(np.concatenate([positive, -positive]).astype(np.float32), finite)


_FORMATS = {
    tl.float8e4nv.name: _format(3, 7, [np.nan]),
    tl.float8e5.name: _format(2, 15, [np.inf, np.nan, np.nan, np.nan]),
}


def convert_float8_as_a_gpu_does() -> None:
    """Patch the interpreter's conversions of e4m3 and e5m2."""
    convert = interpreter._convert_float

    def converted(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.name not in _FORMATS and target.name not in _FORMATS:
            return convert(data, source, target, rounding)
        if source.name in _FORMATS:
            values = _FORMATS[source.name].values[data.view(np.uint8)]
        else:
            values = convert(data, source, tl.float32, None).view(np.float32) if source.is_bf16() else data
        if target.name in _FORMATS:
            return _encoded(values, _FORMATS[target.name].finite, truncates=str(rounding).endswith("RTZ"))
        if target.is_bf16():
            return convert(values, tl.float32, target, None)
        return values.astype(f"float{target.primitive_bitwidth}")

    interpreter._convert_float = converted


def _encoded(values: Any, finite: Any, *, truncates: bool) -> Any:
    """The codes of these values, rounded towards zero or to the nearest even code, and saturated."""
    sizes = np.abs(values.astype(np.float64))
    codes = np.searchsorted(finite, sizes, side="right") - 1
    if not truncates:
        middles = np.append((finite[:-1] + finite[1:]) / 2, np.nan)[codes]
        codes = codes + ((sizes > middles) | ((sizes == middles) & (codes % 2 == 1)))
    return np.where(np.isnan(sizes), _NAN, codes | _SIGN * np.signbit(values)).astype(np.uint8)
