"""Settle which size each tensor of indices or segments refers to, and keep that size large enough for it."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate.sizes import names_in
from kernelmut.workflows.infer.draft import AxisSlot, Draft, Product, SizeForm
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialEnding

_WITH_EMPTY_SEGMENTS = Values("sparse")
_ROOM = 4
_LONG_SEGMENT = 277
_FEWEST_SEGMENTS = 3
"""With fewer segments, a draw leaves none empty."""


def with_wide_bounds(trials: SchemaTrials, draft: Draft) -> Draft:
    """Enlarge each bound that must hold distinct indices, so that trials may enlarge the other sizes."""
    for name, ((first, *_), *_) in draft.bounds.items():
        dim, needs = draft.groups[first], _needs(draft, name)
        if not needs or draft.is_frozen(dim) or first.owner == name:
            continue
        # Axes of equal size are told apart by making one twice as long, and then the other four times.
        room = _ROOM * (2 if len({draft.groups[slot] for slot in needs}) < len(needs) else 1)
        wide, size = draft, max(draft.sizes[dim], room * draft.size_at(*needs))
        if dim in map(draft.groups.get, needs):
            # The example fills every slot of its cache, which may yet be larger.
            caches = [slots[0] for slots in draft.bounds[name] if draft.groups[slots[0]] == dim]
            dim = f"{dim}_room"
            wide = replace(draft, groups={**draft.groups, **dict.fromkeys(caches, dim)})
            if not (draft.tensors[name].distinct == "all" and set(caches).isdisjoint(needs)):
                continue
        wide = wide.at({dim: size})
        draft = wide if trials.of(wide).agrees else draft
    return draft


def with_long_segments(draft: Draft) -> Draft:
    """Give each axis that holds segments a size at which one of them spans several tiles.

    A kernel loops over a segment, so its launches do not show that tile. A cache gets such a size too, so
    that some slots are high.
    """
    dims = dict(draft.dims)
    for name, ((first, *pages), *_) in draft.bounds.items():
        is_cache = draft.tensors[name].distinct == "all" and first in draft.forms
        if (draft.tensors[name].upto or is_cache) and (dim := dims.get(own := draft.groups[first])):
            size = dim.nearest_legal(math.ceil(_LONG_SEGMENT / draft.size_at(*pages)))
            if size > max((dim.tile, *dim.extra_sizes)):
                dims[own] = replace(dim, extra_sizes=(*dim.extra_sizes, size))
    return replace(draft, dims=dims)


def _needs(draft: Draft, name: str) -> list[AxisSlot]:
    """The axes that count a tensor's distinct indices or non-empty segments, which its bound must hold."""
    tensor, axes = draft.tensors[name], draft.axes_of(name)
    if tensor.distinct == "row":
        return axes[-1:]
    return axes if tensor.distinct or (tensor.least and tensor.domain != "lengths") else []


def settle_integers(trials: SchemaTrials, draft: Draft) -> Draft:
    """A draft whose integer tensors have legal values at any sizes of its dimensions."""
    for name in draft.bounds:
        draft = _with_true_bound(trials, draft, name)
    for name in draft.tensors:
        draft = _with_room(trials, _with_least_segment(trials, draft, name), name)
    return draft


def _dims_in(draft: Draft, slots: Sequence[AxisSlot]) -> list[str]:
    return [name for slot in slots for name in names_in(draft.extent(slot)) if name in draft.dims]


def _with_true_bound(trials: SchemaTrials, draft: Draft, name: str) -> Draft:
    """Choose among the sizes that a tensor may refer to. Only the true one may outgrow all the others."""
    products = list({draft.extent(*slots): slots for slots in reversed(draft.bounds[name])}.values())
    products.sort(key=draft.bounds[name].index)
    largest = max(draft.size_at(*slots) for slots in products)

    def may_outgrow(slots: Product) -> bool:
        others = {dim for each in products if each != slots for dim in _dims_in(draft, each)}
        chosen = replace(draft, bounds={**draft.bounds, name: [slots]})
        own = [dim for dim in _dims_in(draft, slots) if dim not in others]
        while own and chosen.size_at(*slots) < 4 * largest:
            chosen = chosen.at({own[0]: 2 * chosen.sizes[own[0]]})
        return bool(own) and trials.of(chosen.allowing_for_its_sums()).agrees

    true = products[0] if len(products) == 1 else next(filter(may_outgrow, products), None)
    if true is None:
        draft = draft.holding([dim for slots in products for dim in _dims_in(draft, slots)])
    return replace(draft, bounds={**draft.bounds, name: [true or products[0]]})


def _with_least_segment(trials: SchemaTrials, draft: Draft, name: str) -> Draft:
    """Allow empty segments only if the reference stays finite on them, and the kernel takes them."""
    tensor = draft.tensors[name]
    if tensor.domain not in ("offsets", "counts") or not tensor.least:
        return draft
    wide = draft.with_tensor(name, replace(tensor, least=0), draft.values[name])
    several = {dim: max(draft.sizes[dim], _FEWEST_SEGMENTS) for dim in _dims_in(draft, draft.axes_of(name))}
    trial = trials.of(wide.with_tensor(name, wide.tensors[name], _WITH_EMPTY_SEGMENTS).at(several))
    if trial.ending == TrialEnding.WRONG:
        return draft.having_erred(f"an empty segment in {name}", trial.detail)
    return wide if trial.is_legal else draft


def _with_room(trials: SchemaTrials, draft: Draft, name: str) -> Draft:
    """Make a bound follow from how many distinct indices, or non-empty segments, it must hold."""
    needs, bound = _needs(draft, name), draft.bounds.get(name, [()])[0]
    if not needs or (bound and draft.extent(*needs) == draft.extent(*bound)):
        return draft
    held = draft.holding(_dims_in(draft, [*needs, *bound]))
    dim, pages = draft.groups[bound[0]] if bound else "", bound[1:]
    is_plain = dim in draft.dims and not any(slot in draft.forms for slot in draft.slots_of(dim))
    if not is_plain or dim in _dims_in(draft, [*needs, *pages]):
        return held
    others, is_offsets = (*needs, *pages), draft.tensors[name].domain == "offsets"
    fields = [f"{{{at + 1}}}" for at in range(len(others))]
    need = "{dim}" if is_offsets else "*".join(fields[: len(needs)])
    need = f"cdiv({need}, {'*'.join(fields[len(needs) :])})" if pages else need
    example = draft.at(draft.example_sizes)
    spare = example.sizes[dim] - math.ceil((example.size_at(*needs) - is_offsets) / example.size_at(*pages))
    # A dimension is at least 1, even if the example has nothing to spare.
    form = SizeForm(f"{need}+{{0}}" + "-1" * (spare < 1), others, "spare")
    roomy = draft.rewritten(dim, form, max(spare, 1))
    small = min(roomy.sizes[dim], draft.sizes[dim])
    is_taken = all(trials.of(roomy.at({dim: size})).is_legal for size in (small, small + 1))
    return roomy.at({dim: small}) if is_taken else held
