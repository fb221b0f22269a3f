"""Put the members of a call's containers, which are varied as arguments of their own, together again."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kernelmut.workflows.pytest_audit.messages import Argument, ReferenceImport, Step

Build = Callable[[ReferenceImport, dict[str, Any]], Any]
"""Makes a dataclass, a named tuple or a namespace from its class and its fields."""
Place = int | str | tuple[int | str, ...]
"""An argument's position or keyword. For a member of a container, the keys that lead to it follow."""


class Passed(NamedTuple):
    """One value as a function gets it, and how it is passed."""

    name: str
    how: Argument
    value: Any


def assembled(
    arguments: Sequence[Argument], values: Sequence[Any], build: Build, role: str | None = None
) -> list[Passed]:
    """The values of the arguments that have this role, with each container in place of its members."""
    own = [pair for pair in zip(arguments, values, strict=True) if pair[0].get("role") == role]
    found = []
    for name, group in itertools.groupby(own, key=lambda pair: _parameter_of(pair[0])):
        members = list(group)
        value = _container([(each.get("path", []), x) for each, x in members], build)
        found.append(Passed(name, members[0][0], value))
    return found


def split(passed: Sequence[Passed]) -> tuple[list[Any], dict[str, Any]]:
    """These values as positional and keyword arguments."""
    args = [each.value for each in passed if not each.how["keyword"]]
    return args, {each.name: each.value for each in passed if each.how["keyword"]}


def by_name(passed: Sequence[Passed]) -> Mapping[str, Any]:
    return {each.name: each.value for each in passed}


def place_of(arguments: Sequence[Argument], at: int) -> Place:
    """Where the function finds one of these arguments."""
    argument, name = arguments[at], _parameter_of(arguments[at])
    names = list(dict.fromkeys(_parameter_of(each) for each in arguments if "role" not in each))
    top = name if argument["keyword"] else names.index(name)
    return (top, *(step["key"] for step in argument["path"])) if "path" in argument else top


def _parameter_of(argument: Argument) -> str:
    return argument.get("parameter", argument["name"])


def _container(members: Sequence[tuple[list[Step], Any]], build: Build) -> Any:
    path, value = members[0]
    if not path:
        return value
    items: dict[Any, Any] = {
        key: _container([(steps[1:], x) for steps, x in group], build)
        for key, group in itertools.groupby(members, key=lambda member: member[0][0]["key"])
    }
    match path[0]["kind"]:
        case "list":
            return list(items.values())
        case "tuple":
            return tuple(items.values())
        case "dict":
            return items
    return build(path[0]["record"], items)
