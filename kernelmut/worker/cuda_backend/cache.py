"""Keep each product of a build in a folder that is named by a hash of all that went into it."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from kernelmut.runtime.cuda_toolkit import build_cache
from kernelmut.support import hashing
from kernelmut.worker.time_limits import postpone_limits

_POLL_SECONDS, _POLLS_PER_SIGNAL = 0.02, 50


def cached(kind: str, inputs: object, make: Callable[[Path], object]) -> Path:
    """The folder that `make` fills for these inputs. One process makes it, while any others wait.

    The folder appears whole or not at all, even if the power fails, and is never changed afterwards.
    """
    folder = build_cache() / kind / hashing.digest(inputs)[:32]
    if folder.is_dir():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock:
        _acquire(lock.fileno())
        if not folder.is_dir():
            partial = folder.with_suffix(".partial")
            # A process that was killed while it held the lock has left its work there.
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                make(partial)
                for path in partial.iterdir():
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        folder.with_suffix(".lock").unlink(missing_ok=True)
    return folder


def _acquire(descriptor: int) -> None:
    polls = 0
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
            if (polls := polls + 1) % _POLLS_PER_SIGNAL == 0:
                postpone_limits()
