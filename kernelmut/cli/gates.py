"""What fails a build: `--fail-under` and `--baseline`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelmut.api.arguments import checkers_named, require_current
from kernelmut.cli.endings import GATE_FAILED
from kernelmut.cli.output import complain
from kernelmut.errors import BaselineError, IncompleteError
from kernelmut.output.reports.baseline import Baseline
from kernelmut.output.reports.record import PYTEST, CheckerResult
from kernelmut.support.words import count, some_of
from kernelmut.workflows.pytest_audit.results import PytestAudit

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import Score
    from kernelmut.analysis.scoring.summary import MatrixSummary
    from kernelmut.output.reports.regressions import Scored


BaselineFile = Annotated[
    Path | None,
    typer.Option(
        "--baseline",
        metavar="FILE",
        help="Exit with 1 on a regression from this earlier JSON report or audit.",
    ),
]


@dataclass(frozen=True)
class Gates:
    """The options that make an audit fail a build."""

    fail_under: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            min=0,
            max=100,
            help="Exit with 1 if less than this percentage of faults is detected.",
        ),
    ] = None
    baseline: BaselineFile = None


def require_gates(
    scores: Sequence["Score"], matrix: "MatrixSummary", baseline: Baseline | None, least: float | None
) -> None:
    """Apply `--fail-under` and `--baseline` to protocols' scores.

    Exit with 1 if a score is too low or has regressed, or else with 4 if too few verdicts exist to tell.
    """
    if baseline is None and least is None:
        return
    _require_sound(matrix)
    failures = list(_regressions(scores, matrix, baseline)) if baseline else []
    unknowns = list(_unknowns(scores, baseline))
    for score in (each for each in scores if each.scored):
        unknown = score.unmeasured + len(score.unsearched)
        if least is not None and _is_under(least, score, unknown):
            failures.append(f"{score.name} detects {score.detection:.2%}, which is under {least:g}%")
        elif least is not None and not _reaches(least, score, unknown := unknown + score.left_out):
            unknowns.append(
                f"{score.name} scores {count(score.scored, 'fault')} and has no verdict on {unknown:,},"
                f" so it is not shown to reach {least:g}%"
            )
    _end(failures, unknowns)


def require_baseline(tallies: Sequence[CheckerResult], matrix: "MatrixSummary", baseline: Baseline) -> None:
    """Apply `--baseline` to a report."""
    _require_sound(matrix)
    _end(list(_regressions(tallies, matrix, baseline)), list(_unknowns(tallies, baseline)))


def _require_sound(matrix: "MatrixSummary") -> None:
    """Raise if the scores cannot be trusted, as when an original is wrong or the code has changed."""
    require_current(matrix.failures, matrix.outdated)
    for problem, bugs in matrix.original_bugs.items():
        raise BaselineError(f"the unmutated {problem} has a bug, on {bugs[0]}")
    for problem, suspected in matrix.suspected_bugs.items():
        for bug in (each for each in suspected if each.fails_gates):
            raise BaselineError(
                f"no gate passes while the unmutated {problem} fails on {bug.input}: {bug.failure}. Fix it,"
                " make it raise there, or leave such inputs out of a schema from `kernelmut init`"
            )
    if matrix.harmless.witnessed:
        raise BaselineError(
            "a harmless rewrite has a witness, so the oracle cannot be trusted on this kernel"
        )


def _regressions(
    scores: Sequence["Scored"], matrix: "MatrixSummary | None", baseline: Baseline
) -> Iterator[str]:
    for each in scores:
        if new := [miss.id for miss in each.misses if baseline.lacks(each.name, miss.id)]:
            yield f"{each.name} has {count(len(new), 'new survivor')}: {some_of(new)}"
    yield from baseline.regressions(scores, matrix)


def _unknowns(scores: Sequence["Scored"], baseline: Baseline | None) -> Iterator[str]:
    for each in scores:
        if not each.scored:
            yield f"no fault was scored by {each.name}, so no gate can pass"
        elif baseline:
            yield from baseline.earlier[each.name].unknowns(each, baseline.survivors[each.name])


def _end(failures: Sequence[str], unknowns: Sequence[str]) -> None:
    for failure in failures:
        complain(failure)
    if failures:
        raise typer.Exit(GATE_FAILED)
    if unknowns:
        raise IncompleteError("; ".join(unknowns))


def require_detection_in_suite(audit: PytestAudit, least: float) -> None:
    """Apply `--fail-under` to the audit of a test suite."""
    if _is_under(least, audit, audit.not_run):
        complain(f"the tests detect {audit.detection:.2%}, which is under {least:g}%")
        raise typer.Exit(GATE_FAILED)
    if not _reaches(least, audit, audit.not_run):
        raise IncompleteError(
            f"{count(audit.scored, 'mutant')} scored and {audit.not_run:,} have no verdict,"
            f" so the tests are not shown to reach {least:g}%"
        )


def _is_under(least: float, score: "Score | PytestAudit", unknown: int) -> bool:
    """Whether detection is under the bar even if every fault with no verdict is caught."""
    return 100 * (score.detected + unknown) < least * (score.scored + unknown)


def _reaches(least: float, score: "Score | PytestAudit", unknown: int) -> bool:
    """Whether detection reaches the bar even if every fault with no verdict is missed."""
    return bool(score.scored) and 100 * score.detected >= least * (score.scored + unknown)


def baseline_for(path: Path | None, protocols: Sequence[str] | None) -> Baseline | None:
    """Read a baseline, and check that it scores `protocols`, or a test suite if none are given.

    Call this before the run, so that a wrong file costs no time.
    """
    if path is None:
        return None
    baseline = Baseline.read(Path(path))
    baseline.require([checker.name for checker in checkers_named(protocols)] if protocols else [PYTEST])
    return baseline


def require_sound_suite(audit: PytestAudit) -> None:
    """Raise if the unmutated code is wrong, or the witnesses cannot be trusted."""
    if calls := audit.original_differs:
        raise BaselineError(f"the unmutated code differs from the reference on {calls[0]}")
    if audit.harmless.witnessed:
        raise BaselineError(
            "a harmless rewrite has a witness, so the witnesses cannot be trusted on this kernel"
        )


def require_baseline_in_suite(tally: CheckerResult, baseline: Baseline, mutants: int) -> None:
    """Apply `--baseline` to the audit of a test suite."""
    # An audit of a few changed lines may have no mutant at all, which passes.
    unknowns = list(_unknowns([tally], baseline)) if mutants else []
    if tally.untested and baseline.earlier[PYTEST].unreached is None:
        unknowns.append(f"{baseline.path} does not say which code had no test: save the baseline again")
    _end(list(_regressions([tally], None, baseline)), unknowns)
