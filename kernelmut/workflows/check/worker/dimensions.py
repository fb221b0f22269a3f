"""Find by trial which sizes of a problem file's inputs can vary, and small shapes that its model takes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelmut.spec.probes.pool import MINIATURE, SHARP
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.workflows.check.messages import Resizing
from kernelmut.workflows.check.plan import RAGGED
from kernelmut.workflows.check.worker.size_formulas import Axis, SizeFormulas

Shapes = list[tuple[int, ...]]
Trial = Callable[[Mapping[Axis, int]], Shapes | None]
"""A function that gives the output shapes with some axes resized, or None if the model refuses them."""

_ODD_SIZES = (3, 5, 7, 9, 11, 13, 19, 37, 71, 131, 263)
_RAGGED_SIZES = (323, 227, 147, 105, 75, 43, 21, 11, 5, 3)
_ALIGNED_SIZES = (1040, 272, 112, 48, 24, 12, 6)
_LONGEST, _MINIATURE_SIZE, _MINIATURE_BATCH = 9001, 64, 4
_SHORTEST_RESIZED, _MOST_HEADS = 8, 128
_MOST_SEARCHED_AXES = 6
_BUDGET = 2**18
"""The most input elements that a small shape should have, if the sizes that cannot vary allow it."""


class _Relation(NamedTuple):
    """A constraint between the same axis of two inputs, such as that key heads divide query heads."""

    longer: Axis
    shorter: Axis
    divides: bool

    def holds(self, changes: Mapping[Axis, int], draws: Sequence[Draw]) -> bool:
        a, b = (changes.get(each, int(draws[each[0]].shape[each[1]])) for each in (self.longer, self.shorter))
        return a % b == 0 if self.divides else a >= b


def _relations(draws: Sequence[Draw]) -> Iterator[_Relation]:
    """The constraints between input axes that a kernel may rely on, even if the reference does not."""
    for (i, first), (j, second) in itertools.permutations(enumerate(draws), 2):
        a, b = ([int(size) for size in each.shape] for each in (first, second))
        if len(a) == len(b) >= 3 and a[-1] == b[-1]:
            longer = [axis for axis in range(len(a)) if a[axis] > b[axis] > 1]
            for axis in longer:
                is_heads = a[axis] == min(a[each] for each in longer) <= _MOST_HEADS
                yield _Relation((i, axis), (j, axis), is_heads and a[axis] % b[axis] == 0)


class Dimensions:
    """The sizes of a problem file that may vary.

    Axes that are equal at the official sizes vary together, since a candidate may rely on that. They part
    only if the model demands it, and never if the file gives them one name. A computed axis follows its
    formula.
    """

    def __init__(
        self,
        draws: Sequence[Draw],
        trial: Trial,
        told: Collection[int],
        batches: Collection[int],
        floors: Collection[int] = (),
        formulas: SizeFormulas | None = None,
        fixed: Collection[Axis] = (),
        apart: Collection[Axis] = (),
    ) -> None:
        """Find which input axes can be resized, by running the model at other sizes with `trial`.

        `told` holds the constructor's sizes that are in no weight's shape. The model may depend on one
        without failing a trial, so an axis of such a size stays fixed. The exception is a first axis whose
        size is in `batches`, the likely batch sizes. An axis whose size is in `floors` may only grow. So
        may an axis of size 1, if the file gives that size a name. Without `formulas`, axes are related only
        by being equal. The `fixed` axes never vary, and those in `apart` vary only with axes of their name.
        """
        self._draws, self._trial, self._floors = draws, trial, floors
        self._formulas = formulas or SizeFormulas()
        self._symbols, computed = self._formulas.named, self._formulas.computed
        self._told = {axis: size for axis in computed if (size := draws[axis[0]].shape[axis[1]]) in told}
        self.outputs = trial({})
        self._relations = list(_relations(draws)) if formulas else []
        self.axes: dict[str, list[Axis]] = {}
        self.official: Sizes = {}
        by_size: dict[tuple[int, str], list[Axis]] = defaultdict(list)
        for at, draw in enumerate(draws):
            for axis, size in enumerate(draw.shape):
                is_free = size not in told or (axis == 0 and size in batches)
                is_free &= (at, axis) not in computed and (at, axis) not in fixed
                if (size != 1 or (at, axis) in self._symbols) and is_free:
                    symbol = self._symbols[at, axis] if (at, axis) in apart else ""
                    by_size[int(size), symbol].append((at, axis))
        for (size, _), axes in by_size.items() if self.outputs is not None else ():
            # Batch, channel and spatial axes are equal only by chance, so they may also vary separately.
            leading, *parts = ([each for each in axes if min(each[1], 2) == place] for place in range(3))
            if leading and size in batches and self._adopt(leading, size):
                axes, leading = [each for each in axes if each[1]], []
            if axes and self._adopt(axes, size):
                self._part_by_name(axes, size)
            elif axes:
                adopted = [self._adopt(part, size) for part in (leading, *parts) if part and part != axes]
                if formulas and not any(adopted):
                    self._adopt_most(axes, size)
        varied = set(itertools.chain(*self.axes.values()))
        rests = ([axis for axis in axes if axis not in varied] for axes in by_size.values())
        self.refused = list(filter(None, rests))
        """The groups of equal axes that the model does not let vary."""

    @property
    def heads(self) -> list[tuple[Axis, Axis]]:
        """Each pair of an axis of query heads and an axis of key heads."""
        return [(each.longer, each.shorter) for each in self._relations if each.divides]

    @property
    def kept_equal(self) -> list[int]:
        """The official sizes that have several names in the file, and still vary as one."""
        return sorted({self.official[name] for name, axes in self.axes.items() if len(self._names(axes)) > 1})

    def _part_by_name(self, axes: list[Axis], size: int) -> None:
        """Let those of these equal axes that may be odd vary apart from the others, if all have names.

        A model that treats them so differently, as it does tokens and grouped channels, has them equal by
        chance.
        """
        name, odd = _name_of(axes), size - 1 - size % 2
        groups = [[axis for axis in axes if self._symbols.get(axis) == each] for each in self._names(axes)]
        if len(groups) < 2 or sum(map(len, groups)) < len(axes) or odd < 3 or self.takes({name: odd}):
            return
        free = []
        for group in groups:
            self.axes[name] = group
            free += group * self.takes({name: odd})
        self.axes[name] = axes
        rest = [axis for axis in axes if axis not in free]
        if free and rest and not any(self._are_twins(a, b) for a in free for b in rest):
            del self.axes[name], self.official[name]
            for part in (sorted(free), rest):
                self._adopt(part, size)

    def _are_twins(self, a: Axis, b: Axis) -> bool:
        """Whether these are one axis of two inputs of a kind, as the lengths of queries and keys are."""
        return a[1] == b[1] and len(self._draws[a[0]].shape) == len(self._draws[b[0]].shape) >= 3

    def _names(self, axes: list[Axis]) -> list[str]:
        return list(dict.fromkeys(self._symbols[axis] for axis in axes if axis in self._symbols))

    def _adopt_most(self, axes: list[Axis], size: int) -> None:
        """Vary the largest subset of these equal axes that the model lets vary together.

        This is needed when, say, the sequence length equals a fixed hidden size.
        """
        groups: dict[object, list[Axis]] = defaultdict(list)
        for axis in axes:
            groups[self._symbols.get(axis, axis)].append(axis)
        if len(groups) > _MOST_SEARCHED_AXES:
            return
        for count in range(len(groups) - 1, 0, -1):
            subsets = itertools.combinations(groups.values(), count)
            if any(self._adopt(sorted(itertools.chain(*some)), size) for some in subsets):
                return

    def _adopt(self, axes: list[Axis], size: int) -> bool:
        symbols = {self._symbols.get(axis) for axis in axes}
        if any(symbol in symbols and axis not in axes for axis, symbol in self._symbols.items()):
            return False
        name = _name_of(axes)
        self.axes[name], self.official[name] = axes, size
        if any(
            self.takes({name: other})
            for other in dict.fromkeys([max(2, size // 2), size - 1])
            if 1 < other < size
        ) or ((size == 1 or size in self._floors) and self.takes({name: 2 * size})):
            return True
        del self.axes[name], self.official[name]
        return False

    def _aligned(self, start: Sizes, name: str) -> list[int]:
        """Lengths that end in a partial tile, for a model or a kernel that refuses odd ones."""
        below = (size for size in _ALIGNED_SIZES if start[name] < size < self.official[name])
        fitting = [size for size in below if self.elements({**start, name: size}) <= _BUDGET][:2]
        # A length may have to be a multiple of a group's, as the one in `start` is.
        return [*fitting, 3 * start[name]] if fitting else []

    def changes(self, sizes: Mapping[str, int]) -> dict[Axis, int]:
        """The size of each axis that these dimensions cover, or that is computed from them."""
        changes = {axis: size for name, size in sizes.items() for axis in self.axes[name]}
        return changes | self._formulas.following(changes)

    def spellings(self) -> dict[Axis, str]:
        """Each axis that varies, as its dimension's name or as a formula of such names."""
        names = {axis: name for name, axes in self.axes.items() for axis in axes}
        return names | self._formulas.in_terms_of(names)

    def takes(self, sizes: Mapping[str, int]) -> bool:
        """Whether the model runs at these sizes, and still computes the same operation.

        It does not if, say, `squeeze` drops an axis of size 1, or `view(-1, n)` merges samples.
        """
        changes = self.changes(sizes)
        if not all(changes.values()) or any(changes.get(axis, n) != n for axis, n in self._told.items()):
            return False
        if not all(relation.holds(changes, self._draws) for relation in self._relations):
            return False
        before, after = self.outputs, self._trial(changes)
        if before is None or after is None or list(map(len, before)) != list(map(len, after)):
            return False
        first = next(at for at, draw in enumerate(self._draws) if draw.shape)
        batch = self._draws[first].shape[0]
        leading = ((old[0], new[0]) for old, new in zip(before, after, strict=True) if old)
        kept = all(new == changes.get((first, 0), batch) for old, new in leading if old == batch)
        return kept and all(map(all, after))

    def elements(self, sizes: Sizes) -> int:
        """The elements of all inputs at these sizes."""
        changes = self.changes(sizes)
        return sum(
            math.prod(changes.get((at, axis), int(size)) for axis, size in enumerate(draw.shape))
            for at, draw in enumerate(self._draws)
        )

    def settled(self, start: Sizes, wishes: Mapping[str, Iterable[int]]) -> Sizes:
        """`start`, with each dimension in `wishes` set to the first of its sizes that the model accepts."""
        sizes = dict(start)
        # Query heads can shrink only after the key heads have, so related sizes need a second round.
        rounds = 2 if self._relations else 1
        for name, wished in [(name, list(wished)) for name, wished in wishes.items()] * rounds:
            tried = ({**sizes, name: size} for size in wished if size <= self.official[name])
            sizes = next((each for each in tried if self.takes(each)), sizes)
        return sizes

    def _halves(self, name: str, least: int) -> list[int]:
        halves = [self.official[name]]
        while halves[-1] > least:
            halves.append(halves[-1] // 2)
        return halves[::-1]

    def shapes(self, token_counts: Collection[int] = ()) -> dict[str, Sizes]:
        """Small shapes by name. A batch stays short, unless its size is one of the `token_counts`."""
        official = self.official
        is_batch = {
            name: axes[0][1] == 0
            and len(self._draws[axes[0][0]].shape) > 2
            and official[name] not in token_counts
            for name, axes in self.axes.items()
        }
        least = {name: _MINIATURE_BATCH if is_batch[name] else _MINIATURE_SIZE for name in official}
        while self.elements({name: min(least[name], official[name]) for name in official}) > _BUDGET:
            if max(least.values(), default=0) <= _MINIATURE_BATCH:
                break
            least = {name: max(_MINIATURE_BATCH, size // 2) for name, size in least.items()}
        miniature = self.settled(official, {name: self._halves(name, least[name]) for name in official})
        odd = {name: [*_ODD_SIZES[at % 4 :], *self._halves(name, 2)] for at, name in enumerate(official)}
        sharp = self.settled(miniature, odd)
        shapes = {MINIATURE: miniature, SHARP: sharp, RAGGED: self._ragged(sharp, is_batch)}
        for name in official:
            longest = (
                size for size in _falling(min(_LONGEST, official[name] - 1)) if size > shapes[RAGGED][name]
            )
            fitting = (size for size in longest if self.elements({**sharp, name: size}) <= _BUDGET)
            shapes[f"long {name}"] = self.settled(sharp, {name: itertools.islice(fitting, 2)})
            shapes[f"aligned {name}"] = self.settled(sharp, {name: self._aligned(sharp, name)})
            shapes[f"single {name}"] = self.settled(sharp, {name: [1]})
            shapes[f"two {name}"] = self.settled(sharp, {name: [2]})
        shapes["even"] = self.settled(sharp, {name: [size + 1] for name, size in sharp.items()})
        found: dict[str, Sizes] = {}
        for name, sizes in shapes.items():
            if sizes != official and (name in (MINIATURE, SHARP, RAGGED) or sizes not in found.values()):
                found[name] = sizes
        return found

    def shorter_shapes(self, start: Sizes) -> list[Sizes]:
        """Shapes that differ from `start` in one dimension, which gets an odd, aligned or tiny length.

        They suit a kernel that needs its other dimensions to stay round.
        """
        found: list[Sizes] = []
        for name, size in start.items():
            odd = itertools.islice(
                _falling(min(_LONGEST, self.official[name] - 1, max(size, _RAGGED_SIZES[0]))), 2
            )
            for wishes in (odd, self._aligned(start, name), _ODD_SIZES[:3], [2], [1]):
                if (sizes := self.settled(start, {name: wishes})) not in (start, *found):
                    found.append(sizes)
        return found

    def _ragged(self, sharp: Sizes, is_batch: Mapping[str, bool]) -> Sizes:
        """A shape in which every dimension is as long as the budget allows, and no two are equal.

        A dimension that cannot be odd gets an aligned length.
        """
        growing = [name for name in sharp if not is_batch[name]]
        for start in range(len(_RAGGED_SIZES)):
            wishes = {
                name: [
                    size
                    for size in _RAGGED_SIZES[start + at % 3 :]
                    if sharp[name] < size < self.official[name]
                ]
                for at, name in enumerate(reversed(growing))
            }
            if self.elements(sharp | {name: sizes[0] for name, sizes in wishes.items() if sizes}) <= _BUDGET:
                sizes = self.settled(sharp, wishes)
                for name in [name for name in growing if wishes[name] and sizes[name] == sharp[name]]:
                    sizes = self.settled(sizes, {name: self._aligned(sizes, name)})
                return sizes
        return sharp


def _name_of(axes: Sequence[Axis]) -> str:
    return f"x{axes[0][0] + 1}_axis{axes[0][1]}"


def resizings(sizes: Collection[int], allows: Callable[[int, int], bool]) -> list[Resizing]:
    """Other sizes for a model's constructor, in the order to try them.

    Odd sizes come first. Three quarters of each size is the fallback, which groups and heads usually divide.
    """
    long = sorted(size for size in sizes if size >= _SHORTEST_RESIZED)
    odd = tuple((size, min(size * 3 // 4 | 1, _RAGGED_SIZES[2] + 38 * at)) for at, size in enumerate(long))
    even = tuple((size, size * 3 // 4) for size in long)
    allowed = (tuple(pair for pair in each if allows(*pair)) for each in (odd, even))
    return [each for each in allowed if each]


def _falling(size: int) -> Iterator[int]:
    """Ever smaller odd sizes, from about this one."""
    while size > 2:
        yield size - 1 + size % 2
        size = size * 2 // 3
