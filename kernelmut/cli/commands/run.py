"""The commands that build a kill matrix."""

from pathlib import Path
from typing import Annotated

import typer

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import hint, require_finished, unless_stopped
from kernelmut.cli.option_groups import CensusOptions, RunOptions
from kernelmut.cli.options import TARGET_HELP
from kernelmut.cli.output import show
from kernelmut.cli.own_kernel import OwnKernel, require_no_certain_bug
from kernelmut.cli.views.matrix import matrix_view, matrix_warnings, run_view


def run(
    targets: Annotated[list[str], typer.Argument(help=TARGET_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The kill matrix to build or extend.")],
    *,
    protocol: options.Protocols = None,
    own_kernel: OwnKernel,
    running: RunOptions,
    census: CensusOptions,
    json: options.Json = False,
) -> None:
    """Build or extend a kill matrix. Cells that it already holds are not run again."""
    result = own_kernel.run(targets, out, protocols=protocol or (), **running.keywords(), **census.keywords())
    then = hint("audit", "--protocol", protocol[0], matrix=out) if protocol else hint("synth", matrix=out)
    view = unless_stopped(
        [*matrix_view(result.matrix), *matrix_warnings(result.matrix), *run_view(result.run), then],
        result.run,
    )
    show(_matrix_json(result.matrix) | {"run": result.run}, json, view)
    require_finished(result)
    require_no_certain_bug(result)


def merge(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="The kill matrices to join, such as the shards of a run."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The kill matrix to build or extend.")],
    json: options.Json = False,
) -> None:
    """Join matrices that were measured on the same kind of device."""
    matrix = api.merge(sources, out)
    show(
        _matrix_json(matrix),
        json,
        [*matrix_view(matrix), *matrix_warnings(matrix), hint("synth", matrix=out)],
    )


def _matrix_json(matrix: object) -> dict[str, object]:
    """The JSON of a matrix's summary: its keys at the top level, and again under `matrix` as in `audit`."""
    return vars(matrix) | {"matrix": matrix}
