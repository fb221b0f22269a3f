"""Make varied calls: calls like those that the suite made, with other sizes, values and options.

A setting fixes the options, dtype and sizes, and so the binaries. Its probes differ only in their values.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from kernelmut.support import hashing
from kernelmut.workflows.pytest_audit.dimensions import (
    Slot,
    dimensions_of,
    main_tensor,
    slots_of,
    with_a_batch,
)
from kernelmut.workflows.pytest_audit.messages import Argument, RecordedCall, VariedCall
from kernelmut.workflows.pytest_audit.options import chosen_options
from kernelmut.workflows.pytest_audit.thresholds import Thresholds

Sizes = tuple[int, ...]
"""The size of each dimension."""

_MARKER = 2
_HALVES = ("float16", "bfloat16")


class _Values(NamedTuple):
    """How to draw the values of a varied call's main tensor, or with `of_all` of every signed tensor."""

    draw: str = "normal"
    scale: float = 1.0
    offset: float = 0.0
    of_all: bool = False
    strided: bool = False
    signs_of_all: bool = False
    """Whether every tensor of the main tensor's rank gets both signs, as the gate input of a GLU needs."""
    keeps_signs: bool = False
    """Whether a tensor keeps the one sign that the suite gave it."""


_VALUES = (
    _Values(keeps_signs=True),
    _Values(),
    _Values(offset=3.0),
    _Values(scale=2.0**-10),
    _Values(scale=8.0, of_all=True),
    _Values(offset=-30.0),
    _Values(scale=300.0),
    _Values("ties"),
    _Values(strided=True, keeps_signs=True),
    _Values(signs_of_all=True),
)


class Budget(NamedTuple):
    elements: int
    rows: int
    dtypes: Sequence[str]
    options: int
    leading: Sequence[int]
    """The ordinary sizes of the axes before the last."""
    many_rows: int
    """The row count of the tallest call. On a GPU it exceeds the number of multiprocessors."""
    wide_row: int
    few_values_above: tuple[int, int]
    """The element and row counts above which a setting is slow, and so gets fewer kinds of values."""


ON_GPU = Budget(2**22, 2**18, ("float64", "float32", *_HALVES), 12, (5, 3, 2), 301, 1024, (2**16, 2**16))
ON_INTERPRETER = Budget(2**12, 40, ("float64", "float32", "float16"), 4, (3, 2), 11, 64, (2**12, 8))
"""The budget of varied calls on the interpreter, which is slow and has no true bfloat16."""


@dataclass(frozen=True)
class CallSetting:
    """The options, dtype and sizes of a varied call. Calls with one setting share their binaries."""

    options: int
    """An index into `EntryFunction.options`."""
    dtype: str
    sizes: Sizes


def entries(calls: Sequence[RecordedCall], budget: Budget) -> list["EntryFunction"]:
    """Group recorded calls by function, autograd functions first.

    A function whose tensors cannot be drawn at random is left out.
    """
    grouped = defaultdict(list)
    for call in calls:
        grouped[call["module"], call["name"]].append(call)
    found = []
    for key in sorted(grouped, key=lambda key: (not key[1].endswith(".apply"), -len(grouped[key]), key)):
        by_ranks = defaultdict(list)
        for call in grouped[key]:
            by_ranks[len(main_tensor(call).get("shape", ()))].append(call)
        for alike in sorted(by_ranks.values(), key=len, reverse=True):
            # Two axes of a tensor may be equal by chance or by need, so both groupings are tried.
            loose, square = dimensions_of(alike, square=False), dimensions_of(alike, square=True)
            readings = [with_a_batch(alike, loose), loose, square]
            distinct = [each for at, each in enumerate(readings) if each not in readings[:at]]
            found += [EntryFunction(alike, each, budget) for each in distinct]
    return [entry for entry in found if entry.can_be_drawn]


class EntryFunction:
    """Makes the varied calls of one function, from recorded calls whose main tensors have the same rank."""

    def __init__(
        self, calls: Sequence[RecordedCall], dimension_of: Mapping[Slot, int], budget: Budget
    ) -> None:
        self._calls, self._budget = calls, budget
        self.module, self.name = calls[0]["module"], calls[0]["name"]
        self._dimension_of = dimension_of
        self._count = len(set(self._dimension_of.values()))
        self._main = calls[0]["arguments"].index(main_tensor(calls[0])) if main_tensor(calls[0]) else 0
        axes = range(len(main_tensor(calls[0]).get("shape", ())))
        self._axes = [
            self._dimension_of[slot] for at in axes if (slot := (self._main, at)) in self._dimension_of
        ]
        self.options = chosen_options(calls, self._dimension_of, budget.options)
        recorded = {main_tensor(call).get("dtype", "") for call in calls}
        halves = _HALVES[::-1] if recorded & set(_HALVES) else ()
        self.dtypes = [each for each in ("float32", *halves) if each in budget.dtypes]
        self.dtypes += sorted(recorded.intersection(budget.dtypes) - set(self.dtypes))

    @property
    def can_be_drawn(self) -> bool:
        """Whether the function's tensors can be drawn at random.

        An integer tensor that was sorted in every call is taken for offsets, and cannot be.
        """
        ordered = defaultdict(list)
        for at, argument in self._tensors():
            if argument["shape"] and math.prod(argument["shape"]) > 1:
                ordered[at].append(argument.get("ordered", False) and argument["low"] < argument["high"])
        return bool(self._axes) and not any(map(all, ordered.values()))

    def plain_sizes(self) -> list[Sizes]:
        """Small sizes to try, ragged where possible. The last is the smallest that the suite used."""
        smallest = min(self._calls, key=lambda call: math.prod(main_tensor(call)["shape"]))
        sizes = self._sizes(37)
        recorded = {
            self._dimension_of[slot]: n for slot, n in slots_of(smallest) if slot in self._dimension_of
        }
        own = tuple(recorded.get(at, size) for at, size in enumerate(sizes))
        widths = map(self._sizes, (38, 48, 64, own[self._axes[-1]]))
        return self._affordable([sizes, *widths, (64,) * self._count, own])

    def other_sizes(self, plain: Sizes, thresholds: Thresholds) -> list[Sizes]:
        """Further sizes: many rows, the widest row, and each dimension on either side of each threshold."""
        first, last = self._axes[0], self._axes[-1]
        others = [at for at in range(self._count) if at not in self._axes]
        # A launcher's threshold applies to the row count, which is the product of the leading sizes.
        one_row = _with(plain, {at: 1 for at in self._axes if at != last})
        few_rows = _with(one_row, {first: 3}) if first != last else plain
        narrow = _with(one_row, {last: 13 if plain[last] % 2 else plain[last]})
        every = sorted({*thresholds.compared, *thresholds.tiles}, reverse=True)

        def wider_than(sizes: Sequence[int]) -> list[Sizes]:
            return self._affordable([_with(few_rows, {last: size + plain[last]}) for size in sizes])

        several_tiles = wider_than(sorted({self._budget.wide_row, *thresholds.tiles}, reverse=True))
        found = [_with(one_row, {first: self._budget.many_rows}), *several_tiles[:1]]
        # Rows of one element are not tried. Normalising one gives a constant, so perturbing the input would
        # not reveal its rounding error.
        found += [_with(plain, {last: 64}), one_row]
        found += [_with(narrow, {first: size + 3}) for size in every]
        found += [*wider_than(every), *(_with(plain, {at: 67}) for at in others)]
        for size in every:
            found += [_with(few_rows, {last: size}), _with(narrow, {first: size})]
        return [each for each in self._affordable(found) if each != plain]

    def probes(self, setting: CallSetting) -> list[VariedCall]:
        """The varied calls of one setting. The first has ordinary values."""
        shape, (elements, rows) = [setting.sizes[at] for at in self._axes], self._budget.few_values_above
        is_slow = math.prod(shape) > elements or math.prod(shape[:-1]) > rows
        probes = [self._probe(setting, values) for values in _VALUES[: 4 if is_slow else None]]
        return list({probe["key"]: probe for probe in probes}.values())

    def _probe(self, setting: CallSetting, values: _Values) -> VariedCall:
        call = self.options[setting.options]
        markers = {name for _, argument in self._tensors() for name in argument.get("markers", ())}
        arguments = []
        for at, recorded in enumerate(call["arguments"]):
            argument = recorded.copy()
            if "shape" in recorded:
                argument = self._tensor(
                    at, recorded, setting, values, main_tensor(call)["dtype"], bool(markers)
                )
            elif (at, -1) in self._dimension_of:
                argument["value"] = setting.sizes[self._dimension_of[at, -1]]
            elif recorded["name"] in markers and values.draw == "ties":
                argument["value"] = _MARKER
            elif recorded.get("type") == main_tensor(call)["dtype"]:
                argument["type"] = setting.dtype
            arguments.append(argument)
        varied = RecordedCall(**call)
        varied["arguments"] = arguments
        key = hashing.digest({**varied, "strided": values.strided})[:16]
        return {**varied, "strided": values.strided, "key": key}

    def _tensor(
        self,
        at: int,
        recorded: Argument,
        setting: CallSetting,
        values: _Values,
        main_dtype: str,
        has_markers: bool,
    ) -> Argument:
        shape = self._shape(at, recorded, setting.sizes)
        seen = [argument for position, argument in self._tensors() if position == at]
        low, high = min(each["low"] for each in seen), max(each["high"] for each in seen)
        dtype, draw = recorded["dtype"], list[Any](["normal"])
        scale, offset, then = 1.0, 0.0, []
        is_peer = len(shape) == len(self._calls[0]["arguments"][self._main]["shape"])
        keeps_signs = values.keeps_signs or not (at == self._main or (is_peer and values.signs_of_all))
        if "float" not in dtype:
            bound = self._bound(at) if low >= 0 and dtype != "bool" else None
            below = high + 1 if bound is None else setting.sizes[bound]
            few = values.draw == "ties" and has_markers
            draw = ["integers", low if bound is None else 0, min(below, low + 2 * _MARKER) if few else below]
        else:
            dtype = setting.dtype if dtype == main_dtype else dtype
            if all(each["normalised"] and each["low"] < each["high"] for each in seen):
                then = ["softmax"]
            elif low == high != 0:
                # A weight that the suite leaves at its initial value.
                draw = ["between", *sorted((_short(low / 2), _short(2 * low)))]
            elif (low >= 0 or high <= 0) and low < high and keeps_signs:
                draw = ["between", _short(low + (high - low) / 16), _short(high - (high - low) / 16)]
            elif values.of_all or at == self._main:
                draw, scale, offset = [values.draw], values.scale, values.offset
        strides = [2 * math.prod(shape[axis + 1 :]) for axis in range(len(shape))] if values.strided else []
        return Argument(
            name=recorded["name"],
            keyword=recorded["keyword"],
            requires_grad=recorded["requires_grad"],
            draw=draw,
            seed=at,
            scale=scale,
            offset=offset,
            then=then,
            shape=shape,
            dtype=dtype,
            strides=strides if "float" in dtype else [],
        )

    def _shape(self, at: int, recorded: Argument, sizes: Sizes) -> list[int]:
        return [
            sizes[self._dimension_of[at, axis]] if (at, axis) in self._dimension_of else size
            for axis, size in enumerate(recorded["shape"])
        ]

    def _bound(self, at: int) -> int | None:
        """The dimension that an integer tensor indexes: the smallest that always exceeds its values."""
        slack: dict[int, float] = {}
        for call in self._calls:
            if "shape" in (argument := call["arguments"][at]):
                for slot, size in slots_of(call):
                    if slot in self._dimension_of:
                        dimension = self._dimension_of[slot]
                        room = size / (argument["high"] + 1) if size > argument["high"] else math.inf
                        slack[dimension] = max(slack.get(dimension, 0), room + (slot[0] == at) / 2)
        best = min(slack, key=slack.__getitem__, default=None)
        return best if best is not None and slack[best] < math.inf else None

    def _tensors(self) -> Iterator[tuple[int, Argument]]:
        return (
            (at, each) for call in self._calls for at, each in enumerate(call["arguments"]) if "shape" in each
        )

    def _sizes(self, last: int) -> Sizes:
        sizes = [19 if last % 2 else 32] * self._count
        for at, size in zip(self._axes[:-1], itertools.cycle(self._budget.leading)):
            sizes[at] = size
        return _with(tuple(sizes), {self._axes[-1]: last})

    def _affordable(self, candidates: Sequence[Sizes]) -> list[Sizes]:
        def fits(sizes: Sizes) -> bool:
            shapes = [
                self._shape(at, each, sizes)
                for call in self.options
                for at, each in enumerate(call["arguments"])
                if "shape" in each
            ]
            return all(
                math.prod(shape) <= self._budget.elements and math.prod(shape[:-1]) <= self._budget.rows
                for shape in shapes
            )

        return list(filter(fits, dict.fromkeys(candidates)))


def _with(sizes: Sizes, changes: Mapping[int, int]) -> Sizes:
    return tuple(changes.get(at, size) for at, size in enumerate(sizes))


def _short(number: float) -> float:
    return float(f"{number:.3g}")
