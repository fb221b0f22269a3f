"""The public functions. Each command is a thin layer over one of them.

Results are frozen dataclasses whose fields are the keys of `--json`. Expected failures are subclasses of
`kernelmut.errors.KernelmutError`. No function here imports torch or Triton into the caller's process.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.catalogues import catalogue
from kernelmut.cluster import require_ray
from kernelmut.errors import InputError, match_name
from kernelmut.files import write_atomically
from kernelmut.protocols.lookup import find_checkers
from kernelmut.protocols.protocol import built_in_protocols
from kernelmut.protocols.suite import read_suite
from kernelmut.substrate.targets import names_selecting

# LibCST, Arrow and the solver take a while to import, so only the functions that need them do.
if TYPE_CHECKING:
    from kernelmut.audit.dossier import Dossier
    from kernelmut.audit.scores import Score
    from kernelmut.audit.summary import MatrixSummary
    from kernelmut.census.measuring import Progress
    from kernelmut.census.replay import Replay
    from kernelmut.census.run import RunReport
    from kernelmut.cover.synthesis import Synthesis
    from kernelmut.doctor import Diagnosis
    from kernelmut.matrix.tables import Matrix
    from kernelmut.mutation.edit import Edit

__all__ = ["audit", "catalogue", "doctor", "merge", "mutate", "replay", "run", "show", "synth"]

_Path = str | PathLike[str]
_Names = str | Sequence[str]


@dataclass(frozen=True)
class Audit:
    matrix: MatrixSummary
    protocols: list[Score]


@dataclass(frozen=True)
class Run:
    matrix: MatrixSummary
    run: RunReport


def mutate(
    target: _Path, *, rules: _Names = (), families: _Names = (), out: _Path | None = None
) -> list[Edit]:
    """List a target's edits, and with `out` write each mutant there as `<file>_<id>.py`."""
    from kernelmut.mutating import list_edits, write_mutants

    edits = list_edits(str(target), _listed(rules), _listed(families))
    if out is not None:
        write_mutants(edits, Path(out))
    return edits


def run(
    targets: _Names,
    out: _Path,
    *,
    protocols: _Names = (),
    device: str = "auto",
    rules: _Names = (),
    families: _Names = (),
    sample: int | None = None,
    seed: int = 0,
    shard: tuple[int, int] = (1, 1),
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Run:
    """Measure the cells that the matrix in `out` lacks. This runs the targets' code.

    `gpu_memory` is in bytes. `ray` shares the work over a Ray cluster: `local`, `auto` or HOST:PORT.
    """
    from kernelmut.census.mutants import Selection
    from kernelmut.census.run import Request, run_census

    selection = Selection(_listed(rules), _listed(families), sample, seed, shard)
    request = Request(
        _listed(targets), find_checkers(_listed(protocols)), selection, device, time_limit, gpu_memory
    )
    progress = progress or (lambda *_: None)
    if ray is None:
        report = run_census(request, Path(out), progress)
    else:
        require_ray()
        from kernelmut.cluster.driver import run_on_cluster

        report = run_on_cluster(request, Path(out), progress, ray)
    return Run(_summary(Path(out)), report)


def merge(sources: Sequence[_Path], out: _Path) -> MatrixSummary:
    """Join shards, or any matrices from the same kind of device, into `out`."""
    from kernelmut.matrix.merge import merge_matrices

    merge_matrices([Path(source) for source in _listed(sources)], Path(out))
    return _summary(Path(out))


def audit(
    protocols: _Names,
    *,
    matrix: _Path | None = None,
    problems: _Names = (),
    witness: str = "oracle",
    against: str | None = None,
) -> Audit:
    """Score protocols and suites on a stored matrix, by default the shipped one.

    Each is compared with `against`, by default the first, on the faults that both score.
    """
    from kernelmut.audit.scores import score
    from kernelmut.audit.summary import judge, summarise
    from kernelmut.witness import Definition

    checkers = find_checkers(_listed(protocols))
    if not checkers:
        raise InputError("name a protocol to audit, such as kernelbench-official")
    [baseline] = find_checkers([against]) if against else checkers[:1]
    definition = Definition(match_name("witness definition", witness, Definition))
    stored = _open(matrix)
    judged = judge(stored.problems(_problem_ids(stored, _listed(problems))), definition)
    return Audit(summarise(stored, judged, definition), [score(judged, each, baseline) for each in checkers])


def synth(
    *,
    matrix: _Path | None = None,
    budget: int | None = None,
    target: float | None = None,
    out: _Path | None = None,
) -> Synthesis:
    """Choose the best `budget` inputs per problem (two by default), or the fewest for `target` percent."""
    from kernelmut.audit.summary import judge
    from kernelmut.cover.synthesis import synthesise
    from kernelmut.witness import Definition

    if budget is not None and target is not None:
        raise InputError("give a budget or a target, not both")
    if budget is not None and budget < 1:
        raise InputError(f"the budget must be at least one input per problem, not {budget}")
    if target is not None and not 0 < target <= 100:
        raise InputError(f"the target is a percentage above 0 and at most 100, not {target:g}")
    if out is not None and Path(out).exists() and not _holds_suite_or_nothing(Path(out)):
        raise InputError(f"{out} exists and is not a suite, so it is left as it is")
    stored = _open(matrix)
    judged = judge(stored.problems(), Definition.ORACLE)
    synthesis = synthesise(judged, stored.environment, budget=None if target else budget or 2, target=target)
    if out is not None:
        write_atomically(Path(out), (json.dumps(synthesis.suite.to_json(), indent=1) + "\n").encode())
    return synthesis


def show(mutant: str, *, matrix: _Path | None = None, protocols: _Names = ()) -> Dossier:
    """A mutant's diff, class and witness, and what each protocol (by default all) says of it."""
    from kernelmut.audit.dossier import dossier

    return dossier(_open(matrix), mutant, find_checkers(_listed(protocols) or built_in_protocols()))


def replay(witness: _Path, *, matrix: _Path | None = None, device: str = "auto") -> Replay:
    """Run a witness again, given a mutant's id or a file saved from `show`. This runs the kernel's code."""
    from kernelmut.audit.dossier import dossier
    from kernelmut.census.replay import StoredWitness, replay_witness

    path = Path(witness)
    if path.suffix == ".json" or path.is_file():
        return replay_witness(StoredWitness.from_file(path), device)
    record = dataclasses.asdict(dossier(_open(matrix), str(witness), []))
    return replay_witness(StoredWitness.from_json(record), device)


def doctor() -> Diagnosis:
    """Versions, the device that would run kernels, and what will not work here."""
    from kernelmut.doctor import diagnose

    return diagnose()


def _listed(names: _Path | Sequence[_Path]) -> list[str]:
    return [str(names)] if isinstance(names, str | PathLike) else list(map(str, names))


def _open(folder: _Path | None) -> Matrix:
    from kernelmut.matrix.store import shipped_matrix
    from kernelmut.matrix.tables import Matrix

    matrix = Matrix(shipped_matrix() if folder is None else Path(folder))
    matrix.require_whole()
    return matrix


def _summary(folder: Path) -> MatrixSummary:
    from kernelmut.audit.summary import judge, summarise
    from kernelmut.matrix.tables import Matrix
    from kernelmut.witness import Definition

    matrix = Matrix(folder)
    return summarise(matrix, judge(matrix.problems(), Definition.ORACLE), Definition.ORACLE)


def _problem_ids(matrix: Matrix, names: Sequence[str]) -> set[str] | None:
    by_name: dict[str, set[str]] = {}
    for row in matrix.problem_rows.values():
        for name in names_selecting(row.id, row.substrate):
            by_name.setdefault(name, set()).add(row.id)
    return {each for name in names for each in by_name[match_name("problem", name, by_name)]} or None


def _holds_suite_or_nothing(path: Path) -> bool:
    try:
        if path.stat().st_size:
            read_suite(path)
    except InputError:
        return False
    return True
