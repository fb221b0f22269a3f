"""The driver's matrix, which shards are merged into as they arrive."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from kernelmut.matrix.merge import merge_matrices
from kernelmut.matrix.rows import Environment
from kernelmut.matrix.store import open_for_writing
from kernelmut.matrix.tables import Matrix
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cluster.transfer import Files, write_files
from kernelmut.workflows.census.mutants import Mutants
from kernelmut.workflows.census.run import RunReport, lay_out


class Destination:
    """The matrix that shards are merged into. As a context manager, it locks the folder."""

    def __init__(self, folder: Path, environment: Environment) -> None:
        self._folder, self._environment = folder, environment
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._writer = self._lock.enter_context(open_for_writing(self._folder, self._environment))
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def plan(
        self, mutants: Sequence[Mutants], checkers: Sequence[Checker], capacity: Capacity, report: RunReport
    ) -> None:
        """Store the whole plan before any shard runs, and note in `report` which results are reused.

        As a result, shards that never arrive count as not run, an older version of a problem is replaced, and
        each problem keeps the path that its file has on this machine.
        """
        matrix = Matrix(self._folder)
        with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
            plans, reuse = lay_out(mutants, checkers, matrix, capacity, self._writer, Path(scratch))
        report.reused, report.not_reused = sum(plan.cells_held for plan in plans), reuse.not_reused

    def merge(self, shard: Files) -> None:
        with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
            write_files(shard, Path(scratch))
            # A merge takes the folder's lock for itself.
            self._lock.close()
            merge_matrices([Path(scratch)], self._folder)
            self.__enter__()
