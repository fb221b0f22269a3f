"""The command that writes reports, and the gate on new survivors that it shares with `audit`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.arguments import checkers_named
from kernelmut.cli import options
from kernelmut.cli.endings import GATE_FAILED, hint
from kernelmut.cli.output import complain, show
from kernelmut.errors import IncompleteError
from kernelmut.publishing.baseline import Baseline
from kernelmut.publishing.record import PYTEST, Report
from kernelmut.publishing.wording import score_in_words
from kernelmut.reports.layout import count, some_of, text
from kernelmut.suite_audit.result import SuiteAudit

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
_MOST_SCORES = 3


def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the report.")],
    format: Annotated[
        str | None,
        typer.Option(metavar="html|json|markdown|junit|sarif", help="By default, what --out's suffix says."),
    ] = None,
    matrix: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A kill matrix, or the folder of audit --pytest. By default the census."
        ),
    ] = None,
    protocol: options.Protocols = None,
    problem: options.Problems = None,
    baseline: BaselineFile = None,
    json: options.Json = False,
) -> None:
    """Write scores and survivors to a file: a page that works offline, or a format for CI."""
    result = api.report(
        out, format=format, matrix=matrix, protocols=protocol or (), problems=problem or (), baseline=baseline
    )
    show(result, json, _view(result, out, matrix))
    if baseline:
        new = {each.name: [survivor.id for survivor in each.new_misses] for each in result.protocols}
        # A suite's audit of a few changed lines may rightly have nothing to score.
        due = any(result.matrix or each.not_run for each in result.protocols)
        _gate(new, unscored=due and not any(each.scored for each in result.protocols))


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
    _gate(new, unscored=not any(each.scored for each in scores))


def require_none_new_in_suite(audit: SuiteAudit, baseline: Baseline) -> None:
    new = [each.id for each in audit.edits if each.status == "witnessed" and baseline.lacks(PYTEST, each.id)]
    _gate({PYTEST: new}, unscored=bool(audit.not_run and not audit.scored))


def _gate(new: Mapping[str, Sequence[str]], *, unscored: bool) -> None:
    """Given the ids of each check's new survivors."""
    for name, ids in new.items():
        if ids:
            complain(f"{name} has {count(len(ids), 'new survivor')}: {some_of(ids)}")
    if any(new.values()):
        raise typer.Exit(GATE_FAILED)
    if unscored:
        raise IncompleteError("no fault was scored, so nothing shows that there is no new survivor")


def _view(result: Report, out: Path, matrix: Path | None) -> Iterator[RenderableType]:
    yield text(f"Wrote {out}", "bold")
    yield text(f"Measured on {result.device}")
    yield from map(text, result.notes)
    for tally in result.protocols[:_MOST_SCORES]:
        yield text(score_in_words(tally))
        yield from (text(f"  {note}") for note in tally.notes)
    if others := result.protocols[_MOST_SCORES:]:
        yield text(f"The report has {count(len(others), 'more check')}")
    faults = [next(iter(missed.values())) for missed in result.survivors_by_fault()]
    if result.baseline:
        new = {survivor.id for tally in result.protocols for survivor in tally.new_misses}
        yield text(f"{count(len(new), 'new survivor')} since {result.baseline}")
    if result.matrix:
        yield hint("show", faults[0].id, matrix=matrix) if faults else hint("synth", matrix=matrix)
    elif faults:
        yield hint("synth", "--format", "pytest", "--out", "test_more.py", matrix=matrix)
