"""Examine the problems that a results file lacks, one at a time, in a worker."""

import contextlib
import dataclasses
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.matrix.rulings import METHOD_VERSION, Ruling, read_rulings, write_rulings
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.exits import Cause, WorkerFailed, WorkerLost
from kernelmut.runtime.probe_jobs import MemoryTier
from kernelmut.runtime.retries import WorkersKilled, until_conclusive
from kernelmut.spec.targets.dependencies import DependencyRecord
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.reads import Read, ReadHasher, ReadKind
from kernelmut.support import syntax
from kernelmut.support.hashing import digest
from kernelmut.workflows.referee.messages import ExamineJob, Findings, WorkerIsClean

_SILENT_SECONDS = 180.0
"""How long a worker may be silent before it counts as hung. This is KernelBench's limit per problem."""


class _OutOfTime(Exception):
    pass


class RefereeQueue:
    """The problems to examine, and their rulings so far. Other rulings already in `out` are kept."""

    def __init__(self, files: Sequence[ModelFile], out: Path | None) -> None:
        self._files, self._out = files, out
        self._stored = _held_in(out)
        self._current: dict[str, Ruling] = {}
        self._folder: Path | None = None
        self.measured = 0
        self.stopped: str | None = None

    @property
    def rulings(self) -> list[Ruling]:
        return [self._current[file.location] for file in self._files if file.location in self._current]

    def complete(
        self, executor: Executor, deadline: float, progress: Callable[[str, str, int, int], None]
    ) -> None:
        due = self._due(executor)
        if due:
            # Save first, so that an unwritable file fails before anything is measured.
            self._save()
        try:
            for file, blank in due:
                progress("", "problems", self.measured, len(due))
                progress(file.id, "reference", 0, 1)
                try:
                    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
                        (log := Path(scratch, "reads.jsonl")).touch()
                        findings = self._findings(ExamineJob(file.path, log), executor, deadline)
                        ruling = dataclasses.replace(blank, **findings, reads=_reads_in(log, file))
                except WorkersKilled as killed:
                    self.stopped = f"{file.id} was not measured: {killed}"
                    continue
                self._current[file.location] = ruling
                self._save(ruling)
                self.measured += 1
            progress("", "problems", len(due), len(due))
        except _OutOfTime:
            self.stopped = "the time limit was reached"
        except KeyboardInterrupt:
            self.stopped = "it was interrupted"

    def _due(self, executor: Executor) -> list[tuple[ModelFile, Ruling]]:
        """The problems to examine, each with a ruling that has no findings yet."""
        environment = executor.connect()
        device = environment.device if executor.on_gpu else "cpu"
        self._require_device(device)
        lacking, failed = [], []
        for file in self._files:
            key = digest(_content(file), device, environment.torch, METHOD_VERSION, *_neighbours(file))[:16]
            blank = Ruling(file.id, file.title, file.location, key, device, environment.torch)
            stored = self._stored.get(file.location)
            if stored is None or stored.key != key or not _reads_the_same(stored, file):
                lacking.append((file, blank))
                continue
            self._current[file.location] = dataclasses.replace(stored, problem=file.id)
            if stored.error:
                failed.append((file, blank))
        # Earlier failures are retried, since a library or a lack of memory may have caused them. They go
        # last, since they may hang.
        return lacking + failed

    def _findings(self, job: ExamineJob, executor: Executor, deadline: float) -> Findings:
        def patience() -> float:
            if (left := deadline - time.monotonic()) <= 0:
                raise _OutOfTime
            return min(left, _SILENT_SECONDS)

        findings: Findings = {}

        def attempt(after_a_loss: bool) -> None:
            findings.clear()
            # A new folder needs a new worker, which has not imported same-named modules from the last folder.
            fresh = after_a_loss or self._folder not in (None, job.path.parent)
            self._folder, clean = job.path.parent, False
            with (
                executor.pools[MemoryTier.LARGE].lease(ExamineJob, fresh=fresh) as worker,
                contextlib.closing(worker.stream(job, patience())) as answers,
            ):
                try:
                    for answer in answers:
                        if isinstance(answer, WorkerIsClean):
                            clean = True
                        else:
                            findings.update(answer)
                            worker.timeout = patience()
                except WorkerLost as loss:
                    if loss.cause == Cause.HANG and worker.timeout < _SILENT_SECONDS:
                        raise _OutOfTime from None
                    raise
                if not clean:
                    worker.end()

        try:
            until_conclusive(attempt)
        except WorkerLost as loss:
            findings.setdefault(
                "error", f"it {'hung' if loss.cause == Cause.HANG else 'ended its worker'}: {loss}"
            )
        except WorkerFailed as failure:
            findings.setdefault("error", f"its worker failed: {failure.summary}"[:200])
        return findings

    def _require_device(self, device: str) -> None:
        if others := {ruling.device for ruling in self._stored.values()} - {device}:
            raise InputError(
                f"{self._out} was measured on {min(others)}, so results of {device} cannot join it"
            )

    def _save(self, ruling: Ruling | None = None) -> None:
        if not self._out:
            return
        # Another run may have added to the file meanwhile.
        self._stored |= _held_in(self._out)
        if ruling:
            self._require_device(ruling.device)
            self._stored[ruling.file] = ruling
        write_rulings(self._out, self._stored.values())


def _held_in(out: Path | None) -> dict[str, Ruling]:
    holds_something = out and out.exists() and (out.is_dir() or out.stat().st_size)
    return {ruling.file: ruling for ruling in read_rulings(out)} if out and holds_something else {}


def _content(file: ModelFile) -> str | None:
    """A problem's source. None if it cannot be read, which its worker will report."""
    with contextlib.suppress(InputError):
        return syntax.read_source(file.path)
    return None


def _neighbours(file: ModelFile) -> list[str]:
    """The source of each file in its own folder that a problem imports."""
    with contextlib.suppress(InputError):
        code = syntax.parse(syntax.read_source(file.path), str(file.path)).body
        return list(map(syntax.read_source, syntax.local_imports(code, file.path)))
    return []


def _reads_in(log: Path, file: ModelFile) -> list[tuple[str, str, str]]:
    reader = ReadHasher.of_file(file.path)
    reads = {*reader.declared, *reader.logged(log.read_bytes().split(b"\n")[:-1])}
    return [(*read, reader.state(read)) for read in sorted(reads)]


def _reads_the_same(ruling: Ruling, file: ModelFile) -> bool:
    """Whether all that a problem's code read for this ruling is unchanged. False if that was not recorded."""
    if ruling.reads is None or any(kind not in list(ReadKind) for kind, *_ in ruling.reads):
        return False
    states = {Read(ReadKind(kind), name): state for kind, name, state in ruling.reads}
    return DependencyRecord(0, 0, states).why_not_reusable(ReadHasher.of_file(file.path)) is None
