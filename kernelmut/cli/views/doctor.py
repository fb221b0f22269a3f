"""What `doctor` found."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import text

if TYPE_CHECKING:
    from kernelmut.workflows.doctor import Diagnosis


def diagnosis_view(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    """What `doctor` prints."""
    rows = {
        "kernelmut": diagnosis.kernelmut,
        "Python": diagnosis.python,
        **{name: version or "not installed" for name, version in diagnosis.packages.items()},
        "device": diagnosis.device or "none",
        "compile cache": diagnosis.compile_cache,
    }
    yield from (text(f"{name:<14} {value}") for name, value in rows.items())
    yield text("")
    yield from map(text, diagnosis.limits or ["Everything should work here."])
