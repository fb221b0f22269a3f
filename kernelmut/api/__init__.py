"""The public functions. Each command is a thin layer over one of them.

Results are frozen dataclasses whose fields are the keys of `--json`. Expected failures are subclasses of
`kernelmut.errors.KernelmutError`. No function here imports torch or Triton into the caller's process.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import (
    AnyPath,
    Names,
    Namings,
    check_names,
    checkers_named,
    judged_by,
    listed,
    open_matrix,
    rescored,
)
from kernelmut.api.cheats import cheats
from kernelmut.api.check import Checker, check
from kernelmut.api.init import init
from kernelmut.api.ladder import ladder
from kernelmut.api.mend import mend
from kernelmut.api.referee import referee
from kernelmut.api.report import report
from kernelmut.api.standings import compare, league
from kernelmut.api.suite_audit import audit_pytest, synth_pytest
from kernelmut.api.synth import synth
from kernelmut.api.tolerance import calibrate, tolerance
from kernelmut.catalogues import catalogue
from kernelmut.cluster import require_ray
from kernelmut.errors import InputError, match_name
from kernelmut.models.lowered import MODEL_SUBSTRATE
from kernelmut.models.naming import resolve_named
from kernelmut.protocols.lookup import Naming, has_tolerance
from kernelmut.protocols.reading import built_in_files

# LibCST, Arrow and the solver take a while to import, so only the functions that need them do.
if TYPE_CHECKING:
    from kernelmut.audit.dossier import Dossier
    from kernelmut.audit.scores import Score
    from kernelmut.audit.summary import MatrixSummary
    from kernelmut.census.measuring import Progress
    from kernelmut.census.replay import Replay
    from kernelmut.census.run import RunReport
    from kernelmut.doctor import Diagnosis
    from kernelmut.mutation.edit import Edit
    from kernelmut.mutation.omission import Omission

__all__ = [
    "Checker",
    "audit",
    "audit_pytest",
    "calibrate",
    "catalogue",
    "cheats",
    "check",
    "compare",
    "doctor",
    "init",
    "ladder",
    "league",
    "mend",
    "merge",
    "mutate",
    "referee",
    "replay",
    "report",
    "run",
    "show",
    "synth",
    "synth_pytest",
    "tolerance",
]


@dataclass(frozen=True)
class Audit:
    matrix: MatrixSummary
    protocols: list[Score]
    what_if: dict[str, float | str] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Run:
    matrix: MatrixSummary
    run: RunReport


def mutate(
    target: AnyPath,
    *,
    rules: Names = (),
    families: Names = (),
    out: AnyPath | None = None,
    left_out: Callable[[Omission], object] = lambda _: None,
) -> list[Edit]:
    """List a target's edits, and with `out` write each mutant there as `<file>_<id>.py`.

    `left_out` is told of each piece of code that could not be mutated.
    """
    from kernelmut.mutating import list_edits, write_mutants

    edits, omissions = list_edits(str(target), listed(rules), listed(families))
    for omission in omissions:
        left_out(omission)
    if out is not None:
        write_mutants(edits, Path(out))
    return edits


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


def audit(
    protocols: Namings,
    *,
    matrix: AnyPath | None = None,
    problems: Names = (),
    witness: str = "oracle",
    against: Naming | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    reference_tf32: str | None = None,
) -> Audit:
    """Score protocols and suites on a stored matrix, by default the shipped one.

    Each is compared with `against`, by default the first, on the faults that both score. `atol`, `rtol` and
    `reference_tf32` rescore `protocols` from their stored margins, and leave `against` as it is.
    """
    from kernelmut.audit.ground import on_common_ground
    from kernelmut.audit.scores import score
    from kernelmut.audit.summary import summarise
    from kernelmut.witness import Definition

    checkers = rescored(checkers_named(protocols), atol, rtol, reference_tf32)
    if not checkers:
        raise InputError("name a protocol to audit, such as kernelbench-official")
    [baseline] = checkers_named(against) if against else checkers[:1]
    definition = Definition(match_name("witness definition", witness, Definition))
    stored = open_matrix(matrix)
    judged = judged_by([*checkers, baseline], stored, problems, definition)
    whole_census = matrix is None and not problems
    changes = {"atol": atol, "rtol": rtol, "reference_tf32": reference_tf32 and reference_tf32.casefold()}
    return Audit(
        summarise(stored, judged, definition),
        [
            score(on_common_ground(judged, [each]) if whole_census else judged, each, baseline)
            for each in checkers
        ],
        {name: value for name, value in changes.items() if value is not None},
    )


def show(mutant: str, *, matrix: AnyPath | None = None, protocols: Namings = ()) -> Dossier:
    """A mutant's diff, class and witness, and what each protocol (by default all) says of it."""
    from kernelmut.audit.dossier import dossier

    return dossier(open_matrix(matrix), mutant, checkers_named(protocols or list(built_in_files())))


def replay(
    witness: AnyPath,
    *,
    matrix: AnyPath | None = None,
    device: str = "auto",
    kernelbench: AnyPath | None = None,
) -> Replay:
    """Run a witness again, given a mutant's id or a file saved from `show`. This runs the kernel's code."""
    from kernelmut.audit.dossier import dossier
    from kernelmut.census.replay import StoredWitness, replay_witness

    path = Path(witness)
    if path.suffix == ".json" or path.is_file():
        stored = StoredWitness.from_file(path)
    else:
        stored = StoredWitness.from_json(dataclasses.asdict(dossier(open_matrix(matrix), str(witness), [])))
    return replay_witness(stored, device, None if kernelbench is None else Path(kernelbench))


def doctor() -> Diagnosis:
    """Versions, the device that would run kernels, and what will not work here."""
    from kernelmut.doctor import diagnose

    return diagnose()


def _summary(folder: Path) -> MatrixSummary:
    from kernelmut.audit.summary import judge, summarise
    from kernelmut.matrix.tables import Matrix
    from kernelmut.witness import Definition

    matrix = Matrix(folder)
    return summarise(matrix, judge(matrix.problems(), Definition.ORACLE), Definition.ORACLE)
