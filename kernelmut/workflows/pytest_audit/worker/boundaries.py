"""Find the codes and indices that rounding decides: those at a rounding boundary or a tie.

Such an element changes when the inputs change by rounding, and is not compared. That is also the rule of
`standalone.near_ties`. An output's *slack* is infinite at those elements, and 0 elsewhere.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from kernelmut.worker.low_bit import computable, is_code

Slack = torch.Tensor | float
_PAIRS = 8
_ULPS, _LEAST_REACH = 2, 2.0**-17
"""How far an input is moved: by so many units in its last place, or else by this share of its value."""
_JUMP_FACTOR, _LEAST_JUMP = 4, 1e-4


def holds_codes(y: torch.Tensor) -> bool:
    """Whether an output holds integers, booleans or 8-bit floats."""
    return is_code(y.dtype)


def may_hold_indices(y: torch.Tensor) -> bool:
    return is_code(y.dtype) and y.itemsize > 1


def nudges(*, moves_zeros: bool) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Changes to a call's inputs, in opposite pairs, so that one of each pair crosses a near boundary.

    Zeros tie like any other value, so indices need `moves_zeros`. A code or a mask is exact at a zero.
    """

    def nudged(x: torch.Tensor, rng: torch.Generator, sign: int) -> torch.Tensor:
        if not is_code(x.dtype):
            shares = torch.empty(x.shape).uniform_(-1, 1, generator=rng).double()
            values = x.cpu().double()
            sizes = values.where(values != 0, moves_zeros * values.abs().mean())
            x.copy_(values + sign * _reach(x.dtype) * shares * sizes)
        return x

    for seed in range(_PAIRS):
        for sign in (1, -1):
            yield functools.partial(nudged, rng=torch.Generator().manual_seed(seed), sign=sign)


def is_jump(nudged: float, movement: float, dtype: torch.dtype) -> bool:
    """Whether a float output changes more under a nudge than its `movement` under one ULP explains.

    It then depends on a choice that rounding decides, as the weight of a tied expert does.
    """
    return nudged > _JUMP_FACTOR * movement * _reach(dtype) / torch.finfo(dtype).eps + _LEAST_JUMP


def slack_of(y: torch.Tensor, near: Sequence[torch.Tensor]) -> Slack:
    """An output's slack, given what it holds in runs that differ only by rounding."""
    if not holds_codes(y):
        return 0.0
    changes = (computable(each).to(computable(y).dtype) != computable(y) for each in near)
    return slack_at(functools.reduce(torch.logical_or, changes))


def slack_at(mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask.cpu(), math.inf, 0.0)


def _reach(dtype: torch.dtype) -> float:
    return max(_ULPS * torch.finfo(dtype).eps, _LEAST_REACH)
