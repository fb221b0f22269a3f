"""The `list` command."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import hint
from kernelmut.cli.output import show
from kernelmut.cli.views.catalogue import catalogue_view
from kernelmut.errors import folded
from kernelmut.support.languages import Language


def list_catalogue(
    kind: Annotated[
        str, typer.Argument(help="What to list: rules, substrates, problems, protocols or suites.")
    ],
    language: Annotated[
        str | None,
        typer.Option(
            metavar="triton|cuda",
            help="List only this language. By default all rules, and Triton's substrates and problems.",
        ),
    ] = None,
    json: options.Json = False,
) -> None:
    """List what kernelmut comes with."""
    entries = api.catalogue(kind, language=language)
    show(entries, json, [*catalogue_view(entries), _after_list(entries, kind)])


def _after_list(entries: Sequence[Mapping[str, object]], kind: str) -> RenderableType:
    name = entries[0]["name"]
    match folded(kind):
        case "rules":
            return hint("mutate", "cuda" if entries[0]["language"] == Language.CUDA else "L1", "--rule", name)
        case "substrates" | "problems":
            return hint("mutate", name)
    return hint("audit", "--protocol", name)
