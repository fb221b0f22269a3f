"""A checker's score: the witnessed faults that it detects, and the correct programs that it rejects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelmut.analysis.scoring import depth
from kernelmut.analysis.scoring.causes import miss_causes
from kernelmut.analysis.scoring.half_types import in_half_types
from kernelmut.analysis.scoring.intervals import detection_interval
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import Rejected, case_margins, case_probes, case_verdicts, rejects
from kernelmut.matrix.witness import Classification, Exposure, MutantClass, unsound_rewrites
from kernelmut.mutation.rule import FAMILIES
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.support.languages import Language, language_of


@dataclass(frozen=True)
class Rate:
    """A checker's detection on one group of witnessed faults."""

    scored: int
    detected: int
    not_run: int
    """Witnessed faults on which the checker has no verdict. They are not among those scored."""
    detection: float | None
    interval: tuple[float, float] | None
    """The 95% interval of `detection`."""


@dataclass(frozen=True)
class ProblemRate(Rate):
    """A checker's detection on one problem."""

    title: str
    rejects_original: bool
    scaled: bool
    in_benchmark: bool
    """Whether the protocol's revision of its benchmark has this problem."""


@dataclass(frozen=True)
class LanguageRate(Rate):
    """A checker's detection on the faults of one kernel language."""

    bounds: tuple[float, float] | None
    in_headline: bool
    """Whether the score's other figures count these faults. By default, the shipped CUDA ones are apart."""


@dataclass(frozen=True)
class Miss:
    """A witnessed fault that a checker accepts."""

    id: str
    family: str
    rule: str
    cause: str
    file: str
    line: int


@dataclass(frozen=True)
class FalseRejection:
    """A correct program that a checker rejects."""

    id: str
    problem: str
    kind: str
    tolerance_needed: float | None
    tolerance_needed_no_tf32: float | None
    exception: str | None = None
    """The exception that a user's check function raised when it rejected the program."""


@dataclass(frozen=True)
class CaseCount:
    """How many scored faults ran one case of a protocol, and how many failed it.

    A fault that failed an earlier case does not run this one.
    """

    run: int
    failed: int


@dataclass(frozen=True)
class BaselineComparison:
    """How many faults a checker and its baseline each detect, among the faults that both score."""

    baseline: str
    common: int
    detected: int
    baseline_detected: int


@dataclass(frozen=True)
class DepthRate:
    """Detection by KernelBench level, and for lowered models by where in the model a fault lies."""

    levels: dict[str, Rate]
    """The rate for `L1`, `L2` and `L3`."""
    distances: dict[str, Rate]
    """The rates by distance, which is the number of operators between the faulty call and the output."""
    followed_by: dict[str, Rate]
    """The rates by the kind of operator that always follows the faulty call. A fault may be in several."""


@dataclass(frozen=True)
class ScoreSheet:
    """The ids of the mutants that a checker rejects, accepts or has not judged.

    `--baseline` compares these.
    """

    caught: list[str]
    """The headline faults that the checker rejects."""
    unjudged: list[str]
    """The headline faults on which the checker has no verdict."""
    unsearched: list[str]
    """The mutants that the checker has not rejected, and whose search for a witness has not finished."""
    also_caught: list[str]
    """The witnessed faults outside the headline that the checker rejects, except for races."""
    also_passed: list[str]
    """The mutants outside the headline that the checker accepts, whether or not they have a witness."""


@dataclass(frozen=True)
class Score(ScoreSheet, Rate):
    """One checker's score. Its rate is over the headline faults."""

    name: str
    description: str
    bounds: tuple[float, float] | None
    """The lowest and highest possible detection: with every unjudged fault missed, and with all caught."""
    scaled: bool
    """Whether any case was shrunk below the benchmark's sizes to fit the device."""
    false_rejections: int
    correct_programs: int
    falsely_rejected: list[FalseRejection]
    families: dict[str, Rate]
    problems: dict[str, ProblemRate]
    other_faults: dict[str, Rate]
    """A rate for each exposure outside the headline."""
    causes: dict[str, int]
    misses: list[Miss]
    cases: list[CaseCount]
    against: BaselineComparison | None
    depth: DepthRate
    correct_not_run: int
    """The number of correct programs that have passed some cases and have no verdict on the others."""
    left_out: int
    """The number of headline faults that are not scored, because the checker rejects their original."""
    languages: dict[str, LanguageRate]
    """A rate for each language that has headline faults: `triton`, `cuda` or both."""

    @property
    def absent(self) -> list[str]:
        """The problems that the checker has no official inputs for."""
        return [name for name, rate in self.problems.items() if not rate.in_benchmark]

    @property
    def unmeasured(self) -> int:
        """The number of faults with no verdict that a further run could judge.

        This is `not_run` without the faults of problems that the checker's benchmark lacks.
        """
        return sum(rate.not_run for rate in self.problems.values() if rate.in_benchmark)


class ScoredProgram(NamedTuple):
    """A checker's verdict on one program, for each case and overall."""

    problem: ProblemMatrix
    finding: Classification
    cases: list[Rejected]
    rejected: Rejected

    @property
    def cases_met(self) -> list[Rejected]:
        """The verdicts of the cases that a checker runs if it stops at the first failure."""
        return self.cases[: self.cases.index(True) + 1] if self.rejected else self.cases


def verdicts_on(judged: JudgedProblems, checker: Checker) -> list[ScoredProgram]:
    """A checker's verdict on each program of one problem."""
    problem, found = judged
    if isinstance(checker, Protocol) and (dtypes := checker.procedure(problem.row.substrate).half_types_only):
        found = in_half_types(problem, found, dtypes)
    said = case_verdicts(problem, checker)
    crashed = problem.crashed_rewrites if isinstance(checker, Protocol) else []
    for at in (*crashed, *unsound_rewrites(problem)):
        said[at] = [None] * len(said[at])
    return [
        ScoredProgram(problem, finding, cases, rejects(cases))
        for finding, cases in zip(found, said, strict=True)
    ]


def fault_verdicts(verdicts: Sequence[ScoredProgram]) -> Iterator[ScoredProgram]:
    """The verdicts on one problem's witnessed faults.

    There are none if the checker rejects the original, since its rejections then say nothing.
    """
    rejects_original = verdicts[verdicts[0].problem.original].rejected
    for verdict in verdicts:
        if (
            verdict.finding.mutant.kind == ProgramKind.FAULT
            and verdict.finding.witness
            and not rejects_original
        ):
            yield verdict if rejects_original is False else verdict._replace(rejected=None)


def headline_verdicts(verdicts: Sequence[ScoredProgram]) -> list[ScoredProgram]:
    """The verdicts on the faults that give wrong forward values."""
    return [fault for fault in fault_verdicts(verdicts) if fault.finding.is_headline]


def rate(verdicts: Iterable[ScoredProgram]) -> Rate:
    """Count the faults that are scored, detected and not run."""
    verdicts = list(verdicts)
    scored = [
        ((verdict.problem.file_of(verdict.finding.mutant), verdict.finding.mutant.function), verdict.rejected)
        for verdict in verdicts
        if verdict.rejected is not None
    ]
    detected = sum(rejected for _, rejected in scored)
    detection = detected / len(scored) if scored else None
    return Rate(len(scored), detected, len(verdicts) - len(scored), detection, detection_interval(scored))


def bounds(
    faults: Sequence[ScoredProgram], checker: Checker, unsearched: Sequence[ScoredProgram] = ()
) -> tuple[float, float] | None:
    """The lowest and highest possible detection, or None if every fault has a verdict.

    Faults with no verdict are not a random sample: stored margins may be enough to prove a pass but not a
    failure. Each mutant in `unsearched` counts as a miss in the lower bound. In the upper bound it counts as
    caught, or as no fault if the checker accepts it.
    """
    open_problems = {fault.problem.row.id: fault.problem for fault in faults if fault.rejected is None}
    absent = {name for name, problem in open_problems.items() if not has_inputs(problem, checker)}
    said = Counter(fault.rejected for fault in faults if fault.problem.row.id not in absent)
    if not (said[None] or unsearched):
        return None
    at_best = said.total() + sum(each.rejected is None for each in unsearched)
    return said[True] / (said.total() + len(unsearched)), 1 - said[False] / max(1, at_best)


def score(judged: Sequence[JudgedProblems], checker: Checker, baseline: Checker | None = None) -> Score:
    """Score a checker on these problems, and compare it with the baseline if there is one."""
    by_problem = [verdicts_on(each, checker) for each in judged]
    faults = [_by_exposure(fault_verdicts(verdicts)) for verdicts in by_problem]
    headline = [fault for own in faults for fault in own[Exposure.VALUES]]
    correct = [each for verdicts in by_problem for each in correct_verdicts(verdicts)]
    unsearched = [each for verdicts in by_problem for each in _unsearched(verdicts, checker)]
    falsely_rejected = [each for verdicts in by_problem for each in _false_rejections(verdicts, checker)]
    problems = {}
    misses: list[Miss] = []
    for (problem, _), verdicts, own in zip(judged, by_problem, faults, strict=True):
        problems[problem.row.id] = _problem_rate(verdicts[problem.original], own[Exposure.VALUES], checker)
        misses += _misses(problem, own[Exposure.VALUES], checker)
    other_exposures = [kind for kind in reversed(Exposure) if kind not in (Exposure.NONE, Exposure.VALUES)]
    compared = None
    if baseline and baseline != checker:
        theirs = (fault for each in judged for fault in headline_verdicts(verdicts_on(each, baseline)))
        compared = against(headline, baseline.name, theirs)
    return Score(
        **vars(rate(headline)),
        name=checker.name,
        description=checker.description,
        bounds=bounds(headline, checker, unsearched),
        scaled=any(problem.scaled for problem in problems.values()),
        false_rejections=len(falsely_rejected),
        correct_programs=len(correct),
        falsely_rejected=falsely_rejected,
        families={name: rate(f for f in headline if f.finding.mutant.family == name) for name in FAMILIES},
        problems=problems,
        other_faults={
            kind.label: rate(fault for own in faults for fault in own[kind]) for kind in other_exposures
        },
        causes=dict(Counter(miss.cause for miss in misses).most_common()),
        misses=misses,
        cases=_cases([fault for fault in headline if fault.rejected is not None]),
        against=compared,
        depth=_depth(headline),
        correct_not_run=sum(verdict.rejected is None for verdict in correct),
        left_out=sum(
            each.finding.is_headline for own in by_problem if _of_original(own).rejected for each in own
        ),
        languages=language_rates(by_problem, checker, in_headline=True),
        **vars(_score_sheet(by_problem, headline, unsearched)),
    )


def language_rates(
    by_problem: Sequence[Sequence[ScoredProgram]], checker: Checker, *, in_headline: bool
) -> dict[str, LanguageRate]:
    """A checker's detection in each language that has headline faults among these verdicts."""
    headline = _by_language(fault for verdicts in by_problem for fault in headline_verdicts(verdicts))
    unsearched = _by_language(each for verdicts in by_problem for each in _unsearched(verdicts, checker))
    return {
        language.value: LanguageRate(
            **vars(rate(own)), bounds=bounds(own, checker, unsearched[language]), in_headline=in_headline
        )
        for language in Language
        if (own := headline[language])
    }


def _by_language(faults: Iterable[ScoredProgram]) -> dict[Language, list[ScoredProgram]]:
    grouped = defaultdict(list)
    for fault in faults:
        grouped[language_of(fault.finding.mutant.rule or "")].append(fault)
    return grouped


def _of_original(verdicts: Sequence[ScoredProgram]) -> ScoredProgram:
    return verdicts[verdicts[0].problem.original]


def correct_verdicts(verdicts: Sequence[ScoredProgram]) -> list[ScoredProgram]:
    """The verdicts on one problem's correct programs that have been judged on at least one case.

    Programs with no overall verdict yet are included. One case can reject a program, but accepting it takes
    all cases, so without them a partly measured protocol would seem to reject every correct program.
    """
    correct = (each for each in verdicts if each.finding.mutant.kind != ProgramKind.FAULT)
    return [each for each in correct if any(case is not None for case in each.cases)]


def _unsearched(verdicts: Sequence[ScoredProgram], checker: Checker) -> list[ScoredProgram]:
    """One problem's mutants that may still turn out to be misses: not rejected, and not fully searched."""
    if _of_original(verdicts).rejected or not has_inputs(verdicts[0].problem, checker):
        return []
    faults = (each for each in verdicts if each.finding.mutant.kind == ProgramKind.FAULT)
    return [each for each in faults if each.finding.verdict == MutantClass.NOT_RUN and not each.rejected]


def _score_sheet(
    by_problem: Sequence[Sequence[ScoredProgram]],
    headline: Sequence[ScoredProgram],
    unsearched: Sequence[ScoredProgram],
) -> ScoreSheet:
    def ids(verdicts: Iterable[ScoredProgram]) -> list[str]:
        return sorted(each.finding.mutant.id for each in verdicts)

    others = [
        each
        for own in by_problem
        if _of_original(own).rejected is False
        for each in own
        if each.finding.mutant.kind == ProgramKind.FAULT and not each.finding.is_headline
    ]
    return ScoreSheet(
        caught=ids(each for each in headline if each.rejected),
        unjudged=ids(each for each in headline if each.rejected is None),
        unsearched=ids(unsearched),
        also_caught=ids(e for e in others if e.rejected and e.finding.witness and not e.finding.mutant.race),
        also_passed=ids(each for each in others if each.rejected is False),
    )


def _depth(faults: Sequence[ScoredProgram]) -> DepthRate:
    levels = defaultdict(list)
    distances: dict[str, list[ScoredProgram]] = {name: [] for name in depth.DISTANCES}
    followed_by: dict[str, list[ScoredProgram]] = {name: [] for name in depth.FOLLOWED_BY}
    for fault in faults:
        if level := depth.level_of(fault.problem):
            levels[level].append(fault)
        if call := fault.problem.call_of(fault.finding.mutant):
            distances[depth.distance_group(call)].append(fault)
            for name in depth.follower_groups(call):
                followed_by[name].append(fault)
    groupings = levels, distances, followed_by
    return DepthRate(*({name: rate(own) for name, own in groups.items() if own} for groups in groupings))


def _by_exposure(faults: Iterable[ScoredProgram]) -> dict[Exposure, list[ScoredProgram]]:
    grouped = defaultdict(list)
    for fault in faults:
        grouped[fault.finding.exposure].append(fault)
    return grouped


def is_scaled(problem: ProblemMatrix, checker: Checker) -> bool:
    """Whether any of the checker's cases was shrunk to fit the device."""
    probes = (
        case_probes(problem, checker.procedure(problem.row.substrate))
        if isinstance(checker, Protocol)
        else []
    )
    return any(probe.scaled for probe in probes if probe)


def _problem_rate(
    original: ScoredProgram, headline: Sequence[ScoredProgram], checker: Checker
) -> ProblemRate:
    problem = original.problem
    return ProblemRate(
        **vars(rate(headline)),
        title=problem.row.title,
        rejects_original=bool(original.rejected),
        scaled=is_scaled(problem, checker),
        in_benchmark=has_inputs(problem, checker),
    )


def has_inputs(problem: ProblemMatrix, checker: Checker) -> bool:
    """Whether the checker has any case for this problem."""
    if not isinstance(checker, Protocol):
        return True
    procedure = checker.procedure(problem.row.substrate)
    return any(case_probes(problem, procedure)) or bool(
        problem.target and procedure.cases[0].probe(problem.target)
    )


def _misses(problem: ProblemMatrix, headline: Sequence[ScoredProgram], checker: Checker) -> Iterator[Miss]:
    if missed := [fault.finding for fault in headline if fault.rejected is False]:
        causes = miss_causes(problem, checker, [finding.index for finding in missed])
        for finding, cause in zip(missed, causes, strict=True):
            mutant = finding.mutant
            place = problem.file_of(mutant), mutant.line or 0
            yield Miss(mutant.id, str(mutant.family), str(mutant.rule), cause, *place)


def _false_rejections(verdicts: Sequence[ScoredProgram], checker: Checker) -> Iterator[FalseRejection]:
    rejected = [
        each.finding for each in verdicts if each.rejected and each.finding.mutant.kind != ProgramKind.FAULT
    ]
    problem = verdicts[0].problem
    needed, stored_as = np.full((len(verdicts), 2), np.nan), ""
    if rejected and isinstance(checker, Protocol):
        procedure = checker.procedure(problem.row.substrate)
        stored_as = procedure.function.name_in(problem.dependencies) if procedure.function else ""
        for column, each in enumerate((procedure, procedure.without_tf32())):
            if problem.row.id not in each.raises_on:
                needed[:, column] = case_margins(problem, each)["tolerance"].max(axis=1)
    for finding in rejected:
        tolerances = (None if math.isnan(each) else each for each in needed[finding.index].tolist())
        mutant, (as_it_is, without_tf32) = finding.mutant, tolerances
        exception = problem.exceptions.get((mutant.key, stored_as))
        yield FalseRejection(mutant.id, problem.row.id, mutant.kind, as_it_is, without_tf32, exception)


def _cases(scored: Sequence[ScoredProgram]) -> list[CaseCount]:
    run: Counter[int] = Counter()
    failed: Counter[int] = Counter()
    for fault in scored:
        reached = fault.cases_met
        run.update(case for case, rejected in enumerate(reached) if rejected is not None)
        failed[len(reached) - 1] += bool(fault.rejected)
    return [
        CaseCount(run[case], failed[case])
        for case in range(max((len(each.cases) for each in scored), default=0))
    ]


def against(
    ours: Sequence[ScoredProgram], baseline: str, theirs: Iterable[ScoredProgram]
) -> BaselineComparison:
    """Compare two checkers' verdicts on the faults that both score."""
    by_key = {fault.finding.mutant.key: fault.rejected for fault in theirs}
    pairs = [(fault.rejected, by_key.get(fault.finding.mutant.key)) for fault in ours]
    common = [pair for pair in pairs if None not in pair]
    ours_detected, theirs_detected = (sum(bool(pair[side]) for pair in common) for side in (0, 1))
    return BaselineComparison(baseline, len(common), ours_detected, theirs_detected)
