"""What passes between the referee and its worker. Nothing here needs torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.runtime.messages import Job, WorkerConfig

Findings = dict[str, Any]
"""Some fields of a `Ruling`. Later ones replace earlier ones."""


@dataclass(frozen=True)
class ExamineJob(Job):
    """The worker answers with `Findings` as it makes them, and last with `WorkerIsClean` if it can be used again."""

    path: Path
    log: Path
    """Where the worker notes what the problem's code reads."""

    def answers(self, config: WorkerConfig) -> Iterator[object]:
        from kernelmut.worker.read_log import watch_problem
        from kernelmut.workflows.referee.worker.service import serve

        watch_problem(self.log)
        return serve(self.path, config)


class WorkerIsClean:
    """The problem left nothing behind in its worker."""
