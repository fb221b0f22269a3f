"""Draw a call's related integers anew, to suit the sizes of its other arguments."""

from collections.abc import Iterable

import torch

from kernelmut.worker.related.drawing import draw_related
from kernelmut.worker.related.roles import (
    DERIVATIONS,
    PACKED,
    Arguments,
    Derived,
    Extent,
    Role,
    Roles,
    segments_of,
)


class NoValidValues(ValueError):
    """No integers satisfy a role at these sizes."""


def may_have_empty_segments(roles: Roles) -> bool:
    """Whether `redrawn` can add an empty segment that the example lacks.

    Only the first offsets or counts get one. Keys that are empty beside queries that are not, a length of
    0 or a request to a cache with no token usually leave the operator undefined.
    """
    return any(
        isinstance(role, Role) and _takes_empty(role, roles) and role.relation.least
        for role in roles.values()
    )


def _takes_empty(role: Role, roles: Roles) -> bool:
    has_cache = any(each[0] in ("page table", "page list", "token table") for each in roles.values())
    return role.kind in PACKED and role.beside is None and role.most != 1 and not has_cache


def redrawn(
    roles: Roles, arguments: Arguments, pattern: str, seed: int, *, adds_empty: bool = False
) -> dict[str, torch.Tensor | int]:
    """New values for each argument that has a role, in its dtype and on its device.

    `arguments` has the example's values for those, and the new shapes for all others. Raises `NoValidValues`
    if the shapes contradict each other.
    """
    generator, current = torch.Generator().manual_seed(seed), dict(arguments)
    for name, role in roles.items():
        old = arguments[name]
        if isinstance(role, Derived):
            new = _derived(role, roles, current)
        else:
            assert isinstance(old, torch.Tensor)
            if adds_empty and _takes_empty(role, roles):
                role = role._replace(relation=role.relation._replace(least=0))
            new = _drawn(name, role, roles, current, pattern, generator)
        if isinstance(old, torch.Tensor) and new.numel() and new.max() > torch.iinfo(old.dtype).max:
            raise NoValidValues(f"{name} would overflow {old.dtype}")
        current[name] = new.to(old.dtype) if isinstance(old, torch.Tensor) else int(new)
    return {
        name: x.to(old.device) if isinstance(x, torch.Tensor) and isinstance(old, torch.Tensor) else x
        for name, x, old in ((name, current[name], arguments[name]) for name in roles)
    }


def _tensor(arguments: Arguments, name: str) -> torch.Tensor:
    x = arguments[name]
    assert isinstance(x, torch.Tensor)
    return x


def _segments(name: str, roles: Roles, arguments: Arguments) -> torch.Tensor:
    role = roles[name]
    assert isinstance(role, Role)
    return segments_of(_tensor(arguments, name), role.kind, role.over[0].at(arguments))


def _derived(role: Derived, roles: Roles, arguments: Arguments) -> torch.Tensor:
    if role.how == "same":
        return _tensor(arguments, role.source).clone()
    source = roles[role.source]
    if role.how == "prefix" and isinstance(source, Role) and source.beside:
        return _segments(role.source, roles, arguments) - _segments(source.beside, roles, arguments)
    return DERIVATIONS[role.how](_segments(role.source, roles, arguments))


def _agreed(extents: Iterable[Extent], arguments: Arguments, otherwise: int, name: str) -> int:
    sizes = {each.at(arguments) for each in extents} or {otherwise}
    if len(sizes) > 1:
        raise NoValidValues(f"{name} ties together sizes that differ: {sorted(sizes)}")
    return sizes.pop()


def _drawn(
    name: str, role: Role, roles: Roles, arguments: Arguments, pattern: str, generator: torch.Generator
) -> torch.Tensor:
    old = _tensor(arguments, name)
    shape = [_agreed(each, arguments, size, name) for each, size in zip(role.follows, old.shape, strict=True)]
    if role.kind in PACKED:
        counts = _counts(
            name, role, roles, arguments, shape[0] - (role.kind == "offsets"), pattern, generator
        )
        return DERIVATIONS[role.kind](counts)
    limits = [*(each.at(arguments) for each in role.over), *([role.most] if role.most else [])]
    bound = shape[-1] if role.kind == "permutation" else min(limits)
    if role.kind == "page list" and not role.follows[0]:
        shape = [min(shape[0], bound)]
    beside = _segments(role.beside, roles, arguments) if role.beside else torch.zeros(1, dtype=torch.int64)
    bound -= int(beside.max()) * role.leaves_room
    relation = role.relation._replace(bound=bound)
    if role.null and role.null not in arguments and relation.sentinel == 0:
        relation = relation._replace(sentinel=None)
    distinct = torch.Size(shape).numel() + relation.least
    needed = {None: 1, "row": shape[-1], "all": distinct}[relation.distinct]
    if bound < max(needed, int(beside.max()) * role.covers):
        raise NoValidValues(f"{name} has no room below {bound}")
    drawn = draw_related(shape, relation, pattern, generator)
    return drawn.maximum(beside) if role.covers else drawn


def _counts(
    name: str,
    role: Role,
    roles: Roles,
    arguments: Arguments,
    count: int,
    pattern: str,
    generator: torch.Generator,
) -> torch.Tensor:
    total, least = _agreed(role.over, arguments, 0, name), role.relation.least
    most = min(role.most or total, _room_beside(name, roles, arguments) or total)
    if not role.follows[0] and not _is_followed(name, roles):
        # Nothing else depends on the number of segments, so it suits the total. It is 1 for `equal`.
        count = max(1 if pattern == "equal" else min(count, total // 2), -(-total // max(most, 1)), 1)
    floor = torch.full((count,), least, device="cpu")
    if role.beside and role.covers:
        floor = floor.maximum(_segments(role.beside, roles, arguments))
    if not floor.sum() <= total <= count * most or floor.max() > most:
        raise NoValidValues(f"{total} elements do not make {count} segments of {name}")
    spare = role.relation._replace(domain="counts", bound=total - int(floor.sum()), least=0)
    counts = floor + draw_related([count], spare, pattern, generator)
    # Move what exceeds the limit to the last segments that have room.
    room = (most - counts).clamp(min=0).flip(0)
    moved = room.cumsum(0).clamp(max=(counts - most).clamp(min=0).sum())
    return counts.clamp(max=most) + moved.diff(prepend=moved.new_zeros(1)).flip(0)


def _is_followed(name: str, roles: Roles) -> bool:
    """Whether another role's first axis follows this tensor's."""
    extents = (each for role in roles.values() if isinstance(role, Role) for each in role.follows[0])
    return any(each.factors[0][0] == name for each in extents)


def _room_beside(name: str, roles: Roles, arguments: Arguments) -> int | None:
    """The longest segment that a later tensor, which covers this one or leaves room for it, can go with."""
    for role in roles.values():
        if isinstance(role, Role) and role.beside == name and role.kind == "lengths":
            capacity = min([*(each.at(arguments) for each in role.over), *([role.most] if role.most else [])])
            return max(1, capacity // 2 if role.leaves_room else capacity)
        if isinstance(role, Role) and role.beside == name and role.covers:
            return role.most
    return None
