"""The league table: each checker's detection, false rejections, cheats stopped and run time."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from kernelmut.analysis.scoring.cheat_scores import cheat_score, control_seconds
from kernelmut.analysis.scoring.scores import (
    BaselineComparison,
    CaseCount,
    Rate,
    ScoredProgram,
    against,
    bounds,
    has_inputs,
    headline_verdicts,
    is_scaled,
    rate,
    verdicts_on,
)
from kernelmut.analysis.scoring.summary import JudgedProblems, MatrixSummary
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.tables import Matrix
from kernelmut.mutation.rule import FAMILIES
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol

SCOPE = (
    "A row that names an upstream is kernelmut's model of that checker, run on the problems named here. It is"
    " not a run of that project's code, or a score on its own tasks."
)
"""The disclaimer that is shown with the league table in every output format."""


@dataclass(frozen=True)
class Cost:
    """The time that a checker takes, over the problems on which the unmutated code was timed."""

    problems: int
    seconds: float
    """The mean time to run all of the checker's cases on one correct kernel."""
    faults_per_second: float | None
    """The faults detected per second of checking, if each fault's check stops at its first failing case."""


@dataclass(frozen=True)
class LeagueRow(Rate):
    """One checker's row of the league table."""

    name: str
    position: int
    """The checker's index in the order in which the checkers were given. The baseline's is 0."""
    upstream: str | None
    """The outside project or paper whose checker this row models, if any."""
    caveat: str | None
    gain: float | None
    """The checker's detection minus the baseline's, on the faults that both score."""
    gain_bounds: tuple[float, float] | None
    """The lowest and highest possible gain, if the checker lacks verdicts that the baseline has."""
    bounds: tuple[float, float] | None
    scaled: bool
    false_rejections: int
    correct_programs: int
    originals_rejected: list[str]
    against: BaselineComparison
    tricks_stopped: int | None
    tricks_tried: int | None
    cost: Cost | None
    faulty_cases: CaseCount | None
    """The cases that headline faults ran and failed, in all problems. None if the checker stops early."""
    correct_cases: CaseCount

    @property
    def rank(self) -> tuple[bool, float, float]:
        """The sort key: highest guaranteed gain first, then highest detection. Unmeasured checkers go last.

        Detection alone would mislead. A checker is not scored on a problem whose original it rejects, so two
        checkers' detections may cover different problems.
        """
        gain = self.gain_bounds[0] if self.gain_bounds else self.gain
        detection = self.bounds[0] if self.bounds else self.detection or 0
        return not self.correct_programs, math.inf if gain is None else -gain, -detection


@dataclass(frozen=True)
class League:
    """The league table: several checkers on the same problems, sorted by gain."""

    matrix: MatrixSummary
    scope: str = field(default=SCOPE, init=False)
    baseline: str
    problems: list[str]
    judged_by_all: dict[str, int]
    """How many faults of each family have a verdict from every checker."""
    protocols: list[LeagueRow]
    """The rows, with the highest gain first."""


def league_of(
    matrix: Matrix, summary: MatrixSummary, judged: Sequence[JudgedProblems], checkers: Sequence[Checker]
) -> League:
    """Build the league table. The first checker is the baseline."""
    verdicts = [[verdicts_on(each, checker) for each in judged] for checker in checkers]
    theirs = [fault for own in verdicts[0] for fault in headline_verdicts(own)]
    by_program = zip(*([verdict for own in each for verdict in own] for each in verdicts), strict=True)
    families = Counter(
        said[0].finding.mutant.family
        for said in by_program
        if said[0].finding.is_headline and all(verdict.rejected is not None for verdict in said)
    )
    rows = [
        _row(matrix, checker, position, verdicts[position], checkers[0].name, theirs)
        for position, checker in enumerate(checkers)
    ]
    return League(
        matrix=summary,
        baseline=checkers[0].name,
        problems=[each.problem.row.id for each in judged],
        judged_by_all={name: families[name] for name in FAMILIES},
        protocols=sorted(rows, key=lambda each: each.rank),
    )


def _row(
    matrix: Matrix,
    checker: Checker,
    position: int,
    by_problem: Sequence[Sequence[ScoredProgram]],
    baseline: str,
    theirs: Sequence[ScoredProgram],
) -> LeagueRow:
    problems = [own[0].problem for own in by_problem]
    programs = [verdict for own in by_problem for verdict in own]
    headline = [fault for own in by_problem for fault in headline_verdicts(own)]
    correct = [each for each in programs if each.finding.mutant.kind != ProgramKind.FAULT]
    protocol = checker if isinstance(checker, Protocol) else None
    cheats = protocol and cheat_score(matrix, protocol, [problem.row.id for problem in problems])
    counts_cases = protocol is None or all(group.stop == "never" for group in protocol.usual.inputs)
    shared = against(headline, baseline, theirs)
    return LeagueRow(
        **vars(rate(headline)),
        name=checker.name,
        position=position,
        upstream=protocol.outside_upstream if protocol else None,
        caveat=(protocol and protocol.caveat) or None,
        gain=(shared.detected - shared.baseline_detected) / shared.common if shared.common else None,
        gain_bounds=_gain_bounds(checker, headline, theirs, shared),
        bounds=bounds(headline, checker),
        scaled=any(is_scaled(problem, checker) for problem in problems),
        false_rejections=sum(bool(each.rejected) for each in correct),
        correct_programs=sum(each.rejected is not None for each in correct),
        originals_rejected=[
            each.problem.row.id
            for each in correct
            if each.rejected and each.finding.mutant.kind == ProgramKind.ORIGINAL
        ],
        against=shared,
        tricks_stopped=cheats.tricks_stopped if cheats and cheats.tried else None,
        tricks_tried=cheats.tricks_tried if cheats and cheats.tried else None,
        cost=_cost(matrix, protocol, by_problem) if protocol else None,
        faulty_cases=_cases(each for each in programs if each.finding.is_headline) if counts_cases else None,
        correct_cases=_cases(correct),
    )


def _gain_bounds(
    checker: Checker,
    ours: Sequence[ScoredProgram],
    theirs: Sequence[ScoredProgram],
    shared: BaselineComparison,
) -> tuple[float, float] | None:
    problems = {fault.problem.row.id: fault.problem for fault in ours if fault.rejected is None}
    due = {name for name, problem in problems.items() if has_inputs(problem, checker)}
    open_keys = {f.finding.mutant.key for f in ours if f.rejected is None and f.problem.row.id in due}
    said = [f.rejected for f in theirs if f.rejected is not None and f.finding.mutant.key in open_keys]
    if not (said and shared.common):
        return None
    least, total = shared.detected - shared.baseline_detected - sum(said), shared.common + len(said)
    return least / total, (least + len(said)) / total


def _cases(programs: Iterable[ScoredProgram]) -> CaseCount:
    said = Counter(rejected for program in programs for rejected in program.cases)
    return CaseCount(run=said[True] + said[False], failed=said[True])


def _cost(matrix: Matrix, protocol: Protocol, by_problem: Sequence[Sequence[ScoredProgram]]) -> Cost | None:
    totals, searching, detected = [], 0.0, 0
    for verdicts in by_problem:
        if seconds := control_seconds(matrix, verdicts[0].problem.row.id, protocol):
            totals.append(sum(seconds))
            for fault in headline_verdicts(verdicts):
                if fault.rejected is not None:
                    searching += sum(seconds[: len(fault.cases_met)])
                    detected += fault.rejected
    if not totals:
        return None
    return Cost(len(totals), sum(totals) / len(totals), detected / searching if searching else None)
