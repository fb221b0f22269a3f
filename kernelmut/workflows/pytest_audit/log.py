"""An audit's log file, and its reports of progress."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path

from kernelmut.workflows.pytest_audit.saved import LOG_FILE

Progress = Callable[[str, str, int, int], None]


class AuditLog:
    """Writes `audit.log`, with the seconds since the audit began on each line."""

    def __init__(self, folder: Path, progress: Progress) -> None:
        self._path, self._progress = folder / LOG_FILE, progress
        self._start, self._lock = time.monotonic(), threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def stage(self, name: str, total: int) -> Callable[[], None]:
        """Report the start of a stage, and return a function to call as each of its jobs ends."""
        counter = itertools.count(1)
        self.note(f"{name}: {total} to do" if total else name)
        self._progress(name, "", 0, total)
        return lambda: self._progress(name, "", next(counter), total)

    def note(self, line: str) -> None:
        with self._lock, contextlib.suppress(OSError), self._path.open("a", encoding="utf-8") as file:
            file.write(f"{self.seconds:7.1f} {line}\n")
