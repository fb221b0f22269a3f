"""Group the sizes in one function's recorded calls into dimensions: sizes that must change together."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from kernelmut.workflows.pytest_audit.messages import Argument, RecordedCall

Slot = tuple[int, int]
"""A place in a call that holds a size: an argument's position, and an axis.

The axis is -1 for an integer argument, and -2, -3 and so on for the items of a shape.
"""
_REALS = ("float64", "float32", "float16", "bfloat16")
_WIDEST_FILTER = 8


def is_real(argument: Argument) -> bool:
    """Whether an argument is a tensor of floats that are wider than a byte."""
    return argument.get("dtype") in _REALS


def is_code(argument: Argument) -> bool:
    """Whether an argument is a tensor of 8-bit floats, or of integers that refer to nothing."""
    return "shape" in argument and not (
        is_real(argument) or "related" in argument or argument["dtype"] == "bool"
    )


def is_state(name: str) -> bool:
    """Whether a name suggests a recurrent state, which has a batch axis and no time axis."""
    return "state" in name or name == "h0"


def main_tensor(call: RecordedCall) -> Argument:
    """A call's first tensor of the highest rank, preferring floats. It is no workspace."""
    workspaces = [call["arguments"][at] for (at, _), _ in workspace_widths(call)]
    tensors = [e for e in call["arguments"] if "shape" in e and "related" not in e and e not in workspaces]
    tensors = [each for each in tensors if "role" not in each] or tensors
    return max(tensors, key=lambda each: ("float" in each["dtype"], len(each["shape"])), default=Argument())


def workspace_widths(call: RecordedCall) -> Iterator[tuple[Slot, Slot]]:
    """The last axes of a workspace and its result, where each partial row has one further element.

    Split attention has partial results of (batch, heads, splits, width + 1) for (batch, heads, width).
    """
    for (at, parts), (of_result, result) in itertools.permutations(_real_shapes(call), 2):
        if len(result) > 1 and [*parts[:-2], parts[-1] - 1] == result:
            yield (at, len(parts) - 1), (of_result, len(result) - 1)


def filter_widths(call: RecordedCall) -> Iterator[tuple[Slot, Slot]]:
    """The last axes of a convolution's short filter and of its state, which holds the earlier inputs."""
    for (at, weight), (of_state, state) in itertools.permutations(_real_shapes(call), 2):
        is_named = "weight" in call["arguments"][at]["name"] and is_state(call["arguments"][of_state]["name"])
        is_short = len(weight) > 1 and 1 < weight[-1] <= _WIDEST_FILTER
        if is_named and is_short and state[1:] == [weight[0], weight[-1] - 1]:
            yield (at, len(weight) - 1), (of_state, 2)


def _real_shapes(call: RecordedCall) -> list[tuple[int, list[int]]]:
    return [(at, e["shape"]) for at, e in enumerate(call["arguments"]) if is_real(e) and e.get("shape")]


def slots_of(call: RecordedCall) -> Iterator[tuple[Slot, int]]:
    """Each size in a call, with its place: an axis of a tensor that has no role, or a whole number."""
    for at, argument in enumerate(call["arguments"]):
        if "related" in argument:
            continue
        for item, size in enumerate(argument.get("items", ()) if "shape" in argument["name"] else ()):
            if type(size) is int:
                yield (at, -2 - item), size
        if type(argument.get("value")) is int:
            yield (at, -1), argument["value"]
        for axis, size in enumerate(argument.get("shape", ())):
            yield (at, axis), size


def dimensions_of(calls: Sequence[RecordedCall], *, square: bool) -> dict[Slot, int]:
    """Group the sizes that were equal in every call into dimensions. A size that was always 1 is left out.

    Unless `square`, no tensor has a dimension twice, and axes pair up from the last, as in broadcasting.
    """
    seen: dict[Slot, dict[int, int]] = defaultdict(dict)
    for number, call in enumerate(calls):
        for slot, size in slots_of(call):
            seen[slot][number] = size
    dimension_of: dict[Slot, int] = {}
    founders: list[dict[int, int]] = []
    for slot in sorted(seen, key=lambda slot: (slot[1] < 0, -len(seen[slot]), slot[0], -slot[1])):
        sizes = seen[slot]
        if max(sizes.values()) > 1:
            taken = set() if square else {at for other, at in dimension_of.items() if other[0] == slot[0]}
            agreeing = (
                at for at, each in enumerate(founders) if at not in taken and sizes.items() <= each.items()
            )
            if (dimension := next(agreeing, None)) is not None:
                dimension_of[slot] = dimension
            elif slot[1] >= 0:
                dimension_of[slot] = len(founders)
                founders.append(sizes)
    return dimension_of


def with_a_batch(calls: Sequence[RecordedCall], dimension_of: Mapping[Slot, int]) -> dict[Slot, int]:
    """Add a batch dimension if the tensors' first axis was 1 in every call.

    A suite that only uses one row cannot detect a wrong row index, so the varied calls need more.
    """
    arguments, main = calls[0]["arguments"], main_tensor(calls[0])
    rank = len(main.get("shape", ()))
    if rank < 2 or (arguments.index(main), 0) in dimension_of:
        return dict(dimension_of)

    def is_a_batched_state(argument: Argument) -> bool:
        return is_state(argument["name"]) and argument["shape"][0] == 1

    batched = [
        (at, 0)
        for at, each in enumerate(arguments)
        if each.get("shape")
        and not {"related", "role"} & each.keys()
        and (len(each["shape"]) == rank or "float" not in each["dtype"] or is_a_batched_state(each))
    ]
    return dict.fromkeys(batched, len(set(dimension_of.values()))) | dict(dimension_of)
