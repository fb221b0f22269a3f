"""Describe an example's integer tensors: by their recognised roles, as codes, or else by their own values."""

import textwrap
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch

from kernelmut.substrate import Tensor
from kernelmut.support.python_text import WIDTH
from kernelmut.worker.related.drawing import Relation
from kernelmut.worker.related.recognition import may_point, recognise
from kernelmut.worker.related.roles import Derived, Role
from kernelmut.workflows.infer.draft import AxisSlot, Product

_LEAST_TELLING = 3
_NEAR_FACTOR = 64
_MOST_WRITTEN_OUT = 4096


class IntegerReading(NamedTuple):
    """How to read an example's integer tensors."""

    writes: bool = False
    """Whether the call writes to a tensor that they refer to."""
    keeps_values: bool = False


class Integers(NamedTuple):
    """A description of a call's integer arguments."""

    tensors: dict[str, Tensor]
    bounds: dict[str, list[Product]]
    derived: dict[str, str]
    """The code in `call` of each argument that follows from a tensor."""
    frozen: list[AxisSlot]


def describe_integers(
    tensors: Mapping[str, torch.Tensor],
    numbers: Mapping[str, int],
    weights: Collection[str],
    reading: IntegerReading,
) -> Integers:
    """Describe each integer tensor. If one that may be an index has no sure role, all keep their values."""
    integers = {name: x for name, x in tensors.items() if not x.is_floating_point() and x.dtype != torch.bool}
    codes = {name: code for name, x in integers.items() if (code := _as_code(x))}
    pointers = {name: x for name, x in integers.items() if may_point(x) and name not in codes}
    found = Integers({}, {}, {}, [])
    if pointers and not reading.keeps_values:
        roles = recognise({**tensors, **numbers}, constant=weights, free=codes, writes=reading.writes)
        roles = {name: role for name, role in roles.items() if name not in codes}
        found = (_by_roles(roles, tensors) if roles else _as_plain_indices(pointers, tensors)) or found
    if not reading.keeps_values:
        found.tensors.update(codes)
    kept = [name for name in integers if name not in found.tensors and name not in found.derived]
    for name in kept:
        found.tensors[name] = _kept(name, integers[name])
        found.frozen.extend(AxisSlot(name, axis) for axis in range(integers[name].dim()))
    found.frozen.extend(_referred_to({name: pointers[name] for name in kept if name in pointers}, tensors))
    return found


def _dtype_of(x: torch.Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _as_code(x: torch.Tensor) -> Tensor | None:
    """A tensor whose values are valid at any size: codes that span their dtype, small bytes, or zeros."""
    low, high, info = int(x.min()), int(x.max()), torch.iinfo(x.dtype)
    if low == high == 0:
        return Tensor((), "zero", dtype=_dtype_of(x))
    if (
        x.numel() >= _LEAST_TELLING
        and high - low > (info.max - info.min) // 4
        and (low < 0 or x.itemsize > 2)
    ):
        return Tensor((), "code", dtype=_dtype_of(x))
    if x.itemsize == 1 and 0 <= low < high:
        below = 1 << high.bit_length()
        is_whole = below > info.max - info.min
        return (
            Tensor((), "code", dtype="uint8")
            if is_whole
            else Tensor((), "index", str(below), dtype=_dtype_of(x))
        )
    return None


def _related(x: torch.Tensor, relation: Relation) -> Tensor:
    """A tensor with this relation. Its bound is the example's, until a draft puts a size in its place."""
    dtype, bound = None if x.dtype == torch.int64 else _dtype_of(x), str(relation.bound)
    fields = {"below": bound, "distinct": relation.distinct, "sentinel": relation.sentinel}
    if relation.domain != "index":
        fields = {"upto": bound, "least": relation.least}
    structure = "sorted" if relation.is_sorted else None
    return Tensor((), relation.domain, structure=structure, dtype=dtype, **fields)  # type: ignore[arg-type]


def _by_roles(roles: Mapping[str, Role | Derived], tensors: Mapping[str, torch.Tensor]) -> Integers | None:
    """The recognised tensors. None if they depend on each other in a way that a schema cannot say."""
    found = Integers({}, {}, {}, [])
    for name, role in roles.items():
        if isinstance(role, Derived):
            is_copy = role.how == "same" and tensors[name].dtype == tensors[role.source].dtype
            if not (is_copy or (role.how == "longest" and name not in tensors)):
                return None
            found.derived[name] = role.source if is_copy else f"longest({role.source})"
            continue
        is_limited = role.most is not None and role.relation.domain != "index"
        if role.beside or is_limited or any(each.step for each in role.over):
            return None
        found.tensors[name] = _related(tensors[name], role.relation)
        products = [
            tuple(AxisSlot(owner, axis) for owner, axis in each.factors)
            for each in role.over
            if all(axis is not None for _, axis in each.factors)
        ]
        products.sort(key=lambda slots: _size(slots, tensors))
        if role.kind == "permutation":
            products = [(AxisSlot(name, tensors[name].dim() - 1),)]
        if products:
            found.bounds[name] = products
    return found


def _size(slots: Product, tensors: Mapping[str, torch.Tensor]) -> int:
    return torch.Size(tensors[owner].shape[axis or 0] for owner, axis in slots).numel()


def _as_plain_indices(
    pointers: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor]
) -> Integers | None:
    """A call's only integer tensor as indices into an axis, if it looks like a random draw of those."""
    (name, x), *others = pointers.items()
    steps = x.flatten().long().diff()
    if others or x.numel() < _LEAST_TELLING or x.min() < 0 or steps.min() >= 0 or steps.max() <= 0:
        return None
    needed, is_distinct = int(x.max()) + 1, len(x.unique()) == x.numel()
    # Indices are taken to index an axis if their largest value is close to its size.
    near = [
        (AxisSlot(owner, axis),)
        for owner, other in tensors.items()
        for axis, size in enumerate(other.shape)
        if owner != name and needed <= size <= max(2 * needed, _NEAR_FACTOR * needed / x.numel())
    ]
    if not near:
        return None
    tensor = _related(x, Relation("index", needed, distinct="all" if is_distinct else None))
    return Integers({name: tensor}, {name: sorted(near, key=lambda slots: _size(slots, tensors))}, {}, [])


def _kept(name: str, x: torch.Tensor) -> Tensor:
    """A tensor whose generator returns the example's values, or for many codes, others in their range."""
    if x.numel() > _MOST_WRITTEN_OUT and (_as_code(x) or not may_point(x)):
        draw = f"torch.randint({int(x.min())}, {int(x.max()) + 1}, {list(x.shape)}, generator=rng)"
        code = f"def codes_{name}(sizes, tensors, rng):\n    import torch\n\n    return {draw}\n"
        return Tensor((), dtype=_dtype_of(x), generator=f"codes_{name}", generator_code=code)
    indent = " " * 8
    values = textwrap.fill(str(x.tolist()), WIDTH, initial_indent=indent, subsequent_indent=indent)
    returned = f"(\n{values}\n    )" if "\n" in values else values.strip()
    code = f"def example_{name}(sizes, tensors, rng):\n    return {returned}\n"
    return Tensor((), dtype=_dtype_of(x), generator=f"example_{name}", generator_code=code)


def _referred_to(kept: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor]) -> list[AxisSlot]:
    """The axes that integers of unknown role may refer to.

    For one tensor, those are the axes that its values fit in. Several may act together, so on any axis.
    """
    axes = {AxisSlot(name, at): size for name, x in tensors.items() for at, size in enumerate(x.shape)}
    if len(kept) != 1:
        return list(axes) if kept else []
    [(name, x)] = kept.items()
    fitting = [slot for slot, size in axes.items() if slot.owner != name and size >= int(x.max())]
    return fitting or list(axes)
