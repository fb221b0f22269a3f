"""Small pieces of terminal layout. Text from files and kernels is never read as markup or as escapes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich import box
from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

from kernelmut.output.reports.wording import legible
from kernelmut.support.words import some_of

StyledLine = tuple[str, str]
_MOST_NAMED = 16
_GAP = 2


def text(content: object, style: str = "") -> Text:
    """A line of plain text, with control characters replaced."""
    return Text(printable(str(content)), style)


def printable(content: str) -> str:
    """The text with `?` in place of each control character that a terminal would act on."""
    return legible(content, "?")


def heading(content: str) -> Text:
    """A bold line after an empty one."""
    return text(f"\n{content}", "bold")


def listing(title: str, names: Iterable[str]) -> Iterator[Text]:
    """A line that lists some names after a title, or nothing if there are none."""
    if joined := some_of(list(names), _MOST_NAMED):
        yield text(f"{title}: {joined}")


def short_names(files: set[str]) -> dict[str, str]:
    """Map each path to its file name, or to the whole path if two files share that name."""
    uses = Counter(Path(file).name for file in files)
    return {file: Path(file).name if uses[Path(file).name] == 1 else file for file in files}


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A table of plain text. A header that starts with `>` marks a column of numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        numeric = header.startswith(">")
        grid.add_column(text(header.removeprefix(">")), justify="right" if numeric else "left")
    for row in rows:
        grid.add_row(*map(text, row))
    return grid


def fit(grid: Table, width: int) -> int:
    """Narrow a table's columns to this width, and return the width that it takes.

    Cells wrap only at spaces, so a table of long names may stay wider.
    """
    texts = [[str(cell) for cell in (column.header, *column.cells)] for column in grid.columns]
    widths = [max(cell_len(line) for cell in cells for line in cell.split("\n")) for cells in texts]
    least = [max((cell_len(word) for cell in cells for word in cell.split()), default=0) for cells in texts]
    gaps = _GAP * (len(widths) - 1)
    while sum(widths) + gaps > width and widths != least:
        widest = max((at for at in range(len(widths)) if widths[at] > least[at]), key=widths.__getitem__)
        widths[widest] -= 1
    for column, own in zip(grid.columns, widths, strict=True):
        column.width = own
    return sum(widths) + gaps


def plain_lines(lines: Iterable[StyledLine]) -> Segments:
    """Lines that are printed as they are, with no wrapping."""
    return Segments(
        segment
        for line, style in lines
        for segment in (Segment(printable(line), Style.parse(style) if style else None), Segment.line())
    )


def diff_lines(before: str, after: str) -> list[StyledLine]:
    """An edit's old and new lines, marked and coloured as a diff."""
    removed = [(f"- {line}", "red") for line in before.splitlines()]
    return removed + [(f"+ {line}", "green") for line in after.splitlines()]


def is_next_step(part: object) -> bool:
    """Whether this part of a view was made by `next_step`."""
    return isinstance(part, Text) and part.plain.startswith("\nNext: ")


def next_step(command: str) -> Text:
    """The last line of a result, which says what to do next."""
    return text(f"\nNext: {command}", "dim")
