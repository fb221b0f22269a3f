"""Judge a run's outputs against the exact answer, which is the reference evaluated in fp64."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kernelmut.runtime import readings
from kernelmut.spec.allowance import FP32_EPSILON, Allowance, Conditioning
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.target import extents_of
from kernelmut.substrate import Substrate
from kernelmut.substrate.sizes import size_of
from kernelmut.worker.inputs import draw_inputs
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.oracle.arithmetic import (
    FLOAT8_SUMS,
    LARGE_LOGITS,
    ONE_VALUE,
    OUT_OF_RANGE,
    arithmetic_in,
)
from kernelmut.worker.oracle.choices import exact_answer
from kernelmut.worker.oracle.comparers import OutputComparer, measures_on, take_readings
from kernelmut.worker.oracle.discrete import OpenChoices
from kernelmut.worker.oracle.exact import Move, Reference, rounding_moves, tie_breaking_moves
from kernelmut.worker.oracle.measures import ExpectedOutput
from kernelmut.worker.oracle.perturbation import with_other_roundings
from kernelmut.worker.oracle.row_sums import RowSumErrors, has_row_sums

NO_ALLOWANCE = Allowance(0.0, 0.0)
_ORDINARY_MAGNITUDE = 4.0
_SHORTEST_FLAT_RUN = 16
"""The shortest axis that can count as flat (nearly constant). A shorter one may be flat by chance."""


class RowSample(NamedTuple):
    """The slices of a large batch on which a probe is judged."""

    batch: int
    rows: torch.Tensor


class Oracle:
    """One probe's exact answer, computed once for all mutants and kept out of their reach."""

    def __init__(
        self,
        device: torch.device,
        control: Sequence[torch.Tensor],
        exact: Sequence[torch.Tensor],
        sample: RowSample | None = None,
        choices: OpenChoices | None = None,
    ) -> None:
        """Keep a reference's results: `control` in the working dtype, and `exact` in fp64."""
        self._device, self._measures = device, measures_on(device)
        self._batch = sample.batch if sample else 0
        self._rows: torch.Tensor | None = sample.rows if sample else None
        self._control, self._choices = control, choices
        self._expected = list(map(ExpectedOutput.of, exact, control))

    @staticmethod
    def of(device: torch.device, reference: Reference, sampled_rows: int = 0) -> "Oracle":
        """Build an oracle from a reference, on the whole batch or on only `sampled_rows` slices of it."""
        sample = None
        if sampled_rows:
            batch = len(reference.inputs[0])
            sample = RowSample(batch, spread_rows(batch, sampled_rows).to(device))
            reference = reference.on_rows(sample.rows)
        if not (control := reference.in_working_dtype()):
            raise ValueError("the reference returns no tensor")
        exact, has_choices = exact_answer(reference)
        dtype = reference.substrate.judged_as(narrowest_dtype([*reference.inputs, *control]))
        choices = OpenChoices(reference, exact, dtype) if has_choices else None
        return Oracle(device, control, exact, sample, choices)

    @property
    def exact(self) -> list[torch.Tensor]:
        return [each.exact.view(each.control.shape) for each in self._expected]

    def _sampled(self, reference: Reference) -> Reference:
        """The reference on the rows that this oracle judges."""
        return reference if self._rows is None else reference.on_rows(self._rows)

    @property
    def is_finite(self) -> bool:
        return bool(torch.stack([expected.exact.isfinite().all() for expected in self._expected]).all())

    def judge(self, allowance: Allowance, *, marks_choices: bool = True) -> OutputComparer:
        """A comparer of a launcher's whole outputs with the exact answer.

        With `marks_choices`, outputs that are right only thanks to an open choice get an infinite error. That
        tells `synth` that a plain comparison with the exact answer would reject them.
        """
        return self._on_whole_outputs(self._judge(allowance, marks_choices=marks_choices).measure)

    def _on_whole_outputs(
        self, measure: Callable[[torch.Tensor, Sequence[torch.Tensor]], None]
    ) -> OutputComparer:
        if (rows := self._rows) is None:
            return OutputComparer(self._control, readings.ORACLE_READINGS, measure)
        whole = [sample[:1].expand(self._batch, *sample.shape[1:]) for sample in self._control]
        return OutputComparer(
            whole, readings.ORACLE_READINGS, lambda out, ys: measure(out, [y[rows] for y in ys])
        )

    def _judge(self, allowance: Allowance, *, marks_choices: bool = False) -> OutputComparer:
        def compare(out: torch.Tensor, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
            for output, expected in zip(outputs, self._expected, strict=True):
                self._measures.against_exact(out, output, expected, allowance)
            return out

        def measure(out: torch.Tensor, outputs: Sequence[torch.Tensor]) -> None:
            if self._choices is None:
                compare(out, outputs)
                return
            found = compare(torch.zeros_like(out), self._choices.settled(outputs))
            # A protocol compares the outputs as they are with PyTorch's.
            as_given = compare(torch.zeros_like(out), outputs)
            found[readings.CONTROL_TOLERANCE] = as_given[readings.CONTROL_TOLERANCE]
            if marks_choices:
                found[readings.ERROR].masked_fill_(as_given[readings.WRONG] > found[readings.WRONG], math.inf)
            torch.maximum(out, found, out=out)

        return OutputComparer(self._control, readings.ORACLE_READINGS, measure)

    def read(self, outputs: Sequence[torch.Tensor], allowance: Allowance = NO_ALLOWANCE) -> list[float]:
        judge = self._judge(allowance)
        return take_readings(self._device, judge.readings, lambda out: judge.measure(out, outputs))

    def passes_zeros(self, allowance: Allowance) -> bool:
        return not self.read([torch.zeros_like(output) for output in self._control], allowance)[
            readings.WRONG
        ]

    def conditioning(self, reference: Reference, probe: Probe, operator_scale: float) -> Conditioning:
        moves = rounding_moves(self._control[0].device) + (tie_breaking_moves() if self.has_codes else [])
        found = self.conditioning_without_moves(reference, probe, operator_scale)
        return dataclasses.replace(found, movement=self.movement(reference, moves))

    @property
    def has_codes(self) -> bool:
        return any(is_code(output.dtype) for output in self._control)

    def movement(self, reference: Reference, moves: Sequence[Move]) -> float:
        """The largest change in the exact answer when the inputs are perturbed by each of `moves`."""
        reference = self._sampled(reference)

        def settled(moved: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            """Undo changes to integer outputs if the operator defines how its ties break.

            Such an output has one right value, however close the inputs are to a tie.
            """
            return [
                control if reference.substrate.defines_ties and not control.is_floating_point() else output
                for output, control in zip(moved, self._control, strict=True)
            ]

        judge = self._judge(NO_ALLOWANCE)

        def measure_moves(out: torch.Tensor) -> None:
            for move in moves:
                judge.measure(out, settled(reference.exact(move)))

        return take_readings(self._device, judge.readings, measure_moves)[readings.ERROR]

    def why_no_proof(self, reference: Reference, conditioning: Conditioning, error: float) -> str | None:
        """A reason why a correct implementation could have this error, although it exceeds the allowance.

        None if rounding does not explain the error.
        """
        reference = self._sampled(reference)
        arithmetic = arithmetic_in(reference)
        if arithmetic.centres_one_value:
            return ONE_VALUE
        if arithmetic.may_leave_range(reference.inputs, [each.exact for each in self._expected]):
            return OUT_OF_RANGE
        if error <= arithmetic.logit_rtol or arithmetic.may_overflow_exp:
            return LARGE_LOGITS
        if error <= arithmetic.float8_rtol:
            return FLOAT8_SUMS
        others = (with_other_roundings(reference, move) for move in rounding_moves(self._control[0].device))
        noise = max(self.read(outputs)[readings.ERROR] for outputs in others)
        return "its intermediate values round" if error <= conditioning.allowance(noise).rtol else None

    def judge_ignoring_row_sums(
        self, reference: Reference, conditioning: Conditioning
    ) -> OutputComparer | None:
        """A `judge` that ignores the errors of a softmax's row sums. None if the reference has none."""
        reference = self._sampled(reference)
        if not has_row_sums(arithmetic_in(reference)):
            return None
        errors = RowSumErrors(reference, self.exact, conditioning.epsilon)
        judge = self._judge(conditioning.allowance())
        return self._on_whole_outputs(lambda out, ys: judge.measure(out, errors.settled(ys)))

    def conditioning_without_moves(
        self, reference: Reference, probe: Probe, operator_scale: float
    ) -> Conditioning:
        """The probe's `Conditioning` with `movement` left at 0, which saves the runs on perturbed inputs."""
        reference = self._sampled(reference)
        substrate = reference.substrate
        extents = extents_of(probe.sizes, probe.options)
        terms = size_of(substrate.reduces, extents)
        if reference.backward_reduces:
            terms += size_of(reference.backward_reduces, extents)
        data = [
            x
            for x, tensor in zip(reference.inputs, substrate.tensors.values(), strict=True)
            if not tensor.initialiser
        ]
        return Conditioning(
            dtype=substrate.judged_as(probe.dtype),
            terms=terms,
            operator_scale=operator_scale,
            largest_input=largest_magnitude([x for x in reference.inputs if not is_code(x.dtype)]),
            largest_answer=largest_magnitude(
                [each.exact for each in self._expected if not is_code(each.control.dtype)]
            ),
            movement=0.0,
            control_error=self.read(self._control)[readings.ERROR],
            flat=any(_has_flat_run(x, terms) for x in data if x.is_floating_point()),
            subtracts_sums=substrate.subtracts_sums,
            largest_product=_largest_product(reference.inputs) if probe.backward else 0.0,
        )


def operator_scale(
    function: Callable[..., object], substrate: Substrate, scale_probe: Probe, device: torch.device
) -> float:
    """The largest magnitude in the exact answer to `scale_probe`, which has standard inputs."""
    inputs = draw_inputs(substrate, scale_probe, device)
    return scale_of(Reference.on(function, substrate, scale_probe, inputs).exact())


def scale_of(outputs: Sequence[torch.Tensor]) -> float:
    """The largest magnitude in the float outputs. Codes are left out, since their range is arbitrary."""
    return largest_magnitude([y for y in outputs if not is_code(y.dtype)])


def narrowest_dtype(tensors: Sequence[torch.Tensor]) -> str:
    """The name of the half type with the fewest digits among the tensors' dtypes, or else `float32`."""
    dtypes = {x.dtype for x in tensors}
    return next((name for name in ("bfloat16", "float16") if getattr(torch, name) in dtypes), "float32")


def spread_rows(batch: int, count: int) -> torch.Tensor:
    """Choose up to `count` rows of a batch: half evenly spaced, and half at the end.

    The last rows have the largest offsets, so they show index overflows.
    """
    spread = torch.linspace(0, batch - 1, max(1, count // 2), dtype=torch.float64).long()
    return torch.tensor(sorted({*spread.tolist(), *range(max(0, batch - count // 2), batch)}))


def _largest_product(inputs: Sequence[torch.Tensor]) -> float:
    return math.prod(max(1.0, largest_magnitude([x]) / _ORDINARY_MAGNITUDE) for x in inputs)


def _has_flat_run(x: torch.Tensor, terms: int) -> bool:
    """Whether `x` is nearly constant along some long axis.

    That means a standard deviation below one ULP of a sum of `terms` such values.
    """
    long_axes = [axis for axis, size in enumerate(x.shape) if size >= _SHORTEST_FLAT_RUN]
    moments = (torch.std_mean(computable(x), dim=axis) for axis in long_axes)
    flat = [(spread < terms * FP32_EPSILON * mean.abs()).any() for spread, mean in moments]
    return bool(flat) and bool(torch.stack(flat).any())


def largest_magnitude(tensors: Sequence[torch.Tensor]) -> float:
    """The largest absolute value among the finite elements of the floating-point tensors."""
    floats = [computable(x) for x in tensors if x.is_floating_point() and x.numel()]
    # Read all the norms at once. A model has hundreds of tensors, and each wait for a shared GPU is slow.
    sizes = (
        torch.stack([torch.linalg.vector_norm(x, math.inf).double() for x in floats]).tolist()
        if floats
        else []
    )
    finite = (
        size if math.isfinite(size) else float(x.nan_to_num(0, 0, 0).abs().max())
        for x, size in zip(floats, sizes, strict=True)
    )
    return max(finite, default=0.0)
