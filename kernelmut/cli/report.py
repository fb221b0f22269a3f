"""The command that writes reports, and the gate on new survivors that it shares with `audit`."""

from collections.abc import Iterator, Sequence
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
from kernelmut.publishing.record import Report, Tally
from kernelmut.publishing.wording import score_in_words
from kernelmut.reports.layout import count, some_of, text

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
    matrix: options.Matrix = None,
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
        _gate([(each, [survivor.id for survivor in each.new_misses]) for each in result.protocols])


def baseline_for(path: Path | None, protocols: Sequence[str]) -> Baseline | None:
    """Read before anything runs, so that a wrong file costs no time."""
    if path is None:
        return None
    baseline = Baseline.read(path)
    baseline.require(checker.name for checker in checkers_named(protocols))
    return baseline


def require_no_new_survivors(scores: Sequence["Score"], baseline: Baseline) -> None:
    _gate(
        [(each, [miss.id for miss in each.misses if baseline.lacks(each.name, miss.id)]) for each in scores]
    )


def _gate(checks: Sequence[tuple["Score | Tally", list[str]]]) -> None:
    """Given each check with the ids of its new survivors."""
    for check, new in checks:
        if new:
            complain(f"{check.name} has {count(len(new), 'new survivor')}: {some_of(new)}")
    if any(new for _, new in checks):
        raise typer.Exit(GATE_FAILED)
    if not any(check.scored for check, _ in checks):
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
    yield hint("show", faults[0].id, matrix=matrix) if faults else hint("synth", matrix=matrix)
