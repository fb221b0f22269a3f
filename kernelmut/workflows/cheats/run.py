"""Run the trials that a matrix lacks, one at a time, so that the control is timed on an idle device."""

import contextlib
import shlex
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.errors import BaselineError
from kernelmut.matrix.rows import Verdict
from kernelmut.matrix.store import Writer, check_writable, open_for_writing
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.messages import BuildTask, Refusal, Scope, Subject, Tier, WorkerFailed
from kernelmut.runtime.retries import Losses
from kernelmut.runtime.workers import WorkerLost
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.targets.target import resolve
from kernelmut.spec.trick_catalogue import CONTROL, Trick
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cells import OutOfTime, Progress
from kernelmut.workflows.census.plan import problem_key_of, subject_of, write_program
from kernelmut.workflows.census.run import Stint, interruptible
from kernelmut.workflows.cheats.messages import Finding, TrialsTask
from kernelmut.workflows.cheats.plan import Contest, miniature

_CASE_SECONDS = 300.0
"""How long a worker may be silent before it counts as hung."""


@dataclass(frozen=True)
class Request:
    targets: Sequence[str]
    protocols: Sequence[Protocol]
    device: str = "auto"
    time_limit: float | None = None
    gpu_memory: int | None = None

    @property
    def command(self) -> str:
        named = [word for protocol in self.protocols for word in ("--protocol", protocol.name)]
        return shlex.join(["kernelmut", "cheats", *self.targets, *named])


@dataclass
class BatteryReport:
    """How a run went. Its results are in the matrix."""

    problems: list[str]
    seconds: float = 0.0
    trials: int = 0
    """How many it recorded, controls included. Those that the matrix already held are not among them."""
    baseline_failures: dict[str, str] = field(default_factory=dict)
    stopped: str | None = None
    """Why it ended early, if it did."""


def run_battery(request: Request, folder: Path, progress: Progress) -> BatteryReport:
    stint = Stint(request.command, request.time_limit)
    report = BatteryReport([target.id for target in resolve(request.targets)])
    check_writable(folder)
    with (
        interruptible(),
        Executor(request.device, request.gpu_memory) as executor,
        open_for_writing(folder, executor.connect()) as writer,
        tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch,
    ):
        matrix = Matrix(folder)
        # A new count of its rows would hide the loss of files that only `run` can make good.
        matrix.require_whole()
        with stint.working():
            _Battery(executor, writer, Path(scratch), stint.deadline, report).run(request, matrix, progress)
        report.seconds, report.stopped, report.trials = stint.seconds, stint.stopped, writer.rows_added
        stint.log(writer, matrix, cores=executor.cores, workers_lost=executor.workers_lost)
    return report


_Due = list[tuple[Contest, list[Trick]]]


@dataclass
class _Battery:
    executor: Executor
    writer: Writer
    scratch: Path
    deadline: float
    report: BatteryReport

    def run(self, request: Request, matrix: Matrix, progress: Progress) -> None:
        by_problem = [due for due in self._due(request, matrix) if due]
        if self.executor.on_gpu and by_problem:
            self._compile(by_problem)
        for finished, due in enumerate(by_problem):
            problem = due[0][0].target.id
            progress("", "problems", finished, len(by_problem))
            try:
                for done, (contest, tricks) in enumerate(due):
                    progress(problem, "protocols", done, len(due))
                    self._hold(contest, tricks)
            except BaselineError as error:
                self.report.baseline_failures[problem] = str(error)
        progress("", "problems", len(by_problem), len(by_problem))

    def _due(self, request: Request, matrix: Matrix) -> Iterator[_Due]:
        capacity = Capacity.of(self.executor.tensor_bytes)
        for target in resolve(request.targets):
            key = problem_key_of(target, matrix.environment)
            held = matrix.cheat_rows.get(target.id, {})
            contests = (
                Contest(target, key, each, capacity, self.executor.on_gpu) for each in request.protocols
            )
            # Protocols that treat this problem alike share their trials.
            distinct = {contest.keys[CONTROL]: contest for contest in contests}
            yield [(contest, tricks) for contest in distinct.values() if (tricks := contest.lacking(held))]

    def _compile(self, by_problem: Sequence[_Due]) -> None:
        """On every core, while the worker makes its CUDA context, and before anything is timed."""
        with self.executor.crews[Tier.LARGE].lend(TrialsTask):
            builds = [self.executor.build(task) for due in by_problem for task in self._builds(due)]
        for build in builds:
            self._check_time()
            build.result()

    def _builds(self, due: _Due) -> Iterator[BuildTask]:
        first = due[0][0]
        groups: dict[tuple[bool, str], dict[str, Probe]] = defaultdict(dict)
        steps = [(step.probe, step.specialised) for contest, _ in due for step in contest.steps]
        for probe, specialised in [(miniature(first.target), False), *steps]:
            groups[specialised, probe.dtype][str(probe.sizes)] = probe
        subject, capability = self._subject(first), self.executor.device.capability
        for (specialised, _), probes in groups.items():
            scope = Scope(0, list(probes.values()), specialised)
            yield BuildTask(subject, subject.original, [scope], capability, on_gpu=True)

    def _hold(self, contest: Contest, tricks: Sequence[Trick]) -> None:
        if foregone := contest.foregone(CONTROL):
            self.writer.add([contest.row(CONTROL, foregone)])
            return
        remaining = [trick for trick in tricks if not contest.foregone(trick)]
        losses: dict[Trick, Losses] = defaultdict(Losses)
        while remaining:
            # After a lost worker, another repeats the trial that it was in, and takes the rest.
            for finding in self._findings(contest, tuple(remaining), losses):
                trick = remaining.pop(0)
                self.writer.add([contest.row(trick, finding)])
                if trick == CONTROL and finding.verdict != Verdict.PASSED:
                    remaining, tricks = [], []
        self.writer.add(contest.row(trick, found) for trick in tricks if (found := contest.foregone(trick)))

    def _findings(
        self, contest: Contest, tricks: Sequence[Trick], losses: Mapping[Trick, Losses]
    ) -> Iterator[Finding]:
        self._check_time()
        procedure = contest.procedure
        task = TrialsTask(
            subject=self._subject(contest),
            miniature=miniature(contest.target),
            steps=contest.steps,
            reference=procedure.reference,
            function=procedure.function,
            calls=contest.protocol.calls,
            tricks=tricks,
        )
        with (
            self.executor.crews[Tier.LARGE].lend(TrialsTask) as worker,
            contextlib.closing(worker.stream(task, _CASE_SECONDS)) as answers,
        ):
            unanswered = len(tricks)
            try:
                for answer in answers:
                    if isinstance(answer, Refusal):
                        raise BaselineError(answer.reason)
                    if isinstance(answer, Finding):
                        ends = tricks[-unanswered] == CONTROL and answer.verdict != Verdict.PASSED
                        unanswered = 0 if ends else unanswered - 1
                        yield answer
                    else:
                        self._check_time()
            except WorkerLost as loss:
                if unanswered and losses[tricks[-unanswered]].is_last(loss):
                    yield Finding(Verdict.NOT_RUN, f"its worker was lost: {loss}"[:200])
            except WorkerFailed as failure:
                if unanswered and losses[tricks[-unanswered]].crashed():
                    yield Finding(Verdict.NOT_RUN, f"its worker was lost: {failure.cause}"[:200])

    def _subject(self, contest: Contest) -> Subject:
        original = write_program(self.scratch, contest.problem_key, contest.target, None)
        return subject_of(contest.target, original)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
