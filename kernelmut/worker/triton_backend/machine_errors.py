"""Tell the machine's failure from a program's. Stored as the program's, it would be its class or witness."""

import errno
import shutil
import subprocess
import tempfile
from pathlib import Path

from triton.runtime.errors import PTXASError

from kernelmut.runtime.workers import WorkerLost, compile_cache
from kernelmut.support.files import DISK_FULL

_LEAST_FREE_BYTES = 2**20


class DiskFailure(BaseException):
    """It ends the run, so no handler of a program's errors may catch it."""


class CompilerKilled(BaseException):
    """A compiler's process was killed from outside. The run treats that as it would a kill of the worker."""

    def __init__(self, loss: WorkerLost) -> None:
        self.loss = loss


def require_disk(error: BaseException | None) -> None:
    """Raise if what a compilation or a launch raised is due to the disk, or to a kill from outside."""
    cache = compile_cache()
    while error:
        if isinstance(error, OSError):
            place = Path(str(error.filename))
            in_cache = place.is_relative_to(cache) or place in cache.parents[:-1]
            if in_cache or error.errno in (*DISK_FULL, errno.EROFS):
                raise DiskFailure(f"cannot write {error.filename or cache}: {error.strerror}")
        # A compiler in another process does not say that it was the disk.
        elif isinstance(error, PTXASError | subprocess.CalledProcessError):
            process = error.__context__ if isinstance(error, PTXASError) else error
            if isinstance(process, subprocess.CalledProcessError) and process.returncode < 0:
                loss = WorkerLost.by_signal(-process.returncode)
                if loss.from_outside:
                    raise CompilerKilled(loss)
            scratch = tempfile.gettempdir()
            if (usage := shutil.disk_usage(scratch)).total and usage.free < _LEAST_FREE_BYTES:
                raise DiskFailure(f"cannot compile: {scratch} is full")
        error = error.__cause__
