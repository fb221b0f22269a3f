"""What fails a build: `--fail-under` and `--baseline`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelmut.api.arguments import checkers_named
from kernelmut.cli.endings import GATE_FAILED
from kernelmut.cli.output import complain
from kernelmut.errors import IncompleteError
from kernelmut.publishing.baseline import Baseline
from kernelmut.publishing.record import PYTEST
from kernelmut.suite_audit.result import SuiteAudit
from kernelmut.words import count, some_of

if TYPE_CHECKING:
    from kernelmut.audit.scores import Score


BaselineFile = Annotated[
    Path | None,
    typer.Option(
        "--baseline",
        metavar="FILE",
        help="An earlier JSON report or audit. Exit with 1 on survivors it lacks.",
    ),
]


def require_detection(scores: Sequence["Score"], least: float) -> None:
    for score in scores:
        if _is_under(least, score, score.unmeasured):
            complain(f"{score.name} detects {score.detection:.2%}, which is under {least:g}%")
            raise typer.Exit(GATE_FAILED)
    for score in scores:
        if not _reaches(least, score, unknown := score.unmeasured):
            raise IncompleteError(
                f"{score.name} scores {count(score.scored, 'fault')} and was not run on {unknown:,},"
                f" so it is not shown to reach {least:g}%"
            )


def require_detection_in_suite(audit: SuiteAudit, least: float) -> None:
    if _is_under(least, audit, audit.not_run):
        complain(f"the tests detect {audit.detection:.2%}, which is under {least:g}%")
        raise typer.Exit(GATE_FAILED)
    if not _reaches(least, audit, audit.not_run):
        raise IncompleteError(
            f"{count(audit.scored, 'mutant')} scored and {audit.not_run:,} have no verdict,"
            f" so the tests are not shown to reach {least:g}%"
        )


def _is_under(least: float, score: "Score | SuiteAudit", unknown: int) -> bool:
    """A fault with no verdict is no miss, so the gate must fail even with every such fault caught."""
    return 100 * (score.detected + unknown) < least * (score.scored + unknown)


def _reaches(least: float, score: "Score | SuiteAudit", unknown: int) -> bool:
    """Nor is it a kill, so the bar must hold even with every such fault missed."""
    return bool(score.scored) and 100 * score.detected >= least * (score.scored + unknown)


def baseline_for(path: Path | None, protocols: Sequence[str] | None) -> Baseline | None:
    """Read before anything runs, so that a wrong file costs no time. No protocols stand for a test suite."""
    if path is None:
        return None
    baseline = Baseline.read(Path(path))
    baseline.require([checker.name for checker in checkers_named(protocols)] if protocols else [PYTEST])
    return baseline


def require_no_new_survivors(scores: Sequence["Score"], baseline: Baseline) -> None:
    new = {
        each.name: [miss.id for miss in each.misses if baseline.lacks(each.name, miss.id)] for each in scores
    }
    require_none_new(new, unscored=not any(each.scored for each in scores))


def require_none_new_in_suite(audit: SuiteAudit, baseline: Baseline) -> None:
    new = [each.id for each in audit.edits if each.status == "witnessed" and baseline.lacks(PYTEST, each.id)]
    require_none_new({PYTEST: new}, unscored=bool(audit.not_run and not audit.scored))


def require_none_new(new: Mapping[str, Sequence[str]], *, unscored: bool) -> None:
    """Given the ids of each check's new survivors."""
    for name, ids in new.items():
        if ids:
            complain(f"{name} has {count(len(ids), 'new survivor')}: {some_of(ids)}")
    if any(new.values()):
        raise typer.Exit(GATE_FAILED)
    if unscored:
        raise IncompleteError("no fault was scored, so nothing shows that there is no new survivor")
