"""Measure how much rounding alone can change one probe's answer."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from kernelmut.spec.allowance import Allowance, Conditioning
from kernelmut.spec.probes.recipe import MINUS_INFINITY, Probe
from kernelmut.worker.flags import read_flags
from kernelmut.worker.oracle.arithmetic import ONE_VALUE, OUT_OF_RANGE, Arithmetic, arithmetic_in
from kernelmut.worker.oracle.choices import SELECTIONS
from kernelmut.worker.oracle.discrete import OpenChoices
from kernelmut.worker.oracle.exact import Move, Reference, flatten_outputs, rounding_moves, tie_breaking_moves
from kernelmut.worker.oracle.nudges import tie_breaks
from kernelmut.worker.oracle.oracle import scale_of
from kernelmut.worker.oracle.perturbation import with_other_roundings
from kernelmut.worker.oracle.row_sums import RowSumErrors, has_row_sums
from kernelmut.workflows.check.worker.answer import ExactAnswer, Kinds
from kernelmut.workflows.check.worker.precision import BFLOAT16, EPSILONS, FLOAT16, Narrowed, rounded

_MOST_TERMS = 2**20
"""The cap on a sum's length when its rounding error is estimated.

A longer sequential sum loses whole digits, which is too much to excuse as rounding.
"""
_WIDER_MOVE = 4
_RANDOM_TIE_BREAKS = 3
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
Outputs = list[torch.Tensor]
Run = Callable[[], Outputs]


class NoiseSetting(NamedTuple):
    """The reference and the probe on which an answer's rounding noise is measured."""

    reference: Reference
    probe: Probe
    declared: bool
    """Whether a substrate declares the legal inputs and the lengths of sums. If not, both are inferred."""
    operator_scale: Callable[[], float | None]
    means_infinities: Callable[[], bool]
    """Whether the problem's own inputs give infinite answers, so that those are part of its meaning."""


@dataclass(frozen=True)
class Noise:
    """An estimate of how much rounding changes one probe's answer, and the allowance that follows."""

    conditioning: Conditioning
    unfair: str | None = None
    """If set, why no kernel can be expected to handle this probe, such as an input that overflows."""
    least_atol: float = 0.0

    @property
    def invalid(self) -> str | None:
        """Why a mismatch on this probe proves nothing."""
        return self.unfair or self.conditioning.why_invalid()

    @property
    def allowance(self) -> Allowance:
        rtol, atol = self.conditioning.allowance()
        return Allowance(rtol, max(atol, self.least_atol))


def arithmetic_of(answer: ExactAnswer, reference: Reference) -> Arithmetic:
    """The `Arithmetic` of a reference, measured once for each exact answer."""
    return answer.remembered("arithmetic", lambda: arithmetic_in(reference))


def settled(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting
) -> Outputs:
    """The outputs, less the errors that a rounding boundary or a tie in the reference explains."""
    if not answer.has_choices:
        return list(outputs)

    def measure() -> OpenChoices:
        others = [functools.partial(_narrowed, kinds=kinds)] if kinds else []
        return OpenChoices(setting.reference, answer.exact_with_codes, answer.judged_as(kinds), others)

    return answer.remembered(("choices", kinds), measure).settled(outputs)


def without_row_sum_errors(
    answer: ExactAnswer, outputs: Sequence[torch.Tensor], kinds: Kinds, setting: NoiseSetting
) -> Outputs:
    """The outputs, less the errors that rounding the row sums of a softmax's gradient explains."""
    if not has_row_sums(arithmetic_of(answer, setting.reference)):
        return list(outputs)
    measure = functools.partial(RowSumErrors, setting.reference, answer.exact, _epsilon(answer, kinds))
    return answer.remembered(("row sums", kinds), measure).settled(outputs)


def estimates(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> Iterator[Noise]:
    """Yield estimates of the rounding noise, each from one more run and no smaller than the one before.

    An output is wrong only if it exceeds the last estimate.
    """
    yield (noise := answer.remembered(("noise", kinds), lambda: _from_the_control(answer, kinds, setting)))
    for at, (field, measure) in enumerate(() if noise.unfair else _measurements(answer, kinds, setting)):
        error = answer.remembered(("noise", kinds, at), measure)
        if not error <= getattr(noise.conditioning, field):
            changes: dict[str, Any] = {field: error}
            noise = dataclasses.replace(
                noise, conditioning=dataclasses.replace(noise.conditioning, **changes)
            )
        yield noise


def noise_of(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> Noise:
    """The last estimate, or the one that shows the probe to be invalid."""
    for noise in estimates(answer, kinds, setting):
        if noise.invalid:
            break
    return noise


def noisy_runs(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> Iterator[Outputs]:
    """Outputs that a correct implementation might give, `settled`."""
    yield settled(answer, answer.control, kinds, setting)
    narrowed: list[Run] = [functools.partial(_narrowed, setting.reference, kinds)] if kinds else []
    for run in (
        *narrowed,
        *_with_moved_inputs(answer, kinds, setting),
        *_rounded_otherwise(answer, kinds, setting),
    ):
        yield settled(answer, run(), kinds, setting)


def _measurements(
    answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting
) -> Iterator[tuple[str, Callable[[], float]]]:
    """Yield the measurements that follow the first estimate of noise, as `(field, measure)` pairs.

    `measure()` returns an error, which replaces that field of `Conditioning` if it is larger.
    """

    def error_of(run: Run, factor: float = 1, seen_at: Kinds = kinds) -> Callable[[], float]:
        return lambda: answer.error(settled(answer, run(), kinds, setting), seen_at) / factor

    for move in _moves(answer):
        yield "movement", error_of(functools.partial(setting.reference.exact, move), seen_at=frozenset())
    if (kinds or not setting.declared) and not answer.has_choices:
        for run in _with_moved_inputs(answer, kinds, setting):
            yield "movement", error_of(run, _WIDER_MOVE)
    for run in _rounded_otherwise(answer, kinds, setting):
        yield "control_error", error_of(run)


def _from_the_control(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> Noise:
    reference, probe = setting.reference, dataclasses.replace(setting.probe, dtype=answer.dtype)
    arithmetic = arithmetic_of(answer, reference)
    if unfair := _why_unfair(answer, kinds, setting, arithmetic):
        return Noise(Conditioning(answer.judged_as(kinds), 0, 0.0, 0.0, 0.0, 0.0, 0.0), unfair)
    if not setting.declared:
        schema = dataclasses.replace(
            reference.substrate, reduces=[str(arithmetic.terms)], subtracts_sums=arithmetic.subtracts_sums
        )
        reference = dataclasses.replace(reference, substrate=schema)
    scale = setting.operator_scale() or scale_of(answer.exact_with_codes)
    found = answer.conditioning_without_moves(reference, probe, scale)
    found = dataclasses.replace(found, terms=min(found.terms, _MOST_TERMS), dtype=answer.judged_as(kinds))
    if answer.has_choices:
        control = settled(answer, answer.control, kinds, setting)
        found = dataclasses.replace(found, control_error=answer.error(control, frozenset()))
    if kinds:
        narrowed = settled(answer, _narrowed(reference, kinds), kinds, setting)
        found = dataclasses.replace(
            found,
            control_error=max(found.control_error, answer.error(narrowed, kinds)),
            largest_answer=max(found.largest_answer, found.largest_input) if FLOAT16 in kinds else 0.0,
        )
    halves = {*kinds, *([] if setting.declared else [answer.dtype])} & {FLOAT16, BFLOAT16}
    # Another correct formula may get a tiny answer by subtracting from 1, so allow an absolute error of two
    # epsilons of the half-precision dtype.
    return Noise(found, None, 2 * max(map(EPSILONS.__getitem__, halves), default=0.0) * min(1.0, scale))


def _why_unfair(
    answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting, arithmetic: Arithmetic
) -> str | None:
    inputs = setting.reference.inputs
    if arithmetic.centres_one_value:
        return ONE_VALUE
    if arithmetic.selects_masked and setting.probe.edge == MINUS_INFINITY:
        return "its mask leaves a top-k too few elements"
    if FLOAT16 in (*kinds, answer.dtype) and arithmetic.largest_score > torch.finfo(torch.float16).max:
        return "its attention scores may overflow float16"
    if setting.declared:
        overflows = any(x.dtype == torch.float16 and not x.isfinite().all() for x in inputs)
        return "an input overflows float16" if overflows else None
    if _has_values_under([x for x in inputs if x.dtype == torch.float32], _SMALLEST_NORMAL):
        return "an input underflows, and a GPU may flush it to zero"
    return OUT_OF_RANGE if arithmetic.may_leave_range(inputs, answer.exact_with_codes) else None


def _epsilon(answer: ExactAnswer, kinds: Kinds) -> float:
    return max(EPSILONS[kind] for kind in (*kinds, answer.dtype))


def _moves(answer: ExactAnswer) -> list[Move]:
    """The perturbations to apply to the inputs. Each has its own seed, so it is independent of the others."""
    device = answer.control[0].device
    roundings = [rounding_moves(device, seed)[seed] for seed in range(len(rounding_moves(device)))]
    return roundings + (tie_breaking_moves() if answer.codes else [])


def _with_moved_inputs(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> Iterator[Run]:
    """Runs of the reference with its inputs perturbed by several ULPs.

    They find a discontinuity or a kink that a perturbation of one ULP would just miss. Where the
    reference's choices are allowed for, their reach does that, and the perturbation stays at one ULP.
    """
    ulps = 1 if answer.has_choices else _WIDER_MOVE * _epsilon(answer, kinds) / EPSILONS[answer.dtype]

    def wider(move: Move) -> Move:
        return lambda x: move(x).mul_(ulps)

    return (functools.partial(setting.reference.exact, wider(move)) for move in _moves(answer))


def _rounded_otherwise(answer: ExactAnswer, kinds: Kinds, setting: NoiseSetting) -> Iterator[Run]:
    """Runs of the reference with each intermediate value rounded another way, and with ties broken anew."""
    reference = setting.reference
    yield from (functools.partial(with_other_roundings, reference, move) for move in _moves(answer)[:3])
    if answer.has_choices or reference.substrate.defines_ties:
        return
    if arithmetic_of(answer, reference).operators & SELECTIONS:
        for mode in tie_breaks(_WIDER_MOVE * _epsilon(answer, kinds), _RANDOM_TIE_BREAKS):
            yield reference.under(mode).exact


def _narrowed(reference: Reference, kinds: Kinds) -> Outputs:
    inputs = [rounded(x, kinds) for x in reference.inputs]
    with Narrowed(kinds):
        return flatten_outputs(reference.call(inputs))


def _has_values_under(tensors: list[torch.Tensor], size: float) -> bool:
    return any(read_flags(((x < size) & (x > -size) & (x != 0)).any() for x in tensors))
