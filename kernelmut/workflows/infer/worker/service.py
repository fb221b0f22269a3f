"""The handler of `SurveyJob`."""

from collections.abc import Iterator

from kernelmut.errors import KernelmutError
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.workflows.infer.messages import SurveyJob
from kernelmut.workflows.infer.worker.survey import survey
from kernelmut.workflows.infer.worker.trials import SchemaTrials


def run_survey(job: SurveyJob, config: WorkerConfig) -> Iterator[object]:
    """Yield the schema with its notes, or the error that the parent should raise."""
    try:
        trials = SchemaTrials(job.code, job.scratch, config, job.loss)
        yield survey(trials, job.launcher, job.reference, job.example, job.values_file)
    except KernelmutError as error:
        yield error
