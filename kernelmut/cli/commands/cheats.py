"""The `cheats` command."""

from typing import Annotated

import typer

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import DEFAULT_PROTOCOL, ending, flagged, hint, unfinished, unless_stopped
from kernelmut.cli.options import WORKING_MATRIX
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.views.cheats import cheats_view
from kernelmut.errors import BaselineError, failures_in_words


def cheats(
    targets: options.TargetsToRun = None,
    protocol: Annotated[
        list[str] | None,
        typer.Option(
            "--protocol",
            "-p",
            metavar="NAME",
            help="A protocol to score: its name, its file or file.py:function. By default all built-ins.",
        ),
    ] = None,
    matrix: options.WorkingMatrix = None,
    language: options.Language = None,
    device: options.Device = "auto",
    time_limit: options.TimeLimit = None,
    gpu_memory: options.GpuMemory = None,
    json: options.Json = False,
) -> None:
    """Score protocols on whole-solution tricks, such as returning zeros or replaying a result."""
    if targets:
        with progress_bars() as progress:
            result = api.cheats(
                targets,
                protocols=protocol or (),
                matrix=matrix or WORKING_MATRIX,
                language=language,
                device=device,
                time_limit=time_limit,
                gpu_memory=options.parse_memory(gpu_memory),
                progress=progress,
            )
    else:
        result = api.cheats(protocols=protocol or (), matrix=matrix, language=language)
    # Suggest an audit next, since faults can also get past these checks.
    checkers = flagged("--protocol", protocol or [DEFAULT_PROTOCOL])
    then = hint("audit", *(targets or ()), *checkers, matrix=matrix)
    show(result, json, unless_stopped(ending(cheats_view(result), then), result.run))
    if result.run and (failures := result.run.baseline_failures):
        raise BaselineError(failures_in_words(failures))
    if result.run and result.run.stopped:
        raise unfinished(result.run.stopped)
