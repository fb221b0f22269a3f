"""Decide when a lost worker is blamed on the code that it ran.

A crash counts only if it happens again in a fresh worker, since earlier code may have damaged the first
worker. A kill from outside never counts.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from kernelmut.errors import IncompleteError
from kernelmut.runtime.exits import Cause, WorkerLost

_T = TypeVar("_T")
MOST_KILLS = 3


class WorkersKilled(IncompleteError):
    """Every worker that tried a piece of work was killed from outside, so the work has no result."""


@dataclass
class RetryCount:
    """How many workers have crashed or been killed on one piece of work."""

    crashes: int = 0
    kills: int = 0

    def crashed(self) -> bool:
        """Count a crash, and say whether it is now confirmed."""
        self.crashes += 1
        return self.crashes > 1

    def killed(self) -> bool:
        """Count a kill from outside, and say whether to give the work up."""
        self.kills += 1
        return self.kills >= MOST_KILLS

    def is_last(self, loss: WorkerLost) -> bool:
        """Count a lost worker, and say whether to stop retrying.

        A hang is never retried, since each attempt costs the whole time limit.
        """
        return self.killed() if loss.cause == Cause.KILLED else loss.cause == Cause.HANG or self.crashed()


def killed_in_words(loss: WorkerLost) -> str:
    """The message for work that was given up because its workers kept being killed."""
    return f"{MOST_KILLS} workers were killed from outside, perhaps for lack of memory: {loss}"


def until_conclusive(attempt: Callable[[bool], _T], *, repeat_hangs: bool = False) -> _T:
    """Call `attempt` until it returns, or until losing its worker is confirmed by `RetryCount`.

    `attempt` is told whether it needs a fresh worker. A confirmed crash or a hang raises `WorkerLost`, and
    repeated kills raise `WorkersKilled`. With `repeat_hangs`, a hang is retried like a crash.
    """
    losses = RetryCount()
    while True:
        try:
            return attempt(losses != RetryCount())
        except WorkerLost as loss:
            if not (losses.crashed() if loss.cause == Cause.HANG and repeat_hangs else losses.is_last(loss)):
                continue
            if loss.cause == Cause.KILLED:
                raise WorkersKilled(killed_in_words(loss)) from loss
            raise
