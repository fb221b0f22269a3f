"""Run a reference as another correct implementation might: with other roundings, and other tie-breaks."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelmut.spec.allowance import FP32_EPSILON
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.oracle.exact import Move, Reference, flatten_outputs
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, returns_alias, writes_arguments
from kernelmut.worker.torch_compat.trees import tree_map_only

SELECTIONS = frozenset(
    [
        *("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue", "median", "mode"),
        *("cummax", "cummin", "max_pool2d_with_indices", "max_pool3d_with_indices"),
        *("adaptive_max_pool2d", "adaptive_max_pool3d"),
    ]
)
_ROUNDINGS = frozenset(["round", "floor", "ceil", "trunc"])
_THRESHOLDS = frozenset(["gt", "ge", "lt", "le", "sign", "bucketize"])


def under(mode: AbstractContextManager[Any], reference: Reference) -> Reference:
    """The same reference, run in this mode."""
    function: Callable[..., object] = reference.function

    def in_mode(*args: Any, **kwargs: Any) -> object:
        with mode:
            return function(*args, **kwargs)

    return dataclasses.replace(reference, function=in_mode)


def with_other_roundings(reference: Reference, move: Move) -> list[torch.Tensor]:
    """The answer when each operator's result is perturbed by up to one fp32 epsilon and rounded to fp32.

    Perturbing only the inputs would miss the rounding of a large intermediate value, such as a logit.
    """
    # A fused attention would hide its logits.
    with sdpa_kernel(SDPBackend.MATH):
        return under(_Rounding(move), reference).exact()


class _Rounding(EagerDispatchMode):
    def __init__(self, move: Move) -> None:
        super().__init__()
        self._move = move

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if returns_alias(func):
            return result
        return tree_map_only(torch.Tensor, self._rounded, result)

    def _rounded(self, y: torch.Tensor) -> torch.Tensor:
        """Perturb an fp64 result and round it to fp32's precision.

        Values that fp32 holds exactly, such as a maximum, stay unchanged, since no implementation rounds
        them.
        """
        if y.dtype != torch.float64:
            return y
        # Round only the mantissa. This formula may overflow fp32 where another correct one would not.
        digits, _ = torch.frexp(y)
        moved = (digits * (1 + FP32_EPSILON * self._move(y))).float()
        return torch.where(digits.float() == digits, y, y * (moved / digits))


class PerturbedRounding(EagerDispatchMode):
    """A dispatch mode that perturbs the input of each discrete operator, such as a sort or a threshold.

    `width` is the size of the perturbation, relative to each element and its row. `move` gives each element's
    direction for a sort, top-k or arg-max. `sign` gives the direction for roundings and thresholds, and 0
    leaves those operators alone.
    """

    def __init__(self, width: float, move: Move, sign: int) -> None:
        super().__init__()
        self._width, self._move, self._sign = width, move, sign
        self.has_selected = self._has_rounded = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_name(func)
        x = args[0] if args else None
        if not isinstance(x, torch.Tensor) or not x.numel() or x.is_complex() or "out" in kwargs:
            return func(*args, **kwargs)
        if name in SELECTIONS:
            return self._select(func, x, args[1:], kwargs)
        to_integer = name == "_to_copy" and not (kwargs.get("dtype") or x.dtype).is_floating_point
        if not (self._sign and x.is_floating_point() and (to_integer or name in _ROUNDINGS | _THRESHOLDS)):
            return func(*args, **kwargs)
        # Do not perturb integers from an earlier rounding, or a cast could truncate them to the one below.
        if not (self._has_rounded and torch.equal(x, x.round())):
            nudged = torch.where(x == 0, x, x + self._sign * reach_of(x, self._width))
            x = x.copy_(nudged) if writes_arguments(func) else nudged
        self._has_rounded |= name in _ROUNDINGS
        return func(x, *args[1:], **kwargs)

    def _select(self, func: Any, x: torch.Tensor, args: Any, kwargs: Any) -> Any:
        """Run a selection such as top-k, taking its values from `x` and its indices from a perturbed `x`."""
        result = func(x, *args, **kwargs)
        has_indices = isinstance(result, tuple) or operator_name(func).startswith("arg")
        if not has_indices or (kwargs.get("stable") and not x.is_floating_point()):
            return result
        self.has_selected = True
        wide = x.double()
        reach = (
            reach_of(wide, self._width) + torch.finfo(torch.float32).tiny if x.is_floating_point() else 0.25
        )
        directions = self._move(wide.flatten()).view(x.shape)
        indices = flatten_outputs(func(wide + reach * directions, *args, **kwargs))[-1]
        if not isinstance(result, tuple):
            return indices
        if operator_name(func) == "topk" and list(args[3:]) == [False]:
            # Unsorted results may come in any order.
            return result[0].flip(args[1]), indices.flip(args[1])
        return result[0], indices


def reach_of(x: torch.Tensor, width: float) -> torch.Tensor:
    """The absolute error of each element, for an error of `width` relative to the element and its row."""
    size = x.abs().nan_to_num(0, 0)
    # Use the median as a row's scale, since a row may be padded with a huge number.
    return width * (size + (size.median(-1, keepdim=True).values if x.dim() else 0))
