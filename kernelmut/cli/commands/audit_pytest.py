"""The `audit` command, given `--pytest`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from kernelmut.api.pytest_audit import audit_pytest
from kernelmut.cli.endings import hint, tests_for_survivors, unfinished, unless_stopped
from kernelmut.cli.gates import (
    Gates,
    baseline_for,
    require_baseline_in_suite,
    require_detection_in_suite,
    require_sound_suite,
)
from kernelmut.cli.option_groups import RunOptions
from kernelmut.cli.output import note, progress_bars, show
from kernelmut.cli.views.layout import next_step
from kernelmut.cli.views.pytest_audit import suite_audit_view, witness_in_a_line
from kernelmut.errors import IncompleteError
from kernelmut.workflows.pytest_audit.results import PytestAudit
from kernelmut.workflows.pytest_audit.saved import RESULT_FOLDER

_PANEL = "A pytest suite"


def _suite_option(*flags: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, rich_help_panel=_PANEL)


@dataclass(frozen=True)
class SuiteOptions:
    """Which tests to score, and how to run them."""

    pytest: Annotated[
        str | None,
        _suite_option("--pytest", metavar="ARGS", help="Audit the tests that these pytest arguments select."),
    ] = None
    python: Annotated[
        str | None,
        _suite_option("--python", metavar="PATH", help="The Python interpreter that runs the tests."),
    ] = None
    changed_since: Annotated[
        str | None,
        _suite_option(metavar="REF", help="Mutate only the lines changed since this git revision."),
    ] = None
    skip_failing: Annotated[
        bool, _suite_option("--skip-failing", help="Leave out tests that fail on the unmutated code.")
    ] = False
    workers: Annotated[
        int | None,
        _suite_option(metavar="N", help="How many test processes run at once. By default one for each core."),
    ] = None


def audit_suite(
    targets: Sequence[str],
    out: Path | None,
    suite: SuiteOptions,
    reference: str | None,
    gates: Gates,
    running: RunOptions,
    *,
    as_json: bool,
) -> None:
    """Run the tests on the targets' mutants, print their score, and apply the CI gates."""
    known, fail_under = baseline_for(gates.baseline, None), gates.fail_under
    with progress_bars() as progress:
        result = audit_pytest(
            targets,
            out=out,
            reference=reference,
            progress=progress,
            on_witness=lambda edit: note(witness_in_a_line(edit)),
            **vars(suite),
            **running.keywords(),
        )
    view = list(
        unless_stopped(_with_next_step(result, targets, out, is_gated=fail_under is not None), result)
    )
    show(result, as_json, view)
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


def _with_next_step(
    result: PytestAudit, targets: Sequence[str], out: Path | None, *, is_gated: bool
) -> Iterator[RenderableType]:
    yield from suite_audit_view(result)
    if result.funnel["witnessed"]:
        yield tests_for_survivors(str(Path(targets[0]).resolve()), out or RESULT_FOLDER)
    elif result.detection and result.bounds and not is_gated:
        # Suggest the score's lower bound, since `--fail-under` passes only if that bound does.
        yield next_step(f"add --fail-under {int(100 * result.bounds[0])}, to hold this score in CI")
    else:
        yield hint("mutate", targets[0])
