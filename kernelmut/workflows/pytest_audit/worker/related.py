"""Give the integer tensors of a recorded call their roles, and draw those anew for a varied call."""

from collections.abc import Mapping
from typing import Any

import torch

from kernelmut.worker.related.drawing import Relation
from kernelmut.worker.related.plain_integers import holds_data
from kernelmut.worker.related.recognition import may_point, recognise
from kernelmut.worker.related.redrawing import NoValidValues, redrawn
from kernelmut.worker.related.roles import Derived, Extent, Role, Roles
from kernelmut.workflows.pytest_audit.messages import (
    DERIVED,
    HELD,
    Argument,
    DrawRelated,
    RecordedCall,
    RelatedAnswer,
    key_of,
)
from kernelmut.workflows.pytest_audit.related import GIVEN, TABLES, sizes_of
from kernelmut.workflows.pytest_audit.worker.arguments import Unrecordable

_MOST_VALUES = 4096
"""The most values to spell out for one tensor, since a generated test lists them all."""
_MOST_INDEPENDENT = 256
"""The most values to spell out for a tensor that a generated test can draw itself."""
_LEAST_ADDRESS = 2**32


class IntegerTensors:
    """The integer tensors of one call. Create this as the call starts, since it may write to them."""

    def __init__(self, call: RecordedCall, values: Mapping[str, Any]) -> None:
        self._call, self._arguments = call, {key_of(each): each for each in call["arguments"]}
        self._values = {key: x for key, x in values.items() if torch.is_tensor(x) or type(x) is int}
        self._integers = {key: x.to("cpu", copy=True) for key, x in values.items() if may_point(x)}
        if any(x.dtype == torch.int64 and x.min() >= _LEAST_ADDRESS for x in self._integers.values()):
            raise Unrecordable  # These may be addresses, which would be stale in another call.
        self._sums = self._checksums()

    def add_roles(self) -> None:
        """Complete the record once the call has returned, since a role depends on whether the call writes."""
        if not self._integers:
            return
        constant = [key for key, argument in self._arguments.items() if "role" in argument]
        free = [key for key, x in self._integers.items() if holds_data(key, x, self._values)]
        sums, values = self._checksums(), self._values | self._integers
        intact = [key for key in sums if sums[key] == self._sums[key]]
        roles = recognise(values, constant=constant, free=free, writes=sums != self._sums, intact=intact)
        if self._integers.keys() - roles.keys() - set(free):
            self._hold(self._integers.keys() - set(free))
            return
        self._call["roles"] = {key: role._asdict() for key, role in roles.items()}
        for key, role in roles.items():
            self._arguments[key]["related"] = role.kind if isinstance(role, Role) else DERIVED
        for key in roles.keys() & self._integers.keys():
            if (x := self._integers[key]).numel() <= _MOST_VALUES:
                self._call["roles"][key][GIVEN] = sizes_of(self._call["arguments"]), x.flatten().tolist()

    def _hold(self, keys: set[str]) -> None:
        for key in keys:
            if (x := self._integers[key]).numel() > _MOST_VALUES:
                raise Unrecordable
            self._arguments[key] |= {"related": HELD, "values": x.flatten().tolist()}

    def _checksums(self) -> dict[str, str]:
        """A sum of each tensor. A kernel's writes do not show in a tensor's version."""
        tensors = {
            key: x.detach() for key, x in self._values.items() if self._integers and torch.is_tensor(x)
        }
        tensors = {key: x.view(torch.uint8) if x.itemsize == 1 else x for key, x in tensors.items()}
        return {
            key: repr((x.nansum(dtype=torch.float32) if x.is_floating_point() else x.sum()).item())
            for key, x in tensors.items()
        }


def draw_related(request: DrawRelated) -> RelatedAnswer:
    """The related arguments for each of a request's patterns, or None where these sizes allow none."""
    roles = {key: _role(fields) for key, fields in request.roles.items()}
    values = {
        key_of(each): _placeholder(each) if "shape" in each else each["value"]
        for each in request.arguments
        if "shape" in each or type(each.get("value")) is int
    }
    drawn: list[dict[str, Argument] | None] = []
    for pattern, seed in request.patterns:
        try:
            new = redrawn(roles, values, pattern, seed, adds_empty=pattern == "empty")
            drawn.append({key: _spelt_out(x, roles, key) for key, x in new.items()})
        except (NoValidValues, Unrecordable):
            drawn.append(None)
    return {"outcome": "described", "drawn": drawn}


def _placeholder(argument: Argument) -> torch.Tensor:
    one = torch.zeros((), dtype=getattr(torch, argument["dtype"]), device="cpu")
    return one.expand(argument["shape"])


def _spelt_out(x: torch.Tensor | int, roles: Roles, key: str) -> Argument:
    if isinstance(x, int):
        return {"value": x}
    if x.numel() > _MOST_INDEPENDENT and _are_independent(roles, key):
        return {"shape": list(x.shape), "draw": ["integers", 0, int(x.max()) + 1]}
    if x.numel() > _MOST_VALUES:
        raise Unrecordable
    return {"shape": list(x.shape), "draw": ["given", *x.flatten().tolist()]}


def _are_independent(roles: Roles, key: str) -> bool:
    """Whether any values below a tensor's bound are valid, whatever the other tensors hold."""
    role = roles[key]
    if not isinstance(role, Role) or role.relation.is_sorted or Derived(key, "same") in roles.values():
        return False
    return len(roles) == 1 if role.kind == "labels" else role.kind in TABLES and not role.relation.distinct


def _role(fields: dict[str, Any]) -> Role | Derived:
    """A role from its JSON, in which tuples have become lists."""

    def extents(some: list[Any]) -> tuple[Extent, ...]:
        return tuple(Extent(tuple(map(tuple, factors)), step) for factors, step in some)

    fields = {name: value for name, value in fields.items() if name != GIVEN}
    if "source" in fields:
        return Derived(**fields)
    role = Role(**fields)
    follows = tuple(map(extents, fields["follows"]))
    return role._replace(
        relation=Relation(*fields["relation"]), over=extents(fields["over"]), follows=follows
    )
