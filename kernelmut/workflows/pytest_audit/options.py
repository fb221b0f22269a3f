"""Choose the options, such as flags and factors, that a function's varied calls use."""

import copy
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence

from kernelmut.workflows.pytest_audit.dimensions import Slot, filter_widths, is_real, slots_of
from kernelmut.workflows.pytest_audit.messages import DERIVED, Argument, RecordedCall
from kernelmut.workflows.pytest_audit.related import held_in


def chosen_options(
    calls: Sequence[RecordedCall],
    dimension_of: Mapping[Slot, int],
    most: int,
    group_sizes: Sequence[int],
    is_differentiable: bool,
) -> list[RecordedCall]:
    """Calls whose options to try: recorded ones that cover most pairs of options, and variations of them.

    The call with the most options switched on comes first. Among calls with equal options, the earliest is
    taken. `group_sizes` are the positions of options that divide a size into groups. A function
    `is_differentiable` if it is an autograd function or calls one.
    """

    def traits(call: RecordedCall) -> tuple[str, ...]:
        return tuple(
            ""
            if {(at, -1), (at, -2)} & dimension_of.keys() or each.get("related") == DERIVED
            else _trait(each)
            for at, each in enumerate(call["arguments"])
        )

    def pairs(call: RecordedCall) -> set[object]:
        return set(itertools.combinations(enumerate((*traits(call), "")), 2))

    def richness(call: RecordedCall) -> int:
        return sum(trait not in ("null", "false", "0.0", "1.0", "0", "tensor") for trait in traits(call))

    distinct = {traits(call): call for call in reversed(calls)}
    waiting = sorted(distinct.values(), key=lambda call: (-richness(call), traits(call)))
    chosen: list[RecordedCall] = []
    covered: set[object] = set()
    while waiting and len(chosen) < most:
        best = max(waiting, key=lambda call: len(pairs(call) - covered))
        if not pairs(best) - covered:
            break
        chosen.append(best)
        covered |= pairs(best)
    # A tiny factor hides faults in its term, and so does one that is always 0 or 1. Other values are tried.
    fixed = [len(set(column)) == 1 for column in zip(*map(traits, calls), strict=True)]
    options = [with_values(call, dict(enumerate(map(_magnified, call["arguments"])))) for call in chosen]
    unusual = {}
    for at, argument in enumerate(chosen[0]["arguments"]):
        value = argument.get("value")
        if fixed[at] and type(value) is float and value in (0, 1):
            unusual[at] = 0.75 if value else 0.25
        elif fixed[at] and type(value) is bool:
            options.append(with_values(options[0], {at: not value}))
    options[1:1] = [with_values(options[0], unusual), chosen[0]]
    # A kernel's tile may have to lie within one group, so a group grows and never shrinks.
    for at in group_sizes:
        if type(value := options[0]["arguments"][at].get("value")) is int and not held_in(options[0]):
            options.insert(1, with_values(options[0], {at: 2 * value}))
    options[1:1] = _with_other_filters(options[0], calls, dimension_of)
    if is_differentiable and not any(
        each.get("requires_grad") for call in calls for each in call["arguments"]
    ):
        options.insert(1, _differentiated(options[0]))
    return list({json.dumps(each): each for each in options}.values())


def _with_other_filters(
    call: RecordedCall, calls: Sequence[RecordedCall], dimension_of: Mapping[Slot, int]
) -> Iterator[RecordedCall]:
    """The call with each other width of its filter, up to the suite's widest. A wider one may be illegal."""
    for weight, state in itertools.islice(filter_widths(call), 1):
        own, widest = dict(slots_of(call))[weight], max(dict(slots_of(e)).get(weight, 0) for e in calls)
        if state not in dimension_of:
            return
        for width in (each for each in range(widest, 1, -1) if each != own):
            sizes = {dimension_of[weight]: width, dimension_of[state]: width - 1}
            changed = copy.deepcopy(call)
            for (at, axis), _ in slots_of(call):
                if (size := sizes.get(dimension_of.get((at, axis), -1))) and axis >= 0:
                    changed["arguments"][at]["shape"][axis] = size
                elif size and axis == -1:
                    changed["arguments"][at] |= {"value": size, "default": False}
            yield changed


def _trait(argument: Argument) -> str:
    if "shape" in argument:
        if "values" in argument:
            return json.dumps(argument["values"])
        kind = "differentiated" if argument["requires_grad"] else "tensor"
        return f"expanded {kind}" if "broadcast" in argument else kind
    value = argument.get("value", argument.get("items", argument.get("constant")))
    return "float" if type(value) is float and value not in (0, 1) else json.dumps(value)


def _magnified(argument: Argument) -> object:
    value = argument.get("value")
    return 0.1 if type(value) is float and 0 < value < 0.01 else None


def _differentiated(call: RecordedCall) -> RecordedCall:
    """A call with `requires_grad` on its float tensors.

    This lets the search run a backward pass that the suite never runs.
    """
    arguments = [each | {"requires_grad": True} if is_real(each) else each for each in call["arguments"]]
    return {**call, "arguments": arguments}


def with_argument(call: RecordedCall, at: int, argument: Argument) -> RecordedCall:
    return {**call, "arguments": [*call["arguments"][:at], argument, *call["arguments"][at + 1 :]]}


def with_values(call: RecordedCall, values: Mapping[int, object]) -> RecordedCall:
    """The call with these values for the arguments at these positions. None leaves an argument as it is."""
    arguments = [
        each if values.get(at) is None else each | {"value": values[at], "default": False}
        for at, each in enumerate(call["arguments"])
    ]
    return {**call, "arguments": arguments}
