"""Describe an example's integer tensors: by their recognised roles, as codes, or else by their own values."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from kernelmut.substrate import Tensor
from kernelmut.support.python_text import fresh_name
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.related.drawing import PATTERNS, Relation
from kernelmut.worker.related.names import is_named
from kernelmut.worker.related.plain_integers import holds_data, spans_its_dtype
from kernelmut.worker.related.recognition import may_point, recognise
from kernelmut.worker.related.redrawing import NoValidValues, redrawn
from kernelmut.worker.related.roles import SEGMENTS, Arguments, Derived, Extent, Role, Roles, segments_of
from kernelmut.workflows.infer.draft import AxisSlot, Product
from kernelmut.workflows.infer.worker import generators

_LEAST_TELLING = 3
_LEAST_FOR_AN_ORDER = 4
_NEAR_FACTOR = 64
_MOST_WRITTEN_OUT = 4096
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
"""The dtypes that few of PyTorch's operators take. They are read as int64, which a cast turns back."""


class IntegerReading(NamedTuple):
    """How to read an example's integer tensors."""

    writes: bool = False
    """Whether the call writes to a tensor that they refer to."""
    keeps_values: bool = False


@dataclass
class Integers:
    """A description of a call's integer arguments."""

    tensors: dict[str, Tensor] = field(default_factory=dict)
    """A tensor with a generator may read those that have none, and those before it."""
    bounds: dict[str, list[Product]] = field(default_factory=dict)
    derived: dict[str, str] = field(default_factory=dict)
    """The code in `call` of each argument that follows from a tensor, or must keep its value."""
    frozen: list[AxisSlot] = field(default_factory=list)
    added: dict[str, torch.Tensor] = field(default_factory=dict)
    """Tensors that the call does not take, from which generators compute some that it does."""
    offsets: list[str] = field(default_factory=list)
    """The tensors that have one entry more than there are segments."""
    has_roles: bool = False


def describe_integers(
    tensors: Mapping[str, torch.Tensor],
    numbers: Mapping[str, int],
    weights: Collection[str],
    reading: IntegerReading,
    indexed: Callable[[str], Sequence[Extent]],
) -> Integers:
    """Describe each integer tensor. If one that may be an index has no sure role, all keep their values.

    `indexed` runs the reference, to find the sizes that it indexes with a tensor.
    """
    unsigned = {name: x for name, x in tensors.items() if x.dtype in _UNSIGNED}
    tensors = {name: x.long() if name in unsigned else x for name, x in tensors.items()}
    integers = {name: x for name, x in tensors.items() if not x.is_floating_point() and x.dtype != torch.bool}
    integers = {name: x for name, x in integers.items() if x.numel()}
    codes = {name: code for name, x in integers.items() if (code := _as_code(x, unsigned.get(name, x).dtype))}
    if len(integers) == len(tensors) and len({x.shape for x in integers.values()}) == 1:
        # This is arithmetic on integers, element by element.
        data = (name for name, x in integers.items() if name not in codes and holds_data(name, x, tensors))
        codes |= {name: generators.in_the_range_of(name, integers[name]) for name in data}
    pointers = {name: x for name, x in integers.items() if may_point(x) and name not in codes}
    found = Integers()
    if pointers and not reading.keeps_values:

        def by_roles(uses: Mapping[str, Sequence[Extent]]) -> Integers | None:
            arguments: Arguments = {**tensors, **numbers}
            roles = recognise(arguments, constant=weights, free=codes, writes=reading.writes, indexed=uses)
            roles = {name: role for name, role in roles.items() if name not in codes}
            if not roles:
                return None
            if any(isinstance(r, Role) and r.null and r.relation.sentinel is None for r in roles.values()):
                # A schema cannot leave out slot 0, which is padding that the reference may know nothing of.
                return Integers()
            # A kernel may rely on the order of indices that only their use shows, so those count as a guess.
            is_sure = all(_is_named_as_indices(name) for name in uses if uses[name])
            return replace(_by_roles(roles, tensors, numbers), has_roles=is_sure)

        found = (
            by_roles({})
            or _as_plain_indices(pointers, tensors)
            or by_roles({name: indexed(name) for name, x in pointers.items() if _may_be_slots(name, x)})
            or found
        )
    if not reading.keeps_values:
        found.tensors.update(codes)
    kept = [name for name in integers if name not in found.tensors and name not in found.derived]
    for name in kept:
        found.tensors[name] = _kept(name, integers[name], is_code=name in codes)
        found.frozen.extend(AxisSlot(name, axis) for axis in range(integers[name].dim()))
    found.frozen.extend(_referred_to({name: pointers[name] for name in kept if name in pointers}, tensors))
    for name in unsigned.keys() & found.tensors.keys():
        found.tensors[name] = replace(found.tensors[name], dtype=dtype_name(unsigned[name].dtype))
    return found


def _is_named_as_indices(name: str) -> bool:
    return is_named(name, "slots") or is_named(name, "requests")


def _may_be_slots(name: str, x: torch.Tensor) -> bool:
    """Whether a tensor holds distinct indices, and enough for a trial to show if their order matters."""
    is_enough = x.dim() == 1 and len(x) >= (2 if _is_named_as_indices(name) else _LEAST_FOR_AN_ORDER)
    return is_enough and bool(x.min() >= 0) and len(x.unique()) == len(x)


def _as_code(x: torch.Tensor, dtype: torch.dtype) -> Tensor | None:
    """A tensor whose values are valid at any size: codes that span their dtype, small bytes, or zeros.

    `dtype` is the one that the example has.
    """
    low, high, info = int(x.min()), int(x.max()), torch.iinfo(dtype)
    if low == high == 0:
        return Tensor((), "zero", dtype=dtype_name(x.dtype))
    # Indices may well reach half of 16 bits.
    is_wide = high - low > info.max // 4 * (3 if dtype == torch.uint16 else 1)
    if spans_its_dtype(x) or (dtype in _UNSIGNED and is_wide and x.numel() >= _LEAST_TELLING):
        return Tensor((), "code", dtype=dtype_name(x.dtype))
    if x.itemsize == 1 and 0 <= low < high:
        below = 1 << high.bit_length()
        is_whole = below > info.max - info.min
        return (
            Tensor((), "code", dtype="uint8")
            if is_whole
            else Tensor((), "index", str(below), dtype=dtype_name(x.dtype))
        )
    return None


def _related(x: torch.Tensor, relation: Relation) -> Tensor:
    """A tensor with this relation. Its bound is the example's, until a draft puts a size in its place."""
    dtype, bound = None if x.dtype == torch.int64 else dtype_name(x.dtype), str(relation.bound)
    fields = {"below": bound, "distinct": relation.distinct, "sentinel": relation.sentinel}
    if relation.domain != "index":
        fields = {"upto": bound, "least": relation.least}
    structure = "sorted" if relation.is_sorted else None
    return Tensor((), relation.domain, structure=structure, dtype=dtype, **fields)  # type: ignore[arg-type]


def _by_roles(roles: Roles, tensors: Mapping[str, torch.Tensor], numbers: Mapping[str, int]) -> Integers:
    """The recognised tensors, each by its domain or by a generator."""
    found = Integers()
    roles = _with_counts(roles, tensors, found)
    tensors = {**tensors, **found.added}
    drawn = {name: role for name, role in roles.items() if isinstance(role, Role)}
    for name, role in drawn.items():
        found.tensors[name] = _related(tensors[name], role.relation)
    if any(map(_is_entangled, drawn.values())):
        _choose_at_fixed_sizes(drawn, tensors, numbers, found)
    else:
        products = {name: _products(name, role, tensors) for name, role in drawn.items()}
        found.bounds.update({name: each for name, each in products.items() if each})
    for name, each in roles.items():
        if isinstance(each, Role):
            continue
        if name not in tensors:
            found.derived[name] = f"longest({each.source})"
        elif each.how == "same" and tensors[name].dtype == tensors[each.source].dtype:
            found.derived[name] = each.source
        else:
            found.tensors[name] = generators.computed(name, tensors[name], roles)
    for name in found.tensors.keys() & roles.keys():
        how = roles[name][1] if name not in drawn else drawn[name].kind
        if how == "offsets" or (how == "same" and roles[str(roles[name][0])][0] == "offsets"):
            found.offsets.append(name)
    return found


def _with_counts(roles: Roles, tensors: Mapping[str, torch.Tensor], found: Integers) -> Roles:
    """The roles, with starts and ends computed from counts, which are added to `found` as further tensors."""
    lacking = {n: r for n, r in roles.items() if isinstance(r, Role) and r.kind in ("starts", "ends")}
    new = {name: fresh_name(f"{name}_lengths", tensors) for name in lacking}
    changed: dict[str, Role | Derived] = {}
    for name, role in roles.items():
        if isinstance(role, Derived):
            how = lacking[role.source].kind if role.how == "same" and role.source in new else role.how
            changed[name] = Derived(new.get(role.source, role.source), how)
            continue
        role = role._replace(beside=new.get(role.beside or "", role.beside))
        if name in new:
            found.added[new[name]] = segments_of(tensors[name], role.kind, role.relation.bound)
            changed |= {new[name]: role._replace(kind="counts"), name: Derived(new[name], role.kind)}
        else:
            changed[name] = role
    return changed


def _is_entangled(role: Role) -> bool:
    """Whether a role depends on others in a way that a schema's domains cannot say."""
    is_limited = role.kind in SEGMENTS and bool(role.most or role.beside or any(e.step for e in role.over))
    return is_limited or role.kind in ("page list", "token table")


def _choose_at_fixed_sizes(
    roles: Mapping[str, Role],
    tensors: Mapping[str, torch.Tensor],
    numbers: Mapping[str, int],
    found: Integers,
) -> None:
    """Hold the sizes that the roles refer to, and let each probe choose the example's segments or others."""
    extents = [each for role in roles.values() for some in (role.over, *role.follows) for each in some]
    found.frozen.extend(AxisSlot(*factor) for each in extents for factor in each.factors)
    found.frozen.extend(AxisSlot(name, axis) for name in roles for axis in range(tensors[name].dim()))
    limits = {role.most for role in roles.values() if role.kind in SEGMENTS}
    found.derived.update({name: str(number) for name, number in numbers.items() if number in limits})
    segments = [name for name, role in roles.items() if role.kind in SEGMENTS]
    choices: list[Mapping[str, Any]] = [tensors]
    for seed, pattern in enumerate(PATTERNS):
        with contextlib.suppress(NoValidValues):
            new: Mapping[str, Any] = redrawn(roles, {**tensors, **numbers}, pattern, seed)
            choices += [new] * all(new[name].shape == tensors[name].shape for name in roles)
    chooser = fresh_name("choice", {*tensors, *numbers})
    found.added[chooser] = torch.zeros(1, dtype=torch.int64)
    found.tensors[chooser] = Tensor((), "index", str(len(choices)))
    found.frozen.append(AxisSlot(chooser, 0))
    for name in segments:
        chosen = generators.one_of(name, [each[name] for each in choices], chooser)
        found.tensors[name] = replace(
            chosen, domain=found.tensors[name].domain, upto=found.tensors[name].upto
        )


def _products(name: str, role: Role, tensors: Mapping[str, torch.Tensor]) -> list[Product]:
    """The sizes that a tensor may refer to, the least first."""
    if role.kind == "permutation":
        return [(AxisSlot(name, tensors[name].dim() - 1),)]
    products = [
        tuple(AxisSlot(owner, axis) for owner, axis in each.factors)
        for each in role.over
        if all(axis is not None for _, axis in each.factors)
    ]
    return sorted(products, key=lambda slots: _size(slots, tensors))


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
    return Integers({name: tensor}, {name: sorted(near, key=lambda slots: _size(slots, tensors))})


def _kept(name: str, x: torch.Tensor, *, is_code: bool) -> Tensor:
    """A tensor whose generator returns the example's values, or for many codes, others in their range."""
    if x.numel() > _MOST_WRITTEN_OUT and (is_code or not may_point(x)):
        return generators.in_the_range_of(name, x)
    return generators.as_given(name, x)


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
