"""Record what a test cannot draw or compute: related tensors, and regression values.

Regression values stand in for a missing reference. They are a few of the original's output elements, chosen
so that each fault changes at least one.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.errors import BaselineError, InputError
from kernelmut.matrix.rows import Environment, GateRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.output.tests.pytest_cases import StoredOutput
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.exits import WorkerLost
from kernelmut.runtime.jobs import Job
from kernelmut.runtime.probe_jobs import MemoryTier, Program, Subject
from kernelmut.runtime.retries import until_conclusive
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.reads import ReadHasher
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Substrate
from kernelmut.workflows.census.mutants import every_edit, mutant_id
from kernelmut.workflows.census.plan import problem_key_of, subject_of, write_program

_TIMEOUT_SECONDS = 600.0


@dataclass(frozen=True)
class SamplingJob(Job):
    """A job that picks output elements to record on one probe. It yields the dtypes, and then the samples."""

    handler = "kernelmut.output.tests.worker:sample_outputs"
    subject: Subject
    probe: Probe
    gate: GateRow
    mutants: Sequence[Program]


@dataclass(frozen=True)
class ListingJob(Job):
    """A job that draws a probe, and yields the elements of each related tensor by its name."""

    handler = "kernelmut.output.tests.worker:list_related"
    substrate: Substrate
    probe: Probe


def related_values(executor: Executor, target: Target, probe: Probe) -> dict[str, list[float]]:
    """The elements of a probe's offsets, page tables and other related tensors, to write as literals."""
    try:
        with executor.pools[MemoryTier.SMALL].lease(target.id) as worker:
            [listed] = worker.stream(ListingJob(target.substrate, probe), _TIMEOUT_SECONDS)
    except WorkerLost as loss:
        raise BaselineError(f"drawing an input of {target.id} ended its worker: {loss}") from loss
    return dict(listed)


def regression_values(
    executor: Executor, target: Target, probe: Probe, gate: GateRow, faults: Sequence[str]
) -> tuple[list[str], list[StoredOutput]]:
    """Run the original on a probe, and return each output's dtype and some of its values.

    The values are chosen so that each mutant named in `faults` changes at least one of them.
    """
    edits = [edit for edit in every_edit(target) if mutant_id(target, edit) in faults]
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        original, *mutants = (
            write_program(Path(scratch), key, target, e) for key, e in enumerate([None, *edits])
        )
        job = SamplingJob(subject_of(target, original), probe, gate, mutants)

        def attempt(fresh: bool) -> list[Any]:
            with executor.pools[MemoryTier.SMALL].lease(original, fresh=fresh) as worker:
                return list(worker.stream(job, _TIMEOUT_SECONDS))

        try:
            dtypes, stored = until_conclusive(attempt)
        except WorkerLost as loss:
            raise BaselineError(f"recording the values of {target.id} ended its worker: {loss}") from loss
    return dtypes, stored


def require_as_measured(target: Target, problem: ProblemMatrix, environment: Environment) -> None:
    """Raise if the code or the device has changed since the matrix was measured."""
    record = problem.dependencies.records.get(problem.row.key)
    code = record.code if record else problem.row.key
    if problem_key_of(target, environment) != code or (
        record and record.changed(ReadHasher.of_target(target))
    ):
        raise InputError(
            f"regression values of {target.id} need the code and the device that were measured: run it again"
        )
