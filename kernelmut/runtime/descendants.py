"""End every process that a worker started, even one that has left its session or lost its parent."""

import contextlib
import ctypes
import os
import signal
from collections.abc import Collection
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent ends."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_with_parent() -> None:
    """Have Linux kill this process when its parent ends."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def end_children(*, sparing: Collection[int]) -> None:
    """Kill and reap this process's children. After `adopt_orphans`, that reaches their descendants too."""
    while others := children().difference(sparing):
        for child in others:
            # A child that runs as another user, as under `sudo`, cannot be killed, so it is not waited for.
            try:
                os.kill(child, signal.SIGKILL)
            except PermissionError:
                sparing = {*sparing, child}
            else:
                os.waitpid(child, 0)


def children() -> set[int]:
    """The ids of this process's children."""
    # Scan all of /proc, since not every Linux kernel provides /proc/PID/task/TID/children.
    found, own = set(), os.getpid()
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            if int((process / "stat").read_bytes().rpartition(b")")[2].split()[1]) == own:
                found.add(int(process.name))
    return found


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
