"""Run a candidate's steps, each once, and record what they have shown."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.workflows.check.messages import (
    ALLOW_SCALED,
    UNRUN,
    WRITES,
    CheckStep,
    ExcusableFault,
    OpenedCheck,
    StepStatus,
)
from kernelmut.workflows.check.plan import CheckPlan
from kernelmut.workflows.check.results import Finding, FindingKind, Gap, Layer
from kernelmut.workflows.check.retry_policy import RetryPolicy, StepResult
from kernelmut.workflows.check.session import CheckSession

OUR_FAULT = "kernelmut itself failed"
_EXCUSED_BY_SKIPPING = {
    Layer.MEMORY: WRITES,
    Layer.UPSTREAM_GRADIENT: {ExcusableFault.GRADIENT_WRITE},
    Layer.APPROXIMATION: {ExcusableFault.APPROXIMATION},
    Layer.PRECISION: {ExcusableFault.HALF_ARITHMETIC},
}


class ProbeRunner:
    """Runs steps for the pipeline, and records findings, gaps and the sizes that the candidate accepts."""

    def __init__(
        self, session: CheckSession, opened: OpenedCheck, plan: CheckPlan, skipped: frozenset[Layer]
    ) -> None:
        self.session, self.opened, self.plan = session, opened, plan
        self.policy = RetryPolicy(session, opened, plan, skipped)
        self.on_gpu = session.workers.on_gpu
        self.judged = self.configs = 0
        self.judged_at_own_sizes = self.launched = self.wants_other_kernels = False
        self._defines_backward = self._lacks_gradients = False
        self._launched_at: list[Sizes] = []
        self.right_at: list[Sizes] = []
        self.wrong_at: list[Sizes] = []
        """With `right_at`, the usual sizes at which plain forward calls on ordinary values were judged."""
        self._spilling_at: list[Sizes] = []
        """The sizes at which each further binary, as for another layout or dtype, is slow to compile."""
        self.has_judged_gradients = False
        self.first_return: StepResult | None = None
        self.seconds: dict[Layer, float] = defaultdict(float)
        self.excused = frozenset(fault for layer in skipped for fault in _EXCUSED_BY_SKIPPING.get(layer, ()))
        """The faults that steps ignore: those that the user allows, and those already found."""
        self.named_faults: list[StepResult] = []
        self.history: list[Probe] = []
        """The plain small probes on which the candidate returned a result, in order."""
        self._notes: dict[Finding, None] = dict.fromkeys(opened.findings)
        self._gaps = list(opened.gaps)
        self._skipped: dict[StepStatus, list[StepResult]] = {}
        self._results: dict[str, StepResult] = {}

    @property
    def has_backward(self) -> bool:
        """Whether the candidate has a backward pass that its caller could run."""
        return self._defines_backward and not self._lacks_gradients

    @property
    def taken(self) -> list[Sizes]:
        """The sizes at which the candidate returned an answer, preferring those that launched a kernel."""
        return self._launched_at or self.policy.returned_at

    @property
    def sound(self) -> list[Sizes]:
        """The sizes in `taken` at which ordinary values were proved right, and never wrong."""
        return [sizes for sizes in self.taken if sizes in self.right_at and sizes not in self.wrong_at]

    @property
    def suspects(self) -> list[CheckStep]:
        """The steps that were slightly too noisy to be valid, and whose error was far above that noise."""
        return [each.step for each in self._skipped.get(StepStatus.UNJUDGED, ()) if each.report.is_suspect]

    def quick_to_compile(self, shapes: list[Sizes]) -> list[Sizes]:
        """Those of these shapes at which no tile overflowed the registers, or all if there are none."""
        return [sizes for sizes in shapes if sizes not in self._spilling_at] or shapes

    def note(self, kind: FindingKind, message: str) -> None:
        self._notes[Finding(kind, message)] = None

    def add_gap(self, message: str, option: str | None) -> None:
        self._gaps.append(Gap(message, option))

    def run(self, step: CheckStep) -> StepResult:
        """Run a step of the plan, and record what it shows.

        If the step shows an `ExcusableFault`, that goes into `named_faults`, and the step runs again with the
        fault excused, to show what else is wrong.
        """
        while True:
            known = len(self._results)
            result = self.run_unplanned(dataclasses.replace(step, excused=self.excused))
            if len(self._results) > known:
                self._account(result)
            if result.report.fault is None or result.report.fault in self.excused:
                return result
            self.named_faults.append(result)
            self.excused |= {result.report.fault}

    def run_unplanned(self, step: CheckStep) -> StepResult:
        """Run a step, or return its cached result, without recording findings or gaps from it."""
        keep = self.plan.within_domain
        step = dataclasses.replace(step, probe=keep(step.probe), earlier=tuple(map(keep, step.earlier)))
        probes = [probe.recipe for probe in (*step.earlier, step.probe)]
        manner = (
            step.memory,
            step.invariant,
            step.rehearsed,
            step.poisons_outputs,
            step.warm_ups,
            sorted(step.excused),
        )
        if (name := repr((probes, manner))) not in self._results:
            started = time.perf_counter()
            self._results[name] = self._within_its_purpose(self.policy.run(step))
            self.seconds[step.layer] += time.perf_counter() - started
        return self._results[name]

    def _within_its_purpose(self, result: StepResult) -> StepResult:
        """Excuse a failure where an axis of size 1 was lengthened, unless it is a stray write.

        A kernel may be meant for that size alone, as for one step of decoding.
        """
        report = result.report
        is_excusable = report.failed and report.fault != ExcusableFault.STRAY_WRITE
        if is_excusable and self.plan.lengthens_a_unit_axis(result.step.probe.sizes):
            return result.as_status(
                StepStatus.OVERSIZED, f"it needs the problem's size of 1: {report.detail}"
            )
        return result

    def run_official(self, probe_at: Callable[[Sizes], Probe]) -> StepResult:
        """Run a probe at the official sizes, or else at the largest below them that fit the device."""
        sizes = self.plan.official_sizes
        assert sizes is not None
        while True:
            result = self.run(CheckStep(Layer.FP64, probe_at(sizes)))
            if result.report.status != StepStatus.NO_MEMORY or (smaller := self.plan.halved(sizes)) is None:
                return result
            sizes = smaller

    def _account(self, result: StepResult) -> None:
        report, probe = result.report, result.step.probe
        if result.step.poisons_outputs and report.status not in (*UNRUN, StepStatus.OUR_FAULT):
            return
        if report.lacks_gradients:
            self._lacks_gradients = True
            return
        self._notes |= dict.fromkeys(report.findings)
        self.launched |= bool(report.launched)
        self._defines_backward |= report.has_backward
        self.wants_other_kernels |= report.wants_other_kernels
        self.configs = max(self.configs, report.configs)
        if report.spills and probe.sizes not in self._spilling_at:
            self._spilling_at.append(dict(probe.sizes))
        if report.ran and not result.step.long_axis:
            self.first_return = self.first_return or result
            if not (probe.manner or result.step.large):
                self.history.append(probe)
            if report.launched and probe.sizes not in self._launched_at and not probe.manner:
                self._launched_at.append(dict(probe.sizes))
            if result.step.layer in (Layer.FP64, Layer.PROBES) and self.plan.is_ordinary(probe):
                known = {StepStatus.RIGHT: self.right_at, StepStatus.WRONG: self.wrong_at}
                known.get(report.status, []).extend([] if probe.manner else [dict(probe.sizes)])
        if report.status == StepStatus.RIGHT or report.failed:
            self.judged += 1
            self.has_judged_gradients |= probe.backward
            self.judged_at_own_sizes |= probe.sizes == self.plan.official_sizes
        else:
            self._skipped.setdefault(report.status, []).append(result)

    def first_skipped(self, *statuses: StepStatus, backward: bool = False) -> StepResult | None:
        """The first skipped step with one of these statuses, preferring one at the official sizes.

        With `backward`, only steps of the backward pass count.
        """
        found = [result for status in statuses for result in self._skipped.get(status, ())]
        found = [each for each in found if each.step.probe.backward or not backward]
        own = [each for each in found if each.step.probe.sizes == self.plan.official_sizes]
        return next(iter(own or found), None)

    def _summaries(self, *statuses: StepStatus) -> Iterator[tuple[StepStatus, str]]:
        for status in statuses:
            if result := self.first_skipped(status):
                probe, count = result.step.probe, len(self._skipped[status])
                many = "1 probe" if count == 1 else f"{count} probes, such as one"
                yield status, f"{many} at {_where(probe)}: {result.report.detail}"

    @property
    def findings(self) -> list[Finding]:
        kinds = {
            StepStatus.REFUSED: FindingKind.UNSUPPORTED,
            StepStatus.OVERSIZED: FindingKind.UNSUPPORTED,
            StepStatus.NEEDS_GPU: FindingKind.NEEDS_GPU,
            StepStatus.TOO_SLOW: FindingKind.NOT_RUN if self.on_gpu else FindingKind.NEEDS_GPU,
            StepStatus.NO_MEMORY: FindingKind.NOT_RUN,
            StepStatus.UNJUDGED: FindingKind.NOT_JUDGED,
        }
        return [*self._notes, *(Finding(kinds[status], text) for status, text in self._summaries(*kinds))]

    @property
    def gaps(self) -> list[Gap]:
        """The parts of the plan that did not run, each with any option that accepts a result without it."""
        return [*self.unrun_probes(ALLOW_SCALED if self.judged else None), *self.other_gaps]

    @property
    def other_gaps(self) -> list[Gap]:
        """The gaps that are not probes, such as weights that could not be varied."""
        return [*self._gaps, *self.policy.gaps]

    def unrun_probes(self, option: str | None) -> list[Gap]:
        """The gaps for probes that did not run. `option` accepts them, unless kernelmut itself failed."""
        ours = [Gap(f"{OUR_FAULT} on {text}") for _, text in self._summaries(StepStatus.OUR_FAULT)]
        return [*ours, *(Gap(text, option) for _, text in self._summaries(*UNRUN))]


def _where(probe: Probe) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in probe.sizes.items())
    unusual = (each for each in probe.values.values() if not each.is_plain and each.distribution != "varied")
    values = [
        f"{each.distribution} values (scale {each.scale:g}, offset {each.offset:g})" for each in unusual
    ][:1]
    return ", ".join([sizes or "the official sizes", *values, *probe.manner])
