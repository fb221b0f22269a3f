"""`audit --pytest`, and `synth --format pytest` on its result."""

import shlex
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut.api.suite_audit import audit_pytest, synth_pytest
from kernelmut.cli.endings import GATE_FAILED, hint, unfinished, unless_stopped
from kernelmut.cli.gates import baseline_for, require_none_new_in_suite
from kernelmut.cli.options import WORKING_MATRIX, parse_memory
from kernelmut.cli.output import complain, progress_bars, show
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.reports.layout import next_step
from kernelmut.reports.suite_audit_view import added_tests_view, suite_audit_view
from kernelmut.suite_audit.result import RESULT_FILE, RESULT_FOLDER, SuiteAudit
from kernelmut.words import count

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
    if typed := _typed(context, _OWN):
        raise InputError(f"{typed[0]} goes with --pytest")


def audit_suite(context: typer.Context) -> None:
    """`context` is that of `audit`."""
    given = context.params
    if typed := _typed(context, given.keys() - {*_OWN, *_SHARED}):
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
    view = list(unless_stopped(_with_next_step(result, out), result))
    show(result, given["json"], view)
    _require_sound(result)
    if known:
        require_none_new_in_suite(result, known)
    if fail_under is not None and result.mutants:
        _require_detection(result, fail_under)


def synth_for_suite(context: typer.Context) -> bool:
    """`context` is that of `synth`. False if it is not about the audit of a suite."""
    given = context.params
    folder = Path(given["matrix"] or RESULT_FOLDER)
    if given.get("targets") or not (folder / RESULT_FILE).is_file():
        return False
    if str(given["format"]).casefold() != "pytest":
        if given["matrix"]:
            raise InputError(f"{folder} holds the audit of a test suite, which needs --format pytest")
        return False
    # With no folder named, it is about whichever kind of audit ran last.
    audited = (folder / RESULT_FILE).stat().st_mtime
    if not given["matrix"] and any(each.stat().st_mtime > audited for each in WORKING_MATRIX.rglob("*")):
        return False
    if typed := _typed(context, given.keys() - {"matrix", "format", "out", "json"}):
        raise InputError(
            f"{typed[0]} does not go with the audit of a suite: its tests kill every witnessed survivor"
        )
    if not given["out"]:
        raise InputError("name the test file to write, as in --out test_survivors.py")
    added = synth_pytest(given["out"], audit=folder)
    then = next_step(shlex.join(["pytest", added.out])) if added.out else hint("mutate", added.file)
    show(added, given["json"], [*added_tests_view(added), then])
    return True


def _with_next_step(result: SuiteAudit, out: Path | None) -> Iterator[RenderableType]:
    yield from suite_audit_view(result)
    if result.funnel["witnessed"]:
        name = f"test_{Path(result.file).stem}_survivors.py"
        yield hint("synth", "--format", "pytest", "--out", name, matrix=out or RESULT_FOLDER)
    elif result.detection:
        yield next_step(f"add --fail-under {int(100 * result.detection)}, to hold this score in CI")
    else:
        yield hint("mutate", result.file)


def _typed(context: typer.Context, names: Collection[str]) -> list[str]:
    """Settings may hold options for either kind of audit, so only the command line can be at odds."""
    sources = {each: context.get_parameter_source(each.name or "") for each in context.command.params}
    return [
        option.opts[0]
        for option, source in sources.items()
        if option.name in names and source and source.name == "COMMANDLINE"
    ]


def _require_sound(result: SuiteAudit) -> None:
    if result.original_differs:
        raise BaselineError(f"the unmutated code differs from the reference on {result.original_differs[0]}")
    if result.harmless.witnessed:
        raise BaselineError(
            "a harmless rewrite has a witness, so the witnesses cannot be trusted on this kernel"
        )
    if result.stopped:
        raise unfinished(result.stopped)


def _require_detection(result: SuiteAudit, least: float) -> None:
    """A mutant with no verdict is neither a kill nor a miss, so the gate must hold or fail either way."""
    most = result.scored + result.not_run
    if 100 * (result.detected + result.not_run) < least * most:
        complain(f"the tests detect {result.detection:.2%}, which is under {least:g}%")
        raise typer.Exit(GATE_FAILED)
    if not result.scored or 100 * result.detected < least * most:
        raise IncompleteError(
            f"{count(result.scored, 'mutant')} scored and {result.not_run:,} have no verdict,"
            f" so the tests are not shown to reach {least:g}%"
        )
