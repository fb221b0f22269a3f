"""Write files so that a killed process, a full disk or a second writer cannot leave one damaged."""

import contextlib
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.support import hashing

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NAME_KEPT = 40
"""How many characters of a file's name go into its temporary file's name, which must not get too long."""
_POLL_SECONDS = 0.05


class _Locked(InputError):
    """Another process holds a lock."""


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` in this block into an `InputError` that names the path."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Write a file so that a reader finds either the old one or all of the new.

    A link is followed, and a pipe or a device is written to directly.
    """
    with writing(path):
        if path.exists() and not path.is_file():
            path.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(path)), data)


def replace_atomically(path: Path, data: bytes) -> None:
    """Like `write_atomically`, but replace a symbolic link instead of following it.

    Another folder may share the link's target, which must not change.
    """
    with writing(path):
        _replace(path, data)


def _replace(path: Path, data: bytes) -> None:
    # The name is random, and not the process id, since processes in two containers may share an id.
    temporary = path.with_name(f".{path.name[:_NAME_KEPT]}.{secrets.token_hex(6)}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, temporary)
        temporary.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def remove_leftovers(folder: Path, names: str) -> None:
    """Delete the temporary files that a killed writer left for the files that match the glob `names`.

    The caller must be the folder's only writer.
    """
    for path in folder.glob(f".{names}.*.tmp"):
        with contextlib.suppress(OSError):
            path.unlink()


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, where the system allows it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create a folder and lock it against other writers. The lock is released even if this process dies."""
    with _holding(folder / ".lock", folder):
        yield


@contextlib.contextmanager
def sole_writer_of(file: Path, patience: float = 0.0) -> Iterator[None]:
    """Lock one file against other writers, waiting at most `patience` seconds for one to finish.

    The lock is held on a separate file beside it, because each atomic write replaces the file itself.
    """
    real = Path(os.path.realpath(file))
    marker = real.with_name(f".{hashing.digest(real.name)[:12]}.lock")
    end = time.monotonic() + patience
    with contextlib.ExitStack() as stack:
        while True:
            try:
                stack.enter_context(_holding(marker, file))
                break
            except _Locked:
                if time.monotonic() >= end:
                    raise
                time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                marker.unlink()


@contextlib.contextmanager
def _holding(marker: Path, guarded: Path) -> Iterator[None]:
    try:
        marker.parent.mkdir(parents=True, exist_ok=True)
        lock = marker.open("ab")
    except OSError as error:
        raise InputError(f"cannot write to {guarded}: {error.strerror}") from error
    with lock:
        try:
            _lock(lock.fileno())
            # The previous holder may have deleted the lock file since we opened it.
            is_ours = os.path.samestat(os.fstat(lock.fileno()), marker.stat())
        except (BlockingIOError, PermissionError, FileNotFoundError):
            is_ours = False
        except OSError as error:
            raise InputError(f"cannot lock {guarded}, so use another disk: {error.strerror}") from error
        if not is_ours:
            raise _Locked(f"another run is writing to {guarded}")
        yield


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        try:
            import fcntl
        except ImportError:
            raise OSError(errno.ENOSYS, "this Python has no file locks") from None
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
