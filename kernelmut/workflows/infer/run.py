"""Have a worker infer a schema, and replace the worker whenever a trial ends it."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernelmut.errors import BaselineError, KernelmutError
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.messages import Job, MemoryTier, WorkerConfig
from kernelmut.runtime.retries import WorkersKilled
from kernelmut.runtime.workers import WorkerLost
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.substrate import Substrate

_MOST_LOSSES = 80
"""A trial that crashes costs two."""
_TIMEOUT_SECONDS = 3600.0
"""The worker limits each trial itself."""


@dataclass(frozen=True)
class _SurveyTask(Job):
    code: ProjectCode
    launcher: str
    reference: str
    example: str
    scratch: Path
    loss: WorkerLost | None = None

    def answers(self, config: WorkerConfig) -> Iterator[object]:
        from kernelmut.workflows.infer.worker.survey import survey
        from kernelmut.workflows.infer.worker.trials import SchemaTrials

        try:
            trials = SchemaTrials(self.code, self.scratch, config, self.loss)
            yield survey(trials, self.launcher, self.reference, self.example)
        except KernelmutError as error:
            yield error


def infer(
    executor: Executor, code: ProjectCode, launcher: str, reference: str, example: str
) -> tuple[Substrate, list[str]]:
    """The schema, which names the functions as given, and notes for the user. This runs the code."""
    executor.connect()
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        job = _SurveyTask(code, launcher, reference, example, Path(scratch))
        for _ in range(_MOST_LOSSES):
            with executor.pools[MemoryTier.SMALL].lease(launcher, fresh=job.loss is not None) as worker:
                try:
                    [(substrate, notes)] = worker.stream(job, _TIMEOUT_SECONDS)
                    return substrate, notes
                except WorkerLost as loss:
                    job = replace(job, loss=loss)
    if job.loss and job.loss.from_outside:
        raise WorkersKilled(f"workers keep being killed from outside: {job.loss}")
    raise BaselineError(f"{launcher} keeps ending its worker: {job.loss}")
