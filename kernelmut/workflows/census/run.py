"""Build or extend a kill matrix."""

import contextlib
import datetime
import math
import shlex
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelmut.errors import BaselineError, IncompleteError, failures_in_words
from kernelmut.matrix.last_runs import LastRun, note_last_runs
from kernelmut.matrix.repair import prepare_for_run
from kernelmut.matrix.rows import ProgramKind, RunRow
from kernelmut.matrix.store import MatrixWriter, open_for_writing
from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.triton_settings import compile_cache
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.targets.lookup import resolve_named
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cells import Census, OutOfTime, Progress
from kernelmut.workflows.census.cuda_limits import remark_on
from kernelmut.workflows.census.models import lower_all
from kernelmut.workflows.census.mutants import Mutants, MutantSelection, make_mutants
from kernelmut.workflows.census.pipeline import run_plans
from kernelmut.workflows.census.plan import CensusPlan, make_plans
from kernelmut.workflows.census.reuse import Reuse


@dataclass(frozen=True)
class CensusRequest:
    """What a run is asked to measure."""

    targets: Sequence[str]
    checkers: Sequence[Checker] = ()
    selection: MutantSelection = field(default_factory=MutantSelection)
    device: str = "auto"
    time_limit: float | None = None
    gpu_memory: int | None = None
    """The most GPU memory to use, in bytes."""
    reverse: bool = False
    """Whether to run mutants last to first, which must not change any verdict."""
    kernelbench: Path | None = None

    @property
    def command(self) -> str:
        selection, names = self.selection, dict.fromkeys(checker.name for checker in self.checkers)
        if not selection.faults and self.checkers:
            return shlex.join(["kernelmut", "tolerance", *self.targets, "--protocol", self.checkers[0].name])
        words = ["kernelmut", "run", *self.targets]
        words += ["--kernelbench", "DIR"] if self.kernelbench else []
        words += [word for name in names for word in ("--protocol", name)]
        words += [word for rule in selection.rules for word in ("--rule", rule)]
        words += [word for family in selection.families for word in ("--family", family)]
        words += ["--per-problem", str(selection.per_problem)] if selection.per_problem else []
        words += ["--sample", str(selection.sample)] if selection.sample else []
        words += ["--seed", str(selection.seed)] if selection.sample or selection.per_problem else []
        words += ["--shard", "{}/{}".format(*selection.shard)] if selection.shard != (1, 1) else []
        return shlex.join(words)


@dataclass
class RunReport:
    """How a run went. Its results are in the matrix."""

    problems: list[str]
    seconds: float = 0.0
    cells: int = 0
    """How many cells were run. Cells that the matrix already held are not counted."""
    baseline_failures: dict[str, str] = field(default_factory=dict)
    stopped: str | None = None
    """Why the run ended early, if it did."""
    reused: int = 0
    """How many cells of the selected programs the matrix already held."""
    not_reused: dict[str, str] = field(default_factory=dict)
    """For each problem or check whose stored results were not reused, the reason."""
    left_out: dict[str, str] = field(default_factory=dict)
    """For each solution's file that was not run, as when it is wrong or does not import, the reason."""
    cuda_builds: dict[str, int] = field(default_factory=dict)
    """How many CUDA mutants needed a build of only `device-code`, of `host-code` too, or a `full` one."""
    remarks: dict[str, str] = field(default_factory=dict)
    """For each CUDA problem that was not run or not wholly guarded, the reason."""


class RunTimer:
    """Keeps the deadline of one run, and writes the run's row to the matrix."""

    def __init__(self, command: str, time_limit: float | None) -> None:
        self._command = command
        self._started, self._began_at = time.monotonic(), datetime.datetime.now(datetime.UTC)
        self._cold_cache = not any(compile_cache().glob("*"))
        self.deadline = self._started + (math.inf if time_limit is None else time_limit)
        self.seconds = 0.0
        self.stopped: str | None = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Time a block, and catch a timeout or Ctrl-C in it, so that the run can still be logged."""
        try:
            yield
        except OutOfTime:
            self.stopped = "the time limit was reached"
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"
        self.seconds = time.monotonic() - self._started

    def log(
        self,
        writer: MatrixWriter,
        matrix: Matrix,
        *,
        cores: int,
        workers_lost: int,
        mutants: int = 0,
        cells: int = 0,
    ) -> None:
        """Write the run's row to the matrix, unless the run added no other row."""
        if writer.rows_added:
            row = RunRow(
                started=self._began_at.isoformat(timespec="milliseconds"),
                command=self._command,
                seconds=round(self.seconds, 1),
                cores=cores,
                cold_cache=self._cold_cache,
                mutants=mutants,
                cells=cells,
                workers_lost=workers_lost,
                rows_stored=matrix.rows_stored + writer.rows_added + 1,
            )
            writer.add([row])


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turn Ctrl-C in this block into an `IncompleteError` that says how to resume."""
    try:
        yield
    except KeyboardInterrupt:
        raise IncompleteError(
            "it was interrupted. Any results so far are saved, and the same command resumes"
        ) from None


def run_census(request: CensusRequest, folder: Path, progress: Progress = lambda *_: None) -> RunReport:
    """Start workers, and measure what the matrix in `folder` lacks."""
    resolve_named(request.targets, request.kernelbench)
    prepare_for_run(folder)
    with interruptible(), Executor(request.device, request.gpu_memory) as executor:
        return extend_matrix(executor, request, folder, progress)


def lay_out(
    mutants: Sequence[Mutants],
    checkers: Sequence[Checker],
    matrix: Matrix,
    capacity: Capacity,
    writer: MatrixWriter,
    scratch: Path,
) -> tuple[list[CensusPlan], Reuse]:
    """Plan a run, and store the plans."""
    plans, reuse = make_plans(mutants, checkers, matrix, capacity, scratch)
    writer.add([row for plan in plans for row in plan.new_rows(matrix)])
    writer.flush()
    note_last_runs(matrix.folder, {plan.target.id: LastRun(plan.unselected(matrix)) for plan in plans})
    return plans, reuse


def extend_matrix(executor: Executor, request: CensusRequest, folder: Path, progress: Progress) -> RunReport:
    """Measure what the matrix lacks, on `executor`. A run that stops early closes the executor."""
    timer = RunTimer(request.command, request.time_limit)
    failures: dict[str, str] = {}
    targets, models = resolve_named(request.targets, request.kernelbench)
    for done, model in enumerate(lower_all(models, executor, failures), start=1):
        progress("", "lowering", done, len(models))
        targets += [model] if model else []
    if not targets:
        raise BaselineError(failures_in_words(failures))
    mutants = make_mutants(targets, request.selection)
    with (
        open_for_writing(folder, executor.connect()) as writer,
        tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch,
    ):
        matrix, capacity = Matrix(folder), Capacity.of(executor.tensor_bytes)
        plans, reuse = lay_out(mutants, request.checkers, matrix, capacity, writer, Path(scratch))

        lost_before = executor.workers_lost
        report = RunReport([plan.target.id for plan in plans], baseline_failures=failures)
        report.reused, report.not_reused = sum(plan.cells_held for plan in plans), reuse.not_reused
        report.remarks = {
            plan.target.id: remark for plan in plans if (remark := remark_on(plan, on_gpu=executor.on_gpu))
        }
        census = Census(executor, writer, progress, timer.deadline, reuse, request.reverse)
        protocols = [checker for checker in request.checkers if isinstance(checker, Protocol)]
        with timer.working():
            run_plans(plans, protocols, census, report.baseline_failures)

        report.seconds, report.stopped, report.cells = timer.seconds, timer.stopped, census.cells
        report.cuda_builds = dict(census.cuda_builds)
        timer.log(
            writer,
            matrix,
            cores=executor.cores,
            workers_lost=executor.workers_lost - lost_before,
            mutants=sum(p.results.mutants[at].kind == ProgramKind.FAULT for p in plans for at in p.selected),
            cells=report.cells,
        )
    return report
