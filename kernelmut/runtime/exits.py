"""How a worker's job ended early: the cause, and the phase that the job was in.

These classes only say what happened, and each workflow decides what that means for the code under test. This
module uses only the standard library, because `audit --pytest` imports it in the user's Python.
"""

import signal
from enum import Enum, auto

_CRASH_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGTRAP", "SIGSYS")


class Cause(Enum):
    """Why a job ended early."""

    CRASH = auto()
    """The process exited, or died of a signal that faulty code causes, such as SIGSEGV."""
    ALARM = auto()
    """The worker's own timer ended a call that took too long."""
    HANG = auto()
    """The worker was silent for too long, so the parent ended it."""
    KILLED = auto()
    """A user, a scheduler or the out-of-memory killer ended the worker. No program is blamed for that."""
    OUT_OF_MEMORY = auto()
    """The job's handler raised because an allocation failed."""
    INTERNAL = auto()
    """The job's handler raised for another reason, which is a fault in kernelmut."""


class Phase(Enum):
    """Whose code a worker is running. A job's handler yields a `Phase` to tell the parent of a change."""

    STARTUP = auto()
    REFERENCE = auto()
    """The reference, the unmutated code, or our own preparation of a probe."""
    CANDIDATE = auto()
    """The code under test: a mutant, or the candidate of `check`."""


def cause_of_status(status: int) -> Cause:
    """Classify a process's exit status, which is negative for a signal."""
    if status == -signal.SIGALRM:
        return Cause.ALARM
    is_own = status >= 0 or any(status == -signal.Signals[name] for name in _CRASH_SIGNALS)
    return Cause.CRASH if is_own else Cause.KILLED


class WorkerExit(Exception):
    """A job ended early. Callers should test `cause` and `phase`, since the message is only for people."""

    def __init__(self, detail: str, cause: Cause = Cause.INTERNAL) -> None:
        super().__init__(detail)
        self.cause = cause
        self.phase = Phase.STARTUP


class WorkerLost(WorkerExit):
    """The worker's process died or hung."""

    status: int | None = None
    """The process's exit status, which is negative for a signal. None after a hang."""

    @classmethod
    def with_status(cls, status: int, stderr_tail: str = "") -> "WorkerLost":
        if status < 0:
            detail = signal.strsignal(-status) or f"signal {-status}"
        else:
            detail = f"exit code {status}" + f" ({stderr_tail})" * bool(stderr_tail)
        lost = cls(detail, cause_of_status(status))
        lost.status = status
        return lost


class WorkerFailed(WorkerExit):
    """The job's handler raised. The message holds the worker's traceback."""

    def __init__(self, traceback: str, cause: Cause = Cause.INTERNAL, summary: str = "") -> None:
        super().__init__(traceback, cause)
        self.summary = summary
        """The exception's type and the first line of its message."""
