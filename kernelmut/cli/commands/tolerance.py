"""The commands that examine a protocol's tolerance."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.run import RunResult
from kernelmut.api.tolerance import ToleranceResult
from kernelmut.cli import options
from kernelmut.cli.endings import flagged, hint, require_finished, unless_stopped
from kernelmut.cli.options import WORKING_MATRIX
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.views.calibration import calibration_view
from kernelmut.cli.views.tolerance import tolerance_view
from kernelmut.errors import InputError
from kernelmut.spec.targets.target import BUNDLED_PREFIX

_Protocol = Annotated[
    list[str] | None,
    typer.Option("--protocol", "-p", metavar="NAME", help="The protocol to examine, by name or file."),
]
_Problems = Annotated[
    list[str] | None, typer.Option(metavar="ID", help="Use only this problem, such as L1/23.")
]


def tolerance(
    targets: options.TargetsToRun = None,
    protocol: _Protocol = None,
    matrix: options.WorkingMatrix = None,
    problem: _Problems = None,
    language: options.Language = None,
    device: options.Device = "auto",
    time_limit: options.TimeLimit = None,
    gpu_memory: options.GpuMemory = None,
    json: options.Json = False,
) -> None:
    """Show the largest error that a protocol accepts, and the input scale at which correct kernels fail."""
    name, matrix = _only(protocol), matrix or (WORKING_MATRIX if targets else None)
    with progress_bars() as progress:
        result = api.tolerance(
            name,
            targets=targets or (),
            matrix=matrix,
            problems=problem or (),
            language=language,
            device=device,
            time_limit=time_limit,
            gpu_memory=options.parse_memory(gpu_memory),
            progress=progress,
        )
    view = [*tolerance_view(result), _after_tolerance(result, name, matrix, language)]
    show(result, json, unless_stopped(view, result.run))
    if result.run:
        require_finished(RunResult(result.matrix, result.run))


def calibrate(
    targets: options.TargetsToRun = None,
    protocol: _Protocol = None,
    matrix: options.WorkingMatrix = None,
    problem: _Problems = None,
    language: options.Language = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.toml", help="Write a protocol with the fitted tolerances to this file."),
    ] = None,
    device: options.Device = "auto",
    time_limit: options.TimeLimit = None,
    gpu_memory: options.GpuMemory = None,
    json: options.Json = False,
) -> None:
    """Fit a tight tolerance per operator and dtype that accepts correct kernels and the fp64 answer."""
    name, matrix = _only(protocol), matrix or (WORKING_MATRIX if targets else None)
    with progress_bars() as progress:
        result = api.calibrate(
            name,
            targets=targets or (),
            matrix=matrix,
            problems=problem or (),
            language=language,
            out=out,
            device=device,
            time_limit=time_limit,
            gpu_memory=options.parse_memory(gpu_memory),
            progress=progress,
        )
    same_problems = flagged("--problem", problem or (result.run.problems if result.run else None))
    if out:
        then = hint("audit", "-p", out, "--against", name, *same_problems, matrix=matrix, language=language)
    else:
        then = hint(
            "calibrate",
            "-p",
            name,
            "--out",
            "calibrated.toml",
            *same_problems,
            matrix=matrix,
            language=language,
        )
    show(result, json, unless_stopped([*calibration_view(result), then], result.run))
    if result.run:
        require_finished(RunResult(result.matrix, result.run))


def _only(protocols: list[str] | None) -> str:
    if not protocols or len(protocols) > 1:
        raise InputError("name one protocol, as in --protocol kernelbench-official")
    return protocols[0]


def _after_tolerance(
    result: ToleranceResult, protocol: str, matrix: Path | None, language: str | None
) -> RenderableType:
    for name, problem in result.problems.items():
        if problem.has_official_sizes and not problem.is_swept and not result.run:
            target = name if problem.file.startswith(BUNDLED_PREFIX) else problem.file
            return hint("tolerance", target, "-p", protocol, matrix=matrix)
    return hint("calibrate", "-p", protocol, matrix=matrix, language=language)
