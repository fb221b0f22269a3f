"""Have workers lower the models among a run's targets."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from kernelmut.errors import BaselineError
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.exits import WorkerLost
from kernelmut.runtime.probe_jobs import LoweringJob, ProbeRefusal
from kernelmut.spec.targets.lowered_model import ModelTarget
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.workflows.census.capacity import Capacity


def lower(model: ModelFile, executor: Executor) -> ModelTarget:
    """Lower a model. This runs its file, in a worker that has no GPU."""
    try:
        [answer] = executor.run_alone(LoweringJob(model.path))
    except WorkerLost as loss:
        raise BaselineError(f"it ended the worker that was lowering it: {loss}") from loss
    if isinstance(answer, ProbeRefusal):
        raise BaselineError(answer.reason)
    target = ModelTarget.of(model, *answer)
    if reason := Capacity.of(executor.tensor_bytes).why_too_large(target):
        raise BaselineError(reason)
    return target


def lower_all(
    models: Sequence[ModelFile], executor: Executor, failures: dict[str, str]
) -> Iterator[ModelTarget | None]:
    """Lower models in parallel.

    For a model that cannot be lowered, this yields None and puts the reason into `failures`.
    """
    if not models:
        return
    executor.connect()
    executor.prepare_for_models()
    threads = ThreadPoolExecutor(executor.cores)
    try:
        for model, future in [(model, threads.submit(lower, model, executor)) for model in models]:
            try:
                yield future.result()
            except BaselineError as error:
                failures[model.id] = str(error)
                yield None
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
