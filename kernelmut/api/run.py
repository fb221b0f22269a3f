"""Build a kill matrix, by measuring it or by merging other matrices."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, Names, Namings, check_names, checkers_named, listed, rescored
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.spec.protocols.lookup import has_tolerance
from kernelmut.spec.targets.lookup import resolve_named
from kernelmut.spec.targets.lowered_model import MODEL_SUBSTRATE
from kernelmut.spec.targets.target import Target, is_bundled
from kernelmut.support.files import sole_writer
from kernelmut.workflows.census.cluster import require_ray

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import MatrixSummary
    from kernelmut.workflows.census.cells import Progress
    from kernelmut.workflows.census.run import RunReport

_NOTING = threading.Lock()
"""Lets the threads that infer schemas take turns with a matrix."""


@dataclass(frozen=True)
class RunResult:
    """The result of `run`: the matrix as it now is, and what this run did."""

    matrix: MatrixSummary
    run: RunReport


def run(
    targets: Names,
    out: AnyPath,
    *,
    protocols: Namings = (),
    reference: AnyPath | None = None,
    example: str | None = None,
    device: str = "auto",
    rules: Names = (),
    families: Names = (),
    sample: int | None = None,
    per_problem: int | None = None,
    seed: int = 0,
    shard: tuple[int, int] = (1, 1),
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    ray: str | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    reference_tf32: str | None = None,
    kernelbench: AnyPath | None = None,
    alone: bool = False,
    progress: Progress | None = None,
) -> RunResult:
    """Measure the cells that the matrix in `out` lacks. This runs the targets' code.

    A target that is named as `file.py:function` needs an `example` call, and may have a `reference` function.
    For KernelBench solutions, or folders of them, `reference` is their problem.
    `gpu_memory` is in bytes. `ray` shares the work over a Ray cluster: `local`, `auto` or HOST:PORT.
    With `atol`, `rtol` or `reference_tf32` it also measures what `audit` needs to rescore with those.
    `kernelbench` is a checkout of KernelBench, which supplies the problems that are not bundled.
    With `alone`, these problems are scored only on the mutants that this run selects, not earlier runs'.
    """
    from kernelmut.api.own_targets import with_schemas
    from kernelmut.workflows.census.mutants import MutantSelection
    from kernelmut.workflows.census.run import CensusRequest, run_census

    selection = MutantSelection(
        listed(rules), listed(families), sample, seed, shard, per_problem=per_problem, alone=alone
    )
    checkers = checkers_named(protocols)
    checkout = None if kernelbench is None else Path(kernelbench)
    folder, reference = Path(out), None if reference is None else str(reference)
    targets, left_out, time_limit = with_schemas(
        listed(targets),
        folder,
        reference=reference,
        example=example,
        device=device,
        kernelbench=checkout,
        time_limit=time_limit,
    )
    declared, models = resolve_named(targets, checkout)
    if models and ray is not None:
        raise InputError("a model cannot be shared over Ray: run it with --shard, and merge the parts")
    if ray is not None and any(each.substrate.is_elsewhere for each in declared):
        raise InputError("a schema for other files cannot be shared over Ray: run it with --shard, and merge")
    # A model's dimensions are known only once it is lowered.
    dims = None if models else (name for each in declared for name in each.substrate.dims)
    check_names(checkers, [MODEL_SUBSTRATE, *(each.substrate.name for each in declared)], dims)
    changed = rescored([each for each in checkers if has_tolerance(each)], atol, rtol, reference_tf32)
    checkers += [each for each in changed if each not in checkers]
    request = CensusRequest(
        targets, checkers, selection, device, time_limit, gpu_memory, kernelbench=checkout
    )
    progress = progress or (lambda *_: None)
    named = {each.id: each.location for each in declared}
    named |= {each.id: each.location for each in models}
    # A failed run, as with a missing device, does not invalidate bundled problems: their code is unchanged.
    with noting_failure(folder, [name for name, location in named.items() if not is_bundled(location)]):
        if ray is None:
            report = run_census(request, folder, progress)
        else:
            require_ray()
            from kernelmut.workflows.census.cluster.driver import run_on_cluster

            report = run_on_cluster(request, folder, progress, ray)
    report.left_out = left_out
    _note_ending(folder, report, declared, passed_over=list(named) if alone else ())
    return RunResult(_summary(folder, report.problems if alone else None), report)


@contextlib.contextmanager
def noting_failure(folder: Path, problems: Sequence[str]) -> Iterator[None]:
    """Record in the matrix that these problems' last run failed, if the block raises."""
    from kernelmut.matrix.last_runs import note_failures
    from kernelmut.matrix.store import MANIFEST

    try:
        yield
    except (BaselineError, IncompleteError) as error:
        if problems and (folder / MANIFEST).is_file():
            with _NOTING, sole_writer(folder):
                note_failures(folder, dict.fromkeys(problems, str(error)))
        raise


def _note_ending(
    folder: Path, report: RunReport, declared: Sequence[Target], *, passed_over: Sequence[str]
) -> None:
    """Record which problems failed, and which stored problems must be left out of the scores.

    A problem is left out if its file does not declare it any more, or if it is in `passed_over` and did not
    run.
    """
    from kernelmut.matrix.last_runs import LastRun, note_failures, note_last_runs
    from kernelmut.matrix.rows import ProblemRow
    from kernelmut.matrix.store import read_table

    rows = read_table(folder, ProblemRow)
    stored = dict(zip(rows["id"].to_pylist(), rows["file"].to_pylist(), strict=True))
    own_files = {each.location for each in declared if not is_bundled(each.location)}
    out = {name for name, file in stored.items() if file in own_files} - {each.id for each in declared}
    out |= stored.keys() & set(passed_over) - {*report.problems, *report.baseline_failures}
    with sole_writer(folder):
        note_last_runs(folder, {name: LastRun(frozenset({f"{name}:original"})) for name in out})
        note_failures(folder, report.baseline_failures)


def merge(sources: Sequence[AnyPath], out: AnyPath) -> MatrixSummary:
    """Join shards, or any matrices from the same kind of device, into `out`."""
    from kernelmut.matrix.last_runs import LastRun, note_last_runs, read_last_runs
    from kernelmut.matrix.merge import merge_matrices
    from kernelmut.matrix.rows import ProblemRow
    from kernelmut.matrix.store import read_table

    folders = [Path(source) for source in listed(sources)]
    merge_matrices(folders, Path(out))
    merged = {name for each in folders for name in read_table(each, ProblemRow)["id"].to_pylist()}
    failures = {
        name: run.failure for each in folders for name, run in read_last_runs(each).items() if run.failure
    }
    with sole_writer(Path(out)):
        note_last_runs(Path(out), {name: LastRun(failure=failures.get(name)) for name in merged})
    return _summary(Path(out))


def _summary(folder: Path, problems: Sequence[str] | None = None) -> MatrixSummary:
    from kernelmut.analysis.scoring.summary import judge, summarise
    from kernelmut.matrix.tables import Matrix
    from kernelmut.matrix.witness import WitnessDefinition

    matrix = Matrix(folder)
    return summarise(
        matrix, judge(matrix.selected_problems(problems), WitnessDefinition.ORACLE), WitnessDefinition.ORACLE
    )
