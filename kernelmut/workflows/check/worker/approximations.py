"""The well-known approximations of GELU, which a candidate may use on purpose."""

import math
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

TANH, SIGMOID, EXACT = "GELU's tanh form", "GELU's sigmoid form", "the exact GELU"
_ERFS = (torch.erf, torch.Tensor.erf, torch.special.erf)


def approximations_of(operators: Collection[str]) -> list[str]:
    """The forms of GELU that a candidate might substitute, given the operators that the reference calls."""
    return [TANH, SIGMOID, EXACT] if "gelu" in operators else [TANH, SIGMOID] if "erf" in operators else []


class Approximating(TorchFunctionMode):
    """A function mode that computes each GELU in the given form, including a GELU written with `erf`."""

    def __init__(self, form: str) -> None:
        super().__init__()
        self._form = form

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.gelu:
            return args[0] / 2 * (1 + self._erf(args[0] / math.sqrt(2)))
        return self._erf(args[0]) if func in _ERFS else func(*args, **kwargs or {})

    def _erf(self, z: torch.Tensor) -> torch.Tensor:
        x = z * math.sqrt(2)
        if self._form == TANH:
            return torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return torch.tanh(1.702 / 2 * x) if self._form == SIGMOID else torch.erf(z)
