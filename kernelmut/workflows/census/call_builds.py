"""Compile a lowered model's mutants ahead of their runs, each for the arguments of the call it changes."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

from kernelmut.matrix.rows import BuildRow
from kernelmut.matrix.witness import MutantClass, findings
from kernelmut.mutation.edit import Edit
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.probe_jobs import Build, BuildJob, BuildScope, Program
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.spec.targets.lowered_model import ModelTarget, Signature, substrate_at
from kernelmut.support import hashing
from kernelmut.workflows.census.plan import CensusPlan, subject_of
from kernelmut.workflows.census.protocol_progress import unmet_scopes

_UNCHANGED = 1
"""The code hash of the original, and of a mutant whose call launches the original's binaries."""


class CallBuilds:
    """The compilation of a lowered model's mutants. Like `Builds`, it starts at once."""

    def __init__(self, plan: CensusPlan, executor: Executor, procedures: Sequence[Procedure]) -> None:
        assert isinstance(plan.target, ModelTarget)
        self._plan, self._executor, self._signatures = plan, executor, plan.target.signatures
        self._started: dict[tuple[Path, str, tuple[Signature, ...]], Future[list[Build]]] = {}
        self._pending: dict[int, tuple[Edit, Future[list[Build]], Future[list[Build]]]] = {}
        results = plan.results
        # A run resumed on another machine has the rows but not the binaries. Compile those in parallel here,
        # or a single worker would have to.
        unfinished = _unfinished(plan, procedures) if executor.on_gpu and results.builds else set()
        for index in plan.selected:
            if (edit := plan.edits[index]) and (site := edit.call_site):
                if (results.mutants[index].key, results.pool_scope) not in results.builds:
                    original = self._start(site, substrate_at(site).path)
                    self._pending[index] = edit, original, self._start(site, plan.program(index).path)
                elif index in unfinished:
                    self._start(site, plan.program(index).path)

    def __len__(self) -> int:
        return len(self._pending) + 1

    def __iter__(self) -> Iterator[list[BuildRow]]:
        results = self._plan.results
        key, scope = results.mutants[results.original].key, results.pool_scope
        yield [] if (key, scope) in results.builds else [BuildRow(key, scope, _UNCHANGED, True, None)]
        for index, (edit, *futures) in self._pending.items():
            [original], [build] = (future.result() for future in futures)
            unchanged = edit.in_kernel and build.code == original.code
            code = (
                _UNCHANGED
                if unchanged
                else hashing.key(build.code, edit.call_site, edit.in_kernel or edit.id)
            )
            # Kernel lines are not traced, since that would compile the kernel again for each call. So an edit
            # of dead kernel code is classed as `equivalent`, and not as `unreached`.
            lines = original.host_lines
            reached = edit.in_kernel or not lines or not lines.isdisjoint({edit.statement_line, edit.line})
            yield [
                BuildRow(
                    results.mutants[index].key, scope, code if build.code else None, reached, build.error
                )
            ]

    def _start(self, site: str, path: Path) -> Future[list[Build]]:
        operator, signatures = substrate_at(site), tuple(self._signatures[site])
        if (key := (path, operator.substrate.name, signatures)) not in self._started:
            executor, program = self._executor, Program(0, path)
            scopes = [BuildScope(0, (), False, signatures)]
            job = BuildJob(
                subject_of(operator, program),
                program,
                scopes,
                executor.device.capability,
                executor.on_gpu,
                trace=path == operator.path,
            )
            self._started[key] = executor.build(job)
        return self._started[key]


def _unfinished(plan: CensusPlan, procedures: Sequence[Procedure]) -> set[int]:
    unmet = unmet_scopes(plan.results, procedures, plan.selected)[plan.results.pool_scope]
    return {
        each.index
        for each in findings(plan.results)
        if each.verdict == MutantClass.NOT_RUN
        or (each.verdict in (MutantClass.WITNESSED, MutantClass.UNWITNESSED) and each.index in unmet)
    }
