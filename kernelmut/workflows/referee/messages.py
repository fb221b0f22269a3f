"""What passes between the referee and its worker. Nothing here needs torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.runtime.jobs import Job

Findings = dict[str, Any]
"""Some fields of a `Ruling`, by name. A later value for a field replaces an earlier one."""


@dataclass(frozen=True)
class ExamineJob(Job):
    """Examine one problem. The answers are `Findings`, and last `WorkerIsClean` if the worker can go on."""

    handler = "kernelmut.workflows.referee.worker.service:serve"
    path: Path
    log: Path
    """Where the worker notes what the problem's code reads."""


class WorkerIsClean:
    """The problem left nothing behind in its worker."""
