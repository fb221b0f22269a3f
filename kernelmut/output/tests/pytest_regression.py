"""Regression values for a kernel with no reference: a few outputs, among them one that each fault changes."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut.errors import BaselineError, InputError
from kernelmut.matrix.rows import Environment, GateRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.output.tests.pytest_cases import Sample, StoredOutput
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.messages import Job, MemoryTier, Program, Subject, WorkerConfig
from kernelmut.runtime.retries import until_conclusive
from kernelmut.runtime.workers import WorkerLost
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.reads import ReadHasher
from kernelmut.spec.targets.target import Target
from kernelmut.workflows.census.mutants import every_edit, mutant_id
from kernelmut.workflows.census.plan import problem_key_of, subject_of, write_program

_TIMEOUT_SECONDS = 600.0
_SPREAD = 4
"""So many more are spread over each output, for faults that nobody has seeded."""


@dataclass(frozen=True)
class _SamplingTask(Job):
    subject: Subject
    probe: Probe
    gate: GateRow
    mutants: Sequence[Program]

    def answers(self, config: WorkerConfig) -> Iterator[object]:
        import torch

        from kernelmut.worker.inputs import draw_inputs
        from kernelmut.worker.launcher_calls import as_probed
        from kernelmut.worker.programs.loading import load
        from kernelmut.worker.programs.user_functions import run_apart
        from kernelmut.worker.standalone import allowed_error, wrong_elements

        substrate = self.subject.substrate
        inputs = draw_inputs(substrate, self.probe, torch.device(config.device or "cpu"))

        def outputs_of(program: Program) -> list[torch.Tensor]:
            launcher = getattr(load(self.subject.folder, program.path, specialised=False), substrate.launcher)
            return run_apart(as_probed(launcher, substrate, self.probe), inputs)

        original = outputs_of(self.subject.original)
        allowed = [allowed_error(y, y.dtype, self.gate.rtol or 0, self.gate.atol or 0) for y in original]
        chosen = [set(torch.linspace(0, y.numel() - 1, _SPREAD).long().tolist()) for y in original]
        for program in self.mutants:
            # With room to spare, so that another device's rounding does not hide the fault.
            for room in (4, 1):
                triples = zip(outputs_of(program), original, allowed, strict=True)
                wrong = [
                    wrong_elements(y, was, room * most).flatten().nonzero()[:, 0] for y, was, most in triples
                ]
                places = [set(each.tolist()) for each in wrong]
                if any(places):
                    break
            if any(places) and all(map(set.isdisjoint, places, chosen)):
                output = next(at for at, own in enumerate(places) if own)
                chosen[output].add(max(places[output]))
        yield [str(y.dtype).removeprefix("torch.") for y in original]
        yield [
            StoredOutput(
                tuple(y.shape),
                [Sample(at, y.flatten()[at].item(), float(most.flatten()[at])) for at in sorted(own)],
            )
            for y, most, own in zip(original, allowed, chosen, strict=True)
        ]


def regression_values(
    executor: Executor, target: Target, probe: Probe, gate: GateRow, faults: Sequence[str]
) -> tuple[list[str], list[StoredOutput]]:
    """By output, its dtype and its values. `faults` are the ids of those that give wrong values on it."""
    edits = [edit for edit in every_edit(target) if mutant_id(target, edit) in faults]
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        original, *mutants = (
            write_program(Path(scratch), key, target, e) for key, e in enumerate([None, *edits])
        )
        job = _SamplingTask(subject_of(target, original), probe, gate, mutants)

        def attempt(fresh: bool) -> list[Any]:
            with executor.pools[MemoryTier.SMALL].lease(original, fresh=fresh) as worker:
                return list(worker.stream(job, _TIMEOUT_SECONDS))

        try:
            dtypes, stored = until_conclusive(attempt)
        except WorkerLost as loss:
            raise BaselineError(f"recording the values of {target.id} ended its worker: {loss}") from loss
    return dtypes, stored


def require_as_measured(target: Target, problem: ProblemMatrix, environment: Environment) -> None:
    record = problem.dependencies.records.get(problem.row.key)
    code = record.code if record else problem.row.key
    if problem_key_of(target, environment) != code or (
        record and record.changed(ReadHasher.of_target(target))
    ):
        raise InputError(
            f"regression values of {target.id} need the code and the device that were measured: run it again"
        )
