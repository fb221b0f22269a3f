"""What all probe jobs share in a worker: the probe's validity, its time limit, and the stream of answers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernelmut.errors import BaselineError
from kernelmut.matrix.rows import Outcome
from kernelmut.runtime import readings
from kernelmut.runtime.probe_jobs import (
    CellResult,
    Gate,
    OriginalFailed,
    ProbeJob,
    ProbeReady,
    ProbeRefusal,
    Program,
)
from kernelmut.spec.allowance import Allowance, Conditioning
from kernelmut.spec.targets.inferred_domain import NOT_FINITE, OUTSIDE_THE_GUESS
from kernelmut.worker.execution.batches import ProgramRun
from kernelmut.worker.failures import describe_error, lacks_memory
from kernelmut.worker.oracle.comparers import OutputComparer
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.oracle.oracle import Oracle
from kernelmut.worker.oracle.row_sums import ROW_SUMS

LOADING_SECONDS = 60.0
"""The extra seconds that the parent allows on a GPU, for compiling and loading binaries.

The worker enforces the tighter limit on the kernels themselves.
"""
_SLOWDOWN_LIMIT = 50
_LEAST_GPU_SECONDS = 3.0
_LEAST_INTERPRETER_SECONDS = 10.0


class PreparedJob(NamedTuple):
    """A probe that is ready for its programs.

    It holds the time limit, the probe's validity and allowance (`Gate`), and a function that runs a batch.
    """

    limit_seconds: float
    gate: Gate | None
    batch_size: int
    run_batch: Callable[[Sequence[Program]], list[ProgramRun]]
    input_digest: str | None = None
    """A hash of the inputs, if the job asks for digests. All runs of a job have the same inputs."""


def answers(
    job: ProbeJob, prepare: Callable[[ProbeJob], PreparedJob], *, on_gpu: bool
) -> Iterator[ProbeReady | ProbeRefusal | list[CellResult]]:
    """Yield a `ProbeJob`'s answers: `ProbeReady` and then each batch's results, or one `ProbeRefusal`."""
    try:
        limit, gate, step, run_batch, input_digest = prepare(job)
    except Exception as error:
        reason = str(error) if isinstance(error, BaselineError) else describe_error(error)
        outcome, detail = (error.outcome, error.detail) if isinstance(error, OriginalFailed) else (None, None)
        yield ProbeRefusal(reason, lacks_memory(error), outcome, detail)
        return
    yield ProbeReady(limit + LOADING_SECONDS if on_gpu else limit, gate, batched=step > 1)
    programs = () if gate and gate.invalid else job.programs
    for batch in (programs[start : start + step] for start in range(0, len(programs), step)):
        try:
            runs = run_batch(batch)
        except (RuntimeError, MemoryError) as error:
            if not lacks_memory(error):
                raise
            yield ProbeRefusal(describe_error(error), out_of_memory=True)
            return
        yield [
            CellResult(
                program.key,
                run.outcome,
                run.stray_write,
                run.readings,
                run.detail,
                run.worker_lost,
                input_digest,
                run.output_digest,
            )
            for program, run in zip(batch, runs, strict=False)
        ]
        if runs[0].worker_lost:
            return


def time_limit(original_seconds: float, *, on_gpu: bool) -> float:
    """The seconds that a mutant may run, given the original's time."""
    return max(
        _LEAST_GPU_SECONDS if on_gpu else _LEAST_INTERPRETER_SECONDS, _SLOWDOWN_LIMIT * original_seconds
    )


def measure_gate(
    oracle: Oracle,
    reference: Reference,
    conditioning: Conditioning,
    run_original: Callable[[OutputComparer], ProgramRun],
) -> tuple[Gate, Allowance]:
    """Decide whether a probe is valid, and check the original on it.

    Returns the `Gate` that records both findings, and the error that the probe allows a mutant.
    """
    # Judge the original by an allowance that excludes its own error, or a bug in it would excuse itself.
    invalid, allowance = conditioning.why_invalid(), conditioning.allowance()
    if invalid:
        return Gate(invalid, conditioning.noise()), allowance
    run = finished(run_original(oracle.judge(allowance, marks_choices=False)))
    error = run.readings[readings.ERROR]
    bug = None
    if run.readings[readings.WRONG]:
        if excuse := oracle.why_no_proof(reference, conditioning, error):
            return Gate(excuse, conditioning.noise(error)), allowance
        judge = oracle.judge_ignoring_row_sums(reference, conditioning)
        if judge and not finished(run_original(judge)).readings[readings.WRONG]:
            return Gate(ROW_SUMS, conditioning.noise(error)), allowance
        bug = f"its error against fp64 is {error:.2g}, where rounding explains {allowance.rtol:.2g}"
    elif run.stray_write:
        bug = "it writes to its inputs or outside its own tensors"
    invalid, allowance = conditioning.why_invalid(error), conditioning.allowance(error)
    zeros_pass = None if invalid else oracle.passes_zeros(allowance)
    return Gate(invalid, conditioning.noise(error), *allowance, zeros_pass, bug), allowance


def within_a_guessed_schema(gate: Gate, oracle: Oracle) -> Gate:
    """Adjust a probe's validity (`Gate`) for a schema that was inferred and not declared.

    Such a schema may allow illegal inputs, so a probe is invalid if the original fails it or the exact answer
    is not finite.
    """
    gate = invalid_if_failed(gate)
    return gate if gate.invalid or oracle.is_finite else Gate(NOT_FINITE, gate.noise)


def invalid_if_failed(gate: Gate) -> Gate:
    """Mark a probe as invalid if the original fails it, for an input that it may not be meant to take."""
    return Gate(f"{OUTSIDE_THE_GUESS}{gate.original_bug}", gate.noise) if gate.original_bug else gate


def finished(original: ProgramRun) -> ProgramRun:
    """Return the original's run, or raise if it did not finish."""
    if original.out_of_memory:
        raise MemoryError(original.detail)
    if original.outcome != Outcome.FINISHED:
        reason = f"the unmutated code fails ({original.outcome}): {original.detail}"
        raise OriginalFailed(reason, original.outcome, original.detail)
    return original
