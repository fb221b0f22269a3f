"""The `audit` command, given `--pytest`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut.api.pytest_audit import audit_pytest
from kernelmut.cli.endings import hint, new_test_file, unfinished, unless_stopped
from kernelmut.cli.gates import (
    baseline_for,
    require_baseline_in_suite,
    require_detection_in_suite,
    require_sound_suite,
)
from kernelmut.cli.options import parse_memory, typed_among
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.views.layout import next_step
from kernelmut.cli.views.pytest_audit import suite_audit_view
from kernelmut.errors import IncompleteError, InputError
from kernelmut.workflows.pytest_audit.results import PytestAudit
from kernelmut.workflows.pytest_audit.saved import RESULT_FOLDER

_PANEL = "A pytest suite"
_OWN = ("pytest", "python", "changed_since", "skip_failing", "workers")
_SHARED = (
    *("targets", "matrix", "reference", "fail_under", "baseline", "json"),
    *("rule", "family", "sample", "seed", "device", "time_limit", "gpu_memory"),
)

Pytest = Annotated[
    str | None,
    typer.Option(
        "--pytest", metavar="ARGS", help="Score the tests that these select.", rich_help_panel=_PANEL
    ),
]
Python = Annotated[
    str | None,
    typer.Option("--python", metavar="PATH", help="The suite's interpreter.", rich_help_panel=_PANEL),
]
ChangedSince = Annotated[
    str | None,
    typer.Option(metavar="REF", help="Only lines changed since this git revision.", rich_help_panel=_PANEL),
]
SkipFailing = Annotated[
    bool,
    typer.Option("--skip-failing", help="Leave out tests that fail on the original.", rich_help_panel=_PANEL),
]
Workers = Annotated[
    int | None, typer.Option(metavar="N", help="By default one for each core.", rich_help_panel=_PANEL)
]


def refuse_suite_options(context: typer.Context) -> None:
    if typed := typed_among(context, _OWN):
        raise InputError(f"{typed[0]} goes with --pytest")


def audit_suite(context: typer.Context) -> None:
    """`context` is that of `audit`."""
    given = context.params
    if typed := typed_among(context, given.keys() - {*_OWN, *_SHARED}):
        raise InputError(f"{typed[0]} does not go with --pytest")
    if len(given["targets"] or ()) != 1:
        raise InputError('--pytest audits one file of kernels, as in: audit norm.py --pytest "test_norm.py"')
    out, fail_under = given["matrix"] and Path(given["matrix"]), given["fail_under"]
    known = baseline_for(given["baseline"], None)
    with progress_bars() as progress:
        result = audit_pytest(
            given["targets"][0],
            out=out,
            rules=given["rule"] or (),
            families=given["family"] or (),
            gpu_memory=parse_memory(given["gpu_memory"]),
            progress=progress,
            **{name: given[name] for name in (*_OWN, "reference", "sample", "seed", "device", "time_limit")},
        )
    view = list(unless_stopped(_with_next_step(result, out, is_gated=fail_under is not None), result))
    show(result, given["json"], view)
    require_sound_suite(result)
    if result.stopped:
        raise unfinished(result.stopped)
    if known:
        from kernelmut.output.reports.from_pytest import tally_of

        require_baseline_in_suite(tally_of(result, {}, out or RESULT_FOLDER), known, result.mutants)
    if fail_under is not None and result.mutants:
        require_detection_in_suite(result, fail_under)
    if result.mutants and not result.scored:
        raise IncompleteError("no fault was scored")


def _with_next_step(result: PytestAudit, out: Path | None, *, is_gated: bool) -> Iterator[RenderableType]:
    yield from suite_audit_view(result)
    if result.funnel["witnessed"]:
        name = new_test_file(f"test_{Path(result.file).stem}_survivors")
        yield hint("synth", "--format", "pytest", "--out", name, matrix=out or RESULT_FOLDER)
    elif result.detection and result.bounds and not is_gated:
        # The gate holds only at what is certain.
        yield next_step(f"add --fail-under {int(100 * result.bounds[0])}, to hold this score in CI")
    else:
        yield hint("mutate", result.file)
