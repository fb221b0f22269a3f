"""The commands about one mutant."""

import contextlib
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.commands.check import replay_failure
from kernelmut.cli.endings import (
    DEFAULT_PROTOCOL,
    GATE_FAILED,
    ending,
    hint,
    tests_for_survivors,
)
from kernelmut.cli.options import WORKING_MATRIX
from kernelmut.cli.output import show
from kernelmut.cli.views.check import failure_replay_view
from kernelmut.cli.views.layout import next_step, text
from kernelmut.cli.views.mutant import details_view, replay_view
from kernelmut.cli.views.pytest_audit import edit_view
from kernelmut.errors import InputError
from kernelmut.spec.targets.model_files import in_checkout
from kernelmut.workflows.pytest_audit.results import EditResult
from kernelmut.workflows.pytest_audit.saved import RESULT_FOLDER

if TYPE_CHECKING:
    from kernelmut.workflows.census.replay import Replay
    from kernelmut.workflows.check.saved_failure import FailureReplay


def show_mutant(
    mutant: Annotated[
        str,
        typer.Argument(
            metavar="ID", help="A mutant's id (PROBLEM:EDIT), or the first characters of its edit's id."
        ),
    ],
    matrix: options.Matrix = None,
    protocol: options.Protocols = None,
    json: options.Json = False,
) -> None:
    """Show a mutant's diff, its witness, and why each protocol or your test suite misses it."""
    matrix = matrix or _folder_with(mutant, WORKING_MATRIX, RESULT_FOLDER)
    details = api.show(mutant, matrix=matrix, protocols=protocol or ())
    if isinstance(details, EditResult):
        then = tests_for_survivors(details.file, matrix) if details.witness else hint("mutate", details.file)
        show(details, json, [*edit_view(details), then])
        return
    checker = (protocol or [DEFAULT_PROTOCOL])[:1]
    checkout = ["--kernelbench", "DIR"] if details.call and in_checkout(details.call.model) else []
    hints = [hint("replay", details.id, *checkout, matrix=matrix)] if details.witness else []
    otherwise = hint("audit", "--problem", details.id.rpartition(":")[0], "-p", *checker, matrix=matrix)
    show(details, json, ending([*details_view(details), *hints], otherwise))


def replay(
    witness: Annotated[
        str,
        typer.Argument(
            metavar="ID|FILE",
            help="A mutant's id, a file with the output of `show --json`, or a failure that `check` saved.",
        ),
    ],
    matrix: options.Matrix = None,
    device: options.Device = "auto",
    kernelbench: options.KernelBench = None,
    script: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Write a saved failure as a Python script that runs without kernelmut, for a bug report.",
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """Run a witness again. Exits with 1 if the mutant does not fail this time."""
    if script:
        _replay_into_script(witness, script, device, kernelbench, as_json=json)
        return
    if replay_failure(witness, device, kernelbench, json):
        return
    matrix = matrix or _folder_with(witness, WORKING_MATRIX)
    result = cast("Replay", api.replay(witness, matrix=matrix, device=device, kernelbench=kernelbench))
    show(result, json, [*replay_view(result), hint("synth", matrix=matrix)])
    if not result.reproduced:
        raise typer.Exit(GATE_FAILED)


def _folder_with(mutant: str, *folders: Path) -> Path | None:
    """The first of `folders` that has the mutant. None if none has it, or if the shipped matrix does."""

    def holds(matrix: Path | None) -> bool:
        with contextlib.suppress(InputError):
            return bool(api.show(mutant, matrix=matrix))
        return False

    found = next((folder for folder in folders if folder.is_dir() and holds(folder)), None)
    return found if found and not holds(None) else None


def _replay_into_script(
    witness: str, script: Path, device: str, kernelbench: Path | None, *, as_json: bool
) -> None:
    failure = cast(
        "FailureReplay", api.replay(witness, device=device, kernelbench=kernelbench, script=script)
    )
    view = [*failure_replay_view(failure)]
    if not failure.script:
        show(failure, as_json, [*view, text("So no script was written.")])
        raise typer.Exit(GATE_FAILED)
    wrote = text(f"Wrote {script}, which exits with 1 until the bug is fixed.")
    show(failure, as_json, [*view, wrote, next_step(shlex.join(["python", str(script)]))])
