"""What the roles of a recorded call's integer tensors mean for its varied calls.

A worker recognises the roles and draws the integers. Here they are the JSON of `worker/related/roles.py`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelmut.workflows.pytest_audit.dimensions import Slot
from kernelmut.workflows.pytest_audit.messages import (
    HELD,
    Argument,
    DrawRelated,
    RecordedCall,
    RelatedAnswer,
    key_of,
)

Draw = Callable[[DrawRelated], RelatedAnswer]
_PACKED = ("offsets", "counts")
_SEGMENTS, _SEQUENCES, _PAGES, _WIDEST_TABLE = 5, 3, 19, 64


def kinds_of(call: RecordedCall) -> tuple[tuple[str, str], ...]:
    """The name and the role of each argument that has a role, or is held fixed."""
    return tuple((key_of(each), each["related"]) for each in call["arguments"] if "related" in each)


def held_in(call: RecordedCall) -> list[Argument]:
    """The integer tensors of unknown role."""
    return [each for each in call["arguments"] if each.get("related") == HELD]


def is_packed(call: RecordedCall) -> bool:
    """Whether the call has segments that lie end to end."""
    return any(kind in _PACKED for _, kind in kinds_of(call))


def ties_of(call: RecordedCall) -> Iterator[list[Slot]]:
    """The groups of sizes that a role needs to be equal."""
    for role in _roles(call):
        for extents in (*role["follows"], role["over"] if role["kind"] in _PACKED else ()):
            if len(slots := _slots(call, extents)) > 1:
                yield slots


def ordinary_sizes(call: RecordedCall, tokens: int) -> dict[Slot, int]:
    """Sizes that leave the roles room for several uneven sequences, with `tokens` in all if packed."""
    sizes: dict[Slot, int] = {}
    for role in _roles(call):
        if role["kind"] in (*_PACKED, "page table", "slots", "lengths"):
            sizes |= dict.fromkeys(_slots(call, role["follows"][0]), _SEQUENCES)
        if role["kind"] in (*_PACKED, "page table", "slots"):
            sizes |= dict.fromkeys(_slots(call, role["over"]), tokens if role["kind"] in _PACKED else _PAGES)
    return sizes


def filled_in(
    call: RecordedCall, drafts: Sequence[list[Argument]], patterns: Sequence[tuple[str, int]], draw: Draw
) -> list[list[Argument] | None]:
    """Draw the related arguments of varied calls that share their sizes, each by its pattern and seed.

    A call is None if its sizes allow no valid integers.
    """
    arguments = [_with_free_axes(call, each, drafts[0]) for each in drafts[0]]
    drawn = draw(DrawRelated(call["roles"], arguments, list(patterns))).get("drawn", ())
    return [
        (new and [each | new.get(key_of(each), {}) for each in draft]) or None
        for draft, new in zip(drafts, drawn, strict=False)
    ]


def ignoring_a_class(arguments: list[Argument]) -> list[Argument]:
    """A varied call whose `ignore_index`, if it has one, names one of its labels. None may be negative."""
    draws = [each["draw"] for each in arguments if each.get("related") == "labels"]
    if len(draws) != 1 or draws[0][0] != "given" or min(draws[0][1:]) < 0 or len(set(draws[0][1:])) < 2:
        return arguments
    ignored = Argument(value=draws[0][1], default=False)
    return [e | ignored if "ignore" in e["name"] and type(e.get("value")) is int else e for e in arguments]


def _with_free_axes(call: RecordedCall, argument: Argument, others: Sequence[Argument]) -> Argument:
    """An argument with a new number of segments or of pages, if no other size depends on that."""
    role, shape = call["roles"].get(key_of(argument), {}), argument.get("shape", [])
    if role.get("kind") in _PACKED and not role["follows"][0]:
        return argument | Argument(shape=[_SEGMENTS + (role["kind"] == "offsets")])
    if role.get("kind") == "page table" and all(each.get("value") != shape[1] for each in call["arguments"]):

        def least(extents: Sequence[Any], otherwise: int) -> int:
            slots = _slots(call, extents)
            return min((others[at]["shape"][axis] for at, axis in slots if axis >= 0), default=otherwise)

        width = least(role["over"], 1) // least(role["follows"][0], _SEGMENTS)
        rows = shape[0] if role["follows"][0] else _SEGMENTS
        return argument | {"shape": [rows, max(1, min(width, _WIDEST_TABLE))]}
    return argument


def _roles(call: RecordedCall) -> Iterator[dict[str, Any]]:
    return (role for role in call.get("roles", {}).values() if "kind" in role)


def _slots(call: RecordedCall, extents: Sequence[Any]) -> list[Slot]:
    """The place of each extent's first factor, unless that is itself drawn by a role."""
    places = {key_of(each): at for at, each in enumerate(call["arguments"]) if "related" not in each}
    firsts = (factors[0] for factors, _ in extents)
    return [(places[key], -1 if axis is None else axis) for key, axis in firsts if key in places]
