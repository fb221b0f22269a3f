"""Convert the public functions' arguments, such as names and paths, into protocols and matrices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from kernelmut.api.selection import left_out_by_default, select
from kernelmut.errors import BaselineError, IncompleteError, InputError, failures_in_words, match_name
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.protocols.comparison import Tf32
from kernelmut.spec.protocols.lookup import Checker, Naming, find_checkers, has_tolerance
from kernelmut.spec.protocols.misspellings import refuse_misspelt_names
from kernelmut.spec.targets.target import resolve

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import JudgedProblems
    from kernelmut.matrix.tables import Matrix
    from kernelmut.matrix.witness import WitnessDefinition

AnyPath = str | PathLike[str]
Names = str | Sequence[str]
Namings = Naming | Sequence[Naming]


def listed(names: AnyPath | Sequence[AnyPath]) -> list[str]:
    """One name or several, as a list of strings."""
    return [str(names)] if isinstance(names, str | PathLike) else list(map(str, names))


def checkers_named(namings: Namings) -> list[Checker]:
    """Look up protocols and suites, each given as a name, a file or a function."""
    return find_checkers([namings] if isinstance(namings, str | PathLike) or callable(namings) else namings)


def rescored(
    checkers: Sequence[Checker], atol: float | None, rtol: float | None, reference_tf32: str | None
) -> list[Checker]:
    """The same protocols with another atol, rtol or TF32 setting. An argument of None changes nothing."""
    if (atol, rtol, reference_tf32) == (None, None, None):
        return list(checkers)
    for name, tolerance in (("atol", atol), ("rtol", rtol)):
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < math.inf):
            raise InputError(f"{name} must be a number of at least 0, not {tolerance!r}")
    tf32 = None if reference_tf32 is None else match_name("TF32 setting", str(reference_tf32), get_args(Tf32))
    changed: list[Checker] = []
    for checker in checkers:
        if not has_tolerance(checker):
            raise InputError(f"{checker.name} has no tolerance or reference that could be changed")
        protocol = checker.what_if(atol, rtol, cast(Tf32 | None, tf32))
        changed.append(dataclasses.replace(protocol, description=f"{protocol.description} (rescored)"))
    procedures = [own for each in checkers if has_tolerance(each) for own in each.procedures]
    if procedures and tf32 and all(own.reference.source != "pytorch" for own in procedures):
        raise InputError(f"TF32 cannot change the reference of {checkers[0].name}, which is not PyTorch's")
    if procedures and not any(own.compares_values for own in procedures):
        raise InputError(f"{checkers[0].name} compares no values, so there is nothing to rescore")
    return changed


def check_names(checkers: Sequence[Checker], substrates: Iterable[str], dims: Iterable[str] | None) -> None:
    """Raise if a protocol names a substrate or dimension that looks like a misspelling of a given one."""
    known = set(substrates), None if dims is None else set(dims)
    for checker in filter(has_tolerance, checkers):
        refuse_misspelt_names(checker, *known)


def check_names_for(checkers: Sequence[Checker], targets: Names) -> None:
    """Apply `check_names` to targets that have not run yet."""
    substrates = [target.substrate for target in resolve(listed(targets))]
    dims = (name for each in substrates for name in each.dims)
    check_names(checkers, (each.name for each in substrates), dims)


def judged_by(
    checkers: Sequence[Checker],
    matrix: Matrix,
    problems: Names,
    definition: WitnessDefinition,
    language: str | None = None,
) -> list[JudgedProblems]:
    """Classify the problems that these checkers are to be scored on. Raises if their code has changed."""
    from kernelmut.analysis.scoring.summary import outdated_among

    judged = judged_as_stored(checkers, matrix, problems, definition, language)
    require_current({}, outdated_among(judged))
    return judged


def require_current(failures: Mapping[str, str], outdated: Mapping[str, str]) -> None:
    """Raise if a problem's last run failed or its code has changed, since its scores are then invalid."""
    if failures:
        raise BaselineError(f"the last run failed, so its scores do not count. {failures_in_words(failures)}")
    for problem, what in outdated.items():
        raise IncompleteError(f"{problem} must be measured again, since {what} has changed")


def judged_as_stored(
    checkers: Sequence[Checker],
    matrix: Matrix,
    problems: Names,
    definition: WitnessDefinition,
    language: str | None = None,
) -> list[JudgedProblems]:
    """The same as `judged_by`, without checking whether the problems' code has changed."""
    from kernelmut.analysis.scoring.summary import judge

    chosen = select(matrix, listed(problems), language)
    dims = (name for each in chosen for name in probe_from_recipe(each.probes[0].recipe).sizes)
    check_names(checkers, (row.substrate for row in matrix.problem_rows.values()), dims)
    return judge(chosen, definition)


def judged_apart(
    matrix: Matrix, problems: Names, definition: WitnessDefinition, language: str | None = None
) -> list[JudgedProblems]:
    """Classify the problems that are scored beside the headline: by default, the shipped census's CUDA."""
    from kernelmut.analysis.scoring.summary import judge

    return judge(left_out_by_default(matrix, listed(problems), language), definition)


def open_matrix(folder: AnyPath | None) -> Matrix:
    """Open the matrix in a folder, by default the shipped one. Raises if it is damaged."""
    from kernelmut.matrix.store import shipped_matrix
    from kernelmut.matrix.tables import Matrix

    matrix = Matrix(shipped_matrix() if folder is None else Path(folder))
    matrix.require_whole()
    return matrix
