"""What the example's integer options mean to the reference."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch

from kernelmut.substrate import Dim
from kernelmut.workflows.infer.draft import AxisSlot, Draft
from kernelmut.workflows.infer.worker.dimensions import is_power_of_two, up_to
from kernelmut.workflows.infer.worker.trials import SchemaTrials, TrialOutcome

_LEAST_SIZE = 3
"""A smaller number is taken for an axis or a mode, and not for a size."""


def ignored_numbers(trials: SchemaTrials, draft: Draft) -> list[str]:
    """The integer options that do not affect the reference."""

    def is_ignored(name: str, value: int) -> bool:
        def answers(option: int) -> list[torch.Tensor]:
            changed = replace(draft, options={**draft.options, name: option})
            _, reference, inputs = trials.functions(changed)
            return [y.double() for y in reference(*inputs)]

        def compare() -> bool:
            own = answers(value)
            return all(all(map(torch.equal, own, answers(other))) for other in (1, 2 * value))

        return trials.attempt(compare, "ignored", draft, name) is True

    return [
        name
        for name, value in size_options(draft).items()
        if name not in draft.sizes and is_ignored(name, value)
    ]


class TiedNumbers(NamedTuple):
    """The integer options that the reference ignores, and that the kernel needs to suit the sizes."""

    names: list[str]
    are_limits: bool
    """Whether each may also be larger, as a longest length may, and so suits all smaller sizes."""


def tied_numbers(trials: SchemaTrials, draft: Draft) -> TiedNumbers:
    """The ignored options at a smaller value of which the kernel is wrong. A mere block size is not one."""

    def trial_with(name: str, value: int) -> TrialOutcome:
        return trials.of(replace(draft, options={**draft.options, name: value}))

    def is_tied(name: str, value: int) -> bool:
        smaller = (trial_with(name, value >> shift) for shift in range(1, value.bit_length()))
        return any(trial.is_wrong or trial.crashed for trial in smaller)

    values = size_options(draft)
    names = [name for name in ignored_numbers(trials, draft) if is_tied(name, values[name])]
    return TiedNumbers(names, all(trial_with(name, 2 * values[name]).agrees for name in names))


def within_the_example(draft: Draft) -> Draft:
    """A copy whose sizes suit the example's tied numbers.

    No size exceeds the example's. A size that made the kernel wrong, and so is not left to `check`, is held.
    """
    tied = {each.dim for each in draft.mistakes if each.dim} | (draft.dims.keys() & draft.options.keys())
    held = draft.holding(tied)
    dims = {}
    for name, dim in held.dims.items():
        size = draft.example_size(name)
        dims[name] = up_to(replace(dim, minimum=min(dim.minimum, size)), size)
    small = {name: min(size, draft.example_size(name)) for name, size in held.sizes.items()}
    return replace(held.at(small), dims=dims, mistakes=[each for each in draft.mistakes if not each.dim])


def size_options(draft: Draft) -> dict[str, int]:
    """The options that may be sizes, such as a group's or a window's."""
    return {
        name: value
        for name, value in draft.options.items()
        if type(value) is int and value >= _LEAST_SIZE and name not in ("dim", "axis")
    }


def size_arguments(draft: Draft) -> dict[AxisSlot, int]:
    """The integer arguments that may be sizes and are on no axis, whether they are options or dimensions."""
    numbers = {AxisSlot(option): value for option, value in size_options(draft).items()}
    for dim, value in draft.sizes.items():
        if all(slot.axis is None for slot in draft.slots_of(dim)):
            numbers[draft.slots_of(dim)[0]] = value
    return numbers


def with_slot(draft: Draft, option: str) -> Draft:
    """A copy in which an option is a size of its own name, which forms may use and which may then vary."""
    slot, value = AxisSlot(option), size_options(draft)[option]
    changed = replace(draft, example={**draft.example, slot: value}, groups={**draft.groups, slot: option})
    return changed.at({option: value})


def vary_options(trials: SchemaTrials, draft: Draft) -> Draft:
    """Let each integer option take the next value on either side, if reference and kernel both take that."""
    if not draft.reference or draft.frozen or not trials.may_refine:
        return draft
    ignored = ignored_numbers(trials, draft)
    for name in size_options(draft):
        if name not in ignored:
            draft = _varied(trials, with_slot(draft, name), name) or draft
    divisors = {draft.groups[slot] for form in draft.forms.values() for slot in form.others}
    for name in sorted(divisors - {*draft.dims, *draft.options}):
        if all(slot.axis is None for slot in draft.slots_of(name)):
            draft = _varied(trials, draft, name) or draft
    return draft


def _varied(trials: SchemaTrials, draft: Draft, name: str) -> Draft | None:
    value = draft.sizes[name]
    divided = {
        draft.groups[slot]
        for slot, form in draft.forms.items()
        if draft.groups[slot] in draft.dims and any(draft.groups[other] == name for other in form.others)
    }
    whole = [each for each in divided if draft.dims[each].multiple_of % value == 0]

    def dims_for(most: int) -> dict[str, Dim]:
        """The dimensions, with those that need whole groups stepping by the largest group."""
        steps = {each: math.lcm(draft.dims[each].multiple_of, most) for each in whole}
        return {**draft.dims} | {
            each: replace(draft.dims[each], multiple_of=step, minimum=max(step, draft.dims[each].minimum))
            for each, step in steps.items()
        }

    def takes(other: int) -> bool:
        dims = dims_for(other)
        least = {each: dim.nearest_legal(dim.minimum) for each, dim in dims.items()}
        is_admitted = all(draft.example_size(each) % dims[each].multiple_of == 0 for each in whole)
        if not (is_admitted and trials.of(draft.at({**least, name: other})).is_taken):
            return False
        trial = trials.of(draft.at({name: other}))
        return trial.is_legal if divided else trial.agrees

    is_doubled = is_power_of_two(value)
    below, above = (value // 2, 2 * value) if is_doubled else (value - 1, value + 1)
    least, most = (other if takes(other) else value for other in (below, above))
    dim = Dim(minimum=least, maximum=most, power_of_two=is_doubled)
    return replace(draft, dims={**dims_for(most), name: dim}) if least < most else None
