"""Try recipes on the unmutated code alone, before any of them joins its problem in the matrix.

If the original fails one of a problem's probes, the census gives up that problem, in this run and in every
later one. So the results here are stored in the matrix, but only the probes that pass are listed in the
problem's row.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelmut.errors import BaselineError
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import GateRow, Origin
from kernelmut.matrix.store import open_for_writing
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.matrix.witness import Exposure, exposures
from kernelmut.runtime.executor import Executor
from kernelmut.runtime.exits import Cause, WorkerLost
from kernelmut.runtime.probe_jobs import MemoryTier
from kernelmut.spec.protocols.suite import Suite
from kernelmut.spec.targets.target import Target
from kernelmut.workflows.census.capacity import Capacity
from kernelmut.workflows.census.cells import CellMeasurer, Census, OutOfTime, Progress
from kernelmut.workflows.census.mutants import Mutants
from kernelmut.workflows.census.plan import CensusPlan, make_plans
from kernelmut.workflows.ladder.recipes import RecipeOutcome, UnusableRecipe

Gates = Mapping[str, UnusableRecipe | None]
"""For each recipe, why its probe cannot be used, or None if it can. An untried recipe is absent."""


def try_on_originals(
    executor: Executor,
    targets: Sequence[Target],
    suites: Sequence[Suite],
    folder: Path,
    deadline: float,
    progress: Progress,
) -> None:
    """Run the suites' probes on the originals alone. Probes not reached by the deadline stay untried."""
    with (
        open_for_writing(folder, executor.connect()) as writer,
        tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch,
    ):
        matrix, capacity = Matrix(folder), Capacity.of(executor.tensor_bytes)
        originals = [Mutants(target, [], frozenset()) for target in targets]
        plans, reuse = make_plans(originals, suites, matrix, capacity, Path(scratch))
        writer.add(row for plan in plans for row in plan.results.probes if row.key not in matrix.probe_rows)
        census = Census(executor, writer, progress, deadline, reuse)
        with ThreadPoolExecutor(executor.pools[MemoryTier.SMALL].size) as threads:
            try:
                list(threads.map(lambda plan: _try_on_original(plan, census), plans))
            except OutOfTime:
                return
            except BaseException:
                threads.shutdown(wait=False, cancel_futures=True)
                executor.close()
                raise


def _try_on_original(plan: CensusPlan, census: Census) -> None:
    measurer, results = CellMeasurer(plan, census, workers=1, tier=MemoryTier.SMALL), plan.results

    def try_probe(index: int) -> None:
        try:
            measurer.by_oracle(index, [results.original])
        except BaselineError as error:
            key, cause = results.probes[index].key, error.__cause__
            if isinstance(cause, WorkerLost) and cause.cause == Cause.HANG and not census.executor.on_gpu:
                measurer.record([GateRow(key, "too slow for the interpreter")])
            else:
                measurer.record([GateRow(key, "original fails", original_bug=str(error))])

    ran = results.cells["outcome"][results.original, :, 0, 0] != NOT_RUN
    due = [at for at, row in enumerate(results.probes) if row.origin == Origin.SUITE and not ran[at]]
    measurer.for_each("validity gate", due, try_probe)


def stored_gates(matrix: Matrix, problems: Sequence[ProblemMatrix]) -> dict[str, Gates]:
    """For each problem, the stored validity of each pool or suite probe that has run on its current code."""
    tried = defaultdict(list)
    for row in matrix.probe_rows.values():
        if not row.is_case:
            tried[row.problem].append(row)
    originals = [ProblemMatrix(p.row, [p.mutants[p.original]], tried[p.row.key]) for p in problems]
    matrix.fill(originals)
    return {each.row.id: dict(_gates(each)) for each in originals}


def _gates(original: ProblemMatrix) -> Iterator[tuple[str, UnusableRecipe | None]]:
    exposed = exposures(original).max(axis=(0, 2, 3)).tolist()
    ran = (original.cells["outcome"][0, :, 0, 0] != NOT_RUN).tolist()
    for probe, exposure, has_run in zip(original.probes, exposed, ran, strict=True):
        gate = original.gates.get(probe.key)
        if gate and (gate.original_bug or exposure):
            bug = gate.original_bug or f"it has a witness ({Exposure(exposure).label})"
            yield probe.recipe, UnusableRecipe(RecipeOutcome.ORIGINAL_FAILS, bug)
        elif gate and gate.invalid:
            yield probe.recipe, UnusableRecipe(RecipeOutcome.REFUSED, gate.invalid)
        elif gate and has_run:
            yield probe.recipe, None
