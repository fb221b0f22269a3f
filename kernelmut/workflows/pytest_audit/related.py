"""What the roles of a recorded call's integer tensors mean for its varied calls.

A worker recognises the roles and draws the integers. Here they are the JSON of `worker/related/roles.py`.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from kernelmut.workflows.pytest_audit.dimensions import Slot, slots_of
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
TABLES = {"page table": 64, "token table": 2048}
"""The greatest width of each kind of table."""
GIVEN = "given"
"""The key in a role's JSON for the sizes of the test's call, and the values that it gave the tensor."""
_SEGMENTS, _SEQUENCES, _PAGES = 5, 3, 19
_DISTINCT = 3
"""The place of `distinct` in the JSON of a `Relation`."""
_SETTINGS = re.compile(r"(page|block)_?size$|splits$", re.IGNORECASE)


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
        if role["kind"] in (*_PACKED, "page table", "slots", "lengths", "requests"):
            sizes |= dict.fromkeys(_slots(call, role["follows"][0]), _SEQUENCES)
        if role["kind"] in (*_PACKED, "page table", "slots"):
            sizes |= dict.fromkeys(_slots(call, role["over"]), tokens if role["kind"] in _PACKED else _PAGES)
        if role["kind"] == "token table":
            sizes = dict.fromkeys(_slots(call, role["over"]), _SEQUENCES * tokens) | sizes
    return sizes


def pools_of(call: RecordedCall) -> list[Slot]:
    """The axes that count the pages or tokens of a cache which a table refers to."""
    return [slot for role in _roles(call) if role["kind"] in TABLES for slot in _slots(call, role["over"])]


def shares_entries(call: RecordedCall) -> bool:
    """Whether a table may name an entry of its cache twice. Its sequences then fit a cache of any size."""
    return any(role["kind"] in TABLES and not role["relation"][_DISTINCT] for role in _roles(call))


def cache_settings(call: RecordedCall) -> Iterator[Slot]:
    """The sizes that say how a cache is read: a page size with its axes, splits, or the longest sequence."""
    arguments, pools = call["arguments"], pools_of(call)
    for table in (each for each in arguments if each.get("related") == "token table"):
        yield from _as_wide_as(table, call)
    for at, each in enumerate(arguments if pools else ()):
        if type(each.get("value")) is int and _SETTINGS.search(each["name"]):
            yield at, -1
            inner = ((cache, axis + 1) for cache, axis in pools if "size" in each["name"].lower())
            yield from (
                (cache, axis) for cache, axis in inner if arguments[cache]["shape"][axis] == each["value"]
            )


def sizes_of(arguments: Sequence[Argument]) -> list[Any]:
    """The shapes and whole numbers among these arguments, on which valid integers may depend."""
    return [
        each.get("shape", each["value"] if type(each.get("value")) is int else None) for each in arguments
    ]


def as_given(call: RecordedCall, draft: list[Argument]) -> list[Argument] | None:
    """A varied call with the test's own integers. None unless it has the test's sizes too."""
    found, sizes = [], sizes_of(draft)
    for each in draft:
        if "shape" in each and key_of(each) in call["roles"]:
            own_sizes, values = call["roles"][key_of(each)].get(GIVEN, (None, ()))
            if own_sizes != sizes:
                return None
            each = each | Argument(draw=["given", *values])
        found.append(each)
    return found


def filled_in(
    call: RecordedCall, drafts: Sequence[list[Argument]], patterns: Sequence[tuple[str, int]], draw: Draw
) -> list[list[Argument] | None]:
    """Draw the related arguments of varied calls that share their sizes, each by its pattern and seed.

    A call is None if its sizes allow no valid integers. There are none if a role refers to nothing.
    """
    arguments = [_with_free_axes(call, each, drafts[0]) for each in drafts[0]]
    roles = _roles_by_key(call)
    if any(call["roles"][key].get("over") and not role["over"] for key, role in roles.items()):
        return []
    drawn = draw(DrawRelated(roles, arguments, list(patterns))).get("drawn", ())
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
    role, shape = _roles_by_key(call).get(key_of(argument), {}), argument.get("shape", [])
    if role.get("kind") in _PACKED and not role["follows"][0]:
        return argument | Argument(shape=[_SEGMENTS + (role["kind"] == "offsets")])
    if role.get("kind") in TABLES and not _as_wide_as(argument, call):

        def least(extents: Sequence[Any], otherwise: int) -> int:
            slots = _slots(call, extents)
            return min((others[at]["shape"][axis] for at, axis in slots if axis >= 0), default=otherwise)

        width = least(role["over"], 1) // least(role["follows"][0], _SEGMENTS)
        rows = shape[0] if role["follows"][0] else _SEGMENTS
        if not role["relation"][_DISTINCT]:
            # Rows that may share entries keep their length in a small cache.
            width = max(width, shape[1])
        return argument | {"shape": [rows, max(1, min(width, TABLES[role["kind"]])), *shape[2:]]}
    return argument


def _as_wide_as(table: Argument, call: RecordedCall) -> list[Slot]:
    """The sizes that may repeat a table's width. A few pages equal an axis only by chance."""
    equal = (
        slot for slot, size in slots_of(call) if size == table["shape"][1] and slot not in pools_of(call)
    )
    return [slot for slot in equal if slot[1] == -1 or table["related"] == "token table"]


def _roles(call: RecordedCall) -> Iterator[dict[str, Any]]:
    return (role for role in _roles_by_key(call).values() if "kind" in role)


def _roles_by_key(call: RecordedCall) -> dict[str, dict[str, Any]]:
    """A call's roles, without the sizes of the optional arguments that have since become None."""
    absent = {key_of(each) for each in call["arguments"] if each.get("value", ...) is None}

    def present(extents: Sequence[Any]) -> list[Any]:
        return [each for each in extents if absent.isdisjoint(key for key, _ in each[0])]

    return {
        key: role | {"over": present(role["over"]), "follows": list(map(present, role["follows"]))}
        if "kind" in role
        else role
        for key, role in call.get("roles", {}).items()
    }


def _slots(call: RecordedCall, extents: Sequence[Any]) -> list[Slot]:
    """The place of each extent's first factor, unless that is itself drawn by a role."""
    places = {key_of(each): at for at, each in enumerate(call["arguments"]) if "related" not in each}
    firsts = (factors[0] for factors, _ in extents)
    return [(places[key], -1 if axis is None else axis) for key, axis in firsts if key in places]
