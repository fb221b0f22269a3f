"""The role of an integer argument in a call: what it refers to, or what it is computed from."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from kernelmut.worker.related.drawing import Relation, offsets_of

Arguments = Mapping[str, torch.Tensor | int]
"""A call's tensors and whole numbers, by name."""
PACKED = ("offsets", "counts", "starts", "ends")
"""The kinds of role that divide an axis into segments. `starts` lack the total, and `ends` the leading 0."""
SEGMENTS = (*PACKED, "lengths")


class Extent(NamedTuple):
    """A size that a call's arguments give: a product of axes and numbers, plus `step`."""

    factors: tuple[tuple[str, int | None], ...]
    """Each is an argument's name, and one of its axes, or None if the argument is a number."""
    step: int = 0

    def at(self, arguments: Arguments) -> int:
        values = ((arguments[name], axis) for name, axis in self.factors)
        return self.step + math.prod(x if isinstance(x, int) else x.shape[axis or 0] for x, axis in values)


class Role(NamedTuple):
    """An integer tensor whose values can be drawn anew."""

    kind: str
    """A key of `names.NAMES`."""
    relation: Relation
    """What it satisfies at the example's sizes."""
    over: tuple[Extent, ...]
    """Every size that it may refer to. Offsets and counts need all to be equal, and others take the least."""
    follows: tuple[tuple[Extent, ...], ...]
    """For each of its axes, the sizes that the axis must equal. An axis with none is free."""
    most: int | None = None
    """The longest legal segment, or for indices the largest legal bound."""
    beside: str | None = None
    """An earlier tensor that describes the same sequences, as the queries' offsets do for the keys'."""
    covers: bool = False
    """Whether each of its segments is at least as long as that of `beside`."""
    leaves_room: bool = False
    """Whether each of its lengths leaves room in the bound for the segment of `beside`."""
    null: str | None = None
    """The argument that names slot 0 as padding, such as `null_block_id`."""


class Derived(NamedTuple):
    """An argument that is computed from a tensor with a `Role`, as `max_seqlen` is from offsets."""

    source: str
    how: str
    """A key of `DERIVATIONS`, `same`, or `prefix`: how much longer each segment is than the one beside it."""


Roles = Mapping[str, Role | Derived]
"""The roles in one call, each after those that it depends on."""


def _positions(counts: torch.Tensor) -> torch.Tensor:
    starts = offsets_of(counts)[:-1].repeat_interleave(counts)
    return torch.arange(len(starts), device=counts.device) - starts


DERIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "counts": lambda counts: counts,
    "offsets": offsets_of,
    "starts": lambda counts: offsets_of(counts)[:-1],
    "ends": lambda counts: counts.cumsum(0),
    "segment ids": torch.repeat_interleave,
    "positions": _positions,
    "zeros": torch.zeros_like,
    "longest": torch.max,
}
"""What a call may compute from the lengths of its segments."""


def segments_of(x: torch.Tensor, kind: str, total: int = 0) -> torch.Tensor:
    """The length of each segment that a tensor describes, as int64 on the CPU. `starts` need the `total`."""
    flat = x.flatten().to("cpu", torch.int64)
    if kind == "starts":
        return flat.diff(append=flat.new_full((1,), total))
    if kind == "ends":
        return flat.diff(prepend=flat.new_zeros(1))
    return flat.diff() if kind == "offsets" else flat
