"""Find the 8-bit codes that lie at a rounding boundary. Those may be off, and no other code may.

As in the oracle, a code is right if operands within rounding of the given ones lead to it. An output's
*slack* is how far each of its elements may be off for that reason.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch

from kernelmut.worker.low_bit import is_code

Slack = torch.Tensor | float
ANY_CODE = 2.0**31
"""The slack of an element that is not compared."""
_PAIRS = 8
_ULPS, _LEAST_REACH = 2, 2.0**-17
"""How far an input is moved: by so many units in its last place, or else by this share of its value."""


def holds_codes(y: torch.Tensor) -> bool:
    return y.itemsize == 1 and y.dtype != torch.bool


def nudges() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Changes to a call's inputs, in opposite pairs, so that one of each pair crosses a near boundary."""

    def nudged(x: torch.Tensor, rng: torch.Generator, sign: int) -> torch.Tensor:
        if not is_code(x.dtype):
            reach = max(_ULPS * torch.finfo(x.dtype).eps, _LEAST_REACH)
            shares = torch.empty(x.shape).uniform_(-1, 1, generator=rng).double()
            x.copy_(x.cpu().double() * (1 + sign * reach * shares))
        return x

    for seed in range(_PAIRS):
        for sign in (1, -1):
            yield functools.partial(nudged, rng=torch.Generator().manual_seed(seed), sign=sign)


def slack_of(y: torch.Tensor, near: Sequence[torch.Tensor]) -> Slack:
    """An output's slack, given what it holds in runs that differ only by rounding."""
    if not holds_codes(y):
        return 0.0
    distances = ((each.double() - y.double()).abs().nan_to_num(0, 0) for each in near)
    return functools.reduce(torch.maximum, distances)
