"""Free the sizes that are held for the sake of integer tensors, but that those do not refer to."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from kernelmut.workflows.infer.draft import AxisSlot, Draft
from kernelmut.workflows.infer.worker.trials import SchemaTrials

_TINY = 2
_PACKING_FACTORS = (2, 4, 8)
_MOST_SUBSETS = 32
_Parts = Mapping[tuple[AxisSlot, ...], int]
"""Sets of slots that change together, each with the multiple of a common unit that it has."""


def free_unreferred(trials: SchemaTrials, draft: Draft) -> Draft:
    """Unfreeze the axes that may be both tiny and twice as long, such as heads, head sizes and packed widths.

    An axis that the integers refer to cannot be tiny. One that equals the length of an integer tensor cannot
    be longer.
    """
    if not draft.reference:
        return draft
    for name in [name for name in draft.sizes if draft.is_frozen(name) and draft.sizes[name] >= _TINY]:
        for parts in _candidates(draft, name):
            if not trials.may_refine:
                return draft
            if freed := _freed(trials, draft, parts):
                draft = freed
                break
    return draft


def _candidates(draft: Draft, name: str) -> Iterator[_Parts]:
    """Some of a dimension's slots, alone or as the packed form of a dimension that is a few times larger."""
    parts = [part for part in _likely_parts(draft, name) if any(slot in draft.frozen for slot in part)]
    yield from ({part: 1} for part in parts)
    for wider, factor in itertools.product(draft.sizes, _PACKING_FACTORS):
        if draft.sizes[wider] == factor * draft.sizes[name]:
            unpacked = list(_likely_parts(draft, wider, aligned_only=True))
            packed = [part for part in _likely_parts(draft, name, aligned_only=True) if part in parts]
            yield from ({narrow: 1, wide: factor} for narrow in packed for wide in unpacked)


def _likely_parts(draft: Draft, name: str, *, aligned_only: bool = False) -> Iterator[tuple[AxisSlot, ...]]:
    """Subsets of a dimension's slots on data: all, those equally far from the last axis, and others."""

    def is_data(slot: AxisSlot) -> bool:
        if slot.axis is None:
            return True
        tensor = draft.tensors[slot.owner]
        return not (tensor.bound or (tensor.generator and not tensor.is_real))

    def distance(slot: AxisSlot) -> int:
        return 0 if slot.axis is None else len(draft.shape_of(slot.owner)) - slot.axis

    slots = [slot for slot in draft.slots_of(name) if is_data(slot) and slot not in draft.forms]
    aligned = [tuple(s for s in slots if distance(s) == each) for each in sorted(set(map(distance, slots)))]
    others = (part for count in range(len(slots) - 1, 0, -1) for part in itertools.combinations(slots, count))
    found = [tuple(slots), *aligned, *itertools.islice(others, 0 if aligned_only else _MOST_SUBSETS)]
    return (part for part in dict.fromkeys(found) if any(slot.axis is not None for slot in part))


def _freed(trials: SchemaTrials, draft: Draft, parts: _Parts) -> Draft | None:
    """The draft with each part as a dimension that is not frozen, or None if trials do not bear that out."""
    factors, unit = {}, min(draft.size_at(part[0]) for part in parts)
    for part, factor in parts.items():
        draft, own = _apart(draft, part)
        factors[own] = factor

    def at(size: int) -> Draft:
        return draft.at({own: factor * size for own, factor in factors.items()})

    tiny, double = at(_TINY if unit > 2 * _TINY else 1), at(2 * unit)
    if not (trials.reference_takes(tiny) and trials.reference_takes(double)):
        return None
    # A kernel may refuse a tiny size. If it is silently wrong there, it reads past an axis that is too short.
    trial = trials.of(tiny)
    return draft if not (trial.is_wrong or trial.crashed) and trials.of(double).agrees else None


def _apart(draft: Draft, part: Sequence[AxisSlot]) -> tuple[Draft, str]:
    name = draft.groups[part[0]]
    own = name if len(part) == len(draft.slots_of(name)) else f"{name}_free{len(draft.sizes)}"
    groups, frozen = {**draft.groups, **dict.fromkeys(part, own)}, [s for s in draft.frozen if s not in part]
    return replace(draft, groups=groups, frozen=frozen).at({own: draft.sizes[name]}), own
