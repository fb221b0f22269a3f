"""Decide whether a candidate's outputs are right or wrong, or whether the probe proves nothing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.recipe import MINUS_INFINITY
from kernelmut.worker.oracle.arithmetic import LARGE_LOGITS
from kernelmut.workflows.check.worker.answer import ExactAnswer, Kinds
from kernelmut.workflows.check.worker.discrete import AllowedIntegers, choices_of
from kernelmut.workflows.check.worker.noise import Noise, NoiseSetting, arithmetic_of, estimates, noisy_runs
from kernelmut.workflows.check.worker.precision import FLOAT8, FLOAT16, is_product_name

_MOST_UNSETTLED = 0.01
"""The largest share of elements that rounding alone may change, for an ordinary probe still to be judged."""
_EXPLAINED, _UNEXPLAINED, _LEAST_WRONG = 10, 20, 0.02
_VACUOUS = "zeros would pass"


class Decision(NamedTuple):
    """Whether outputs are wrong, or why the probe proves nothing, with the allowance that was used."""

    wrong: bool
    void: str | None
    """Why this probe proves nothing. None if it does prove the outputs right or wrong."""
    allowance: Allowance
    outputs: Sequence[torch.Tensor] = ()
    """The candidate's outputs if they are wrong, with the exact answer in each element that is not judged."""

    @property
    def right(self) -> bool:
        return not (self.wrong or self.void)

    @property
    def is_vacuous(self) -> bool:
        return self.void == _VACUOUS


def rule(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting
) -> Decision:
    """Judge outputs against the exact answer.

    Rounding noise is measured only if their error exceeds the smallest allowance, `answer.floor`.
    """
    if FLOAT8 in (*kinds, answer.dtype):
        return Decision(False, "8-bit floats have too few digits to be judged", Allowance(0.0, 0.0))
    allowance = answer.floor(kinds)
    if answer.has_wrong_floats(outputs, kinds, allowance):
        outputs = _within_domain(answer, outputs, setting)
        ruling = _on_floats(answer, outputs, kinds, setting)
        if ruling.void:
            return ruling
        operators = arithmetic_of(answer, setting.reference).operators if answer.has_float8_inputs else ()
        if ruling.wrong and any(map(is_product_name, operators)):
            return Decision(False, "tensor cores sum products of 8-bit floats with few digits", allowance)
        if ruling.wrong:
            return ruling._replace(outputs=_with_ties_settled(answer, outputs, kinds, setting))
        allowance = ruling.allowance
    zeros = [torch.zeros_like(y) if at in answer.integers else y for at, y in enumerate(answer.control)]
    if answer.has_wrong_integers(outputs):
        if setting.reference.substrate.defines_ties and answer.has_wrong_integers(answer.control):
            return Decision(False, "rounding decides its integer outputs", allowance)
        outputs, zeros = (_with_ties_settled(answer, each, kinds, setting) for each in (outputs, zeros))
        if answer.has_wrong_integers(outputs):
            unfair = next(estimates(answer, kinds, setting)).unfair
            return Decision(not unfair, unfair, allowance, outputs)
    return Decision(False, _VACUOUS if _passes(answer, zeros, kinds, allowance) else None, allowance)


def _on_floats(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting
) -> Decision:
    if not answer.has_wrong_floats(outputs, kinds, answer.floor(kinds)):
        return Decision(False, None, answer.floor(kinds))
    allowance = answer.floor(kinds)
    for noise in estimates(answer, kinds, setting):
        if noise.invalid:
            return _by_share(answer, outputs, kinds, setting, noise)
        is_new, allowance = noise.allowance != allowance, noise.allowance
        if is_new and not answer.has_wrong_floats(outputs, kinds, allowance):
            return Decision(False, None, allowance)
    arithmetic = arithmetic_of(answer, setting.reference)
    if arithmetic.may_overflow_exp and not all(y.isfinite().all() for y in outputs):
        return Decision(False, LARGE_LOGITS, allowance)
    allowance = allowance._replace(rtol=max(allowance.rtol, arithmetic.logit_rtol))
    if arithmetic.logit_rtol < 1 and answer.has_wrong_floats(outputs, kinds, allowance):
        return Decision(True, None, allowance)
    is_unsettled = arithmetic.logit_rtol > noise.conditioning.most_noise
    return Decision(False, LARGE_LOGITS if is_unsettled else None, allowance)


def _by_share(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting, noise: Noise
) -> Decision:
    """Judge by how many elements are wrong, and not by how far off they are.

    This is for probes on which rounding alone changes a few elements greatly, as at a discontinuity.
    """
    allowance = Allowance(noise.conditioning.most_noise, noise.allowance.atol)
    values = setting.probe.values.values()
    is_ordinary = all(each.is_plain or each.distribution == "varied" for each in values)
    if is_ordinary and not noise.unfair and noise.conditioning.noise() > allowance.rtol:

        def measure() -> float:
            largest = 0.0
            for noisy in noisy_runs(answer, kinds, setting):
                if (largest := max(largest, answer.wrong_share(noisy, kinds, allowance))) > _MOST_UNSETTLED:
                    break
            return largest

        unsettled = answer.remembered(("unsettled", kinds), measure)
        share = answer.wrong_share(outputs, kinds, allowance)
        is_wrong = share > max(_UNEXPLAINED * unsettled, _LEAST_WRONG)
        if unsettled <= _MOST_UNSETTLED and (is_wrong or share <= _EXPLAINED * unsettled):
            return Decision(is_wrong, None, allowance)
    return Decision(False, noise.invalid, allowance)


def _within_domain(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], setting: NoiseSetting
) -> list[torch.Tensor]:
    """The outputs, with the exact answer put in wherever the inputs are outside the operator's domain."""
    if setting.declared or answer.is_finite:
        return list(outputs)
    keeps_infinities = setting.means_infinities()
    undefined = [exact.isnan() if keeps_infinities else ~exact.isfinite() for exact in answer.exact]
    if not any(each.any() for each in undefined):
        return list(outputs)
    # Another correct formula may spread NaN or infinity to more elements, unless it comes from a -inf mask.
    spreads = setting.probe.edge != MINUS_INFINITY or any(exact.isnan().any() for exact in answer.exact)
    return [
        torch.where(left_out | (~y.isfinite() & spreads), exact, y) if y.is_floating_point() else y
        for y, exact, left_out in zip(outputs, answer.exact, undefined, strict=True)
    ]


def _with_ties_settled(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting
) -> list[torch.Tensor]:
    """The outputs, with the exact answer in place of each integer output whose errors rounding explains."""
    if setting.reference.substrate.defines_ties or not answer.has_wrong_integers(outputs):
        return list(outputs)

    def measure() -> dict[int, AllowedIntegers]:
        runs = noisy_runs(answer, kinds, setting)
        return choices_of(setting.reference, answer.integers, runs, answer.floor(kinds).rtol)

    choices = answer.remembered(("choices", kinds), measure)
    # Casting NaN or infinity to an integer gives a result that depends on the hardware.
    is_undefined = not setting.declared and arithmetic_of(answer, setting.reference).casts_non_finite
    return [
        answer.integers[at] if at in choices and (is_undefined or choices[at].admit(y)) else y
        for at, y in enumerate(outputs)
    ]


def _passes(answer: ExactAnswer, zeros: Sequence[torch.Tensor], kinds: Kinds, allowance: Allowance) -> bool:
    """Whether zeros would pass in place of every finite value."""
    if answer.has_wrong_integers(zeros):
        return False

    def measure() -> bool:
        zeroed = [exact.masked_fill(exact.isfinite(), 0) for exact in answer.exact]
        return not answer.has_wrong_floats(zeroed, kinds, allowance)

    if not (allowance.atol or FLOAT16 in (*kinds, answer.dtype)):
        floats = (y for y in answer.control if y.is_floating_point())
        return answer.remembered("zero", lambda: not any(y.nan_to_num(0, 0, 0).any() for y in floats))
    return answer.remembered(("vacuous", kinds, allowance), measure)
