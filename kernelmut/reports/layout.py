"""Small pieces of terminal layout. Text from files and kernels is never read as markup or as escapes."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.segment import Segment, Segments
from rich.style import Style
from rich.table import Table
from rich.text import Text

StyledLine = tuple[str, str]
# Control characters, those that break or reorder a line, and the stand-ins for undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def text(content: object, style: str = "") -> Text:
    return Text(printable(str(content)), style)


def printable(content: str) -> str:
    return _UNPRINTABLE.sub("?", content)


def heading(content: str) -> Text:
    return text(f"\n{content}", "bold")


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A header that starts with `>` marks a column of numbers."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for header in headers:
        numeric = header.startswith(">")
        grid.add_column(
            text(header.removeprefix(">")), justify="right" if numeric else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*map(text, row))
    return grid


def plain_lines(lines: Iterable[StyledLine]) -> Segments:
    """Lines that are printed as they are, with no wrapping."""
    return Segments(
        segment
        for line, style in lines
        for segment in (Segment(printable(line), Style.parse(style) if style else None), Segment.line())
    )


def diff_lines(before: str, after: str) -> list[StyledLine]:
    removed = [(f"- {line}", "red") for line in before.splitlines()]
    return removed + [(f"+ {line}", "green") for line in after.splitlines()]


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.1%}"


def percent_range(shares: tuple[float, float] | None) -> str:
    return f"{100 * shares[0]:.0f}-{shares[1]:.0%}" if shares else "-"


def wide_bounds(bounds: tuple[float, float] | None) -> str | None:
    """Where faults with no verdict could move a detection by a point or more."""
    return percent_range(bounds) if bounds and bounds[1] - bounds[0] >= 0.01 else None


def some_of(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def is_next_step(part: object) -> bool:
    return isinstance(part, Text) and part.plain.startswith("\nNext: ")


def next_step(command: str) -> Text:
    return text(f"\nNext: {command}", "dim")
