"""Build a kill matrix, by measuring or from other matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, Names, Namings, check_names, checkers_named, listed, rescored
from kernelmut.cluster import require_ray
from kernelmut.errors import InputError
from kernelmut.models.lowered import MODEL_SUBSTRATE
from kernelmut.models.naming import resolve_named
from kernelmut.protocols.lookup import has_tolerance

if TYPE_CHECKING:
    from kernelmut.audit.summary import MatrixSummary
    from kernelmut.census.measuring import Progress
    from kernelmut.census.run import RunReport


@dataclass(frozen=True)
class Run:
    matrix: MatrixSummary
    run: RunReport


def run(
    targets: Names,
    out: AnyPath,
    *,
    protocols: Namings = (),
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
    progress: Progress | None = None,
) -> Run:
    """Measure the cells that the matrix in `out` lacks. This runs the targets' code.

    `gpu_memory` is in bytes. `ray` shares the work over a Ray cluster: `local`, `auto` or HOST:PORT.
    With `atol`, `rtol` or `reference_tf32` it also measures what `audit` needs to rescore with those.
    `kernelbench` is a checkout of KernelBench, whose files serve the problems that are not bundled.
    """
    from kernelmut.census.mutants import Selection
    from kernelmut.census.run import Request, run_census

    selection = Selection(listed(rules), listed(families), sample, seed, shard, per_problem=per_problem)
    checkers = checkers_named(protocols)
    checkout = None if kernelbench is None else Path(kernelbench)
    declared, models = resolve_named(listed(targets), checkout)
    if models and ray is not None:
        raise InputError("a model cannot be shared over Ray: run it with --shard, and merge the parts")
    if ray is not None and any(each.substrate.is_elsewhere for each in declared):
        raise InputError("a schema for other files cannot be shared over Ray: run it with --shard, and merge")
    # A model's dimensions are known only once it is lowered.
    dims = None if models else (name for each in declared for name in each.substrate.dims)
    check_names(checkers, [MODEL_SUBSTRATE, *(each.substrate.name for each in declared)], dims)
    changed = rescored([each for each in checkers if has_tolerance(each)], atol, rtol, reference_tf32)
    checkers += [each for each in changed if each not in checkers]
    request = Request(
        listed(targets), checkers, selection, device, time_limit, gpu_memory, kernelbench=checkout
    )
    progress = progress or (lambda *_: None)
    if ray is None:
        report = run_census(request, Path(out), progress)
    else:
        require_ray()
        from kernelmut.cluster.driver import run_on_cluster

        report = run_on_cluster(request, Path(out), progress, ray)
    return Run(_summary(Path(out)), report)


def merge(sources: Sequence[AnyPath], out: AnyPath) -> MatrixSummary:
    """Join shards, or any matrices from the same kind of device, into `out`."""
    from kernelmut.matrix.merge import merge_matrices

    merge_matrices([Path(source) for source in listed(sources)], Path(out))
    return _summary(Path(out))


def _summary(folder: Path) -> MatrixSummary:
    from kernelmut.audit.summary import judge, summarise
    from kernelmut.matrix.tables import Matrix
    from kernelmut.witness import Definition

    matrix = Matrix(folder)
    return summarise(matrix, judge(matrix.problems(), Definition.ORACLE), Definition.ORACLE)
