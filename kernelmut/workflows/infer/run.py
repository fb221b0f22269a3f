"""Have a worker infer a schema, and replace the worker whenever a trial ends it."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from kernelmut.errors import BaselineError, KernelmutError
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.messages import Duty, Errand, Tier
from kernelmut.runtime.retries import WorkersKilled
from kernelmut.runtime.workers import WorkerLost
from kernelmut.spec.targets.project_code import ProjectCode
from kernelmut.substrate import Substrate

_MOST_LOSSES = 80
"""A trial that crashes costs two."""
_PATIENCE_SECONDS = 3600.0
"""The worker limits each trial itself."""


@dataclass(frozen=True)
class _SurveyTask(Errand):
    code: ProjectCode
    launcher: str
    reference: str
    example: str
    scratch: Path
    loss: WorkerLost | None = None

    def answers(self, duty: Duty) -> Iterator[object]:
        from kernelmut.workflows.infer.worker.survey import survey
        from kernelmut.workflows.infer.worker.trials import Trials

        try:
            trials = Trials(self.code, self.scratch, duty, self.loss)
            yield survey(trials, self.launcher, self.reference, self.example)
        except KernelmutError as error:
            yield error


def infer(
    executor: Executor, code: ProjectCode, launcher: str, reference: str, example: str
) -> tuple[Substrate, list[str]]:
    """The schema, which names the functions as given, and notes for the user. This runs the code."""
    executor.connect()
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        task = _SurveyTask(code, launcher, reference, example, Path(scratch))
        for _ in range(_MOST_LOSSES):
            with executor.crews[Tier.SMALL].lend(launcher, fresh=task.loss is not None) as worker:
                try:
                    [(substrate, notes)] = worker.stream(task, _PATIENCE_SECONDS)
                    return substrate, notes
                except WorkerLost as loss:
                    task = replace(task, loss=loss)
    if task.loss and task.loss.from_outside:
        raise WorkersKilled(f"workers keep being killed from outside: {task.loss}")
    raise BaselineError(f"{launcher} keeps ending its worker: {task.loss}")
