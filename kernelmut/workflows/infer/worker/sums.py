"""Use the reference to find the dimensions whose slices are independent, and those that are summed over."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.workflows.infer.draft import Draft
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialFailure

_SUMS = ("sum", "mean", "norm", "dist", "mm", "dot")
_CENTRING = ("layer_norm", "group_norm", "batch_norm", "var", "std")


def find_sums(trials: SchemaTrials, draft: Draft) -> Draft:
    """Find the independent and the summed dimensions.

    A dimension in doubt counts as summed, which widens the rounding allowance.
    """
    on_axes = [name for name in draft.sizes if any(name in draft.shape_of(each) for each in draft.tensors)]
    places = {name: _output_axes(trials, draft, name) for name in on_axes}
    # A number of segments, of spare slots or of heads to a group only says how an axis is divided.
    packed = {draft.groups[each[0][0]] for name, each in draft.bounds.items() if draft.tensors[name].upto}
    on_axes = [n for n in on_axes if n in packed or any(s not in draft.forms for s in draft.slots_of(n))]
    leading = draft.shape_of(next(iter(draft.tensors)))[:1]

    def is_independent(name: str) -> bool:
        """Whether slices along a dimension are independent.

        The first tensor's first dimension is the batch, and counts only if it is axis 0 wherever it occurs.
        """
        in_inputs = [slot.axis or 0 for slot in draft.slots_of(name)]
        return bool(axes := places.get(name, [])) and (name not in leading or not any([*in_inputs, *axes]))

    return replace(
        draft,
        dims={name: replace(dim, independent=is_independent(name)) for name, dim in draft.dims.items()},
        reduces=tuple(n for n in on_axes if not places[n] and (n in draft.dims or draft.sizes[n] > 1)),
    )


def _output_axes(trials: SchemaTrials, draft: Draft, name: str) -> list[int]:
    """Each output's axis for dimension `name`, if slicing the inputs along it just slices the outputs.

    Otherwise the list is empty.
    """
    draft = draft.at(distinct_sizes(draft)) if name in draft.dims else draft
    size = draft.sizes[name]
    step = draft.dims[name].nearest_legal(1) if name in draft.dims else 1
    shapes = [draft.shape_of(each) for each in draft.tensors]
    related = [*draft.forms, *(slot for products in draft.bounds.values() for slot in products[0])]
    related += [
        slot for n, each in draft.tensors.items() if each.domain == "counts" for slot in draft.axes_of(n)
    ]
    is_related = any(draft.groups[slot] == name for slot in related)
    if size < 2 or is_related or any(shape.count(name) > 1 for shape in shapes):
        return []
    kept = max(step, size // 2 // step * step)

    def compare() -> list[int]:
        _, reference, inputs = trials.functions(draft)
        _, of_part, _ = trials.functions(draft.at({name: kept}))
        part = [
            x.narrow(shape.index(name), size - kept, kept).contiguous() if name in shape else x
            for x, shape in zip(inputs, shapes, strict=True)
        ]
        axes = []
        for whole, sliced in zip(reference(*inputs), of_part(*part), strict=True):
            [axis] = [at for at in range(whole.dim()) if whole.shape[at] != sliced.shape[at]]
            tolerance = 1e-4 if whole.dtype == torch.float32 else 1e-2
            error = (whole.narrow(axis, size - kept, kept).double() - sliced.double()).abs().max()
            if whole.shape[axis] != size or not error <= tolerance * whole.double().abs().max():
                return []
            axes.append(axis)
        return axes

    found = trials.attempt(compare, "slices", draft, name)
    return [] if isinstance(found, TrialFailure) else found


def distinct_sizes(draft: Draft, start: int = 0) -> dict[str, int]:
    """Small legal sizes, no two alike, and each large enough to be halved."""
    sizes: dict[str, int] = {}
    for name, dim in draft.dims.items():
        rising = map(dim.nearest_legal, range(max(2 * dim.minimum, 5) + start, 2**20))
        unused = (size for size in itertools.islice(rising, 4096) if size not in sizes.values())
        sizes[name] = next(unused, draft.sizes[name])
    return sizes


def subtracts_sums(trials: SchemaTrials, draft: Draft) -> bool:
    """Whether the reference subtracts a long sum from something, which calls for a wider allowance."""

    def watch() -> bool:
        _, reference, inputs = trials.functions(draft)
        watching = _Watching()
        with watching:
            reference(*inputs)
        return watching.subtracts

    return bool(draft.reduces) and trials.attempt(watch, "operators", draft) is True


class _Watching(EagerDispatchMode):
    subtracts = _has_summed = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__.partition(".")[0]
        self.subtracts |= any(word in name for word in _CENTRING) or (self._has_summed and "sub" in name)
        self._has_summed |= name.endswith(_SUMS)
        return func(*args, **(kwargs or {}))


def output_shapes(trials: SchemaTrials, draft: Draft) -> list[tuple[str, ...]] | None:
    """Each output's shape in terms of the dimensions.

    None unless the size of every axis is a product of dimensions and a constant.
    """
    drafts = [draft, *(draft.at(distinct_sizes(draft, start)) for start in (0, 3))]

    def measure() -> list[list[tuple[int, ...]]]:
        return [[tuple(y.shape) for y in f(*inputs)] for _, f, inputs in map(trials.functions, drafts)]

    def spelt(extents: Sequence[int]) -> str | None:
        for count in range(len(draft.dims) + 1):
            for names in itertools.combinations(draft.dims, count):
                products = [math.prod(each.sizes[name] for name in names) for each in drafts]
                factor = extents[0] // products[0]
                if all(factor * product == extent for product, extent in zip(products, extents, strict=True)):
                    return "*".join([str(factor)] * (factor > 1 or not names) + list(names))
        return None

    if isinstance(found := trials.attempt(measure, "shapes", draft), TrialFailure):
        return None
    shapes = [list(map(spelt, zip(*output, strict=False))) for output in zip(*found, strict=False)]
    return None if any(None in shape for shape in shapes) else [tuple(map(str, shape)) for shape in shapes]
