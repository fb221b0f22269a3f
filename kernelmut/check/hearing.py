"""Run steps so that only the candidate's own faults count against it, and keep account of what they show."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kernelmut.check.messages import TRAINING, Opened, Report, Status, Step
from kernelmut.check.plan import Plan
from kernelmut.check.results import Finding, Kind, Layer
from kernelmut.check.source import traits_of
from kernelmut.check.station import MEMORY_PAUSES, Session
from kernelmut.matrix.rows import Memory
from kernelmut.probe.recipe import Probe
from kernelmut.probe.shapes import Sizes
from kernelmut.substrate.schema import Option

_INTERPRETED_ELEMENTS, _INTERPRETED_OFFICIAL_ELEMENTS = 2**22, 2**20
_SURELY_QUICK_ELEMENTS = 2**13
"""The interpreter is slow, but on so few elements only an endless loop keeps one program going."""
_SECOND_CHANCES = 2


class Heard(NamedTuple):
    step: Step
    """As it was really run."""
    report: Report

    @property
    def layer(self) -> Layer:
        return self.report.symptom or self.step.layer

    def as_fault(self, layer: Layer, detail: str) -> "Heard":
        return self._replace(
            report=dataclasses.replace(self.report, status=Status.FAULTY, symptom=layer, detail=detail)
        )


class Hearing:
    def __init__(self, session: Session, opened: Opened, plan: Plan) -> None:
        self.session, self.opened, self.plan = session, opened, plan
        self.on_gpu = session.station.on_gpu
        self.judged = 0
        self.judged_at_own_sizes = self.launched = self.has_backward = False
        self.configs = 0
        self.traits = traits_of(session.matter.candidate.path)
        self._returned_at: list[Sizes] = []
        self._launched_at: list[Sizes] = []
        self.first_return: Heard | None = None
        self.first_refusal: Heard | None = None
        self.seconds: dict[Layer, float] = defaultdict(float)
        self.doubted: str | None = None
        """Set once wrong values have been put down to the pairing of weights."""
        self._notes: dict[tuple[Kind, str], Finding] = {(f.kind, f.message): f for f in opened.findings}
        self._skipped: dict[Status, list[Heard]] = {}
        self._heard: dict[str, Heard] = {}
        self._barren: dict[str, Report] = {}
        """By a probe's form, an ending that other values would not change."""
        self._reading: Mapping[str, Option] = {}
        self._specialised, self._guarded = False, True
        self._second_chances = _SECOND_CHANCES
        """Tries without the guards or the common binary, until it has shown that it runs with both."""
        self._too_slow = _INTERPRETED_ELEMENTS + 1

    @property
    def taken(self) -> list[Sizes]:
        """The sizes at which it returned an answer. Those that it leaves to PyTorch try no kernel."""
        return self._launched_at or self._returned_at

    def note(self, kind: Kind, message: str) -> None:
        self._notes.setdefault((kind, message), Finding(kind, message))

    def hear(self, step: Step) -> Heard:
        step = dataclasses.replace(step, probe=self.plan.keeps_promises(step.probe))
        name = repr((step.probe.recipe, step.memory, step.invariant, step.rehearsed, step.spoiling))
        if name not in self._heard:
            started = time.perf_counter()
            self._heard[name] = heard = self._fairly(step)
            self.seconds[step.layer] += time.perf_counter() - started
            if not step.spoiling:
                self._account(heard)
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

    def _fairly(self, step: Step) -> Heard:
        heard = self._run(step)
        if heard.report.status == Status.KEEPS_TENSORS:
            self._without_guards("it keeps tensors from one call to the next")
            heard = self._run(step)
        if heard.report.status == Status.REFUSED and self._second_chances and not heard.step.large:
            self._second_chances -= 1
            self._barren.clear()
            heard = self._as_it_was_written(step) or heard
        if heard.report.status == Status.HUNG:
            heard = self._after_hang(heard)
        if heard.report.status in (Status.WRONG, Status.UNJUDGED) and heard.report.ran and not self.judged:
            heard = self._read_otherwise(step, heard.report.status) or heard
        if heard.report.status == Status.WRONG and (doubt := self.opened.doubt):
            self.doubted = doubt
            heard = heard._replace(
                report=dataclasses.replace(heard.report, status=Status.UNJUDGED, detail=doubt)
            )
        return heard

    def _run(self, step: Step) -> Heard:
        probe, elements = step.probe, self.plan.target.elements(step.probe.sizes)
        is_large, is_own = self.plan.is_large(probe.sizes), probe.sizes == self.plan.official_sizes
        step = dataclasses.replace(
            step,
            probe=dataclasses.replace(probe, options={**probe.options, **self._reading}),
            specialised=self._specialised or is_large or is_own,
            guarded=self._guarded and not is_large,
            large=is_large,
            # Outside the arena, a fresh output may hold an earlier answer.
            memory=Memory.NAN if is_large and step.memory == Memory.ZEROS else step.memory,
        )
        if not self.on_gpu and probe.dtype == "bfloat16":
            return Heard(step, Report(Status.NEEDS_GPU, "the interpreter has no true bfloat16"))
        most = min(self._too_slow - 1, _INTERPRETED_OFFICIAL_ELEMENTS if is_own else _INTERPRETED_ELEMENTS)
        if not self.on_gpu and (elements > most or self.plan.elements(probe) > _INTERPRETED_ELEMENTS):
            return Heard(step, Report(Status.TOO_SLOW, "it is too large for the interpreter"))
        if probe.form in self._barren and not (is_own and probe.has_plain_values):
            return Heard(step, self._barren[probe.form])
        report = self.session.run(step)
        for pause in () if is_large or Status.NO_MEMORY in self._skipped else MEMORY_PAUSES:
            if report.status == Status.NO_MEMORY:
                time.sleep(pause)
                report = self.session.run(step)
        if report.status == Status.TOO_SLOW:
            self._too_slow = elements
        return Heard(step, report)

    def _without_guards(self, reason: str) -> None:
        self._guarded = False
        self.note(Kind.NOT_RUN, f"it ran without memory guards, since {reason}")

    def _as_it_was_written(self, step: Step) -> Heard | None:
        """It may need a stride of 1 to be a constant, or a tensor that can be resized."""
        before = self._specialised
        if self.on_gpu and not before and step.probe.sizes != self.plan.official_sizes:
            self._specialised = True
            if (heard := self._run(step)).report.ran:
                return heard
        if self._guarded:
            self._guarded = False
            if (heard := self._run(step)).report.ran:
                self._without_guards("it fails in their memory")
                return heard
            self._guarded = True
        self._specialised = before
        return None

    def _after_hang(self, heard: Heard) -> Heard:
        elements = self.plan.elements(heard.step.probe)
        if self.on_gpu and self.taken and heard.step.large:
            return heard._replace(report=Report(Status.TOO_SLOW, "it outran the time limit"))
        # The interpreter runs one program after another, so one that waits for a later one waits for ever.
        if not self.on_gpu and (elements > _SURELY_QUICK_ELEMENTS or self.traits.synchronises):
            self._too_slow = self.plan.target.elements(heard.step.probe.sizes)
            return heard._replace(report=Report(Status.TOO_SLOW, "it is too slow on the interpreter"))
        # Another process's fault can hold up the whole GPU, so a hang must happen twice.
        heard = self._run(heard.step) if self.on_gpu else heard
        return (
            heard.as_fault(Layer.RUNS, heard.report.detail) if heard.report.status == Status.HUNG else heard
        )

    def _read_otherwise(self, step: Step, status: Status) -> Heard | None:
        """Other weights may mend wrong values. Eval mode is only for what cannot be compared as it is."""
        before = self._reading
        fitting = (each for each in self.opened.readings if (TRAINING in each) != (status == Status.WRONG))
        for reading in (each for each in fitting if each != before):
            self._reading = reading
            if (heard := self._run(step)).report.status == Status.RIGHT:
                return heard
        self._reading = before
        return None

    def _account(self, heard: Heard) -> None:
        report, probe = heard.report, heard.step.probe
        for finding in report.findings:
            self.note(finding.kind, finding.message)
        self.launched |= bool(report.launched)
        self.has_backward |= report.has_backward
        self.configs = max(self.configs, report.configs)
        if report.ran:
            self.first_return = self.first_return or heard
            for known in (self._returned_at, self._launched_at) if report.launched else (self._returned_at,):
                if probe.sizes not in known and not probe.manner:
                    known.append(dict(probe.sizes))
            if probe.sizes != self.plan.official_sizes:
                self._second_chances = 0
        is_new = probe.sizes not in self._returned_at or probe.manner
        if report.status in (Status.REFUSED, Status.NEEDS_GPU) and is_new:
            self._barren[probe.form] = report
        if report.status == Status.REFUSED:
            self.first_refusal = self.first_refusal or heard
        if report.status == Status.RIGHT or report.failed:
            self.judged += 1
            self.judged_at_own_sizes |= probe.sizes == self.plan.official_sizes
        else:
            self._skipped.setdefault(report.status, []).append(heard)

    def first_skipped(self, *statuses: Status) -> Heard | None:
        return next((self._skipped[status][0] for status in statuses if status in self._skipped), None)

    @property
    def findings(self) -> list[Finding]:
        kinds = {
            Status.REFUSED: Kind.UNSUPPORTED,
            Status.NEEDS_GPU: Kind.NEEDS_GPU,
            Status.TOO_SLOW: Kind.NOT_RUN if self.on_gpu else Kind.NEEDS_GPU,
            Status.NO_MEMORY: Kind.NOT_RUN,
            Status.UNJUDGED: Kind.NOT_JUDGED,
        }
        found = list(self._notes.values())
        for status, kind in kinds.items():
            if skipped := self._skipped.get(status):
                own = [each for each in skipped if each.step.probe.sizes == self.plan.official_sizes]
                step, report = (own or skipped)[0]
                sizes = " ".join(f"{name}={size}" for name, size in step.probe.sizes.items())
                where = ", ".join([sizes or "the official sizes", *step.probe.manner])
                many = "1 probe" if len(skipped) == 1 else f"{len(skipped)} probes, such as one"
                found.append(Finding(kind, f"{many} at {where}: {report.detail}"))
        return found
