"""A target's edits, and the code that could not be mutated, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import StyledLine, diff_lines, heading, plain_lines, short_names, text
from kernelmut.support.words import count

if TYPE_CHECKING:
    from kernelmut.mutation.edit import Edit
    from kernelmut.mutation.omission import Omission


def edits_view(edits: Sequence[Edit]) -> Iterator[RenderableType]:
    """Each edit with its diff, as `mutate` prints it."""
    # There may be thousands, and Rich takes longer to lay out a line than we take to find an edit.
    names = short_names({edit.file for edit in edits})
    yield plain_lines(line for edit in edits for line in _edit_lines(edit, names[edit.file]))
    yield text(f"{count(len(edits), 'edit')} by {count(len({edit.rule for edit in edits}), 'rule')}")


def omissions_view(omissions: Sequence[Omission]) -> Iterator[RenderableType]:
    """The code that `mutate` had to leave out."""
    if omissions:
        yield heading("Not mutated")
        yield plain_lines((omission.message, "") for omission in omissions)


def _edit_lines(edit: Edit, file: str) -> list[StyledLine]:
    title = f"{edit.id}  {edit.rule} ({edit.family})  {file}:{edit.line}"
    return [(title, "bold"), *diff_lines(edit.before, edit.after), ("", "")]
