"""Operators with discrete results, each with correct implementations that differ and with seeded wrong ones.

The implementations take the reference's arguments, in fp32 even where the reference gets a half type.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Operator(NamedTuple):
    reference: Callable
    right: Sequence[Callable]
    wrong: dict[str, Callable]
    shape: Sequence[int] = (12, 64)
    further_inputs: Callable = lambda generator: []
    """Draws the inputs after the first, whose values do not come from the pool."""
