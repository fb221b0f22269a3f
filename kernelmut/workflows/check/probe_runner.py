"""Keep account of what a candidate's steps have shown."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.workflows.check.messages import ALLOW_SCALED, WRITES, Fault, Opened, Status, Step
from kernelmut.workflows.check.plan import Plan
from kernelmut.workflows.check.results import Finding, Gap, Kind, Layer
from kernelmut.workflows.check.retry_policy import Heard, Runner
from kernelmut.workflows.check.session import Session

OUR_FAULT = "kernelmut itself failed"
_EXCUSED_BY_SKIPPING = {
    Layer.MEMORY: WRITES,
    Layer.UPSTREAM_GRADIENT: {Fault.GRADIENT_WRITE},
    Layer.APPROXIMATION: {Fault.APPROXIMATION},
    Layer.PRECISION: {Fault.HALF_ARITHMETIC},
}
_UNRUN = (Status.NEEDS_GPU, Status.TOO_SLOW, Status.NO_MEMORY)


class Hearing:
    def __init__(self, session: Session, opened: Opened, plan: Plan, skipped: frozenset[Layer]) -> None:
        self.session, self.opened, self.plan = session, opened, plan
        self.runner = Runner(session, opened, plan, skipped)
        self.on_gpu = session.station.on_gpu
        self.judged = self.configs = 0
        self.judged_at_own_sizes = self.launched = self.has_backward = self.wants_other_kernels = False
        self._launched_at: list[Sizes] = []
        self.first_return: Heard | None = None
        self.seconds: dict[Layer, float] = defaultdict(float)
        self.excused = frozenset(fault for layer in skipped for fault in _EXCUSED_BY_SKIPPING.get(layer, ()))
        """The faults that the user allows, and those that have been found already."""
        self.named_faults: list[Heard] = []
        self.history: list[Probe] = []
        """The small probes that it has returned on, in order."""
        self._notes: dict[Finding, None] = dict.fromkeys(opened.findings)
        self._gaps = list(opened.gaps)
        self._skipped: dict[Status, list[Heard]] = {}
        self._heard: dict[str, Heard] = {}

    @property
    def taken(self) -> list[Sizes]:
        """The sizes at which it returned an answer. Those that it leaves to PyTorch try no kernel."""
        return self._launched_at or self.runner.returned_at

    def note(self, kind: Kind, message: str) -> None:
        self._notes[Finding(kind, message)] = None

    def leave_out(self, message: str, option: str | None) -> None:
        self._gaps.append(Gap(message, option))

    def hear(self, step: Step) -> Heard:
        """A fault that has a name is noted and excused, so that the step shows what else is wrong."""
        while True:
            known = len(self._heard)
            heard = self.try_out(dataclasses.replace(step, excused=self.excused))
            if len(self._heard) > known:
                self._account(heard)
            if heard.report.fault is None or heard.report.fault in self.excused:
                return heard
            self.named_faults.append(heard)
            self.excused |= {heard.report.fault}

    def try_out(self, step: Step) -> Heard:
        """Run a step that is no part of the plan."""
        keep = self.plan.keeps_promises
        step = dataclasses.replace(step, probe=keep(step.probe), earlier=tuple(map(keep, step.earlier)))
        probes = [probe.recipe for probe in (*step.earlier, step.probe)]
        manner = (
            step.memory,
            step.invariant,
            step.rehearsed,
            step.spoiling,
            step.warm_ups,
            sorted(step.excused),
        )
        if (name := repr((probes, manner))) not in self._heard:
            started = time.perf_counter()
            self._heard[name] = self.runner.run(step)
            self.seconds[step.layer] += time.perf_counter() - started
        return self._heard[name]

    def hear_official(self, probe_at: Callable[[Sizes], Probe]) -> Heard:
        """At the official sizes, or else at the largest below them that fit the device's memory."""
        sizes = self.plan.official_sizes
        assert sizes is not None
        while True:
            heard = self.hear(Step(Layer.FP64, probe_at(sizes)))
            if heard.report.status != Status.NO_MEMORY or (smaller := self.plan.halved(sizes)) is None:
                return heard
            sizes = smaller

    def _account(self, heard: Heard) -> None:
        report, probe = heard.report, heard.step.probe
        if heard.step.spoiling and report.status not in (*_UNRUN, Status.OUR_FAULT):
            return
        if heard.step.is_long and report.status in _UNRUN:
            self.note(Kind.NOT_RUN, f"a size past the problem's own, {_where(probe)}: {report.detail}")
            return
        self._notes |= dict.fromkeys(report.findings)
        self.launched |= bool(report.launched)
        self.has_backward |= report.has_backward
        self.wants_other_kernels |= report.wants_other_kernels
        self.configs = max(self.configs, report.configs)
        if report.ran and not heard.step.is_long:
            self.first_return = self.first_return or heard
            if not (probe.manner or heard.step.large):
                self.history.append(probe)
            if report.launched and probe.sizes not in self._launched_at and not probe.manner:
                self._launched_at.append(dict(probe.sizes))
        if report.status == Status.RIGHT or report.failed:
            self.judged += 1
            self.judged_at_own_sizes |= probe.sizes == self.plan.official_sizes
        else:
            self._skipped.setdefault(report.status, []).append(heard)

    def first_skipped(self, *statuses: Status) -> Heard | None:
        """One at the problem's own sizes, if there is one."""
        found = [heard for status in statuses for heard in self._skipped.get(status, ())]
        own = [each for each in found if each.step.probe.sizes == self.plan.official_sizes]
        return next(iter(own or found), None)

    def _summaries(self, *statuses: Status) -> Iterator[tuple[Status, str]]:
        for status in statuses:
            if heard := self.first_skipped(status):
                probe, count = heard.step.probe, len(self._skipped[status])
                many = "1 probe" if count == 1 else f"{count} probes, such as one"
                yield status, f"{many} at {_where(probe)}: {heard.report.detail}"

    @property
    def findings(self) -> list[Finding]:
        kinds = {
            Status.REFUSED: Kind.UNSUPPORTED,
            Status.NEEDS_GPU: Kind.NEEDS_GPU,
            Status.TOO_SLOW: Kind.NOT_RUN if self.on_gpu else Kind.NEEDS_GPU,
            Status.NO_MEMORY: Kind.NOT_RUN,
            Status.UNJUDGED: Kind.NOT_JUDGED,
        }
        return [*self._notes, *(Finding(kinds[status], text) for status, text in self._summaries(*kinds))]

    @property
    def gaps(self) -> list[Gap]:
        """With those that an option accepts."""
        ours = [Gap(f"{OUR_FAULT} on {text}") for _, text in self._summaries(Status.OUR_FAULT)]
        unrun = [Gap(text, ALLOW_SCALED if self.judged else None) for _, text in self._summaries(*_UNRUN)]
        return [*ours, *unrun, *self._gaps, *self.runner.gaps]


def _where(probe: Probe) -> str:
    sizes = " ".join(f"{name}={size}" for name, size in probe.sizes.items())
    return ", ".join([sizes or "the official sizes", *probe.manner])
