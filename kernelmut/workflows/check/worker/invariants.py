"""Invariants: properties of every right answer, declared in the reference's file or by the user."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.errors import InputError, match_name

Holds = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor], float], bool]
"""A test of the outputs, given the inputs and the relative error that rounding explains."""
Change = Callable[[torch.Tensor], torch.Tensor]


class Relation(NamedTuple):
    """An invariant: applying `of_input` to the first input must apply `of_output` to each output."""

    of_input: Change
    of_output: Change = lambda y: y


_BUILT_IN: dict[str, Holds | Relation] = {
    "non-negative": lambda ys, _, rtol: bool((ys[0] >= 0).all()),
    "within-one": lambda ys, _, rtol: bool((ys[0].abs() <= 1 + rtol).all()),
    "rows-sum-to-one": lambda ys, _, rtol: bool(((ys[0].double().sum(-1) - 1).abs() <= rtol).all()),
    "shift-invariant": Relation(lambda x: x + 16),
    "scale-invariant": Relation(lambda x: x * 4),
    "homogeneous": Relation(lambda x: x * 4, lambda y: y * 4),
    "odd": Relation(torch.neg, torch.neg),
    "rows-independent": Relation(lambda x: x.flip(0), lambda y: y.flip(0)),
}


def invariants_by_name(declared: Sequence[Any]) -> dict[str, Holds | Relation]:
    """Resolve declared invariants. Each is a built-in's name, or a function of the outputs and the inputs."""
    found: dict[str, Holds | Relation] = {}
    for each in declared:
        if callable(each):
            found[getattr(each, "__name__", repr(each))] = _of_the_user(each)
        elif isinstance(each, str):
            name = match_name("invariant", each, _BUILT_IN)
            found[name] = _BUILT_IN[name]
        else:
            raise InputError(f"an invariant is a name or a function, not {each!r}")
    return found


def _of_the_user(function: Callable[..., object]) -> Holds:
    return lambda outputs, inputs, _: bool(function(outputs, inputs))
