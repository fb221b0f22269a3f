"""Show one mutant's stored results, or run its witness again."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, Namings, checkers_named, open_matrix
from kernelmut.api.check import replayed_failure
from kernelmut.api.selection import require_cuda_for
from kernelmut.errors import InputError
from kernelmut.spec.protocols.protocol_file import built_in_files
from kernelmut.workflows.pytest_audit.results import EditResult
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE, read_audit

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.mutant_details import MutantDetails
    from kernelmut.workflows.census.replay import Replay
    from kernelmut.workflows.check.saved_failure import FailureReplay


def show(
    mutant: str, *, matrix: AnyPath | None = None, protocols: Namings = ()
) -> MutantDetails | EditResult:
    """A mutant's diff, class and witness, and each protocol's verdict on it (by default every built-in).

    If `matrix` is the folder of an `audit_pytest`, the result is that audit's record of the mutant.
    """
    if matrix is not None and (audit := Path(matrix, RESULT_FILE)).is_file():
        return read_audit(audit).edit_named(mutant)
    return _details(mutant, matrix, protocols or list(built_in_files()))


def replay(
    witness: AnyPath,
    *,
    matrix: AnyPath | None = None,
    device: str = "auto",
    kernelbench: AnyPath | None = None,
    script: AnyPath | None = None,
) -> Replay | FailureReplay:
    """Run a witness or a saved failure again. This runs the kernel's code.

    `witness` is a mutant's id, a file with the output of `show --json`, or a failure that `check` saved.
    If a saved failure recurs, it is also written to `script`, as a program that runs without kernelmut.
    """
    from kernelmut.workflows.census.replay import StoredWitness, replay_witness

    path = Path(witness)
    if script is not None:
        return _scripted(path, Path(script), device, Path(kernelbench) if kernelbench else None)
    if failure := replayed_failure(path, device, kernelbench):
        return failure
    if path.suffix == ".json" or path.is_file():
        stored = StoredWitness.from_file(path)
    else:
        stored = StoredWitness.from_json(dataclasses.asdict(_details(str(witness), matrix, [])))
    return replay_witness(stored, device, None if kernelbench is None else Path(kernelbench))


def _details(mutant: str, matrix: AnyPath | None, protocols: Namings) -> MutantDetails:
    from kernelmut.analysis.scoring.mutant_details import details

    stored = open_matrix(matrix)
    require_cuda_for(mutant, stored)
    return details(stored, mutant, checkers_named(protocols))


def _scripted(failure: Path, script: Path, device: str, checkout: Path | None) -> FailureReplay:
    from kernelmut.output.scripts.failure_script import require_scriptable, write_script
    from kernelmut.workflows.check.saved_failure import SavedFailure, is_failure
    from kernelmut.workflows.check.session import CheckWorkers

    if not is_failure(failure):
        raise InputError(f"a script is written from a failure that `check` saved, and {failure} is not one")
    saved = SavedFailure.read(failure, checkout)
    require_scriptable(saved, script)
    with CheckWorkers(device, None) as workers:
        return write_script(saved, workers, script)
