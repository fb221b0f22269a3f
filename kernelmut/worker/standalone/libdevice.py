"""Give Triton's interpreter the common functions of libdevice, which it lacks."""

import functools
import importlib
import math
from typing import Any
from unittest import mock


def libdevice_formulas(np: Any) -> dict[str, Any]:
    """The functions of libdevice that the interpreter gets, in NumPy.

    The `fast_` ones are left to a GPU, where they can be far from the exact value:
    `fast_powf` is NaN for a negative base.
    """
    in_numpy = (
        "abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan"
        " log log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc"
    )
    formulas = {name: getattr(np, name) for name in in_numpy.split()}
    for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh"):
        formulas[f"a{name}"] = getattr(np, f"arc{name}")
    formulas |= {
        "div_rn": np.divide,
        "erf": np.vectorize(math.erf),
        "erfc": np.vectorize(math.erfc),
        "exp10": lambda x: 10**x,
        "fma": lambda x, y, z: x * y + z,
        "pow": np.power,
        # Halves round away from zero, where `np.round` takes them to even.
        "round": lambda x: np.trunc(x) + np.trunc(2 * np.modf(x)[0]),
        "rsqrt": lambda x: 1 / np.sqrt(x),
        "sqrt_rn": np.sqrt,
    }
    formulas |= dict.fromkeys(("float2int_rn", "llrint", "nearbyint"), np.rint)
    formulas |= dict.fromkeys(("finitef", "isfinited"), np.isfinite)
    return formulas


def interpreted_libdevice(interpreter: Any) -> dict[int, Any]:
    """Replacements for Triton's generic and CUDA libdevice functions, by their `id`.

    Triton's CUDA wrapper still checks and broadcasts the operands. The result is
    computed in fp64 and rounded, so it lacks the small error that a GPU has.
    """
    stubs = importlib.import_module("triton.language.extra.libdevice")
    cuda = importlib.import_module("triton.language.extra.cuda.libdevice")
    np, builder = interpreter.np, interpreter.interpreter_builder

    def call(function: Any, formula: Any, /, *args: Any, **kwargs: Any) -> Any:
        def extern(*call_site: Any) -> Any:
            _library, _path, _symbol, handles, result_type, _is_pure = call_site
            operands, dtype = [each.data for each in handles], result_type.scalar
            wide = (x.astype(float) if x.dtype.kind == "f" else x for x in operands)
            with np.errstate(all="ignore"):
                result = formula(*wide).astype(dtype.name.replace("fp", "float"))
            return interpreter.TensorHandle(result, dtype)

        with mock.patch.object(builder, "create_extern_elementwise", extern):
            semantic = interpreter.interpreter_semantic
            return function(*args, **kwargs, _semantic=semantic)

    return {
        id(getattr(module, name)): functools.partial(call, getattr(cuda, name), formula)
        for name, formula in libdevice_formulas(np).items()
        for module in (stubs, cuda)
        if hasattr(module, name)
    }
