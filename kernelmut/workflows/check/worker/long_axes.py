"""Find shapes longer than a problem's official sizes, at which a launcher may take another code path."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import torch

from kernelmut.spec.probes.shapes import Sizes
from kernelmut.workflows.check.messages import SMALL_ELEMENTS

Work = Callable[[Sizes], list[int] | None]
"""A function that gives the size of each operator's result at some sizes.

It returns None if the model refuses those sizes.
"""
_Growth = Callable[[int], list[float]]
"""A function from an axis's length to the estimated size of each result that grows with that axis."""

_PAST_16_BITS = (70_001, 69_632)
"""An odd length and a round one past 65,535, the limit of 16-bit indices and of a grid's y and z axes."""
_SHORT_RUN = 64
_MOST_HEADS, _HEADS_FACTOR = 32, 16
_INPUTS_PER_TENSOR, _RESULTS_PER_TENSOR = 8, 16
"""Caps on the total elements of a large shape's inputs and of its results, as multiples of `large`."""
_LONG_ELEMENTS, _LONG_INTERPRETED_ELEMENTS = 2**26, 2**13


class LegalSizes(Protocol):
    """The sizes that a reference takes, as its schema declares them or as trials found them."""

    official: Sizes

    def elements(self, sizes: Sizes) -> int: ...

    def takes(self, sizes: Mapping[str, int]) -> bool: ...

    def settled(self, start: Sizes, wishes: Mapping[str, Iterable[int]]) -> Sizes: ...


def long_shapes(
    dimensions: LegalSizes, work: Work, start: Sizes, device: torch.device, limits: Collection[int] = ()
) -> list[Sizes]:
    """The shapes of `LongAxes`, as large as suits this device."""
    on_gpu = device.type == "cuda"
    small, large = (SMALL_ELEMENTS, _LONG_ELEMENTS) if on_gpu else (_LONG_INTERPRETED_ELEMENTS,) * 2
    return LongAxes(dimensions, work, small=small, large=large, limits=limits).shapes(start)


class LongAxes:
    """Finds shapes with a long axis that a model accepts.

    `small` and `large` cap the elements of any tensor that grows, for small and for large shapes. `limits`
    are maxima that the problem declares, such as `max_seq_len`.
    """

    def __init__(
        self, dimensions: LegalSizes, work: Work, *, small: int, large: int, limits: Collection[int]
    ) -> None:
        self._dimensions, self._work = dimensions, work
        self._small, self._large, self._limits = small, large, limits

    def shapes(self, start: Sizes) -> list[Sizes]:
        """Shapes with one dimension at a few times its official size or past 65,536, or all doubled."""
        found: list[Sizes] = []
        larger: list[Sizes] = []
        for name, official in self._dimensions.official.items():
            growth = self._growth(start, name)
            several = (4 * official + 1, 4 * official, 2 * official + 1, 2 * official)
            past = [each for each in _PAST_16_BITS if each > several[0]]
            found += self._first_small(start, name, several, growth)
            if official <= _MOST_HEADS and not self._dimensions.takes({**start, name: several[0]}):
                # A short axis that refuses an odd length may count query heads. With many more of them, one
                # key head's group no longer fits in a tile.
                found += self._first_small(start, name, [_HEADS_FACTOR * official], growth)
            if official == 1:
                # A kernel for a single step may unroll its loop over a few.
                continue
            if longest := self._first_small(start, name, past, growth):
                found += longest
            else:
                larger += self._longest(start, name, past)
        return [*found, *(each for each in (*self._doubled(), *larger) if each not in found)]

    def _first_small(self, start: Sizes, name: str, lengths: Iterable[int], growth: _Growth) -> list[Sizes]:
        shapes = ({**start, name: n} for n in lengths if max(growth(n), default=0) <= self._small)
        return self._first_taken(each for each in shapes if self._dimensions.elements(each) <= self._small)

    def _longest(self, start: Sizes, name: str, past: Sequence[int]) -> list[Sizes]:
        """At most one large shape, with axis `name` past 65,536 or else as long as fits.

        The first dimension is made as short as possible, to leave room.
        """
        dimensions, official = self._dimensions, self._dimensions.official[name]
        batch = next(iter(start))
        start = dimensions.settled(start, {} if batch == name else {batch: [1, 2]})
        growth = self._growth(start, name)
        multiples = [official << power for power in range(15, 2, -1) if official << power <= _PAST_16_BITS[0]]
        lengths = (n for n in (*past, *multiples) if self._is_within_large(growth(n)))
        return self._first_taken({**start, name: n} for n in lengths)

    def _doubled(self) -> list[Sizes]:
        """The shape with every size doubled, in which sizes that depend on each other keep their ratio."""
        official = self._dimensions.official
        doubled = {name: 2 * size if size > 1 else 1 for name, size in official.items()}
        if sum(size > 1 for size in official.values()) < 2 or not self._has_room_for(doubled):
            return []
        # A trial may allocate real tensors, so estimate from the official sizes before trying doubled ones.
        for sizes, factor in ((official, 2), (doubled, 1)):
            results = self._work(sizes)
            if not (results and self._is_within_large([factor * each for each in results])):
                return []
        return self._first_taken([doubled])

    def _is_within_large(self, results: Sequence[float]) -> bool:
        return max(results, default=0) <= self._large and sum(results) <= _RESULTS_PER_TENSOR * self._large

    def _has_room_for(self, sizes: Sizes) -> bool:
        return self._dimensions.elements(sizes) <= _INPUTS_PER_TENSOR * self._large

    def _first_taken(self, shapes: Iterable[Sizes]) -> list[Sizes]:
        def is_taken(sizes: Sizes) -> bool:
            official = self._dimensions.official
            is_past_a_limit = any(official[n] <= most < sizes[n] for n in sizes for most in self._limits)
            return not is_past_a_limit and self._has_room_for(sizes) and self._dimensions.takes(sizes)

        return list(itertools.islice(filter(is_taken, shapes), 1))

    def _growth(self, start: Sizes, name: str) -> _Growth:
        """How the model's tensors grow with an axis.

        The growth is extrapolated from two short runs, since a long run could fill the device.
        """
        for short in (_SHORT_RUN, start[name], self._dimensions.official[name]):
            runs = ({**start, name: n} for n in (short, 2 * short))
            before, after = map(self._work, runs)
            if not (before and after):
                continue
            if len(before) != len(after):
                # The reference loops over this axis, so a long one would take too long.
                break
            return _extrapolating(zip(before, after, strict=True), 2 * short)
        return lambda _: [math.inf]


def _extrapolating(results: Iterator[tuple[int, int]], known: int) -> _Growth:
    """Fit a power law to each result's size, given as a pair: at half the `known` length, and at `known`."""
    powers = [(after, math.log2(after / before)) for before, after in results if after > before > 0]
    return lambda length: [elements * (length / known) ** power for elements, power in powers]
