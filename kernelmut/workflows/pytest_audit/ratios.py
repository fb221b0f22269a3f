"""Keep the relations among a call's sizes as they vary, such as query heads being a multiple of key heads.

A relation that holds by chance is kept too. That costs some variety, and keeps the call valid.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

from kernelmut.workflows.pytest_audit import related
from kernelmut.workflows.pytest_audit.dimensions import (
    Slot,
    filter_widths,
    is_code,
    is_real,
    slots_of,
    workspace_widths,
)
from kernelmut.workflows.pytest_audit.messages import Argument, RecordedCall

Sizes = tuple[int, ...]
"""The size of each dimension."""

_DIVIDES = re.compile(r"group|block|chunk|page|pack", re.IGNORECASE)
_CODES_PER_ELEMENT = (2, 4, 8)
_CODES_PER_SCALE = (16, 32, 64, 128)


class _Ratio(NamedTuple):
    """The size `whole` is `part` times a factor. With no `part`, it is any multiple of the factor."""

    whole: Slot
    part: Slot | None
    factor: int | None = None
    option: tuple[int, int] | None = None
    """The argument that gives the factor, and which of its items. With neither, each call has its own."""

    def factor_in(self, call: RecordedCall) -> int:
        if self.option:
            return _numbers(call["arguments"][self.option[0]])[self.option[1]]
        sizes = dict(slots_of(call))
        return self.factor or sizes[self.whole] // sizes[self.part or self.whole]

    def holds(self, factor: int, sizes: Mapping[Slot, int]) -> bool:
        whole = sizes[self.whole]
        if factor < 1 or self.part is None:
            return factor > 0 and whole % factor == 0
        return whole == factor * sizes[self.part] or bool(
            self.option and -(-whole // factor) == sizes[self.part]
        )


class SizeRelations:
    """The relations that hold among the sizes of all of one function's recorded calls."""

    def __init__(self, calls: Sequence[RecordedCall], dimension_of: Mapping[Slot, int]) -> None:
        self._dimension_of, self._ratios = dimension_of, list[_Ratio]()
        example = max(calls, key=lambda call: len(list(slots_of(call))))
        recorded = [(call, dict(slots_of(call))) for call in calls]
        for ratio in _candidates(example, dimension_of):
            # Scales whose group an option gives have no fixed factor, though one may fit.
            is_explained = ratio.factor and any(e.option and e.part == ratio.part for e in self._ratios)
            if not is_explained and all(
                ratio.holds(ratio.factor_in(call), sizes) for call, sizes in recorded if _applies(ratio, call)
            ):
                self._ratios.append(ratio)
        always = set.intersection(*(set(workspace_widths(call)) for call in calls))
        self._one_more = {dimension_of[a]: dimension_of[b] for a, b in sorted(always) if b in dimension_of}
        self._has_filter = any(filter_widths(example))

    def __bool__(self) -> bool:
        return bool(self._ratios or self._one_more or self._has_filter)

    def kept(self, call: RecordedCall) -> set[int]:
        """The dimensions that keep this call's sizes, since a kernel is written for only a few of them."""
        slots = (*itertools.chain(*filter_widths(call)), *related.cache_settings(call))
        return {self._dimension_of[slot] for slot in slots if slot in self._dimension_of}

    @property
    def group_sizes(self) -> list[int]:
        """The positions of the integer options that were seen to divide a size into groups."""
        return sorted({each.option[0] for each in self._ratios if each.option})

    def fitted(self, call: RecordedCall, wanted: Sizes) -> Sizes:
        """The sizes nearest to `wanted` that keep the relations, given this call's options and roles."""
        of, own = self._dimension_of, dict(slots_of(call))
        sizes, recorded = list(wanted), {of[slot]: size for slot, size in own.items() if slot in of}
        ratios = [(each, each.factor_in(call)) for each in self._ratios if _applies(each, call)]
        fixed = self.kept(call)
        for tie in related.ties_of(call):
            ratios += [(_Ratio(a, b), 1) for a, b in itertools.pairwise(s for s in tie if s in of)]
            if any(slot not in of for slot in tie):
                fixed.update(of[slot] for slot in tie if slot in of)
        # Many tensors share each dimension, so most relations repeat.
        ratios = list(
            {(of[e.whole], e.part and of[e.part], factor): (e, factor) for e, factor in ratios}.values()
        )
        if held := related.held_in(call):
            free = _never_indexed(call, of, max(each["high"] for each in held))
            fixed |= recorded.keys() - free
            sizes = [max(size, recorded[at]) if at in free else size for at, size in enumerate(sizes)]
        for units in _units(ratios, of):
            at_slots = {slot: sizes[of[slot]] for slot in of}
            if fixed & units.keys():
                fixed |= units.keys()
            elif not all(each.holds(factor, at_slots) for each, factor in ratios if of[each.whole] in units):
                largest = max(units.values())
                times = max(-(-sizes[at] // unit) for at, unit in units.items() if unit == largest)
                for at, unit in units.items():
                    sizes[at] = unit * max(times, min(2, largest))
        sizes = [recorded[at] if at in fixed else size for at, size in enumerate(sizes)]
        return tuple(
            sizes[self._one_more[at]] + 1 if at in self._one_more else n for at, n in enumerate(sizes)
        )


def _numbers(argument: Argument) -> list[int]:
    values = argument.get("items", [argument.get("value")])
    return values if all(type(each) is int for each in values) else []


def _applies(ratio: _Ratio, call: RecordedCall) -> bool:
    """Whether a call has all that a relation speaks of, since an optional argument may be None."""
    has_option = not ratio.option or len(_numbers(call["arguments"][ratio.option[0]])) > ratio.option[1]
    return has_option and {ratio.whole, ratio.part or ratio.whole} <= dict(slots_of(call)).keys()


def _candidates(call: RecordedCall, dimension_of: Mapping[Slot, int]) -> Iterator[_Ratio]:
    arguments = call["arguments"]
    axes = [slot for slot, _ in slots_of(call) if slot[1] >= 0 and slot in dimension_of]
    pairs = [
        (a, b)
        for a, b in itertools.permutations(axes, 2)
        if a[0] != b[0] and dimension_of[a] != dimension_of[b]
    ]
    for at, argument in enumerate(arguments):
        if _DIVIDES.search(argument["name"]) and (at, -1) not in dimension_of and "related" not in argument:
            for item in (item for item, number in enumerate(_numbers(argument)) if number > 1):
                yield from (_Ratio(whole, part, option=(at, item)) for whole, part in pairs)
                if axes and re.search("group_?size", argument["name"], re.IGNORECASE):
                    last = max(slot for slot in axes if slot[0] == axes[0][0])
                    yield _Ratio(last, None, option=(at, item))
    scales = [math.prod(each["shape"]) for each in arguments if "shape" in each and "scale" in each["name"]]
    codes = sum(map(is_code, arguments))
    has_block_scales = codes and not (len(scales) >= codes and max(scales) == 1)
    # How many pages a cache has, and their size, divide other sizes only by chance.
    of_caches = {*related.pools_of(call), *related.cache_settings(call)}
    workspaces = {at for (at, _), _ in workspace_widths(call)}
    telling = [slot for slot in axes if slot not in of_caches and slot[0] not in workspaces]
    for whole, part in (pair for pair in pairs if of_caches.isdisjoint(pair)):
        large, small = arguments[whole[0]], arguments[part[0]]
        if is_code(small) and "float" not in small["dtype"]:
            yield from (_Ratio(whole, part, factor) for factor in _CODES_PER_ELEMENT)
        elif has_block_scales and is_real(small):
            yield from (_Ratio(whole, part, factor) for factor in _CODES_PER_SCALE)
        # Query and key heads are never axes of one tensor.
        owners = (
            {at for at, axis in telling if dimension_of[at, axis] == dimension_of[e]} for e in (whole, part)
        )
        if _may_be_heads(large["shape"], whole[1], small["shape"], part[1]) and not set.intersection(*owners):
            yield _Ratio(whole, part)


def _may_be_heads(a: Sequence[int], of_a: int, b: Sequence[int], of_b: int) -> bool:
    """Whether these axes of two shapes may count the heads of queries and of keys, or of a cache."""
    if min(len(a), len(b)) < 3 or a[-1] != b[-1] or of_a == len(a) - 1 or of_b == len(b) - 1:
        return False
    return of_a == of_b if len(a) == len(b) else min(of_a, of_b) > 0


def _units(ratios: Sequence[tuple[_Ratio, int]], of: Mapping[Slot, int]) -> Iterator[dict[int, int]]:
    """For each group of related dimensions, their least sizes. Every multiple of those is valid too."""
    waiting = {of[ratio.whole] for ratio, _ in ratios}
    while waiting:
        shares, steps = {min(waiting): Fraction(1)}, []
        for _, (ratio, factor) in itertools.product(ratios, ratios):
            whole, part = of[ratio.whole], None if ratio.part is None else of[ratio.part]
            if whole in shares:
                steps.append(shares[whole] / factor)
                if part is not None:
                    shares.setdefault(part, steps[-1])
            elif part in shares:
                shares[whole] = shares[part] * factor
        scale = math.lcm(*(each.denominator for each in (*shares.values(), *steps)))
        waiting -= shares.keys()
        yield {at: int(share * scale) for at, share in shares.items()}


def _never_indexed(call: RecordedCall, of: Mapping[Slot, int], largest: float) -> set[int]:
    """The dimensions that may grow beside integers of unknown role: widths of rows that those exceed."""
    widths, others = set[int](), set[int]()
    for (at, axis), size in slots_of(call):
        if (at, axis) in of and axis >= 0:
            argument = call["arguments"][at]
            is_width = is_real(argument) and 0 < axis == len(argument["shape"]) - 1 and size < largest
            (widths if is_width else others).add(of[at, axis])
    lengths = {size + step for each in related.held_in(call) for size in each["shape"] for step in (-1, 0)}
    return widths - others - {of[slot] for slot, size in slots_of(call) if slot in of and size in lengths}
