"""Find axes with one entry for each block of another axis, where the reference ignores any further entries.

Such a reference raises nothing at sizes that no kernel is meant for, so its answers must show the relation.
"""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from kernelmut.substrate import Dim
from kernelmut.workflows.infer.draft import AxisSlot, Draft, SizeForm
from kernelmut.workflows.infer.worker.options import size_arguments, with_slot
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialFailure

_FILLS = (100, -100)
"""Values that change an answer which reads them, even through a maximum or a minimum."""
_USUAL_BLOCKS = tuple(2**power for power in range(1, 11))


def with_ignored_ends(trials: SchemaTrials, draft: Draft, names: Sequence[str]) -> list[str]:
    """Those dimensions that, when doubled, have an axis whose added half the reference ignores."""
    referred = {draft.groups[slot] for each in draft.bounds.values() for slots in each for slot in slots}
    return [
        name
        for name in names
        if name not in referred
        and False in _reads(trials, draft.at({name: 2 * draft.sizes[name]}), name, draft.sizes[name])
    ]


def as_block_counts(trials: SchemaTrials, draft: Draft, counts: Sequence[str], bases: Sequence[str]) -> Draft:
    """The draft with each of `counts` as `cdiv(base, block)`, where the reference bears that out."""
    linked = draft
    for name in counts:
        pairs = ((base, block) for base in bases for block in _blocks(trials, draft, name, base))
        if not (found := next((each for each in pairs if _counts_blocks(trials, draft, name, *each)), None)):
            continue
        base, block = found
        if isinstance(block, int):
            form = SizeForm(f"cdiv({{0}}, {block})")
        else:
            linked = linked if block in linked.groups else with_slot(linked, block.owner)
            form = SizeForm("cdiv({0}, {1})", [block])
        linked = linked.rewritten(name, form, draft.example_size(base), into=base)
        linked = replace(linked, dims={base: Dim(), **linked.dims}).at({base: draft.sizes[base]})
    return linked if linked is draft or trials.of(linked).is_taken else draft


def tied_to(trials: SchemaTrials, draft: Draft, name: str, others: Sequence[str]) -> list[str]:
    """The dimensions that decide how much of `name` is read, if the example has none of it to spare.

    One of equal size is left out, since only right answers have told the two apart.
    """
    example, size = draft.at(draft.example_sizes), draft.example_size(name)
    roomy = example.at({name: 2 * size})
    if _reads(trials, example, name, size - 1) != {True} or False not in _reads(trials, roomy, name, size):
        return []
    return [
        other
        for other in others
        if example.sizes[other] != size
        and _reads(trials, roomy.at({other: 2 * example.sizes[other]}), name, size) == {True}
    ]


def _blocks(trials: SchemaTrials, draft: Draft, name: str, base: str) -> Iterator[AxisSlot | int]:
    """The block sizes that would give the example's sizes: its integer arguments, and then constants."""
    count, size = draft.example_size(name), draft.example_size(base)
    if count == 1 and all(
        slot.axis == 0 and len(draft.axes_of(slot.owner)) > 2 for slot in draft.slots_of(name)
    ):
        # This is a batch of one. Every large block would fit it, and need a large call of the reference.
        return iter(())
    constants = (node.value for node in trials.code.launcher_nodes if isinstance(node, ast.Constant))
    numbers = sorted({*_USUAL_BLOCKS, size // count, *(each for each in constants if type(each) is int)})
    values: dict[AxisSlot | int, int] = {}
    values.update(size_arguments(draft).items())
    values.update((each, each) for each in numbers if each <= max(size, *_USUAL_BLOCKS))
    fitting = {block: value for block, value in values.items() if value > 1 and -(-size // value) == count}
    if len(fitting) > 2:
        # Many blocks fit a count of 1. One call shows whether any is worth its own, larger calls.
        longer = count * max(fitting.values()) + 1
        roomy = draft.at({name: -(-longer // min(fitting.values())), base: longer})
        if _reads(trials, roomy, name, count) == {False}:
            return iter(())
    return iter(fitting)


def _counts_blocks(trials: SchemaTrials, draft: Draft, name: str, base: str, block: AxisSlot | int) -> bool:
    """Whether the reference starts to read a third entry of `name` just after two blocks of `base`."""
    size = block if isinstance(block, int) else size_arguments(draft)[block]
    two, more = (draft.at({name: 3, base: 2 * size + extra}) for extra in (0, 1))
    return _reads(trials, two, name, 2) == {False} and _reads(trials, more, name, 2) == {True}


def _reads(trials: SchemaTrials, draft: Draft, name: str, start: int) -> set[bool]:
    """For each axis of a dimension, whether the reference's answer depends on its entries from `start` on.

    Axes of indices, and of tensors that are ignored altogether, are left out. It is empty if the reference
    raises.
    """

    def watch() -> set[bool]:
        _, reference, inputs = trials.functions(draft)

        def answer(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            return [y.double().nan_to_num() for y in reference(*(x.clone() for x in tensors))]

        def depends(slot: AxisSlot, first: int) -> bool:
            at, axis = list(draft.tensors).index(slot.owner), slot.axis or 0
            changed = inputs[at].clone()
            end = changed.narrow(axis, first, changed.shape[axis] - first)
            for fill in _FILLS:
                end.copy_(torch.tensor(fill))
                if not all(map(torch.equal, own, answer([*inputs[:at], changed, *inputs[at + 1 :]]))):
                    return True
            return False

        own = answer(inputs)
        found = {slot: depends(slot, start) for slot in slots}
        return {is_read for slot, is_read in found.items() if is_read or depends(slot, 0)}

    data = [own for own, tensor in draft.tensors.items() if tensor.is_real or tensor.domain == "code"]
    slots = [slot for slot in draft.slots_of(name) if slot.axis is not None and slot.owner in data]
    found = trials.attempt(watch, "reads", draft.call_identity, slots, start) if slots else set()
    return set() if isinstance(found, TrialFailure) else found
