"""The dtypes whose elements are codes: 8-bit floats, integers (which may pack several codes) and booleans.

A code is exact. As an input it is never widened, perturbed or rounded again, and as an output it is right or
wrong, with no tolerance.
"""

import torch

FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def is_float8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def is_code(dtype: torch.dtype) -> bool:
    """Whether a dtype's elements are codes, and not approximations of real or complex numbers."""
    return is_float8(dtype) or not (dtype.is_floating_point or dtype.is_complex)


def computable(x: torch.Tensor) -> torch.Tensor:
    """The tensor, cast to fp32 if it holds 8-bit floats, which few operators support. The cast is exact."""
    return x.float() if is_float8(x.dtype) else x


def saturated(x: torch.Tensor) -> torch.Tensor:
    """The tensor, with the largest value in place of NaN and infinity if it holds 8-bit floats.

    A cast of a value beyond the type's range gives those, whereas a quantiser saturates.
    """
    if not is_float8(x.dtype) or x.float().isfinite().all():
        return x
    limits = torch.finfo(x.dtype)
    return x.float().nan_to_num(limits.max, limits.max, limits.min).to(x.dtype)
