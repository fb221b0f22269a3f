"""The command that writes reports."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.report import SUFFIXES
from kernelmut.cli import options
from kernelmut.cli.endings import hint, new_test_file
from kernelmut.cli.gates import BaselineFile, require_baseline, require_baseline_in_suite, require_sound_suite
from kernelmut.cli.output import note, show
from kernelmut.cli.views.layout import next_step, text
from kernelmut.errors import IncompleteError
from kernelmut.output.reports.baseline import Baseline
from kernelmut.output.reports.record import Report
from kernelmut.output.reports.wording import languages_in_words, score_in_words
from kernelmut.support.words import count
from kernelmut.workflows.pytest_audit.dependencies import edited_since
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE, RESULT_FOLDER, read_audit

_MOST_SCORES = 3


def report(
    out: Annotated[Path, typer.Option(metavar="FILE", help="Where to write the report.")],
    format: Annotated[
        str | None,
        typer.Option(
            metavar="FORMAT", help=f"One of {', '.join(SUFFIXES)}. By default chosen by the suffix of --out."
        ),
    ] = None,
    matrix: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="What to report: a kill matrix or the folder of audit --pytest. By default the census.",
        ),
    ] = None,
    protocol: options.Protocols = None,
    problem: options.Problems = None,
    language: options.Language = None,
    baseline: BaselineFile = None,
    json: options.Json = False,
) -> None:
    """Write scores and survivors to a file: a page that works offline, or a format for CI."""
    result = api.report(
        out,
        format=format,
        matrix=matrix,
        protocols=protocol or (),
        problems=problem or (),
        language=language,
        baseline=baseline,
    )
    show(result, json, _view(result, out, matrix))
    for own in () if matrix else filter(Path.is_dir, (options.WORKING_MATRIX, RESULT_FOLDER)):
        note(f"this is the shipped census. For your own results, add --matrix {own}")
    if baseline and result.matrix:
        require_baseline(result.protocols, result.matrix, Baseline.read(baseline))
    elif baseline and matrix:
        require_sound_suite(audit := read_audit(matrix / RESULT_FILE))
        if audit.stopped:
            raise IncompleteError(f"the audit is incomplete: {audit.stopped}")
        if edited := edited_since(matrix):
            raise IncompleteError(f"the suite must be audited again, since {edited} has changed")
        require_baseline_in_suite(result.protocols[0], Baseline.read(baseline), audit.mutants)


def _view(result: Report, out: Path, matrix: Path | None) -> Iterator[RenderableType]:
    yield text(f"Wrote {out}", "bold")
    yield text(f"Measured on {result.device}")
    yield from map(text, result.notes)
    for tally in result.protocols[:_MOST_SCORES]:
        yield text(score_in_words(tally))
        yield from (text(f"  {line}") for line in languages_in_words(tally.languages))
        # Skip the note that suggests `synth`, since that command is printed as the next step.
        yield from (text(f"  {remark}") for remark in tally.notes if "kernelmut synth" not in remark)
    if others := result.protocols[_MOST_SCORES:]:
        yield text(f"The report has {count(len(others), 'more check')}")
    faults = [next(iter(missed.values())) for missed in result.survivors_by_fault()]
    if result.baseline:
        new = {survivor.id for tally in result.protocols for survivor in tally.new_misses}
        yield text(f"{count(len(new), 'new survivor')} since {result.baseline}")
    if result.matrix:
        yield hint("show", faults[0].id, matrix=matrix) if faults else hint("synth", matrix=matrix)
    elif faults:
        yield hint("synth", "--format", "pytest", "--out", new_test_file("test_more"), matrix=matrix)
    else:
        yield next_step("give a JSON report to audit as --baseline, to fail on new survivors")
