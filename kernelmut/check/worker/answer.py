"""One probe's exact answer, and what it makes of a candidate's outputs at a given precision."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch

from kernelmut.check.results import Element, Statistics
from kernelmut.check.worker.arithmetic import Arithmetic
from kernelmut.check.worker.precision import BFLOAT16, EPSILONS, FLOAT8, FLOAT16, Narrowed, kinds_of, rounded
from kernelmut.check.worker.stage import Stage
from kernelmut.execution import readings
from kernelmut.execution.bench import Bench
from kernelmut.execution.measures import Expected, distance_between, finite_size
from kernelmut.execution.oracle_judge import Oracle, largest_magnitude
from kernelmut.oracle.allowance import Allowance, Conditioning
from kernelmut.oracle.exact import (
    Move,
    Reference,
    flatten_outputs,
    rounding_moves,
    tie_breaking_moves,
)
from kernelmut.probe.recipe import Probe

_MOST_TERMS = 2**20
"""A longer sum that is taken strictly in order loses whole digits, which is no longer rounding."""
_WIDER_MOVE = 4
_WORST_ELEMENTS, _ELEMENTS_AT_ONCE = 5, 2**22
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


class Setting(NamedTuple):
    """What an answer needs to measure its own noise."""

    reference: Reference
    probe: Probe
    declared: bool
    """A schema says which inputs are legal and how long the sums are. Otherwise both must be found out."""
    operator_scale: Callable[[], float | None]


class Ruling(NamedTuple):
    wrong: bool
    void: str | None
    """Why this probe proves nothing."""
    allowance: Allowance


class Answer(Oracle):
    """It measures its noise only for outputs that are further off than the oracle's floor."""

    def __init__(self, stage: Stage, reference: Reference) -> None:
        super().__init__(cast(Bench, stage), reference)
        self._stage = stage
        self.control = self._control
        narrow = kinds_of(x.dtype for x in (*reference.inputs, *self._control))
        self.dtype = max(narrow, key=EPSILONS.__getitem__, default="float32")
        self._is_zero: bool | None = None
        self._allowances: dict[frozenset[str], tuple[str | None, Allowance]] = {}

    @property
    def bytes(self) -> int:
        return sum(each.exact.nbytes + each.control.nbytes for each in self._expected)

    @property
    def exact(self) -> list[torch.Tensor]:
        return [each.exact.view(each.control.shape) for each in self._expected]

    def _seen_at(self, kinds: frozenset[str]) -> list[Expected]:
        """Under fp16's smallest normal number, errors are absolute."""
        tiny = torch.finfo(torch.float16).tiny
        if FLOAT16 not in kinds:
            return self._expected
        return [each._replace(row_scale=each.row_scale + tiny) for each in self._expected]

    def _readings(
        self, outputs: Sequence[torch.Tensor], expected: Sequence[Expected], allowance: Allowance
    ) -> list[float]:
        def measure(out: torch.Tensor) -> None:
            for output, each in zip(outputs, expected, strict=True):
                if output.numel():
                    self._stage.measures.against_exact(out, output, each, allowance)

        return self._stage.read(readings.ORACLE_READINGS, measure)

    def _error(self, outputs: Sequence[torch.Tensor], kinds: frozenset[str]) -> float:
        return self._readings(outputs, self._seen_at(kinds), Allowance(0.0, 0.0))[readings.ERROR]

    def is_wrong(self, outputs: Sequence[torch.Tensor], kinds: frozenset[str], allowance: Allowance) -> bool:
        return bool(self._readings(outputs, self._seen_at(kinds), allowance)[readings.WRONG])

    def floor(self, kinds: frozenset[str]) -> Allowance:
        return Conditioning(self._judged_as(kinds), 0, 0.0, 0.0, 0.0, 0.0, 0.0).allowance()

    def _judged_as(self, kinds: frozenset[str]) -> str:
        """TF32 has the digits of fp16."""
        return BFLOAT16 if BFLOAT16 in kinds or self.dtype == BFLOAT16 else FLOAT16 if kinds else self.dtype

    def rule(self, outputs: Sequence[torch.Tensor], kinds: frozenset[str], setting: Setting) -> Ruling:
        """`kinds` are the narrow types that the candidate is allowed."""
        if FLOAT8 in (*kinds, self.dtype):
            return Ruling(False, "8-bit floats have too few digits to be judged", Allowance(0.0, 0.0))
        allowance = self.floor(kinds)
        if not self.is_wrong(outputs, kinds, allowance):
            return Ruling(False, self._vacuity(kinds, allowance), allowance)
        invalid, allowance = self.allowance(kinds, setting)
        if invalid:
            return Ruling(False, invalid, allowance)
        wrong = self.is_wrong(outputs, kinds, allowance)
        return Ruling(wrong, None if wrong else self._vacuity(kinds, allowance), allowance)

    def _vacuity(self, kinds: frozenset[str], allowance: Allowance) -> str | None:
        if allowance.atol or FLOAT16 in kinds or self.dtype == FLOAT16:
            vacuous = not self.is_wrong([torch.zeros_like(y) for y in self._control], kinds, allowance)
        else:
            if self._is_zero is None:
                self._is_zero = not any(y.any() for y in self._control)
            vacuous = self._is_zero
        return "zeros would pass" if vacuous else None

    def allowance(self, kinds: frozenset[str], setting: Setting) -> tuple[str | None, Allowance]:
        """And first, why the probe is invalid, if it is."""
        if kinds not in self._allowances:
            self._allowances[kinds] = self._measure_allowance(kinds, setting)
        return self._allowances[kinds]

    def _measure_allowance(self, kinds: frozenset[str], setting: Setting) -> tuple[str | None, Allowance]:
        reference, probe = setting.reference, dataclasses.replace(setting.probe, dtype=self.dtype)
        with Arithmetic() as arithmetic:
            reference.in_working_dtype()
        if arithmetic.centres_one_value:
            return "it normalises a single value", self.floor(kinds)
        if FLOAT16 in (*kinds, self.dtype) and arithmetic.largest_score > torch.finfo(torch.float16).max:
            return "its attention scores may overflow float16", self.floor(kinds)
        if not setting.declared:
            if unfair := self._why_unfair(reference, arithmetic):
                return unfair, self.floor(kinds)
            schema = dataclasses.replace(
                reference.substrate, reduces=[str(arithmetic.terms)], subtracts_sums=arithmetic.subtracts_sums
            )
            reference = dataclasses.replace(reference, substrate=schema)
        scale = setting.operator_scale() or largest_magnitude(self.exact)
        found = self.conditioning(reference, probe, scale)
        found = dataclasses.replace(found, terms=min(found.terms, _MOST_TERMS), dtype=self._judged_as(kinds))
        if kinds or not setting.declared:
            found = dataclasses.replace(found, movement=max(found.movement, self._movement(reference, kinds)))
        if kinds:
            narrow = [rounded(x, kinds) for x in reference.inputs]
            with Narrowed(kinds):
                control = flatten_outputs(reference.function(*narrow, **reference.options))
            found = dataclasses.replace(
                found,
                control_error=max(found.control_error, self._error(control, kinds)),
                largest_answer=max(found.largest_answer, found.largest_input) if FLOAT16 in kinds else 0.0,
            )
        rtol, atol = found.allowance()
        if halves := {*kinds, *([] if setting.declared else [self.dtype])} & {FLOAT16, BFLOAT16}:
            # Another formula may reach a tiny answer by subtracting from 1, now in a half type.
            atol = max(atol, 2 * max(map(EPSILONS.__getitem__, halves)) * min(1.0, scale))
        return found.why_invalid(), Allowance(rtol, atol)

    def _why_unfair(self, reference: Reference, arithmetic: Arithmetic) -> str | None:
        """A schema would have kept such a probe out."""
        if not self.is_finite:
            return "the exact answer is not finite"
        if any(_has_values_under(x, _SMALLEST_NORMAL) for x in reference.inputs if x.dtype == torch.float32):
            return "an input underflows, and a GPU may flush it to zero"
        if arithmetic.multiplies_along and largest_magnitude(reference.inputs) > 1:
            least = _SMALLEST_NORMAL * max(1.0, largest_magnitude(self.exact))
            if any(_has_values_under(y, least) for y in self.exact):
                return "a product spans fp32's range, which another order of multiplying may leave"
        return None

    def _movement(self, reference: Reference, kinds: frozenset[str]) -> float:
        """From wider moves, scaled back. They also find a step or a kink just out of a ULP's reach."""
        ulps = _WIDER_MOVE * max(EPSILONS[kind] for kind in (*kinds, self.dtype)) / EPSILONS[self.dtype]
        moves = rounding_moves(self._stage.device)
        if not all(y.is_floating_point() for y in self._control):
            moves += tie_breaking_moves()

        def wider(move: Move) -> Move:
            return lambda x: move(x).mul_(ulps)

        return max(self._error(reference.exact(wider(move)), kinds) for move in moves) / _WIDER_MOVE

    def details(
        self, outputs: Sequence[torch.Tensor], kinds: frozenset[str], allowance: Allowance
    ) -> tuple[list[Element], Statistics]:
        """Of the output that is most wrong."""
        seen = self._seen_at(kinds)
        found = [self._readings([y], [each], allowance) for y, each in zip(outputs, seen, strict=True)]
        at = max(range(len(outputs)), key=lambda at: (found[at][readings.WRONG], found[at][readings.ERROR]))
        expected, output = seen[at], outputs[at]
        rows, length = expected.exact.shape
        values, step = output.reshape(rows, length), max(1, _ELEMENTS_AT_ONCE // length)
        worst: list[tuple[float, int]] = []
        wrong, largest, total = 0, 0.0, 0.0
        for start in range(0, rows, step):
            exact = expected.exact[start : start + step]
            distance = distance_between(values[start : start + step].double(), exact)
            allowed = allowance.rtol * (finite_size(exact) + expected.row_scale[start : start + step, None])
            excess = distance / (allowed + allowance.atol) if output.is_floating_point() else 2 * distance
            wrong += int((excess > 1).sum())
            largest, total = max(largest, float(distance.max())), total + float(distance.sum())
            top = excess.flatten().nan_to_num(0, math.inf).topk(min(_WORST_ELEMENTS, excess.numel()))
            worst += zip(top.values.tolist(), (top.indices + start * length).tolist(), strict=True)
        elements = [
            Element(
                at,
                _index_of(place, output.shape),
                float(values[place // length, place % length]),
                float(expected.exact[place // length, place % length]),
            )
            for excess, place in sorted(worst, key=lambda each: (-each[0], each[1]))[:_WORST_ELEMENTS]
            if excess > 1
        ]
        mean, error = total / output.numel(), found[at][readings.ERROR]
        return elements, Statistics(output.numel(), wrong, largest, mean, error, *allowance)

    def differ(self, a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], allowance: Allowance) -> bool:
        """By more than the allowance, at the scale of `b`."""
        expected = [Expected.of(y.contiguous(), like) for y, like in zip(b, self._control, strict=True)]
        return bool(self._readings(a, expected, allowance)[readings.WRONG])


def _index_of(place: int, shape: Sequence[int]) -> list[int]:
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _has_values_under(x: torch.Tensor, size: float) -> bool:
    return bool(((x < size) & (x > -size) & (x != 0)).any())
