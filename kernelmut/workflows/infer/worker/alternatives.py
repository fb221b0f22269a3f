"""Find a second value for each flag and float option that the reference's answer depends on."""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from kernelmut.substrate import Option
from kernelmut.workflows.infer.draft import Draft
from kernelmut.workflows.infer.schema import left_out_in_words
from kernelmut.workflows.infer.worker.trials import OTHER_OUTPUTS, SchemaTrials

_ABOUT_THE_INPUTS = re.compile(
    r"softplus|sigmoid|l2_?norm|normali[sz]ed|in_kernel|log|prob|sorted|clamp", re.I
)
"""The names of flags whose other value may need other inputs, as logits must then be probabilities."""
_GUARDS = re.compile(r"eps|tol", re.I)
"""The names of small numbers that correct formulas apply in different places."""
_IN_PLACE_OF_ZERO = {"smooth": 0.125, "cap": 2.0}
"""For options that 0 turns off, and that draw no random numbers: a value that turns them on."""
_LEAST_CHANGE = 1e-2


def find_alternatives(trials: SchemaTrials, draft: Draft, note: Callable[[str], None]) -> Draft:
    """Add the options' other values to a passing draft that resembles the example.

    For `check`, a value also counts if the kernel is silently wrong on it.
    """
    found: dict[str, Sequence[Option]] = {}
    for name in draft.options if draft.reference and not draft.module else ():
        if (value := _other_value(name, draft)) is None:
            continue
        changed = replace(draft, options={**draft.options, name: value})
        if (
            trials.attempt(functools.partial(_matters, trials, draft, changed), "matters", changed)
            is not True
        ):
            continue
        trial = trials.of(changed)
        is_wrong = trial.is_wrong and not (trial.crashed or trial.detail.startswith(OTHER_OUTPUTS))
        if trial.agrees or (is_wrong and trials.is_for_check and not _ABOUT_THE_INPUTS.search(name)):
            found[name] = [value]
        elif is_wrong:
            note(left_out_in_words(f"{name}={value}"))
    return replace(draft, alternatives=found)


def _other_value(name: str, draft: Draft) -> Option:
    value = draft.options[name]
    if isinstance(value, bool):
        return not value
    if not isinstance(value, float) or _GUARDS.search(name):
        return None
    if value == 0:
        return next((other for word, other in _IN_PLACE_OF_ZERO.items() if word in name.lower()), None)
    # Half of a probability, a scale or a base is one too. A pair of limits must keep its order.
    low, high = sorted((value / 2, value))
    others = (each for own, each in draft.options.items() if own != name and isinstance(each, float | int))
    is_limit = re.search("min|max|lo|hi|upper", name, re.I) and any(low <= each <= high for each in others)
    return None if is_limit else value / 2


def _matters(trials: SchemaTrials, draft: Draft, changed: Draft) -> bool:
    """Whether a changed option gives other results of the same form, and writes to no further input."""
    _, reference, inputs = trials.functions(draft)
    _, other, given = trials.functions(changed)
    usual, answers = reference(*inputs), other(*given)
    if [(y.shape, y.dtype) for y in usual] != [(y.shape, y.dtype) for y in answers]:
        return False
    if not all(torch.equal(x.double(), y.double()) for x, y in zip(inputs, given, strict=True)):
        return False
    pairs = (
        (a.double().nan_to_num(0, 0, 0), b.double().nan_to_num(0, 0, 0))
        for a, b in zip(usual, answers, strict=True)
    )
    return any(a.numel() and (a - b).abs().max() > _LEAST_CHANGE * a.abs().max() for a, b in pairs)
