"""What runs on a node: one executor, which measures one shard after another."""

import contextlib
import dataclasses
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelmut import __version__
from kernelmut.matrix.rows import TABLES, Environment, ProblemRow, RunRow
from kernelmut.runtime.executor import Executor
from kernelmut.spec.targets.target import resolve
from kernelmut.support import hashing
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cluster.transfer import Files, SourceBundle, read_files, write_files
from kernelmut.workflows.census.mutants import Mutants, MutantSelection, make_mutants
from kernelmut.workflows.census.run import CensusRequest, RunReport, extend_matrix

Step = tuple[str, str, int, int]
"""The arguments of one call to a progress function."""

# The tables that gain rows even if nothing is measured: a user's file has another path on each node.
_ALWAYS_GROW = {TABLES[ProblemRow].name, TABLES[RunRow].name}


class ActorSetup(NamedTuple):
    """What an actor reports as it starts. Shards make one matrix only if actors agree on all but `host`."""

    host: str
    environment: Environment
    capacity: Capacity
    mutants_digest: str


class MeasuredShard(NamedTuple):
    """A finished shard: its report, and its matrix as bytes."""

    shard: int
    report: RunReport
    matrix: Files
    """The files of the shard's matrix. Empty if nothing was measured."""


def digest_of(mutants: Sequence[Mutants]) -> str:
    """A hash of a run's mutants. Nodes must agree on it, or their shards would not add up to the run."""
    problems = sorted([each.target.fingerprint, *sorted(each.selected)] for each in mutants)
    return hashing.digest(__version__, problems)


class ShardRunner:
    """The Ray actor that measures shards. `poll` runs on its own thread, beside the other methods."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        self._step: Step | None = None
        self._interrupted = False
        self._stopped: str | None = None

    def start(self, request: CensusRequest, sources: SourceBundle) -> ActorSetup:
        scratch = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="kernelmut-"))
        self._executor = self._resources.enter_context(Executor(request.device, request.gpu_memory))
        self._request = dataclasses.replace(request, targets=sources.unpack(Path(scratch)))
        digest = digest_of(make_mutants(resolve(self._request.targets), request.selection))
        environment = self._executor.connect()
        return ActorSetup(socket.gethostname(), environment, Capacity.of(self._executor.tensor_bytes), digest)

    def measure(
        self, shard: int, selection: MutantSelection, time_limit: float | None, known: Files
    ) -> MeasuredShard:
        """Measure one shard. `known` holds the driver's results so far for the shard's problems."""
        if self._stopped:
            return MeasuredShard(shard, RunReport([], stopped=self._stopped), {})
        request = dataclasses.replace(self._request, selection=selection, time_limit=time_limit)
        with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
            write_files(known, Path(scratch))
            report = extend_matrix(self._executor, request, Path(scratch), self._note_progress)
            matrix = read_files(Path(scratch))
        # A run that stops early closes the executor.
        self._stopped = report.stopped
        grown = {Path(name).parent.name for name in matrix.keys() - known.keys()}
        return MeasuredShard(shard, report, matrix if grown - _ALWAYS_GROW else {})

    def poll(self, interrupted: bool) -> Step | None:
        """Return the latest progress step. If `interrupted`, make `measure` stop and return what it has."""
        self._interrupted = interrupted
        return self._step

    def ping(self) -> None:
        """Do nothing. The reply shows that the actor is alive and idle."""

    def close(self) -> None:
        self._resources.close()

    def _note_progress(self, problem: str, stage: str, done: int, total: int) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        if problem:
            self._step = problem, stage, done, total
