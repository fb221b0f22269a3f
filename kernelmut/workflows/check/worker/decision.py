"""Decide whether a candidate's outputs are right or wrong, or whether the probe proves nothing."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from kernelmut.spec.allowance import Allowance
from kernelmut.spec.probes.recipe import MINUS_INFINITY
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.oracle.arithmetic import FLOAT8_SUMS, LARGE_LOGITS
from kernelmut.worker.oracle.row_sums import has_row_sums
from kernelmut.workflows.check.worker.answer import ExactAnswer, Kinds
from kernelmut.workflows.check.worker.noise import (
    Noise,
    NoiseSetting,
    arithmetic_of,
    estimates,
    noisy_runs,
    settled,
    without_row_sum_errors,
)
from kernelmut.workflows.check.worker.precision import FLOAT8, FLOAT16

_MOST_UNSETTLED = 0.01
"""The largest share of elements that rounding alone may change, for an ordinary probe still to be judged."""
_EXPLAINED, _UNEXPLAINED, _LEAST_WRONG = 10, 20, 0.02
_NEARLY_VALID = 4
"""A probe is nearly valid if its noise is at most this many times the limit for a valid one."""
_MOST_FLOAT8_RTOL = 1 / 8
"""The largest allowance for fp8 products within which a result still counts as right."""
_VACUOUS = "zeros would pass"


class Decision(NamedTuple):
    """Whether outputs are wrong, or why the probe proves nothing, with the allowance that was used."""

    wrong: bool
    void: str | None
    """Why this probe proves nothing. None if it does prove the outputs right or wrong."""
    allowance: Allowance
    outputs: Sequence[torch.Tensor] = ()
    """The candidate's outputs if they are wrong, with the exact answer in each element that is not judged."""
    is_suspect: bool = False
    """Whether the probe is slightly too noisy to be valid, and the error is far above that noise."""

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
    if FLOAT8 in kinds:
        return Decision(
            False, "arithmetic in 8-bit floats has too few digits to be judged", Allowance(0.0, 0.0)
        )
    allowance, zeros = answer.floor(kinds), None
    if answer.is_wrong(outputs, kinds, allowance):
        outputs = _within_domain(answer, settled(answer, outputs, kinds, setting), setting)
        outputs = without_row_sum_errors(answer, outputs, kinds, setting)
        if answer.has_choices or has_row_sums(arithmetic_of(answer, setting.reference)):
            zeros = settled(answer, _zeroed(answer), kinds, setting)
            zeros = without_row_sum_errors(answer, zeros, kinds, setting)
        ruling = _on_floats(answer, outputs, kinds, setting)
        if ruling.void or ruling.wrong:
            return ruling._replace(outputs=(ruling.outputs or outputs) if ruling.wrong else ())
        allowance = ruling.allowance
        if answer.has_wrong_codes(outputs):
            void = _why_codes_prove_nothing(answer, kinds, setting)
            return Decision(not void, void, allowance, outputs)
    is_vacuous = (
        not answer.is_wrong(zeros, kinds, allowance) if zeros else _zeros_pass(answer, kinds, allowance)
    )
    return Decision(False, _VACUOUS if is_vacuous else None, allowance)


def _on_floats(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting
) -> Decision:
    if not answer.has_wrong_floats(outputs, kinds, answer.floor(kinds)):
        return Decision(False, None, answer.floor(kinds))
    allowance = answer.floor(kinds)
    for noise in estimates(answer, kinds, setting):
        if noise.invalid:
            ruling = _by_share(answer, outputs, kinds, setting, noise)
            failure = _on_stable_outputs(answer, outputs, kinds, setting, noise) if ruling.void else None
            return failure or ruling
        is_new, allowance = noise.allowance != allowance, noise.allowance
        if is_new and not answer.has_wrong_floats(outputs, kinds, allowance):
            return Decision(False, None, allowance)
    arithmetic = arithmetic_of(answer, setting.reference)
    if arithmetic.may_overflow_exp and not all(y.isfinite().all() for y in outputs):
        return Decision(False, LARGE_LOGITS, allowance)
    float8_rtol = arithmetic.signed_float8_rtol
    allowance = allowance._replace(rtol=max(allowance.rtol, arithmetic.logit_rtol, float8_rtol))
    if arithmetic.logit_rtol < 1 and answer.has_wrong_floats(outputs, kinds, allowance):
        return Decision(True, None, allowance)
    if float8_rtol > _MOST_FLOAT8_RTOL:
        return Decision(False, FLOAT8_SUMS, allowance)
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
    is_nearly_valid = not noise.unfair and noise.conditioning.noise() <= _NEARLY_VALID * allowance.rtol
    is_suspect = is_nearly_valid and answer.has_wrong_floats(outputs, kinds, noise.allowance)
    return Decision(False, noise.invalid, allowance, is_suspect=is_suspect)


def _on_stable_outputs(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting, noise: Noise
) -> Decision | None:
    """Judge the outputs that rounding hardly changes, on a probe that a noisy output has made invalid.

    They get the largest allowance that a valid probe can have. Returns None unless one of them is wrong.
    """
    most = noise.conditioning.most_noise
    limit = replace(noise, conditioning=replace(noise.conditioning, movement=most, control_error=most))
    arithmetic = arithmetic_of(answer, setting.reference)
    if len(outputs) == 1 or limit.invalid or max(arithmetic.logit_rtol, arithmetic.signed_float8_rtol) > most:
        return None
    exact, wide = answer.exact_with_codes, limit.allowance

    def only(kept: Collection[int], ys: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [y if at in kept else exact[at] for at, y in enumerate(ys)]

    def exceeding(among: Iterable[int], ys: Sequence[torch.Tensor], allowance: Allowance) -> set[int]:
        return {at for at in among if answer.has_wrong_floats(only([at], ys), kinds, allowance)}

    finite = (at for at, y in enumerate(outputs) if at not in answer.codes and y.isfinite().all())
    wrong, runs = exceeding(finite, outputs, wide), noisy_runs(answer, kinds, setting)
    while wrong and (noisy := next(runs, None)):
        wrong -= exceeding(wrong, noisy, wide._replace(rtol=most))
    return Decision(True, None, wide, only(wrong, outputs)) if wrong else None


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
        for y, exact, left_out in zip(map(computable, outputs), answer.exact, undefined, strict=True)
    ]


def _why_codes_prove_nothing(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> str | None:
    """Why correct code could give other codes than those that the reference's choices allow, if it could."""
    if unfair := next(estimates(answer, kinds, setting)).unfair:
        return unfair

    def measure() -> bool:
        defines_ties = setting.reference.substrate.defines_ties and not answer.has_choices
        runs = [answer.control] if defines_ties else noisy_runs(answer, kinds, setting)
        return any(map(answer.has_wrong_codes, runs))

    return "rounding decides its integer outputs" if answer.remembered(("codes", kinds), measure) else None


def _zeroed(answer: ExactAnswer) -> list[torch.Tensor]:
    """The exact answer, with zero in place of every code and every finite value."""
    return [
        torch.zeros_like(answer.codes[at]) if at in answer.codes else y.masked_fill(y.isfinite(), 0)
        for at, y in enumerate(answer.exact)
    ]


def _zeros_pass(answer: ExactAnswer, kinds: Kinds, allowance: Allowance) -> bool:
    """Whether zeros would pass in place of every finite value."""
    if any(computable(y).bool().any() for y in answer.codes.values()):
        return False
    if not (allowance.atol or FLOAT16 in (*kinds, answer.dtype)):
        floats = (y for y in answer.control if not is_code(y.dtype))
        return answer.remembered("zero", lambda: not any(y.nan_to_num(0, 0, 0).any() for y in floats))
    return answer.remembered(
        ("vacuous", kinds, allowance), lambda: not answer.has_wrong_floats(_zeroed(answer), kinds, allowance)
    )
