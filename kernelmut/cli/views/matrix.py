"""What a kill matrix holds, and what a run added to it, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import text
from kernelmut.cli.views.suspected_bugs import suspicions_view
from kernelmut.output.reports.wording import unselected_in_words, withheld
from kernelmut.support.words import count, percent, some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import Coverage, MatrixSummary
    from kernelmut.workflows.census.run import RunReport

_MOST_PROBLEMS = 10


def matrix_view(matrix: MatrixSummary) -> Iterator[RenderableType]:
    """The device, the count of mutants in each class, and how the harmless rewrites fared."""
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


def matrix_warnings(matrix: MatrixSummary) -> Iterator[RenderableType]:
    """What a reader must know before trusting a score: bugs in originals, and results that were left out."""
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
    """How much a run measured, and how much it reused."""
    reused = f", and reused {run.reused:,} from earlier runs" * bool(run.reused)
    yield text(f"Ran {count(run.cells, 'cell')} in {run.seconds:.0f} s{reused}")
    for name, why in list(run.not_reused.items())[:_MOST_PROBLEMS]:
        yield text(f"  Reused nothing of {name}: {why}")
    if builds := run.cuda_builds:
        rebuilt = (
            f"{builds.get('host-code', 0):,} needed their host code built, and {builds.get('full', 0):,}"
        )
        yield text(f"  Of {count(sum(builds.values()), 'CUDA mutant')} compiled, {rebuilt} a full build")
    for remark in dict.fromkeys(run.remarks.values()):
        problems = [name for name, own in run.remarks.items() if own == remark]
        yield text(f"  {some_of(problems)}: {remark}", "yellow")
    if run.left_out:
        yield text(f"Left out {count(len(run.left_out), 'solution')}: {some_of([*run.left_out])}", "yellow")


def _coverage(models: Mapping[str, Coverage]) -> Iterator[RenderableType]:
    if not models:
        return
    calls = sum(each.calls for each in models.values())
    left = sum((Counter(each.left_in_pytorch) for each in models.values()), Counter())
    share = percent(calls / (calls + left.total()))
    yield text(f"In {count(len(models), 'lowered model')}, {share} of the operators run on kernels")
    if left:
        yield text(f"  Left in PyTorch, and not mutated: {some_of([name for name, _ in left.most_common()])}")
