"""Everything that a matrix records about one mutant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kernelmut.analysis.scoring.causes import miss_causes
from kernelmut.analysis.scoring.scores import verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.errors import InputError, match_name
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.matrix.verdicts import case_margins
from kernelmut.matrix.witness import WITNESS_FORMAT_VERSION, Classification, Witness, findings
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol


@dataclass(frozen=True)
class WitnessRecord:
    """A mutant's best witness: its probe, and what happened on it."""

    name: str
    probe: dict[str, Any]
    specialised: bool
    memory: str
    exposure: str
    outcome: str
    stray_write: bool
    error: float | None
    rtol: float | None


@dataclass(frozen=True)
class CheckerRecord:
    """One checker's verdict on a mutant."""

    name: str
    verdict: str
    """`rejects`, `accepts`, `rejects-original` or `not-run`."""
    cause: str | None
    tolerance_needed: float | None


@dataclass(frozen=True)
class CallRecord:
    """The one call of a lowered model that a mutant changes."""

    model: str
    site: str
    layer: str
    distance: int
    followed_by: Sequence[str]


@dataclass(frozen=True)
class MutantDetails:
    """A mutant's diff, class and witness, and each checker's verdict. `replay` accepts this as JSON."""

    format_version: int
    id: str
    problem: str
    kind: str
    edit: str | None
    rule: str | None
    family: str | None
    file: str
    line: int | None
    before: str | None
    after: str | None
    device: str
    verdict: str
    note: str | None
    witness: WitnessRecord | None
    protocols: list[CheckerRecord]
    call: CallRecord | None
    declared_in: str | None = None
    """The file that declares the substrate, if that is not the edited file."""


def details(matrix: Matrix, name: str, checkers: Sequence[Checker]) -> MutantDetails:
    """Look up a mutant by its id, or by a unique prefix of its edit's id."""
    problem_id, index = _locate(matrix, name)
    [problem] = matrix.problems([problem_id])
    judged = JudgedProblems(problem, findings(problem))
    finding, mutant = judged.findings[index], problem.mutants[index]
    call = problem.call_of(mutant)
    return MutantDetails(
        format_version=WITNESS_FORMAT_VERSION,
        id=mutant.id,
        problem=problem_id,
        kind=mutant.kind,
        edit=mutant.edit,
        rule=mutant.rule,
        family=mutant.family,
        file=problem.file_of(mutant),
        line=mutant.line,
        before=mutant.before,
        after=mutant.after,
        device=str(matrix.environment),
        verdict=finding.verdict.value,
        note="it crashes on a protocol's case" if index in problem.crashed_rewrites else finding.note,
        witness=finding.witness and _witness_record(problem, index, finding.witness),
        protocols=[_checker_record(judged, finding, checker) for checker in checkers],
        call=call
        and CallRecord(problem.row.file, str(mutant.call_site), call.layer, call.distance, call.followed_by),
        declared_in=problem.row.file if ":" in (mutant.function or "") else None,
    )


def _locate(matrix: Matrix, name: str) -> tuple[str, int]:
    places = {
        matrix.mutant_rows[key].id: (problem.id, index)
        for problem in matrix.problem_rows.values()
        for index, key in enumerate(problem.mutants)
    }
    problem, _, edit = name.casefold().rpartition(":")
    matches = [
        known
        for known in places
        for known_problem, _, known_edit in [known.casefold().rpartition(":")]
        if problem in ("", known_problem) and known_edit.startswith(edit)
    ]
    # Prefer an exact match, since `@linear.1` is also a prefix of `@linear.10`.
    matches = [known for known in matches if known.casefold().endswith(edit)] or matches
    if len(matches) > 1:
        listed = ", ".join(matches[:4]) + (", ..." if len(matches) > 4 else "")
        raise InputError(f"'{name}' names {len(matches)} mutants: {listed}")
    return places[matches[0] if matches else match_name("mutant", name, places)]


def _witness_record(problem: ProblemMatrix, index: int, witness: Witness) -> WitnessRecord:
    cell, row = problem.cell(index, witness.probe, witness.hostile, 0), problem.probes[witness.probe]
    return WitnessRecord(
        name=row.name,
        probe=probe_from_recipe(row.recipe).to_json(),
        specialised=row.specialised,
        memory=str(cell.memory),
        exposure=witness.exposure.label,
        outcome=str(cell.outcome),
        stray_write=cell.stray_write,
        error=cell.error,
        rtol=problem.gates[row.key].rtol,
    )


def _checker_record(judged: JudgedProblems, finding: Classification, checker: Checker) -> CheckerRecord:
    problem = judged.problem
    verdicts = verdicts_on(judged, checker)
    rejected = verdicts[finding.index].rejected
    verdict = {True: "rejects", False: "accepts", None: "not-run"}[rejected]
    if verdicts[problem.original].rejected and finding.mutant.kind == ProgramKind.FAULT:
        verdict = "rejects-original"
    cause = needed = None
    if verdict == "accepts" and finding.is_headline:
        [cause] = miss_causes(problem, checker, [finding.index])
    if isinstance(checker, Protocol):
        tolerances = case_margins(problem, checker.procedure(problem.row.substrate))["tolerance"]
        needed = max(
            (each for each in tolerances[finding.index].tolist() if not math.isnan(each)), default=None
        )
    return CheckerRecord(checker.name, verdict, cause, needed)
