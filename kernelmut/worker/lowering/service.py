"""The handler of `LoweringJob`."""

from collections.abc import Iterator

from kernelmut.errors import BaselineError
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.runtime.probe_jobs import LoweringJob, ProbeRefusal
from kernelmut.worker.failures import describe_error
from kernelmut.worker.lowering.survey import survey
from kernelmut.worker.models.problem_file import ProblemFile


def lower(job: LoweringJob, _: WorkerConfig) -> Iterator[object]:
    """Import the problem file and lower its model, or say which of the two failed."""
    stage = "imported"
    try:
        problem = ProblemFile(job.path)
        stage = "lowered"
        yield survey(problem)
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, BaselineError) else describe_error(error)
        yield ProbeRefusal(f"it cannot be {stage}: {cause}")
