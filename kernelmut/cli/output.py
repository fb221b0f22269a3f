"""Results go to standard output; progress and complaints go to standard error."""

import contextlib
import io
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Iterable, Iterator

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from kernelmut.cli.progress import Bars, Lines, Report
from kernelmut.cli.views.layout import fit, printable, text
from kernelmut.support.as_json import to_json

_HOLDS_A_COMMAND = re.compile(r"^Next: |(^\s*|: )(kernelmut|pytest|python) [\w-]")


def prepare_streams() -> None:
    """Make standard output and error safe for any text that a command prints."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # Escape a character that the locale cannot encode, so that printing does not fail.
            stream.reconfigure(errors="backslashreplace")
    # A SyntaxWarning about a file that we parse would print its line raw, terminal escapes included.
    warnings.filterwarnings("ignore", category=SyntaxWarning)


def show(result: object, as_json: bool, view: Iterable[RenderableType]) -> None:
    """Print a result as JSON, or else print its view."""
    console = _Console()
    if as_json:
        try:
            print(to_json(result), flush=True)
        except BrokenPipeError:
            console.on_broken_pipe()
        return
    for part in view:
        console.print(_laid_out(part, console), soft_wrap=True)


def complain(message: str) -> None:
    """Print an error on standard error."""
    _say(message, "red")


def note(message: str) -> None:
    """Print a remark on standard error."""
    _say(message, "dim")


@contextlib.contextmanager
def progress_bars() -> Iterator[Report]:
    """Yield a function that shows progress: as bars on a terminal, and elsewhere as occasional lines."""
    console = _Console(stderr=True)
    if console.is_interactive and console.file.isatty():
        with Bars(console) as bars:
            yield bars.report
    else:
        yield Lines(lambda line: console.print(text(line), soft_wrap=True)).report


class _Console(Console):
    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, highlight=False, markup=False, emoji=False)

    def on_broken_pipe(self) -> None:
        """Discard further output once a reader such as `head` closes the pipe. The command still finishes."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _say(message: str, style: str) -> None:
    _Console(stderr=True).print(text(f"kernelmut: {' '.join(message.splitlines())}", style), soft_wrap=True)


def _laid_out(part: RenderableType, console: Console) -> RenderableType:
    if isinstance(part, Segments):
        return part
    if isinstance(part, str):
        part = text(part)
    if isinstance(part, Text) and not part.spans:
        # Do not wrap piped output: a pipe has no width, and its reader may search for a phrase.
        has_width = console.is_terminal or "COLUMNS" in os.environ
        return text(_wrapped(part.plain, console.width) if has_width else part.plain, str(part.style))
    width = max(console.width, fit(part, console.width)) if isinstance(part, Table) else console.width
    lines = console.render_lines(part, console.options.update_width(width), pad=False)
    return Segments(segment for line in lines for segment in (*_trimmed(line), Segment.line()))


def _wrapped(prose: str, width: int) -> str:
    """Wrap prose at spaces. Names, paths and commands are never broken, so that they can be copied."""

    def fill(line: str) -> str:
        if len(line) <= width or _HOLDS_A_COMMAND.search(line):
            return line
        indent = " " * (len(line) - len(line.lstrip()) + 2)
        return textwrap.fill(
            line, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
        )

    return "\n".join(map(fill, prose.split("\n")))


def _trimmed(line: list[Segment]) -> list[Segment]:
    """A table's line without its trailing spaces."""
    width = Segment("".join(segment.text for segment in line).rstrip()).cell_length
    kept = Segment.adjust_line_length(line, width, pad=False)
    return [Segment(printable(segment.text), segment.style) for segment in kept]
