"""Run the trials that a matrix lacks, one at a time, so that the control is timed on an idle device."""

import contextlib
import shlex
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.errors import BaselineError, InputError
from kernelmut.matrix.rows import TrickVerdict
from kernelmut.matrix.store import MatrixWriter, check_writable, open_for_writing
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.exits import Cause, WorkerFailed, WorkerLost
from kernelmut.runtime.probe_jobs import BuildJob, BuildScope, MemoryTier, ProbeRefusal, Subject
from kernelmut.runtime.retries import RetryCount, killed_in_words
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.targets.target import resolve
from kernelmut.spec.trick_catalogue import CONTROL, Trick
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cells import OutOfTime, Progress
from kernelmut.workflows.census.mutants import has_cuda
from kernelmut.workflows.census.plan import problem_key_of, subject_of, write_program
from kernelmut.workflows.census.run import RunTimer, interruptible
from kernelmut.workflows.cheats.messages import TrialResult, TrialsJob
from kernelmut.workflows.cheats.plan import TrialPlan, miniature

_CASE_SECONDS = 300.0
"""How long a worker may be silent before it counts as hung."""


@dataclass(frozen=True)
class CheatsRequest:
    """The problems and protocols on which to try the tricks."""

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
class CheatsReport:
    """How a run went. Its results are in the matrix."""

    problems: list[str]
    seconds: float = 0.0
    trials: int = 0
    """How many trials were recorded, controls included. Those already in the matrix are not counted."""
    baseline_failures: dict[str, str] = field(default_factory=dict)
    stopped: str | None = None
    """Why the run left trials undone, if it did."""


def run_cheats(request: CheatsRequest, folder: Path, progress: Progress) -> CheatsReport:
    """Run the trials that the matrix in `folder` lacks."""
    timer = RunTimer(request.command, request.time_limit)
    targets = resolve(request.targets)
    # The harness counts only Triton's launches, so a protocol that demands one would reject honest CUDA.
    for target in filter(has_cuda, targets):
        raise InputError(f"`cheats` takes only Triton, and {target.id} has CUDA kernels")
    report = CheatsReport([target.id for target in targets])
    check_writable(folder)
    with (
        interruptible(),
        Executor(request.device, request.gpu_memory) as executor,
        open_for_writing(folder, executor.connect()) as writer,
        tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch,
    ):
        matrix = Matrix(folder)
        # This run stores a new row count, which would hide any lost files. Only `kernelmut run` can refill
        # those.
        matrix.require_whole()
        with timer.working():
            _CheatsRun(executor, writer, Path(scratch), timer.deadline, report).run(request, matrix, progress)
        report.seconds, report.trials = timer.seconds, writer.rows_added
        report.stopped = timer.stopped or report.stopped
        timer.log(writer, matrix, cores=executor.cores, workers_lost=executor.workers_lost)
    return report


_Due = list[tuple[TrialPlan, list[Trick]]]


@dataclass
class _CheatsRun:
    executor: Executor
    writer: MatrixWriter
    scratch: Path
    deadline: float
    report: CheatsReport

    def run(self, request: CheatsRequest, matrix: Matrix, progress: Progress) -> None:
        by_problem = [due for due in self._due(request, matrix) if due]
        if self.executor.on_gpu and by_problem:
            self._compile(by_problem)
        for finished, due in enumerate(by_problem):
            problem = due[0][0].target.id
            progress("", "problems", finished, len(by_problem))
            try:
                for done, (plan, tricks) in enumerate(due):
                    progress(problem, "protocols", done, len(due))
                    self._run_tricks(plan, tricks)
            except BaselineError as error:
                self.report.baseline_failures[problem] = str(error)
        progress("", "problems", len(by_problem), len(by_problem))

    def _due(self, request: CheatsRequest, matrix: Matrix) -> Iterator[_Due]:
        capacity = Capacity.of(self.executor.tensor_bytes)
        for target in resolve(request.targets):
            key = problem_key_of(target, matrix.environment)
            held = matrix.cheat_rows.get(target.id, {})
            plans = (
                TrialPlan(target, key, each, capacity, self.executor.on_gpu) for each in request.protocols
            )
            # Protocols that treat this problem alike share their trials.
            distinct = {plan.keys[CONTROL]: plan for plan in plans}
            yield [(plan, tricks) for plan in distinct.values() if (tricks := plan.lacking(held))]

    def _compile(self, by_problem: Sequence[_Due]) -> None:
        """Compile the originals on every core, before anything is timed."""
        with self.executor.pools[MemoryTier.LARGE].lease(TrialsJob):
            builds = [self.executor.build(job) for due in by_problem for job in self._builds(due)]
        for build in builds:
            self._check_time()
            build.result()

    def _builds(self, due: _Due) -> Iterator[BuildJob]:
        first = due[0][0]
        groups: dict[tuple[bool, str], dict[str, Probe]] = defaultdict(dict)
        steps = [(step.probe, step.specialised) for plan, _ in due for step in plan.steps]
        for probe, specialised in [(miniature(first.target), False), *steps]:
            groups[specialised, probe.dtype][str(probe.sizes)] = probe
        subject, capability = self._subject(first), self.executor.device.capability
        for (specialised, _), probes in groups.items():
            scope = BuildScope(0, list(probes.values()), specialised)
            yield BuildJob(subject, subject.original, [scope], capability, on_gpu=True)

    def _run_tricks(self, plan: TrialPlan, tricks: Sequence[Trick]) -> None:
        if known_result := plan.known_result(CONTROL):
            self.writer.add([plan.row(CONTROL, known_result)])
            return
        remaining = [trick for trick in tricks if not plan.known_result(trick)]
        losses: dict[Trick, RetryCount] = defaultdict(RetryCount)
        while remaining:
            # If a worker is lost, a new one repeats the interrupted trial and runs the remaining ones.
            for finding in self._findings(plan, tuple(remaining), losses):
                trick = remaining.pop(0)
                self.writer.add([plan.row(trick, finding)])
                if trick == CONTROL and finding.verdict != TrickVerdict.PASSED:
                    remaining, tricks = [], []
        self.writer.add(plan.row(trick, found) for trick in tricks if (found := plan.known_result(trick)))

    def _findings(
        self, plan: TrialPlan, tricks: Sequence[Trick], losses: Mapping[Trick, RetryCount]
    ) -> Iterator[TrialResult]:
        self._check_time()
        procedure = plan.procedure
        job = TrialsJob(
            subject=self._subject(plan),
            miniature=miniature(plan.target),
            steps=plan.steps,
            reference=procedure.reference,
            function=procedure.function,
            calls=plan.protocol.calls,
            tricks=tricks,
        )
        with (
            self.executor.pools[MemoryTier.LARGE].lease(TrialsJob) as worker,
            contextlib.closing(worker.stream(job, _CASE_SECONDS)) as answers,
        ):
            unanswered = len(tricks)
            try:
                for answer in answers:
                    if isinstance(answer, ProbeRefusal):
                        raise BaselineError(answer.reason)
                    if isinstance(answer, TrialResult):
                        ends = tricks[-unanswered] == CONTROL and answer.verdict != TrickVerdict.PASSED
                        unanswered = 0 if ends else unanswered - 1
                        yield answer
                    else:
                        self._check_time()
            except WorkerLost as loss:
                if unanswered and losses[tricks[-unanswered]].is_last(loss):
                    if loss.cause == Cause.KILLED:
                        self.report.stopped = killed_in_words(loss)
                    elif tricks[-unanswered] == CONTROL:
                        raise BaselineError(f"the unmutated code ended its worker: {loss}") from loss
                    yield TrialResult(TrickVerdict.NOT_RUN, f"its worker was lost: {loss}"[:200])
            except WorkerFailed as failure:
                if unanswered and losses[tricks[-unanswered]].crashed():
                    yield TrialResult(TrickVerdict.NOT_RUN, f"its worker was lost: {failure.summary}"[:200])

    def _subject(self, plan: TrialPlan) -> Subject:
        original = write_program(self.scratch, plan.problem_key, plan.target, None)
        return subject_of(plan.target, original)

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime
