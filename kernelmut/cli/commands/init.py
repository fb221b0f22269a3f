"""The `init` command."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.own_targets import trials_in_words
from kernelmut.cli import options
from kernelmut.cli.endings import hint, on_device
from kernelmut.cli.output import note, show
from kernelmut.cli.own_kernel import EXAMPLE, Reference
from kernelmut.cli.views.layout import plain_lines, text
from kernelmut.cli.views.suspected_bugs import suspicions_view


def init(
    function: Annotated[
        str, typer.Argument(metavar="FILE.py:FUNCTION", help="The Python function that launches your kernel.")
    ],
    example: Annotated[str, EXAMPLE],
    reference: Reference = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="The new file to write the schema to. By default FUNCTION_schema.py."
        ),
    ] = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Infer which inputs your kernel takes, and write that out as a target for you to edit."""
    note(trials_in_words(function))
    schema = api.init(function, example=example, reference=reference, out=out, device=device)

    def view() -> Iterator[RenderableType]:
        yield plain_lines((line, "") for line in schema.text.splitlines())
        yield text(f"\nWrote {schema.file}", "bold")
        yield from suspicions_view({schema.problem: schema.suspected_bugs})
        yield hint("audit", schema.file, "--protocol", "torch-assert-close", *on_device(device))

    show(schema, json, view())
