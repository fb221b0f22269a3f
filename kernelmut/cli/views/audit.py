"""A matrix's funnel and a checker's score, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, table, text
from kernelmut.cli.views.suspected_bugs import suspicions_view
from kernelmut.output.reports.wording import detection_in_words, unselected_in_words, withheld
from kernelmut.support.words import count, number, percent, percent_range, some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import Rate, Score
    from kernelmut.analysis.scoring.summary import Coverage, MatrixSummary
    from kernelmut.workflows.census.run import RunReport

_MOST_CASES = 5
_MOST_PROBLEMS = 10
_CAUSES = {
    "tolerance": "it is triggered, and the tolerance hides it",
    "shape": "only another shape shows it",
    "values": "only other input values show it",
    "weights": "only other weights show it",
    "dtype": "its half-precision cases never trigger it",
    "unexplained": "a function leaves no margins to tell",
}
_OTHER_FAULTS = {
    "huge-tensors": "more than 2^31 elements",
    "crash": "a crash or a hang",
    "gradient": "a gradient",
    "layout": "a strided or broadcast tensor",
    "hostile-memory": "hostile spare memory",
    "guard": "a guard on writes",
    "dtype": "another dtype",
}


def matrix_view(matrix: MatrixSummary) -> Iterator[RenderableType]:
    yield text(f"Measured on {matrix.measured_on}")
    edits, problems = count(matrix.edits, "edit"), count(len(matrix.problems), "problem")
    yield text(f"{count(matrix.mutants, 'mutant')} from {edits} in {problems}:")
    largest_first = sorted(matrix.funnel.items(), key=lambda item: -item[1])
    for half in (largest_first[:4], largest_first[4:]):
        yield text("  " + ", ".join(f"{total:,} {verdict}" for verdict, total in half))
    yield from _coverage(matrix.models)
    harmless = matrix.harmless
    summary = f"{count(harmless.tried, 'harmless rewrite')} ran, and {harmless.witnessed} had a witness"
    yield text(summary, "bold red" if harmless.witnessed else "")
    for name in matrix.crashed_rewrites:
        yield text(f"The rewrite {name} crashes at a protocol's sizes, so no checker is scored on it")
    if matrix.witness != "oracle":
        yield text("A witness here is the published one: it fails allclose at 1e-2 on a valid probe")
    for problem, bugs in matrix.original_bugs.items():
        yield text(f"The unmutated {problem} has a bug, on {bugs[0]}", "bold red")
    yield from suspicions_view(matrix.suspected_bugs)
    if matrix.unselected:
        yield text(unselected_in_words(matrix))
    for problem, why in withheld(matrix).items():
        if problem not in matrix.original_bugs:
            yield text(f"The results of {problem} do not hold, since {why}", "bold red")


def run_view(run: RunReport) -> Iterator[RenderableType]:
    reused = f", and reused {run.reused:,} from earlier runs" * bool(run.reused)
    yield text(f"Ran {count(run.cells, 'cell')} in {run.seconds:.0f} s{reused}")
    for name, why in list(run.not_reused.items())[:_MOST_PROBLEMS]:
        yield text(f"  Reused nothing of {name}: {why}")


def _coverage(models: Mapping[str, Coverage]) -> Iterator[RenderableType]:
    if not models:
        return
    calls = sum(each.calls for each in models.values())
    left = sum((Counter(each.left_in_pytorch) for each in models.values()), Counter())
    share = percent(calls / (calls + left.total()))
    yield text(f"In {count(len(models), 'lowered model')}, {share} of the operators run on kernels")
    if left:
        yield text(f"  Left in PyTorch, and not mutated: {some_of([name for name, _ in left.most_common()])}")


def score_view(score: Score, *, problems: int, rescored: bool) -> Iterator[RenderableType]:
    yield heading(
        score.name + ", rescored" * rescored + " (scaled: smaller than the benchmark's sizes)" * score.scaled
    )
    if score.scored:
        detected = f"{score.detected:,} of {count(score.scored, 'witnessed fault')}"
        yield text(
            f"  Detects {detected}: {detection_in_words(score.detection, score.interval, score.bounds)}"
        )
    else:
        yield text("  Scores no fault in this matrix")
    if (against := score.against) and against.common:
        ours, theirs = (
            f"{detected:,} ({percent(detected / against.common)})"
            for detected in (against.detected, against.baseline_detected)
        )
        other = against.baseline + ", as it really is," * rescored
        yield text(
            f"  On the {against.common:,} faults that {other} scores too, it detects {ours} against {theirs}"
        )
    if score.correct_programs:
        correct = count(score.correct_programs, "correct program")
        yield text(
            f"  Wrongly rejects {score.false_rejections:,} of {correct}"
            + f", and has no verdict yet on {score.correct_not_run:,} of them" * bool(score.correct_not_run)
        )
    absent = score.absent
    if len(score.problems) < problems:
        yield text(
            f"  Has met only {len(score.problems) - len(absent)} of these problems, and is scored on those"
        )
    if score.unmeasured:
        yield text(f"  Was not run on {count(score.unmeasured, 'witnessed fault')}")
    if score.unsearched:
        unsearched = count(len(score.unsearched), "mutant")
        yield text(f"  May miss {unsearched} that no search has settled: {some_of(score.unsearched)}")
    if score.left_out:
        yield text(f"  Leaves out {count(score.left_out, 'witnessed fault')}, whose original it rejects")
    if absent:
        beyond = count(score.not_run - score.unmeasured, "fault")
        yield text(f"  Has no official inputs for {some_of(absent)}, with {beyond} not run")
    if score.scored:
        yield from _detection_tables(score)
    if score.falsely_rejected:
        yield from _false_rejections(score)


def _detection_tables(score: Score) -> Iterator[RenderableType]:
    yield text("")
    yield _rate_table("Family", score.families)
    if score.causes:
        yield text("")
        several = "they must change together"
        rows = ((cause, f"{total:,}", _CAUSES.get(cause, several)) for cause, total in score.causes.items())
        yield table(["Cause of miss", ">Faults", "Meaning"], rows)
    depth = score.depth
    levels = depth.levels if len(depth.levels) > 1 else {}
    for title, rates in {
        "Level": levels,
        "Operators to the output": depth.distances,
        "Always followed by": depth.followed_by,
    }.items():
        if any(rate.scored for rate in rates.values()):
            yield text("")
            yield _rate_table(title, rates)
    yield text("")
    yield from _problems(score)
    others = {_OTHER_FAULTS[kind]: rate for kind, rate in score.other_faults.items()}
    if any(rate.scored for rate in others.values()):
        yield text("")
        yield _rate_table("Not counted above: faults shown only by", others)
    cases = ", ".join(f"{case.failed:,} of {case.run:,}" for case in score.cases[:_MOST_CASES])
    if later := score.cases[_MOST_CASES:]:
        cases += f",\n  and {sum(case.failed for case in later):,} in the other {count(len(later), 'case')}"
    yield text(f"\nFailures per case, among the faults that passed the earlier ones:\n  {cases}")


def _problems(score: Score) -> Iterator[RenderableType]:
    rates = [(f"{name} {rate.title}", rate) for name, rate in score.problems.items() if rate.scored]
    if len(rates) > _MOST_PROBLEMS:
        rates.sort(key=lambda item: item[1].detected - item[1].scored)
    yield _rate_table("Problem", dict(rates[:_MOST_PROBLEMS]))
    yield from _rest(len(rates), ", with no more misses")


def _rest(problems: int, remark: str = "") -> Iterator[RenderableType]:
    """A row for each of hundreds of problems would push the headline off the screen."""
    if problems > _MOST_PROBLEMS:
        yield text(
            f"and {count(problems - _MOST_PROBLEMS, 'other problem')}{remark}: see --json or --problem"
        )


def _false_rejections(score: Score) -> Iterator[RenderableType]:
    def row(problem: str, total: int) -> list[object]:
        first = next(each for each in score.falsely_rejected if each.problem == problem)
        which = "original" if score.problems[problem].rejects_original else "rewrites"
        return [problem, which, total, number(first.tolerance_needed), number(first.tolerance_needed_no_tf32)]

    totals = Counter(each.problem for each in score.falsely_rejected)
    yield heading("False rejections (a problem whose original is rejected is not scored)")
    headers = ["Problem", "Rejects", ">Programs", ">Tolerance needed", ">With TF32 off"]
    yield table(headers, (row(problem, total) for problem, total in list(totals.items())[:_MOST_PROBLEMS]))
    yield from _rest(len(totals))
    # The original comes first in each problem.
    raised = {each.problem: each for each in reversed(score.falsely_rejected) if each.exception}
    for each in [raised[problem] for problem in totals if problem in raised][:_MOST_PROBLEMS]:
        yield text(f"{each.id}: {each.exception}")


def _rate_table(title: str, rates: Mapping[str, Rate]) -> RenderableType:
    rows = (
        (
            name,
            f"{rate.scored:,}",
            f"{rate.scored - rate.detected:,}",
            percent(rate.detection),
            percent_range(rate.interval),
        )
        for name, rate in rates.items()
        if rate.scored
    )
    return table([title, ">Faults", ">Missed", ">Detected", ">Interval"], rows)
