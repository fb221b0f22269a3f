"""What kernelmut comes with, as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import RenderableType

from kernelmut.cli.views.layout import table

_ONLY_IN_JSON = ("options", "leaves_out", "upstream", "caveat")


def catalogue_view(entries: Sequence[dict[str, Any]]) -> Iterator[RenderableType]:
    """What `list` prints."""

    def cell(value: object) -> object:
        if isinstance(value, dict):
            return " x ".join(map(str, value.values()))
        return ", ".join(value) if isinstance(value, list) else value

    columns = [key for key in (entries[0] if entries else ()) if key not in _ONLY_IN_JSON]
    if len({entry.get("language") for entry in entries}) == 1:
        columns = [key for key in columns if key != "language"]
    yield table(
        [key.capitalize() for key in columns], ([cell(entry[key]) for key in columns] for entry in entries)
    )
