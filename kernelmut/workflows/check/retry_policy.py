"""Run a step so that only the candidate's own faults count against it."""

import dataclasses
import time
from collections.abc import Mapping
from typing import NamedTuple

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.pool import INITIAL
from kernelmut.spec.probes.recipe import NAN, Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.lowered_model import WEIGHTS
from kernelmut.substrate import Option
from kernelmut.workflows.check.messages import (
    OWN_WEIGHTS,
    SKIP_WEIGHTS,
    SLOW_TO_COMPILE,
    TRAINING,
    CheckStep,
    Guards,
    OpenedCheck,
    StepReport,
    StepStatus,
)
from kernelmut.workflows.check.plan import CheckPlan
from kernelmut.workflows.check.results import Gap, Layer
from kernelmut.workflows.check.session import MEMORY_PAUSES, CheckSession
from kernelmut.workflows.check.source import traits_of

_INTERPRETED_ELEMENTS, _INTERPRETED_OFFICIAL_ELEMENTS = 2**22, 2**20
_SURELY_QUICK_ELEMENTS = 2**13
"""Up to this many elements, a program that times out on the interpreter must be in an endless loop."""
_SECOND_CHANCES = 2
_OUT_OF_TIME = "it outran the time limit"
_ENDINGS = (StepStatus.REFUSED, StepStatus.NEEDS_GPU, StepStatus.OVERSIZED)
_JUDGED_BY_VALUES = (StepStatus.RIGHT, StepStatus.WRONG, StepStatus.UNJUDGED)


class StepResult(NamedTuple):
    """A step as it was really run, with its report."""

    step: CheckStep
    """The step with the guards and options that it really ran with."""
    report: StepReport

    @property
    def layer(self) -> Layer:
        return self.report.symptom or self.step.layer

    def as_fault(self, layer: Layer, detail: str) -> "StepResult":
        return self._replace(
            report=dataclasses.replace(self.report, status=StepStatus.FAULTY, symptom=layer, detail=detail)
        )

    def as_status(self, status: StepStatus, detail: str) -> "StepResult":
        return self._replace(
            report=dataclasses.replace(self.report, status=status, detail=detail, fault=None)
        )

    def at_its_call(self) -> "StepResult":
        """If one of the step's `earlier` calls failed, the result with that call as the step's main probe."""
        if (at := self.report.earlier_call) is None:
            return self
        earlier = self.step.earlier
        step = dataclasses.replace(self.step, probe=earlier[at], earlier=earlier[:at], warm_ups=0)
        return StepResult(step, dataclasses.replace(self.report, earlier_call=None))


class RetryPolicy:
    """Runs a step again where our own setup may have caused its failure.

    It remembers what the candidate needs: weaker guards, specialised binaries or other handling of weights.
    """

    def __init__(
        self, session: CheckSession, opened: OpenedCheck, plan: CheckPlan, skipped: frozenset[Layer]
    ) -> None:
        self._session, self._opened, self._plan, self._skipped = session, opened, plan, skipped
        self._on_gpu = session.workers.on_gpu
        self.traits = traits_of(session.request.candidate.path)
        self.gaps: list[Gap] = []
        self.doubted = False
        """Whether wrong values were left unjudged because the weights could not be paired."""
        self.varies_weights = Layer.WEIGHTS not in skipped
        self.returned_at: list[Sizes] = []
        self._returned_forms: set[str] = set()
        self._known_endings: dict[str, StepResult] = {}
        """Steps that could not run, by `Probe.form`. Probes that differ only in values reuse them."""
        self._reading: Mapping[str, Option] = {}
        self._specialised, self._guards = False, Guards.ARENA
        self._second_chances = _SECOND_CHANCES
        """Retries left for a candidate that raises, in case our guards or shared binary caused that."""
        self._too_slow = _INTERPRETED_ELEMENTS + 1
        self._too_long: list[Sizes] = []
        self._has_judged = self._lacked_memory = self._watches_driver = False
        self._uses_tf32 = self._has_large_twin = False

    def run(self, step: CheckStep) -> StepResult:
        if step.probe.edge == NAN:
            # No retries: neither precision nor the pairing of weights can explain a dropped NaN.
            return self._run(step)
        result = self._with_ieee_twin(step)
        if result.report.status == StepStatus.WRONG and self._opened.doubt:
            self.doubted = True
            result = result.as_status(StepStatus.UNJUDGED, self._opened.doubt)
        return result if step.poisons_outputs else self._learnt_from(result.at_its_call())

    def _with_ieee_twin(self, step: CheckStep) -> StepResult:
        """Run a step, and again with IEEE products if it used TF32.

        The wider allowance for TF32 could hide another fault, so the IEEE run decides the result.
        """
        is_exempt = self._session.request.full_precision or Layer.PRECISION in self._skipped
        if is_exempt or step.ieee or step.poisons_outputs:
            return self._run_with_retries(step)
        probe, as_ieee = step.probe, dataclasses.replace(step, ieee=True)
        is_large, is_pinned = self._plan.is_large(probe.sizes), bool(probe.config or probe.cold_tuner)
        twin = None
        if self._uses_tf32 and not (is_large or is_pinned or probe.sizes == self._plan.official_sizes):
            twin = self._run_with_retries(as_ieee)
            if twin.report.ran or twin.report.failed:
                return twin
        result = self._run_with_retries(step)
        report = result.report
        if not (report.used_tf32 and report.status in _JUDGED_BY_VALUES):
            return result
        self._uses_tf32 = True
        has_had_one = is_pinned or (is_large and self._has_large_twin)
        if report.status == StepStatus.RIGHT and has_had_one and not report.used_half:
            return result
        self._has_large_twin |= is_large
        twin = twin or self._run_with_retries(dataclasses.replace(as_ieee, configs_ahead=0))
        if twin.report.ran or twin.report.failed:
            return twin._replace(report=dataclasses.replace(twin.report, findings=report.findings))
        message = (
            f"its TF32 products could hide a fault, and it does not run with IEEE ones: {twin.report.detail}"
        )
        self.gaps.append(Gap(message, "--skip precision"))
        return result

    def _run_with_retries(self, step: CheckStep) -> StepResult:
        """Run a step, and again with another setup if the candidate raised, hung or was wrong."""
        result = self._run(step)
        if result.report.status == StepStatus.KEEPS_TENSORS:
            self._guards = Guards.RED_ZONES
            result = self._run(step)
        if (
            result.report.status == StepStatus.REFUSED
            and self._second_chances
            and not (step.ieee or step.probe.edge)
        ):
            self._second_chances -= 1
            self._known_endings.clear()
            result = self._as_it_was_written(result) or result
        if result.report.status == StepStatus.HUNG:
            result = self._after_hang(result)
        if result.report.kernel_raised and result.step.probe.form not in self._known_endings:
            result = self._after_interpreter_error(result)
        is_unseen = self._on_gpu and result.report.launched is False and not self._watches_driver
        if is_unseen and Layer.LAUNCH not in self._skipped:
            # Use a fresh worker, so that any CUDA graph is captured again while launches are counted.
            self._watches_driver = True
            self._session.end_worker()
            result = self._run(step)
        if (
            result.report.status in (StepStatus.WRONG, StepStatus.UNJUDGED)
            and result.report.ran
            and not self._has_judged
        ):
            result = self._read_otherwise(step, result.report.status) or result
        if result.report.status == StepStatus.WRONG and not result.step.earlier:
            result = self._with_starting_weights(result) or result
        return result

    def _as_read(self, probe: Probe) -> Probe:
        values = (
            {**probe.values, WEIGHTS: INITIAL} if self._plan.is_model and not self.varies_weights else None
        )
        return dataclasses.replace(
            probe, values=values or probe.values, options={**probe.options, **self._reading}
        )

    def _run(self, step: CheckStep) -> StepResult:
        probe, elements = step.probe, self._plan.target.elements(step.probe.sizes)
        is_large, is_own = self._plan.is_large(probe.sizes), probe.sizes == self._plan.official_sizes
        guards = Guards.NONE if step.poisons_outputs else self._guards
        if guards == Guards.ARENA and (is_large or step.earlier):
            # The arena frees nothing during a call, so a large probe may not fit. It is also wiped between
            # calls, which would destroy the state that earlier calls leave.
            guards = Guards.RED_ZONES
        step = dataclasses.replace(
            step,
            probe=self._as_read(probe),
            earlier=tuple(map(self._as_read, step.earlier)),
            specialised=self._specialised or is_large or is_own,
            guards=guards,
            large=is_large,
            long_axis=self._plan.long_axis(probe.sizes),
            watches_driver=self._watches_driver,
            # The memory layer mostly skips large probes, so fill with NaN here. Zeros could hide an output
            # that is never written.
            memory=Memory.NAN if is_large and step.memory == Memory.ZEROS else step.memory,
        )
        if not self._on_gpu and probe.dtype == "bfloat16":
            return StepResult(step, StepReport(StepStatus.NEEDS_GPU, "the interpreter has no true bfloat16"))
        most = min(self._too_slow - 1, _INTERPRETED_OFFICIAL_ELEMENTS if is_own else _INTERPRETED_ELEMENTS)
        if not self._on_gpu and (elements > most or self._plan.elements(probe) > _INTERPRETED_ELEMENTS):
            return StepResult(step, StepReport(StepStatus.TOO_SLOW, "it is too large for the interpreter"))
        if probe.form in self._known_endings and not (is_own and probe.has_plain_values):
            known = self._known_endings[probe.form]
            return StepResult(dataclasses.replace(step, compiles_only=known.step.compiles_only), known.report)
        if step.long_axis and probe.sizes in self._too_long:
            return StepResult(step, StepReport(StepStatus.TOO_SLOW, _OUT_OF_TIME))
        report = self._session.run(step)
        for pause in () if is_large or step.long_axis or self._lacked_memory else MEMORY_PAUSES:
            if report.status == StepStatus.NO_MEMORY:
                time.sleep(pause)
                report = self._session.run(step)
        if step.long_axis:
            if report.status in (StepStatus.HUNG, StepStatus.TOO_SLOW):
                self._too_long.append(dict(probe.sizes))
                report = StepReport(StepStatus.TOO_SLOW, _OUT_OF_TIME)
            return StepResult(step, report)
        self._lacked_memory |= report.status == StepStatus.NO_MEMORY
        if report.status == StepStatus.TOO_SLOW:
            self._too_slow = elements
        return StepResult(step, report)

    def _as_it_was_written(self, refused: StepResult) -> StepResult | None:
        """Retry a step on which the candidate raised, in case our shared binary or our guards caused that.

        Triton's usual specialisation is tried first, and then weaker guards. Returns None if neither helps.
        """
        step, before = refused.step, (self._specialised, self._guards)
        if self._on_gpu and not step.specialised:
            self._specialised = True
            if (result := self._run(step)).report.ran:
                return result
        for self._guards in list(Guards)[list(Guards).index(step.guards) + 1 :]:
            if (result := self._run(step)).report.ran:
                if self._guards == Guards.NONE and result.report.launched:
                    self.gaps.append(
                        Gap("it ran without memory guards, since it fails in them", "--skip memory")
                    )
                return result
        self._specialised, self._guards = before
        return None

    def _after_hang(self, result: StepResult) -> StepResult:
        elements = self._plan.elements(result.step.probe)
        if self._on_gpu and self.returned_at and result.step.large:
            return result.as_status(StepStatus.TOO_SLOW, _OUT_OF_TIME)
        # The interpreter runs programs in turn, so a program that waits for a later one never finishes.
        if not self._on_gpu and (elements > _SURELY_QUICK_ELEMENTS or self.traits.synchronises):
            self._too_slow = self._plan.target.elements(result.step.probe.sizes)
            return result.as_status(StepStatus.TOO_SLOW, "it is too slow on the interpreter")
        # Another process can hold up the whole device, so a hang must happen again in a fresh worker.
        result = self._run(result.step)
        return (
            result.as_fault(Layer.RUNS, result.report.detail)
            if result.report.status == StepStatus.HUNG
            else result
        )

    def _after_interpreter_error(self, result: StepResult) -> StepResult:
        """Compile a kernel that raised on the interpreter, to learn whether the kernel is at fault.

        The interpreter lacks parts of Triton, so an error there proves nothing.
        """
        compiled = self.compiled(result)
        if compiled.report.status != StepStatus.REFUSED:
            return result
        report = dataclasses.replace(compiled.report, is_misnamed=result.report.is_misnamed)
        return compiled._replace(report=report)

    def compiled(self, interpreted: StepResult) -> StepResult:
        """Compile an interpreted step's kernels for a GPU. The status is `REFUSED` if a compilation fails."""
        step = dataclasses.replace(
            interpreted.step, compiles_only=True, guards=Guards.NONE, earlier=(), warm_ups=0
        )
        result = StepResult(step, self._session.run(step))
        # Compiled kernels are not run, so a launcher that reads their results may pass nonsense to the next
        # launch. An error counts only for a launch that the interpreted run made too.
        if result.report.status == StepStatus.REFUSED and not {*result.report.launches} & {
            *interpreted.report.launches
        }:
            return result.as_status(StepStatus.UNJUDGED, "")
        return result

    def _read_otherwise(self, step: CheckStep, status: StepStatus) -> StepResult | None:
        """Retry a wrong step with transposed or the candidate's own weights, or an unjudged one in eval mode.

        Returns the first result that is right, and keeps its options for later steps. None if none is right.
        """
        before = self._reading
        fitting = (
            each for each in self._opened.readings if (TRAINING in each) != (status == StepStatus.WRONG)
        )
        for self._reading in [each for each in fitting if each != before]:
            if (result := self._run(step)).report.status != StepStatus.RIGHT:
                continue
            if TRAINING in self._reading:
                message = "its random draws are its own, so it was judged in eval mode alone"
                self.gaps.append(Gap(message, "--skip training"))
            if OWN_WEIGHTS in self._reading:
                self._keep_weights("it is right only with its own starting weights")
            return result
        self._reading = before
        return None

    def _with_starting_weights(self, wrong: StepResult) -> StepResult | None:
        """Retry a wrong step with the model's initial weights. None if that does not apply.

        The constructor may have computed a tensor from a weight, and that tensor goes stale when we change
        the weight.
        """
        if not self._opened.may_derive_weights or wrong.step.probe.values[WEIGHTS] == INITIAL:
            return None
        self.varies_weights = False
        result = self._run(wrong.step)
        self.varies_weights = True
        if result.report.status != StepStatus.WRONG:
            self._keep_weights("it is wrong with other weights, but not all of its tensors have a sure pair")
        return result

    def _keep_weights(self, reason: str) -> None:
        self.varies_weights = False
        self.gaps.append(
            Gap(f"{reason}, so the weights were not varied (--weights pairs them)", SKIP_WEIGHTS)
        )

    def _learnt_from(self, result: StepResult) -> StepResult:
        step, report = result
        probe = step.probe
        self._has_judged |= report.status == StepStatus.RIGHT or report.failed
        if report.ran:
            self._returned_forms.add(probe.form)
            if probe.sizes not in self.returned_at and not (probe.manner or step.long_axis):
                self.returned_at.append(dict(probe.sizes))
            if probe.sizes != self._plan.official_sizes:
                self._second_chances = 0
        elif (
            report.status in _ENDINGS or report.detail == SLOW_TO_COMPILE
        ) and probe.form not in self._returned_forms:
            self._known_endings[probe.form] = result
        # Raising after calls at other sizes is allowed, since a module may fix its sizes on its first call.
        elif report.has_finite_answer and all(each.sizes == probe.sizes for each in step.earlier):
            return result.as_fault(Layer.RUNS, f"it raises on inputs like those it took: {report.detail}")
        return result
