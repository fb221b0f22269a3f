"""The lines of a source text."""

import re
import textwrap

NEWLINE = re.compile(r"\r\n?|\n")


def line_starts(text: str) -> list[int]:
    """The offset at which each line of a text begins."""
    return [0, *(newline.end() for newline in NEWLINE.finditer(text))]


def displayed(source: str, start: int, end: int, text: str) -> str:
    """The full lines around a span, with `text` in place of the span, dedented."""
    head = source[source.rfind("\n", 0, start) + 1 : start]
    newline = NEWLINE.search(source, end)
    tail = source[end : newline.start() if newline else None]
    lines = head + text + tail
    return (textwrap.dedent(lines) if "\n" in text else lines).strip()
