"""The layers that test a candidate's addresses: reads outside a tensor, and offsets past 2^31 elements.

Much accepted code has these faults, so each is a finding unless its absence is claimed. Their steps go
straight to the session, so that an unclaimed one leaves no gap and changes no later step, however it ends.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.huge import INT32_ELEMENTS
from kernelmut.spec.probes.recipe import HUGE_TENSORS, IN_BOUNDS, Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.target import is_bundled
from kernelmut.workflows.check.faults import DistinctFaults
from kernelmut.workflows.check.messages import (
    ALLOW_SCALED,
    SMALL_ELEMENTS,
    UNRUN,
    CheckStep,
    Guards,
    StepReport,
    StepStatus,
    described_sizes,
)
from kernelmut.workflows.check.probe_runner import ProbeRunner
from kernelmut.workflows.check.results import FindingKind, Layer
from kernelmut.workflows.check.retry_policy import StepResult
from kernelmut.workflows.check.steps import CheckLimits, LayerSteps

_CONTROL_SHARE = 16
"""A stack this many times smaller is tried first. A candidate that fails on it has some other limit."""
_UNCLAIMED_SECONDS = 10.0
"""The time limit for one call on a GPU, in a layer that is not claimed."""
_SECOND_SHAPE_SECONDS = 2.0
_ORDINARY = (StepStatus.RIGHT, StepStatus.REFUSED)
_COSTLY = (*UNRUN, StepStatus.HUNG)


class AddressLayers:
    """Each public method yields the failures of one layer, and notes its findings."""

    def __init__(self, runner: ProbeRunner, limits: CheckLimits, faults: DistinctFaults) -> None:
        self._runner, self._plan, self._limits, self._faults = runner, runner.plan, limits, faults
        self._steps = LayerSteps(runner, limits)

    def outside_reads(self) -> Iterator[StepResult]:
        """Repeat some steps that were right, and watch for reads outside the kernels' tensors."""
        if not self._is_wanted(IN_BOUNDS, Layer.MEMORY):
            return
        for step in self._ragged_steps():
            result = self._run(step, IN_BOUNDS, Layer.MEMORY)
            if result.report.failed and result.layer == Layer.MEMORY:
                detail = f"{result.report.detail} ({_where(result)})"
                yield from self._reported(result, FindingKind.READS_OUTSIDE, detail)
                return
            # A config may refuse a shape.
            if result.report.worker_tainted or result.report.status not in _ORDINARY:
                self._note_unrun(IN_BOUNDS, "not all reads outside a tensor were looked for", result.report)
                return

    def _ragged_steps(self) -> Iterator[CheckStep]:
        """The base shapes, forward and backward, and then the small ones with each autotune config.

        A read past one shape's end may stay within its alignment, so a second shape is tried too. That may
        compile every config again, so it has a time limit unless `in-bounds` is claimed.
        """
        base = filter(None, map(self._right_result, [*self._steps.base_probes(), *self._backward_probes()]))
        guarded = [result for result in base if result.step.guards != Guards.NONE]
        yield from (result.step for result in guarded)
        first, second = list[CheckStep](), list[CheckStep]()
        for step, report in () if Layer.CONFIGS in self._limits.skipped else guarded:
            configs = 0 if step.large else min(report.configs, self._limits.configs or report.configs)
            # Later configs tend to have larger tiles.
            pinned = [dataclasses.replace(step.probe, config=at) for at in reversed(range(1, configs))]
            steps = first if step.probe.sizes == guarded[0].step.probe.sizes else second
            steps += [dataclasses.replace(step, probe=probe) for probe in pinned]
        yield from first
        deadline = time.monotonic() + (math.inf if IN_BOUNDS in self._plan.claims else _SECOND_SHAPE_SECONDS)
        yield from itertools.takewhile(lambda _: time.monotonic() < deadline, second)

    def _backward_probes(self) -> list[Probe]:
        sizes = self._steps.base_sizes()
        is_tried = sizes and self._runner.has_backward and Layer.GRADIENTS not in self._limits.skipped
        return self._plan.backward(sizes)[: len(sizes)] if is_tried else []

    def overflows(self) -> Iterator[StepResult]:
        """Stack copies of a probe until a tensor has over 2^31 elements, forward and then backward."""
        unrun = "no tensor of over 2^31 elements was tried"
        if not self._is_wanted(HUGE_TENSORS, Layer.PROBES, Layer.EDGES):
            return
        is_claimed = HUGE_TENSORS in self._plan.claims
        # With a claim, the plan may have a probe of its own that large.
        has_other = is_claimed and self._plan.huge(backward=False) is not None
        if why_not := self._why_not_stacked(is_claimed=is_claimed):
            if is_claimed and not has_other:
                self._runner.note(FindingKind.NOT_RUN, f"{unrun}: {why_not}")
            return
        probes = [*self._steps.base_probes(1), *self._backward_probes()[:1]]
        for step, _ in filter(None, map(self._right_result, probes)):
            result = self._stacked(step)
            if result.report.failed:
                detail = f"{result.report.detail}. It is right on a tensor {_CONTROL_SHARE} times smaller"
                yield from self._reported(result, FindingKind.OVERFLOWS_INT32, detail)
                return
            if result.report.status != StepStatus.RIGHT:
                if not has_other:
                    self._note_unrun(HUGE_TENSORS, unrun + " backward" * step.probe.backward, result.report)
                return

    def _why_not_stacked(self, *, is_claimed: bool) -> str | None:
        target = self._runner.opened.target
        if is_claimed and is_bundled(target.location) and HUGE_TENSORS in target.substrate.supports:
            return "a bundled kernel claims only a huge batch, and this problem has no such probe"
        return "that needs a GPU" if not self._runner.on_gpu and INT32_ELEMENTS > SMALL_ELEMENTS else None

    def _stacked(self, step: CheckStep) -> StepResult:
        """Run a step on a huge stack, unless a smaller stack shows that it would prove nothing."""
        probe = dataclasses.replace(step.probe, sizes=self._sizes_to_stack() or step.probe.sizes)
        step = dataclasses.replace(
            step, probe=probe, memory=Memory.NAN, specialised=True, guards=Guards.NONE, large=True, ieee=False
        )
        control = self._run(
            step, HUGE_TENSORS, Layer.PROBES, stacked_elements=INT32_ELEMENTS // _CONTROL_SHARE
        )
        if control.report.failed:
            return control.as_status(StepStatus.UNJUDGED, f"it fails on fewer: {control.report.detail}")
        is_waived = control.report.status == StepStatus.TOO_SLOW and HUGE_TENSORS in self._plan.claims
        if control.report.status != StepStatus.RIGHT and not is_waived:
            return control
        result = self._run(step, HUGE_TENSORS, Layer.PROBES, stacked_elements=INT32_ELEMENTS)
        if result.report.symptom == Layer.RUNS:
            # The worker died, so it could not say on what.
            return result.as_fault(Layer.PROBES, f"on a tensor of over 2^31 elements, {result.report.detail}")
        return result

    def _sizes_to_stack(self) -> Sizes | None:
        """The official sizes, whose proportions are realistic, halved until the control is several copies."""
        sizes = self._plan.official_sizes
        while sizes and 2 * _CONTROL_SHARE * self._plan.target.elements(sizes) > INT32_ELEMENTS:
            sizes = self._plan.halved(sizes)
        return sizes

    def _is_wanted(self, claim: str, *layers: Layer) -> bool:
        """Whether to run a layer. It is left out if it might only report a known fault again."""
        limits = self._limits
        if (
            self._faults.has_ordinary_forward_fault
            or not self._runner.launched
            or layers[0] in limits.skipped
        ):
            return False
        is_narrowed = limits.official_sizes or not limits.diagnose or bool(limits.skipped & {*layers})
        if claim in self._plan.claims:
            return claim == IN_BOUNDS or not limits.official_sizes
        return not (is_narrowed or claim in limits.excluded)

    def _right_result(self, probe: Probe) -> StepResult | None:
        """An earlier layer's result on this probe, if the candidate launched a kernel and was not wrong."""
        layer = Layer.GRADIENTS if probe.backward else Layer.PROBES
        result = self._runner.run_unplanned(CheckStep(layer, probe, excused=self._runner.excused))
        # A probe may be unjudged because zeros would pass, which has no bearing on its addresses.
        is_right = result.report.launched and result.report.status in (StepStatus.RIGHT, StepStatus.UNJUDGED)
        return result if is_right else None

    def _run(self, step: CheckStep, claim: str, layer: Layer, **how: Any) -> StepResult:
        is_limited = self._runner.on_gpu and claim not in self._plan.claims
        step = dataclasses.replace(
            step,
            layer=layer,
            probe=dataclasses.replace(step.probe, edge=claim),
            most_seconds=_UNCLAIMED_SECONDS if is_limited else math.inf,
            **how,
        )
        started = time.perf_counter()
        report = self._runner.session.run(step)
        self._runner.seconds[layer] += time.perf_counter() - started
        return StepResult(step, report)

    def _reported(self, result: StepResult, kind: FindingKind, detail: str) -> Iterator[StepResult]:
        if result.step.probe.edge in self._plan.claims:
            yield result.as_fault(result.step.layer, detail)
        else:
            self._runner.note(kind, detail)

    def _note_unrun(self, claim: str, what: str, report: StepReport) -> None:
        """Say that a layer stopped early. That leaves a gap only if it was claimed."""
        message = f"{what}: {report.detail}"
        self._runner.note(FindingKind.NOT_RUN, message)
        if claim in self._plan.claims and report.status not in (StepStatus.REFUSED, StepStatus.UNJUDGED):
            self._runner.add_gap(message, ALLOW_SCALED if report.status in _COSTLY else None)


def _where(result: StepResult) -> str:
    """A result's sizes and direction, and the config of the kernel that it names."""
    probe, report = result.step.probe, result.report
    pinned = (each.partition(": ") for each in (report.config or "").split("; "))
    configs = [config for kernel, _, config in pinned if kernel in report.detail.split()]
    return ", ".join([f"at {described_sizes(probe)}", *["backward"] * probe.backward, *configs])
