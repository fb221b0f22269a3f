"""Pair a candidate's weights with the reference's."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from kernelmut.errors import match_name
from kernelmut.worker.models.state import StateTensor

_SAMPLED = 16
_MOST_ON_HOST = 2**16


class Pair(NamedTuple):
    """The reference's tensor that matches one of the candidate's, and whether it is transposed."""

    theirs: int
    """A position among the reference's slots."""
    transposed: bool
    equal: bool
    """Whether the two tensors started with the same values."""

    def shaped(self, tensor: torch.Tensor, like: torch.Tensor, *, flipped: bool = False) -> torch.Tensor:
        return (tensor.transpose(0, 1) if self.transposed != flipped else tensor).reshape(like.shape)


@dataclass
class Pairing:
    """The paired weights, and the candidate's float tensors that have no counterpart in the reference."""

    pairs: dict[int, Pair] = field(default_factory=dict)
    """The pair of each of the candidate's tensors, by its position."""
    is_guessed: bool = False
    """Whether some constant tensors with equal values could be paired only by their order."""
    unpaired: list[int] = field(default_factory=list)
    """The positions of the candidate's float tensors that match none of the reference's."""


class _Traits:
    def __init__(self, slot: StateTensor) -> None:
        self.slot, self.tensor = slot, slot.tensor.detach()
        # Small tensors are compared on the CPU, since each comparison on a GPU synchronises.
        self.tensor = self.tensor.cpu() if self.tensor.numel() <= _MOST_ON_HOST else self.tensor
        self.last_name = slot.name.rpartition(".")[2]
        self._samples: dict[bool, torch.Tensor] = {}

    @functools.cached_property
    def is_constant(self) -> bool:
        return bool((self.tensor == self.tensor.flatten()[:1]).all())

    def sample(self, transposed: bool) -> torch.Tensor:
        """A few of the tensor's values, on the CPU. They rule out most pairs without touching the GPU."""
        if transposed not in self._samples:
            tensor = self.tensor.transpose(0, 1) if transposed else self.tensor
            places = torch.arange(_SAMPLED, device=tensor.device) * tensor.numel() // _SAMPLED
            self._samples[transposed] = tensor.take(places).cpu()
        return self._samples[transposed]


def _equal(ours: _Traits, theirs: _Traits, transposed: bool) -> bool:
    if ours.tensor.numel() != theirs.tensor.numel() or (transposed and theirs.tensor.dim() < 2):
        return False
    dtype = ours.tensor.dtype
    if not torch.equal(ours.sample(False), theirs.sample(transposed).to(dtype)):
        return False
    whole = Pair(0, transposed, True).shaped(theirs.tensor, ours.tensor)
    return torch.equal(ours.tensor, whole.to(ours.tensor))


def _fit(ours: _Traits, theirs: _Traits) -> bool | None:
    """Whether one tensor needs a transpose to take another's shape. None if no simple change does it."""
    a, b = ([size for size in each.tensor.shape if size != 1] for each in (ours, theirs))
    if ours.tensor.is_floating_point() != theirs.tensor.is_floating_point():
        return None
    if a == b:
        return False
    is_swapped = theirs.tensor.dim() >= 2 and ours.tensor.shape == theirs.tensor.transpose(0, 1).shape
    return True if is_swapped else None


def pair_up(
    candidate: Sequence[StateTensor], reference: Sequence[StateTensor], given: Mapping[str, str]
) -> Pairing:
    """Pair weights by the user's map, then by seeded values, by name, and by a shape that is unique."""
    ours, theirs = (
        {at: _Traits(s) for at, s in enumerate(slots) if s.tensor.numel()} for slots in (candidate, reference)
    )
    pairing = Pairing()
    pairs = pairing.pairs

    def join(a: int, b: int, transposed: bool) -> None:
        pairs[a] = Pair(b, transposed, _equal(ours[a], theirs[b], transposed))

    def free() -> tuple[list[int], list[int]]:
        taken = {pair.theirs for pair in pairs.values()}
        return [a for a in ours if a not in pairs], [b for b in theirs if b not in taken]

    def join_unique(matches: Callable[[_Traits, _Traits], bool]) -> None:
        left, right = free()
        fitting = [(a, b) for a in left for b in right if _fit(ours[a], theirs[b]) is not None]
        fitting = [(a, b) for a, b in fitting if matches(ours[a], theirs[b])]
        for a, b in fitting:
            if sum(a == other or b == its for other, its in fitting) == 1:
                join(a, b, bool(_fit(ours[a], theirs[b])))

    for own_name, name in given.items():
        a, b = (
            _named("the candidate", own_name, ours),
            _named("the reference", name.removesuffix(".T"), theirs),
        )
        transposed = name.endswith(".T") or bool(_fit(ours[a], theirs[b]))
        if ours[a].tensor.numel() != theirs[b].tensor.numel() or (transposed and theirs[b].tensor.dim() < 2):
            shapes = (list(each.tensor.shape) for each in (ours[a], theirs[b]))
            raise ValueError(
                f"{own_name} is {next(shapes)} and cannot stand for {name}, which is {next(shapes)}"
            )
        join(a, b, transposed)
    varied = [b for b in theirs if not theirs[b].is_constant]
    shared = {each.slot.name for each in ours.values()} & {each.slot.name for each in theirs.values()}

    def are_crossed(a: int, b: int) -> bool:
        """Whether two tensors have different names, and both names exist in both models.

        Equal seeded values then mean only that the layers were created in another order.
        """
        names = {ours[a].slot.name, theirs[b].slot.name}
        return len(names) == 2 and names <= shared

    for a in free()[0]:
        # A copy that the candidate keeps in another layout is paired too.
        alike = (
            (b, flip)
            for flip in (False, True)
            for b in varied
            if not are_crossed(a, b) and _equal(ours[a], theirs[b], flip)
        )
        if found := min(alike, key=lambda each: theirs[each[0]].slot.name != ours[a].slot.name, default=None):
            join(a, *found)
    join_unique(lambda a, b: a.slot.name == b.slot.name)
    join_unique(lambda a, b: a.last_name == b.last_name and _equal(a, b, False))
    join_unique(lambda a, b: a.slot.learned == b.slot.learned and _equal(a, b, False))
    for a in free()[0]:
        alike_constants = [b for b in free()[1] if _equal(ours[a], theirs[b], False)]
        if alike_constants:
            join(a, min(alike_constants, key=lambda b: theirs[b].slot.learned != ours[a].slot.learned), False)
            pairing.is_guessed = True
    join_unique(lambda a, b: a.slot.learned and b.slot.learned and a.last_name == b.last_name)
    join_unique(lambda a, b: a.slot.learned and b.slot.learned)
    pairing.unpaired = [a for a in free()[0] if ours[a].tensor.is_floating_point()]
    return pairing


def _named(owner: str, name: str, slots: Mapping[int, _Traits]) -> int:
    by_name = {each.slot.name: at for at, each in slots.items()}
    return by_name[match_name(f"tensor of {owner}", name, by_name)]
