"""The `referee` command."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.referee import RefereeResult
from kernelmut.cli import options
from kernelmut.cli.endings import DEFAULT_PROTOCOL, hint, on_device, this_command, unfinished
from kernelmut.cli.output import note, progress_bars, show
from kernelmut.cli.views.layout import next_step
from kernelmut.cli.views.referee import MOST_IN_DETAIL, needing_attention, referee_view
from kernelmut.errors import BaselineError, IncompleteError
from kernelmut.support.words import count, some_of


def referee(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            help="What to judge: a problem or level (L1/23, L1), a problem file, or a folder of them."
        ),
    ] = None,
    kernelbench: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="Measure the problems of this KernelBench checkout. By default shipped results are read.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Keep the results in this file, and reuse those that it already has."
        ),
    ] = None,
    device: Annotated[
        str,
        typer.Option(metavar="auto|cuda|cpu", help="Where the references run.", rich_help_panel="Running"),
    ] = "auto",
    time_limit: options.TimeLimit = None,
    json: options.Json = False,
) -> None:
    """Say whether a problem can be judged at all, and whether zeros or a constant pass it."""
    with progress_bars() as progress:
        result = api.referee(
            targets or (),
            kernelbench=kernelbench,
            device=device,
            out=out,
            time_limit=time_limit,
            progress=progress,
        )
    show(result.problems, json, [*referee_view(result.problems), _next(result, kernelbench, out, device)])
    if out and (reused := sum(each.reads is not None for each in result.problems) - result.measured) > 0:
        note(f"reused the rulings of {count(reused, 'problem')} from {out}")
    if result.stopped:
        unsaved = IncompleteError(f"{result.stopped}. With --out FILE, a run can resume")
        raise unfinished(result.stopped) if out else unsaved
    if len(result.obstacles) == 1:
        raise BaselineError(": ".join(*result.obstacles.items()))
    if result.obstacles:
        raise BaselineError(f"{some_of(list(result.obstacles))} failed or cannot be judged")


def _next(result: RefereeResult, kernelbench: Path | None, out: Path | None, device: str) -> RenderableType:
    """The command to suggest: `referee` on the worst of many problems, or `audit` on one of a few."""
    if result.stopped or not result.problems:
        return next_step(this_command() if out else "add --out FILE, so that a run can resume")
    sound = [ruling for ruling in result.problems if not ruling.obstacle]
    auditing = len(result.problems) <= MOST_IN_DETAIL and sound
    chosen = (auditing or needing_attention(result.problems) or result.problems)[0]
    is_path = Path(chosen.file).is_absolute()
    words: list[object] = [chosen.file if is_path else chosen.problem]
    if kernelbench and not is_path:
        words += ["--kernelbench", kernelbench]
    if auditing:
        shipped = not (is_path or kernelbench)
        words = ["audit", *(["--problem"] if shipped else []), *words, "--protocol", DEFAULT_PROTOCOL]
    else:
        words = ["referee", *words, *(["--out", out] if out else [])]
        words += on_device(device)
        words += ["--json"] if len(result.problems) <= MOST_IN_DETAIL else []
    return hint(*words)
