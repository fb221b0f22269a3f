"""Make varied calls: calls like those that the suite made, with other sizes, values and options.

A setting fixes the options, dtype and sizes, and so the binaries. Its probes differ only in their values.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from kernelmut.support import hashing
from kernelmut.workflows.pytest_audit import related
from kernelmut.workflows.pytest_audit.dimensions import (
    Slot,
    dimensions_of,
    filter_widths,
    is_real,
    main_tensor,
    slots_of,
    with_a_batch,
)
from kernelmut.workflows.pytest_audit.messages import (
    Argument,
    RecordedCall,
    VariedCall,
    is_public,
    key_of,
    title_of,
)
from kernelmut.workflows.pytest_audit.options import chosen_options
from kernelmut.workflows.pytest_audit.ratios import SizeRelations, Sizes
from kernelmut.workflows.pytest_audit.thresholds import Thresholds

_HALVES = ("float16", "bfloat16")
_EXACT_IN_FP32, _LARGEST_INT64 = 2**24, 2**63 - 1
_WIDE_HEAD = 256
_SUMMARY = ("low", "high", "normalised", "order", "values")
"""The keys of a recorded tensor that a varied one has no use for."""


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
    pattern: str = "ordinary"
    """How segments are sized and indices are drawn, as `worker/related/drawing.py` names it."""


_VALUES = (
    _Values(keeps_signs=True),
    _Values(pattern="uneven"),
    _Values(offset=3.0, pattern="equal"),
    _Values(scale=2.0**-10, pattern="mixed"),
    _Values(scale=8.0, of_all=True),
    _Values(offset=-30.0, pattern="mixed"),
    _Values(scale=300.0),
    _Values("ties", pattern="uneven"),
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
    most_elements: int
    """The limit on elements for a call that needs sizes like those that the suite gave it."""
    tokens: int
    """The ordinary length of packed sequences together."""


ON_GPU = Budget(
    2**22, 2**18, ("float64", "float32", *_HALVES), 12, (5, 3, 2), 301, 1024, (2**16, 2**16), 2**24, 150
)
ON_INTERPRETER = Budget(
    2**12, 40, ("float64", "float32", "float16"), 4, (3, 2), 11, 64, (2**12, 8), 2**16, 13
)
"""The budget of varied calls on the interpreter, which is slow and has no true bfloat16."""


@dataclass(frozen=True)
class CallSetting:
    """The options, dtype and sizes of a varied call. Calls with one setting share their binaries."""

    options: int
    """An index into `EntryFunction.options`."""
    dtype: str
    sizes: Sizes
    has_empty_segments: bool = False


def entries(
    calls: Sequence[RecordedCall], budget: Budget, *, has_reference: bool = False
) -> list["EntryFunction"]:
    """Group recorded calls by function. Autograd and public functions come first, and inner calls last."""
    grouped = defaultdict(list)
    for call in calls:
        grouped[title_of(call), len(call.get("within", ()))].append(call)

    def rank(key: tuple[str, int]) -> tuple[object, ...]:
        return key[1], not is_public(grouped[key][0]), not key[0].endswith(".apply"), -len(grouped[key]), key

    of_autograd = [call for call in calls if call["name"].endswith(".apply")]
    differentiable = set(map(title_of, of_autograd))
    # A reference may give a gradient to an argument that the caller means to be constant, and so disagree.
    if not has_reference:
        differentiable.update(title for call in of_autograd for title in call.get("within", ()))
    found = []
    for key in sorted(grouped, key=rank):
        by_form = defaultdict(list)
        for call in grouped[key]:
            names = tuple(map(key_of, call["arguments"]))
            if not related.held_in(call) or elements_of(call) <= budget.most_elements:
                by_form[len(main_tensor(call).get("shape", ())), names, related.kinds_of(call)].append(call)
        for alike in sorted(by_form.values(), key=len, reverse=True):
            if related.kinds_of(alike[0]):
                # Prefer a small example in which few sizes are equal by chance.
                alike.sort(key=lambda call: (sum(map(len, related.ties_of(call))), elements_of(call)))
            # Two axes of a tensor may be equal by chance or by need, so both groupings are tried.
            loose, square = dimensions_of(alike, square=False), dimensions_of(alike, square=True)
            takes_batch = not (related.is_packed(alike[0]) or related.held_in(alike[0]))
            readings = [with_a_batch(alike, loose) if takes_batch else loose, loose, square]
            distinct = [each for at, each in enumerate(readings) if each not in readings[:at]]
            found += [EntryFunction(alike, each, budget, key[0] in differentiable) for each in distinct]
    return found


class EntryFunction:
    """Makes the varied calls of one function, from recorded calls with the same arguments, rank and roles."""

    def __init__(
        self,
        calls: Sequence[RecordedCall],
        dimension_of: Mapping[Slot, int],
        budget: Budget,
        is_differentiable: bool,
    ) -> None:
        self.calls, self._budget = calls, budget
        self.title, self.name = title_of(calls[0]), calls[0]["name"]
        self._dimension_of = dimension_of
        self._count = len(set(self._dimension_of.values()))
        self._main = calls[0]["arguments"].index(main_tensor(calls[0])) if main_tensor(calls[0]) else 0
        axes = range(len(main_tensor(calls[0]).get("shape", ())))
        self._relations = SizeRelations(calls, dimension_of)
        of_main = (dimension_of[slot] for at in axes if (slot := (self._main, at)) in dimension_of)
        kept = self._relations.kept(calls[0])
        self._axes = [at for at in of_main if at not in kept]
        self._is_resizable = not (self._relations or related.kinds_of(calls[0]) or "method" in calls[0])
        self.options = chosen_options(
            calls, dimension_of, budget.options, self._relations.group_sizes, is_differentiable
        )
        recorded = {main_tensor(call).get("dtype", "") for call in calls}
        halves = _HALVES[::-1] if recorded & set(_HALVES) else ()
        self.dtypes = [each for each in ("float32", *halves) if each in budget.dtypes]
        self.dtypes += sorted(recorded.intersection(budget.dtypes) - set(self.dtypes))

    def plain_sizes(self) -> list[Sizes]:
        """Small sizes to try, ragged where possible. The last is the smallest that the suite used."""
        smallest, own = min(self.calls, key=elements_of), self._own_sizes()
        if not self._axes:
            return [own]
        widths = map(self._sizes, (37, 38, 48, 64, own[self._axes[-1]]))
        found = [_with(each, self._for_roles()) for each in (*widths, (64,) * self._count, own)]
        is_possible = elements_of(smallest) <= self._budget.most_elements
        return list(dict.fromkeys([*self._affordable(found), *[own] * is_possible]))

    def like_the_suite(self, *, resized: bool) -> CallSetting | None:
        """The setting of the smallest recorded call, or with `resized` the same at the first plain sizes."""
        smallest, possible = min(self.calls, key=elements_of), self.plain_sizes()
        dtype = main_tensor(smallest).get("dtype", "")
        sizes = possible[0] if resized and possible else self._own_sizes()
        if related.pools_of(smallest) and elements_of(smallest) > self._budget.most_elements // 4:
            # A large cache is slow to draw, and a small one reaches the same lines.
            sizes = _with(sizes, self._for_roles())
        return (
            CallSetting(0, dtype if dtype in self.dtypes else self.dtypes[0], sizes)
            if sizes in possible
            else None
        )

    def other_sizes(self, plain: Sizes, thresholds: Thresholds) -> list[Sizes]:
        """Further sizes: many rows, the widest row, and each dimension on either side of each threshold."""
        if not self._axes:
            return []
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
        # An axis between the batch and the features that the suite made long is likely a sequence.
        if (longest := max(self._axes[:-1], key=self._own_sizes().__getitem__, default=first)) != first:
            found.insert(0, _with(plain, {longest: self._budget.tokens}))
        # Rows of one element are not tried. Normalising one gives a constant, so perturbing the input would
        # not reveal its rounding error.
        found += [_with(plain, {last: 64}), one_row]
        found += [_with(narrow, {first: size + 3}) for size in every]
        found += [*wider_than(every), *(_with(plain, {at: 67}) for at in others)]
        for size in every:
            found += [_with(few_rows, {last: size}), _with(narrow, {first: size})]
        if for_roles := self._for_roles():
            # Longer sequences, and other numbers of them, with all else as it is.
            longest = max(for_roles, key=for_roles.__getitem__)
            lengths = (3 * size + 5 for size in (for_roles[longest], *every[:1]))
            found[:0] = [_with(plain, {longest: size}) for size in lengths]
            counts = ({at: n} for at, size in for_roles.items() for n in (1, 3 * size + 5) if at != longest)
            found[4:4] = [_with(plain, each) for each in counts]
        return [each for each in self._affordable(self._for_caches(plain, found)) if each != plain]

    def beyond(self, plain: Sizes, limit: int) -> list[Sizes]:
        """Sizes with one axis of the main tensor above a limit and the others small, from the last axis.

        The axis is a ninth longer than the limit, so that its last tile is ragged and not nearly empty.
        """
        found = []
        for axis in reversed(self._axes):
            small = (dict.fromkeys(self._axes, size) | {axis: (limit + limit // 9) | 1} for size in (3, 1))
            # An axis of features may have to keep its size.
            kept = {at: plain[at] for at in self._axes[-1:] if at != axis}
            candidates = [_with(plain, each | kept) for each in small]
            found += self._affordable(candidates, self._budget.most_elements)[:1]
        return found

    def probes(self, setting: CallSetting, draw: related.Draw) -> list[VariedCall]:
        """The varied calls of one setting, if its sizes allow any. The first has ordinary values."""
        call, (elements, rows) = self.options[setting.options], self._budget.few_values_above
        sizes = self._relations.fitted(call, setting.sizes)
        shape = [sizes[at] for at in self._axes]
        is_slow = math.prod(shape) > elements or math.prod(shape[:-1]) > rows
        kinds = _VALUES[: 1 if math.prod(shape) > self._budget.elements else 4 if is_slow else None]
        if setting.has_empty_segments:
            kinds = (kinds[0]._replace(pattern="empty"),)
        drafts: Sequence[list[Argument] | None]
        drafts = unrelated = [self.arguments(setting, values) for values in kinds]
        if call.get("roles"):
            # The strided call must have the values of the first.
            patterns = [(each.pattern, 0 if each.strided else at) for at, each in enumerate(kinds)]
            drafts = related.filled_in(call, unrelated, patterns, draw)
            if not setting.has_empty_segments:
                drafts = _with_own_integers(call, unrelated, drafts, [seed for _, seed in patterns])
        if not (drafts and drafts[0]):
            return []
        probes = [self._probe(call, each, values) for each, values in zip(drafts, kinds, strict=True) if each]
        return list({probe["key"]: probe for probe in probes}.values())

    def arguments(self, setting: CallSetting, values: _Values = _VALUES[0]) -> list[Argument]:
        """The arguments of a varied call. Those with a role are yet to be drawn."""
        call, of = self.options[setting.options], self._dimension_of
        sizes, main = self._relations.fitted(call, setting.sizes), main_tensor(call)
        dtypes = {main["dtype"]: setting.dtype} if is_real(main) else {}
        arguments = []
        for at, recorded in enumerate(call["arguments"]):
            argument = recorded.copy()
            if "shape" in recorded:
                argument = self._tensor(at, recorded, sizes, values)
                argument["dtype"] = dtypes.get(recorded["dtype"], recorded["dtype"])
            elif (at, -1) in of:
                argument["value"] = sizes[of[at, -1]]
            elif "items" in recorded:
                slots = [(at, -2 - item) for item in range(len(recorded["items"]))]
                pairs = zip(slots, recorded["items"], strict=True)
                argument["items"] = [sizes[of[slot]] if slot in of else each for slot, each in pairs]
            elif "type" in recorded:
                argument["type"] = dtypes.get(recorded["type"], recorded["type"])
            elif recorded.get("constant") == ["triton.language", main.get("dtype")] and dtypes:
                argument["constant"] = ["triton.language", setting.dtype]
            if argument != recorded or "related" in recorded:
                argument.pop("default", None)
            arguments.append(argument)
        return arguments

    def _probe(self, call: RecordedCall, arguments: list[Argument], values: _Values) -> VariedCall:
        varied = VariedCall(
            module=call["module"], name=call["name"], arguments=arguments, strided=False, key=""
        )
        if values.draw == "ties":
            varied["arguments"] = related.ignoring_a_class(arguments)
        if "folder" in call:
            varied["folder"] = call["folder"]
        if "method" in call:
            varied["method"] = call["method"]
        varied |= {"strided": values.strided, "resizable": self._is_resizable}
        return varied | {"key": hashing.digest(varied)[:16]}

    def _tensor(self, at: int, recorded: Argument, sizes: Sizes, values: _Values) -> Argument:
        shape = self._shape(at, recorded, sizes)
        seen = [argument for position, argument in self._tensors() if position == at]
        low, high = min(each["low"] for each in seen), max(each["high"] for each in seen)
        draw, scale, offset, then = list[Any](["normal"]), 1.0, 0.0, []
        is_peer = len(shape) == len(main_tensor(self.calls[0]).get("shape", ()))
        keeps_signs = values.keeps_signs or not (at == self._main or (is_peer and values.signs_of_all))
        if "related" in recorded:
            draw = ["given", *recorded.get("values", ())]
        elif "float" not in recorded["dtype"]:
            draw = _integer_draw(recorded["dtype"], low, high)
        elif all(each["normalised"] and each["low"] < each["high"] for each in seen):
            then = ["softmax"]
        elif low == high != 0:
            # A weight that the suite leaves at its initial value.
            draw = ["between", *sorted((to_three_digits(low / 2), to_three_digits(2 * low)))]
        elif low < high and (((low >= 0 or high <= 0) and keeps_signs) or not is_real(recorded)):
            draw = [
                "between",
                to_three_digits(low + (high - low) / 16),
                to_three_digits(high - (high - low) / 16),
            ]
        elif is_real(recorded) and (values.of_all or at == self._main):
            draw, scale, offset = [values.draw], values.scale, values.offset
        order, step = list(range(len(shape))), 2 if values.strided and "float" in recorded["dtype"] else 1
        # A tensor that was always a permuted view, such as a column-major weight, may have to be one.
        telling = [each.get("order", []) for each in seen if sum(size > 1 for size in each["shape"]) > 1]
        if is_permuted := bool(telling) and all(len(each) == len(shape) > 1 for each in telling):
            order = recorded.get("order", telling[0])
        strides = strides_in_order(shape, order, step, recorded.get("broadcast", ()))
        kept = {key: value for key, value in recorded.items() if key not in _SUMMARY}
        return cast(Argument, kept) | Argument(
            draw=draw,
            seed=at,
            scale=scale,
            offset=offset,
            then=then,
            shape=shape,
            strides=strides
            if (step > 1 or is_permuted or "broadcast" in recorded) and "related" not in recorded
            else [],
        )

    def _shape(self, at: int, recorded: Argument, sizes: Sizes) -> list[int]:
        return [
            sizes[self._dimension_of[at, axis]] if (at, axis) in self._dimension_of else size
            for axis, size in enumerate(recorded["shape"])
        ]

    def _for_roles(self) -> dict[int, int]:
        """The ordinary size of each dimension that holds sequences, tokens or pages."""
        sizes = related.ordinary_sizes(self.options[0], self._budget.tokens)
        return {self._dimension_of[slot]: n for slot, n in sizes.items() if slot in self._dimension_of}

    def _for_caches(self, plain: Sizes, found: list[Sizes]) -> list[Sizes]:
        """These further sizes, as they suit a convolution's state or a cache that a table refers to."""
        call, of, last = self.options[0], self._dimension_of, self._axes[-1]
        if any(of.get((weight, 0)) != last for (weight, _), _ in filter_widths(call)):
            # A state is shifted, and not replaced, only by a sequence that is shorter.
            found = [_with(plain, {last: 2}), *found]
        if pools := [of[slot] for slot in related.pools_of(call) if slot in of]:
            # A head is one tile, so a very wide one is slow to compile and takes no other path.
            found = [each for each in found if each[last] <= max(2 * self._own_sizes()[last], _WIDE_HEAD)]
        # A cache's length changes nothing where a table shares its entries, or slots choose states in it.
        idle = pools * related.shares_entries(call)
        if "slots" in dict(related.kinds_of(call)).values():
            idle += [of[state, 0] for _, (state, _) in filter_widths(call) if (state, 0) in of]
        return [_with(each, {at: plain[at] for at in idle}) for each in found]

    def _own_sizes(self) -> Sizes:
        of = self._dimension_of
        recorded = {of[slot]: n for slot, n in slots_of(min(self.calls, key=elements_of)) if slot in of}
        return tuple(recorded.get(at, 19) for at in range(self._count))

    def _tensors(self) -> Iterator[tuple[int, Argument]]:
        return (
            (at, each) for call in self.calls for at, each in enumerate(call["arguments"]) if "shape" in each
        )

    def _sizes(self, last: int) -> Sizes:
        sizes = [19 if last % 2 else 32] * self._count
        for at, size in zip(self._axes[:-1], itertools.cycle(self._budget.leading)):
            sizes[at] = size
        return _with(tuple(sizes), {self._axes[-1]: last})

    def _affordable(self, candidates: Sequence[Sizes], elements: int | None = None) -> list[Sizes]:
        elements, rows = elements or self._budget.elements, self._budget.rows
        if self._relations or related.kinds_of(self.calls[0]):
            # Related sizes may have no values much smaller than the suite's.
            smallest = min(self.calls, key=elements_of)
            elements = max(elements, min(2 * elements_of(smallest), self._budget.most_elements))
            rows = max(rows, *(2 * math.prod(each.get("shape", ())[:-1]) for each in smallest["arguments"]))

        def fits(sizes: Sizes) -> bool:
            call = self.options[0]
            fitted = self._relations.fitted(call, sizes)
            shapes = [
                self._shape(at, each, fitted)
                for option in self.options
                for at, each in enumerate(option["arguments"])
                if "shape" in each and "related" not in each
            ]
            return all(math.prod(shape) <= elements and math.prod(shape[:-1]) <= rows for shape in shapes)

        return list(filter(fits, dict.fromkeys(candidates)))


def _with_own_integers(
    call: RecordedCall,
    unrelated: Sequence[list[Argument]],
    drawn: Sequence[list[Argument] | None],
    seeds: Sequence[int],
) -> list[list[Argument] | None]:
    """At a test's sizes, give its integers to the calls with the first seed, and to those that got none.

    Drawn integers may miss a line that the test reaches.
    """
    return [
        (None if seed and new else related.as_given(call, draft)) or new
        for draft, new, seed in itertools.zip_longest(unrelated, drawn, seeds)
    ]


def elements_of(call: RecordedCall) -> int:
    """The size of a call's largest tensor."""
    return max(math.prod(each.get("shape", ())) for each in call["arguments"])


def _integer_draw(dtype: str, low: float, high: float) -> list[Any]:
    """The draw for integers that the suite gave this range. Wide signed int32s count as packed bits."""
    if max(-low, high) < _EXACT_IN_FP32:
        return ["integers", low, high + 1]
    return ["bits"] if dtype == "int32" and low < 0 else ["wide integers", low, min(high + 1, _LARGEST_INT64)]


def _with(sizes: Sizes, changes: Mapping[int, int]) -> Sizes:
    return tuple(changes.get(at, size) for at, size in enumerate(sizes))


def strides_in_order(
    shape: Sequence[int], order: Sequence[int], step: int, broadcast: Sequence[int]
) -> list[int]:
    """The strides that lay out these axes from the outermost, with elements `step` apart."""
    strides = [0] * len(shape)
    for axis in (axis for axis in reversed(order) if axis not in broadcast):
        strides[axis], step = step, step * shape[axis]
    return strides


def to_three_digits(number: float) -> float:
    return float(f"{number:.3g}")
