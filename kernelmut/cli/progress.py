"""How far a run has come, and how long it may still take."""

import time
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from kernelmut.cli.views.layout import printable

Report = Callable[[str, str, int, int], None]
"""A progress callback: (problem, stage, steps done, total steps). The total is 0 if unknown.

An empty problem means that the progress is that of the whole run.
"""
QUIET_SECONDS = 30


class _Pace:
    """Estimates the time left. Problems run side by side, so each one's stage is timed apart."""

    def __init__(self) -> None:
        self._starts: dict[str, tuple[str, int, float]] = {}

    def time_left(self, problem: str, stage: str, done: int, total: int) -> str:
        """The time left as text, or an empty string until a step has been timed in this run."""
        now = time.monotonic()
        timed, first, started = self._starts.setdefault(problem, (stage, done, now))
        if stage != timed or done < first or (problem and not done):
            self._starts[problem] = stage, done, now
            return ""
        if not first < done < total:
            return ""
        return f"about {_duration((now - started) / (done - first) * (total - done))} left"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, seconds):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Bars(Progress):
    """Progress bars for a terminal: one for the whole run, and one for the latest stage."""

    def __init__(self, console: Console) -> None:
        description, left = (
            TextColumn(f"{{task.{each}}}", markup=False) for each in ("description", "fields[left]")
        )
        columns = description, BarColumn(bar_width=20), MofNCompleteColumn(), left
        super().__init__(*columns, console=console, transient=True, redirect_stdout=False)
        self._pace = _Pace()
        self._whole = self.add_task("", total=None, visible=False, left="")
        self._current = self.add_task("starting", total=None, left="")

    def report(self, problem: str, stage: str, done: int, total: int) -> None:
        task = self._current if problem else self._whole
        # Set the total directly, since `update(total=None)` would keep the old one.
        self.tasks[task].total = total or None
        self.update(
            task,
            description=printable(f"{problem} {stage}".strip()),
            completed=done,
            visible=True,
            left=self._pace.time_left(problem, stage, done, total),
        )


class Lines:
    """Progress for a log: a line for each finished problem, and one after a long silence."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._pace = _Pace()
        self._finished = 0
        self._written_at = time.monotonic()

    def report(self, problem: str, stage: str, done: int, total: int) -> None:
        left = self._pace.time_left(problem, stage, done, total)
        if problem:
            line = f"{problem} {stage}".strip() + f": {done} of {total or '?'}"
            is_due = time.monotonic() > self._written_at + QUIET_SECONDS
        else:
            line, is_due = f"{done} of {total} {stage} done", done > self._finished
            self._finished = done
        if is_due:
            self._written_at = time.monotonic()
            self._write(f"{line}, {left}" if left else line)
