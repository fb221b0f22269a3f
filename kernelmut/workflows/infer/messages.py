"""The job that infers a schema."""

from dataclasses import dataclass
from pathlib import Path

from kernelmut.runtime.exits import WorkerLost
from kernelmut.runtime.jobs import Job
from kernelmut.spec.targets.project_code import ProjectCode


@dataclass(frozen=True)
class SurveyJob(Job):
    """Infer a function's schema from an example call. The answer is the schema, with notes for the user."""

    handler = "kernelmut.workflows.infer.worker.service:run_survey"
    code: ProjectCode
    launcher: str
    reference: str
    example: str
    scratch: Path
    values_file: Path | None = None
    """Where to save the example's own tensors, if the schema needs them.

    Only `check` gives one. Its schema also keeps the inputs on which the kernel is wrong.
    """
    loss: WorkerLost | None = None
    """How the previous worker was lost, if this job resumes its work."""
