"""A summary of a matrix's contents that does not depend on any checker."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelmut.analysis.scoring.suspected_bugs import SuspectedBug, suspected_bugs
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.matrix.witness import (
    Classification,
    Exposure,
    MutantClass,
    WitnessDefinition,
    exposures,
    findings,
    original_bugs,
    unsound_rewrites,
)
from kernelmut.spec.targets.lowered_model import Lowering, ModelTarget


class JudgedProblems(NamedTuple):
    """A problem's results, with the classification of each of its programs."""

    problem: ProblemMatrix
    findings: list[Classification]


@dataclass(frozen=True)
class Harmless:
    """How many harmless rewrites ran, and how many had a witness."""

    tried: int
    witnessed: int
    """How many rewrites had a witness, confirmed by a replay or not. Each shows a bug in the oracle."""


@dataclass(frozen=True)
class Coverage:
    """How many of a lowered model's operators run on Triton kernels. Views and copies are not counted."""

    calls: int
    left_in_pytorch: dict[str, int]
    share: float

    @classmethod
    def of(cls, lowering: Lowering) -> "Coverage":
        calls = len(lowering.calls)
        return cls(calls, dict(lowering.left), calls / (calls + sum(lowering.left.values())))


@dataclass(frozen=True)
class MatrixSummary:
    """What a matrix holds: its device, its problems, and its mutants by class."""

    device: str
    torch: str
    triton: str
    format_version: int
    witness: str
    problems: list[str]
    edits: int
    mutants: int
    funnel: dict[str, int]
    """The number of mutants in each class."""
    witnessed_by: dict[str, int]
    """The number of witnessed mutants with each exposure."""
    harmless: Harmless
    valid_probes: int
    invalid_probes: int
    original_bugs: dict[str, list[str]]
    crashed_rewrites: list[str]
    models: dict[str, Coverage]
    suspected_bugs: dict[str, list[SuspectedBug]] = field(default_factory=dict)
    """For each problem, the inferred or edge inputs on which its original is silently wrong."""
    unreached: list[str] = field(default_factory=list)
    """The ids of the mutants whose line no probe compiles or runs."""
    unselected: int = 0
    """How many stored programs are left out, since the last audit of their problem did not select them."""
    failures: dict[str, str] = field(default_factory=dict)
    """Maps each problem whose last run failed to the reason."""
    outdated: dict[str, str] = field(default_factory=dict)
    """Maps each problem whose code has changed since it was measured to a file that changed."""

    @property
    def measured_on(self) -> str:
        return f"{self.device}, torch {self.torch}, Triton {self.triton}"


def judge(problems: Sequence[ProblemMatrix], definition: WitnessDefinition) -> list[JudgedProblems]:
    """Classify every program of these problems."""
    return [JudgedProblems(problem, findings(problem, definition)) for problem in problems]


def summarise(
    matrix: Matrix, judged: Sequence[JudgedProblems], definition: WitnessDefinition
) -> MatrixSummary:
    """Count a matrix's mutants, probes and harmless rewrites, and collect the bugs of its originals."""
    faults = [finding for _, found in judged for finding in found if finding.mutant.kind == ProgramKind.FAULT]
    classes, exposed = Counter(fault.verdict for fault in faults), Counter(fault.exposure for fault in faults)
    gates = [gate for problem, _ in judged for gate in problem.gates.values()]
    tried = witnessed = 0
    for problem, found in judged:
        harmless = [
            f.index
            for f in found
            if f.mutant.kind == ProgramKind.HARMLESS and f.verdict != MutantClass.DUPLICATE
        ]
        harmless = sorted(set(harmless) - set(unsound_rewrites(problem)))
        tried += int((problem.cells["outcome"][harmless] != NOT_RUN).any(axis=(1, 2, 3)).sum())
        witnessed += int(exposures(problem, definition, harmless).any(axis=(1, 2, 3)).sum())
    environment = matrix.environment
    return MatrixSummary(
        device=environment.device,
        torch=environment.torch,
        triton=environment.triton,
        format_version=matrix.format_version,
        witness=definition.value,
        problems=[problem.row.id for problem, _ in judged],
        edits=len(
            {
                (p.file_of(row), row.edit)
                for p, _ in judged
                for row in p.mutants
                if row.kind == ProgramKind.FAULT
            }
        ),
        mutants=len(faults),
        funnel={verdict.value: classes[verdict] for verdict in MutantClass},
        witnessed_by={kind.label: exposed[kind] for kind in reversed(Exposure) if kind != Exposure.NONE},
        harmless=Harmless(tried, witnessed),
        valid_probes=sum(gate.invalid is None for gate in gates),
        invalid_probes=sum(gate.invalid is not None for gate in gates),
        original_bugs={problem.row.id: bugs for problem, _ in judged if (bugs := original_bugs(problem))},
        crashed_rewrites=[problem.mutants[at].id for problem, _ in judged for at in problem.crashed_rewrites],
        models={
            p.row.id: Coverage.of(p.target.lowering)
            for p, _ in judged
            if p.row.lowering and isinstance(p.target, ModelTarget)
        },
        suspected_bugs=suspected_bugs(problem for problem, _ in judged),
        unreached=[fault.mutant.id for fault in faults if fault.verdict == MutantClass.UNREACHED],
        unselected=sum(problem.unselected for problem, _ in judged),
        failures=failures_of(matrix, judged),
        outdated=outdated_among(judged),
    )


def failures_of(matrix: Matrix, judged: Sequence[JudgedProblems]) -> dict[str, str]:
    """Map the id of each problem whose last run failed to the reason."""
    last = {problem.row.id: matrix.last_runs.get(problem.row.id) for problem, _ in judged}
    return {name: run.failure for name, run in last.items() if run and run.failure}


def outdated_among(judged: Sequence[JudgedProblems]) -> dict[str, str]:
    """Map the id of each problem whose code has changed since it was measured to a file that changed."""
    edited = {p.row.id: p.dependencies.edited_since(p.row.key, Path(p.row.file)) for p, _ in judged}
    return {name: str(read) for name, read in edited.items() if read}
