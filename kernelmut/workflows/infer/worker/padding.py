"""Find axes that have one row for each index in the example, and that the reference also takes longer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelmut.substrate import Dim
from kernelmut.workflows.infer.draft import AxisSlot, Draft, SizeForm
from kernelmut.workflows.infer.schema import left_out_in_words
from kernelmut.workflows.infer.worker.trials import SchemaTrials
from kernelmut.workflows.infer.worker.uses import TensorUses

_PADDING = 3


def find_padding(trials: SchemaTrials, draft: Draft, note: Callable[[str], None]) -> Draft:
    """Let an axis be longer than its indices, if the reference itself cuts it to their number.

    Such a cut serves no purpose unless callers pad. Without it a kernel may rely on equal sizes, so a wrong
    result is only noted.
    """
    referred = {draft.groups[slot] for each in draft.bounds.values() for slots in each for slot in slots}
    for name in [name for name in draft.dims if name not in referred]:
        slots = [slot for slot in draft.slots_of(name) if slot.axis is not None and slot not in draft.forms]
        if not (base := next((slot for slot in slots if draft.tensors[slot.owner].bound), None)):
            continue
        if not (padded := [slot for slot in slots if _may_only_be_longer(trials, draft, name, slot)]):
            continue
        if cut := [slot for slot in padded if _is_cut(trials, draft, slot, base)]:
            longer = _padded(draft, cut, base)
            draft = longer.at({longer.groups[cut[0]]: 1}) if trials.of(longer).is_legal else draft
        elif trials.may_refine and trials.of(_padded(draft, padded, base)).is_wrong:
            note(left_out_in_words(f"{' and '.join(map(str, padded))} above {base}"))
    return draft


def _may_only_be_longer(trials: SchemaTrials, draft: Draft, name: str, slot: AxisSlot) -> bool:
    def takes(step: int) -> bool:
        apart = replace(draft, groups={**draft.groups, slot: "apart"})
        return trials.reference_takes(apart.at({"apart": draft.sizes[name] + step}))

    return draft.tensors[slot.owner].is_real and takes(1) and not takes(-1)


def _padded(draft: Draft, slots: Sequence[AxisSlot], base: AxisSlot) -> Draft:
    """The draft with these axes longer than `base`, by one less than a new dimension."""
    name = f"{draft.groups[base]}_padding"
    apart = replace(draft, groups={**draft.groups, **dict.fromkeys(slots, name)})
    padded = apart.rewritten(name, SizeForm("{1}+{0}-1", [base], "padding"), 1)
    return replace(padded, dims={**padded.dims, name: Dim()}).at({name: _PADDING + 1})


def _is_cut(trials: SchemaTrials, draft: Draft, slot: AxisSlot, base: AxisSlot) -> bool:
    """Whether all that the reference does with a longer axis is to slice it to the size of `base`."""
    longer = _padded(draft, [slot], base)

    def watch() -> bool:
        _, reference, inputs = trials.functions(longer)
        with TensorUses(dict(zip(longer.tensors, inputs, strict=True))) as uses:
            reference(*inputs)
        # A reference that works in chunks slices the indices too.
        return base.owner not in uses.sliced and uses.cuts[slot.owner] == {(slot.axis, longer.size_at(base))}

    return trials.attempt(watch, "cuts", longer) is True
