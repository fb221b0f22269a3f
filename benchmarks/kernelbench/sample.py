"""The programs to put before the evaluator, chosen by our own verdicts and a seed alone."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.kernelbench.candidates import candidate_source, launcher_statements
from kernelmut import api
from kernelmut.analysis.scoring.scores import ScoredProgram, verdicts_on
from kernelmut.analysis.scoring.summary import judge
from kernelmut.errors import InputError
from kernelmut.matrix.store import shipped_matrix
from kernelmut.matrix.tables import Matrix
from kernelmut.matrix.witness import WitnessDefinition
from kernelmut.spec.protocols.lookup import find_checkers
from kernelmut.spec.targets.target import resolve
from kernelmut.support import hashing, syntax

PROTOCOL = "kernelbench-official"
# The evaluator draws its inputs on the CPU, so only small ones are affordable.
SAMPLED_PROBLEMS = ("L1/40", "L1/88", "L1/2", "L1/8", "L1/1")
# We say that these originals are rejected, so their mutants have no score.
CONTROL_PROBLEMS = ("L1/62", "L1/50")
PROBLEMS = CONTROL_PROBLEMS + SAMPLED_PROBLEMS


@dataclass(frozen=True)
class Candidate:
    id: str
    problem: str
    rule: str | None
    """None for an original."""
    before: str | None
    after: str | None
    ours: str
    """`accepts` or `rejects`."""
    source: str


@dataclass(frozen=True)
class Sample:
    measured_on: str
    candidates: list[Candidate]


def draw_sample(matrix: Path | None, size: int, seed: int) -> Sample:
    """The originals, then `size` headline faults: one detected and one missed in turn."""
    if size < 2 or size % 2:
        raise InputError(f"half the sample is detected and half missed, so its size cannot be {size}")
    stored = Matrix(matrix or shipped_matrix())
    stored.require_whole()
    [protocol] = find_checkers([PROTOCOL])
    judged = judge(stored.problems(set(PROBLEMS) & set(stored.problem_rows)), WitnessDefinition.ORACLE)
    verdicts = {each.problem.row.id: verdicts_on(each, protocol) for each in judged}
    originals = {problem: own[own[0].problem.original] for problem, own in verdicts.items()}
    for problem in PROBLEMS:
        if problem not in originals or originals[problem].rejected is None:
            raise InputError(f"the matrix has no verdict of {PROTOCOL} on the original of {problem}")
    scored = [verdicts[problem] for problem in SAMPLED_PROBLEMS if not originals[problem].rejected]
    halves = [_spread(scored, rejected, size // 2, seed) for rejected in (True, False)]
    chosen = [*map(originals.get, PROBLEMS), *itertools.chain(*zip(*halves, strict=True))]
    return Sample(str(stored.environment), _as_candidates(chosen))


def our_margin(mutant: str, matrix: Path | None) -> float | None:
    """The smallest tolerance at which the protocol would accept it. None if it gave no output."""
    return api.show(mutant, matrix=matrix, protocols=PROTOCOL).protocols[0].tolerance_needed


def _spread(
    by_problem: Sequence[Sequence[ScoredProgram]], rejected: bool, count: int, seed: int
) -> list[ScoredProgram]:
    """The problems take turns, for as long as each has a fault left."""
    queues = [
        sorted(
            (verdict for verdict in own if verdict.finding.is_headline and verdict.rejected is rejected),
            key=lambda verdict: hashing.key(seed, verdict.finding.mutant.id),
        )
        for own in by_problem
    ]
    in_turns = [verdict for turn in itertools.zip_longest(*queues) for verdict in turn if verdict]
    if len(in_turns) < count:
        kind = "detected" if rejected else "missed"
        raise InputError(f"the sample needs {count} {kind} faults, and the matrix has {len(in_turns)}")
    return in_turns[:count]


def _as_candidates(verdicts: Sequence[ScoredProgram]) -> list[Candidate]:
    targets = {target.id: target for target in resolve(PROBLEMS)}
    for row in {verdict.problem.row.id: verdict.problem.row for verdict in verdicts}.values():
        target = targets[row.id]
        then, now = (launcher_statements(target, source) for source in (row.source, target.source))
        if syntax.normal_form(then) != syntax.normal_form(now):
            raise InputError(f"the code of {row.id} has changed since the matrix was measured")
    edits = {f"{problem}:{edit.id}": edit for problem in SAMPLED_PROBLEMS for edit in api.mutate(problem)}
    candidates = []
    for verdict in verdicts:
        mutant, target = verdict.finding.mutant, targets[verdict.problem.row.id]
        if mutant.edit and mutant.id not in edits:
            raise InputError(f"no rule makes {mutant.id} any more: measure the matrix again")
        source = candidate_source(
            target, edits[mutant.id].apply(target.source) if mutant.edit else target.source
        )
        ours = "rejects" if verdict.rejected else "accepts"
        candidates.append(
            Candidate(mutant.id, target.id, mutant.rule, mutant.before, mutant.after, ours, source)
        )
    return candidates
