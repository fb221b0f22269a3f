"""Draw valid offsets, lengths and indices."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

PATTERNS = ("ordinary", "empty", "uneven", "equal", "mixed")
"""How segments are sized. For an index, `empty` and `mixed` add its sentinel, and `uneven` repeats values."""


class Relation(NamedTuple):
    """What the integers of one tensor must satisfy. The fields are those of a schema's `Tensor`."""

    domain: str
    """`offsets`, `counts`, `lengths` or `index`."""
    bound: int
    """The size of the axis that the integers refer to."""
    least: int = 0
    """The shortest segment, or the lowest of distinct indices."""
    distinct: str | None = None
    sentinel: int | None = None
    is_sorted: bool = False


def draw_related(
    shape: Sequence[int], relation: Relation, pattern: str, generator: torch.Generator
) -> torch.Tensor:
    """An int64 tensor on the CPU that satisfies `relation`."""
    count, (domain, bound, least) = math.prod(shape), relation[:3]
    if domain == "offsets":
        return offsets_of(_counts(count - 1, bound, least, pattern, generator))
    if domain == "counts":
        drawn = _counts(count, bound, least, pattern, generator)
    elif domain == "lengths":
        drawn = _lengths(count, bound, least, pattern, generator)
    else:
        drawn = _indices(shape, relation, pattern, generator)
    drawn = drawn.reshape(tuple(shape))
    return drawn.sort().values if relation.is_sorted else drawn


def offsets_of(counts: torch.Tensor) -> torch.Tensor:
    """The start of each segment of these lengths, and then the end of the last."""
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)])


def _chosen(count: int, pattern: str, generator: torch.Generator) -> torch.Tensor:
    """Which entries are empty, or take the sentinel. One never does, so a mean over the rest is defined."""
    chosen = torch.rand(count, generator=generator, device="cpu") < 1 / 3
    if pattern == "empty" and count:
        chosen[0] = chosen[-1] = True
    chosen[count // 2 : count // 2 + 1] = False
    return chosen if pattern in ("empty", "mixed") else chosen & False


def _counts(count: int, total: int, least: int, pattern: str, generator: torch.Generator) -> torch.Tensor:
    """Segment lengths that sum to `total`."""
    weights = torch.rand(count, generator=generator, dtype=torch.float64, device="cpu") + 1e-3
    counts = torch.full((count,), max(least, int(total >= count)), device="cpu")
    shortest = _chosen(count, pattern, generator)
    if pattern == "equal":
        weights.fill_(1)
    elif pattern == "uneven":
        weights = (torch.arange(count, device="cpu") == weights.argmax()).double()
    elif pattern == "mixed":
        weights = weights**4
    counts[shortest], weights[shortest] = least, 0
    rising = weights.cumsum(0)
    ends = (rising / rising[-1:] * (total - counts.sum())).round().long()
    return counts + ends.diff(prepend=ends.new_zeros(1))


def _lengths(count: int, most: int, least: int, pattern: str, generator: torch.Generator) -> torch.Tensor:
    """Lengths of at most `most`. One reaches it, as when a batch is padded to its longest member."""
    low = min(max(least, 1), most)
    lengths = torch.randint(low, most + 1, (count,), generator=generator, device="cpu")
    if pattern in ("equal", "uneven"):
        lengths.fill_(most if pattern == "equal" else low)
    lengths[_chosen(count, pattern, generator)] = least
    if count > 1 or pattern == "uneven":
        lengths[count // 2 : count // 2 + 1] = most
    return lengths


def _indices(
    shape: Sequence[int], relation: Relation, pattern: str, generator: torch.Generator
) -> torch.Tensor:
    count, bound = math.prod(shape), relation.bound
    if relation.distinct == "all":
        drawn = torch.randperm(bound - relation.least, generator=generator, device="cpu")[:count]
        drawn += relation.least
    elif relation.distinct == "row":
        width = shape[-1] if shape else 1
        scores = torch.rand(count // max(width, 1), bound, generator=generator, device="cpu")
        if pattern in ("uneven", "equal", "empty"):
            # Every row prefers the same values, so some get most of the rows and others get none.
            scores = scores * (pattern != "equal") / 4 + torch.rand(bound, generator=generator, device="cpu")
        drawn = scores.topk(width).indices.flatten()
    else:
        drawn = torch.randint(bound, (count,), generator=generator, device="cpu")
        if pattern in ("uneven", "equal") and count:
            drawn = drawn[torch.arange(count, device="cpu") % (2 if pattern == "uneven" else 1)]
    if relation.sentinel is not None:
        drawn[_chosen(count, pattern, generator)] = relation.sentinel
    return drawn
