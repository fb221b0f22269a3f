"""The command that repairs a damaged matrix."""

from pathlib import Path
from typing import Annotated

import typer

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import hint
from kernelmut.cli.output import show
from kernelmut.cli.views.layout import next_step, text


def mend(
    matrix: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of the damaged kill matrix.")],
    json: options.Json = False,
) -> None:
    """Make a damaged matrix usable again. Lost results count as not run. Needs no GPU."""
    result = api.mend(matrix)
    if not result.was_damaged:
        show(result, json, [text(f"{matrix} is whole"), hint("league", matrix=matrix)])
        return
    lines = [f"Could not read {path}" for path in result.unreadable]
    lines += [f"Left out until they are run again: {', '.join(result.unlisted)}"] if result.unlisted else []
    lines += [f"The files as they were are in {result.set_aside}"] if result.set_aside else []
    lines += [f"{matrix} is usable again, and what it lost counts as not run"]
    show(result, json, [*map(text, lines), next_step("repeat the runs that made it, to measure only that")])
