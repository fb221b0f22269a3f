"""Results go to standard output; progress and complaints go to standard error."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from kernelmut.reports.as_json import to_json
from kernelmut.reports.layout import text


def show(result: object, as_json: bool, view: Iterable[RenderableType]) -> None:
    try:
        if as_json:
            print(to_json(result), flush=True)
            return
        console = _Console(highlight=False)
        for part in view:
            # Lines of code and commands must survive being copied, so only tables are wrapped.
            console.print(part, soft_wrap=not isinstance(part, Table))
    except BrokenPipeError:
        # A reader such as `head` has seen enough. The exit code must still be the command's own.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def complain(message: str) -> None:
    Console(stderr=True).print(text(f"kernelmut: {' '.join(message.splitlines())}", "red"), soft_wrap=True)


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, str, int, int], None]]:
    """Bars on a terminal, and elsewhere one line for each problem finished."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        overall, current = (
            bars.add_task("problems", total=None),
            bars.add_task("starting workers", total=None),
        )

        def update(problem: str, stage: str, done: int, total: int) -> None:
            description = f"{problem} {stage}".strip()
            finished_one = not problem and done > bars.tasks[0].completed
            if problem and description != bars.tasks[1].description:
                bars.reset(current, description=description)
            bars.update(current if problem else overall, description=description, completed=done, total=total)
            if finished_one and not console.is_terminal:
                console.print(f"{done} of {total} {stage} done", highlight=False)

        yield update
