"""Log the files that the suite's Python processes use, so that a later audit can tell if any has changed.

Each line of the log is a kind of use and a name:

    file        it was read or imported, or that was tried
    present     it was looked for and found, perhaps for native code to read
    absent      it was looked for and not found
    listing     a folder was listed
    modules     a folder was listed for imports or for collection
    written     it was created or replaced, or is a database, whose writes cannot be logged
    temporary   `tempfile` made it, so the suite itself decides what it holds
    unseen      a program or a connection whose own inputs cannot be logged
"""

# This runs on every `open` and `stat`, and pathlib is slow.
# ruff: noqa: PTH109, PTH110, PTH118, PTH119

import contextlib
import functools
import importlib.util
import json
import os
import pathlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

_STARTS = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")
_READS = ("open", "import", "ctypes.dlopen", "sqlite3.connect", "os.listdir", "os.scandir")
_EVENTS = frozenset(
    (*_READS, "tempfile.mkstemp", "tempfile.mkdtemp", "os.rename", "socket.connect", *_STARTS)
)
_LISTERS_OF_MODULES = ("importlib", "_frozen_importlib_external", "_pytest")
_TOOLS = ("torch", "triton", "numpy", "_pytest", "kernelmut", "ctypes", "platform")
"""The packages whose subprocesses are not logged, since those are compilers and queries of the machine."""


def log_reads(log: str) -> None:
    """Log what this process and its forks read, from now on."""
    logger = _Logger(log)
    sys.addaudithook(logger.on_event)
    # These raise no audit event.
    for name in ("stat", "lstat", "access"):
        real = getattr(os, name)
        # A partial, since Python 3.10's pathlib stores this on a class, where a function would become a
        # method.
        wrapper = functools.update_wrapper(functools.partial(logger.asking, real), real)
        setattr(os, name, wrapper)
        for abilities in (
            os.supports_dir_fd,
            os.supports_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if real in abilities:
                abilities.add(wrapper)
    if accessor := getattr(pathlib, "_NormalAccessor", None):
        accessor.stat = os.stat


class _Logger:
    def __init__(self, log: str) -> None:
        self._log = log
        self._seen: set[tuple[str, str]] = set()
        self._thread = threading.local()

    def asking(self, ask: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path: Any = args[0] if args else kwargs.get("path")
        if kwargs.get("dir_fd") is None:
            with self._quietly() as is_outermost:
                if is_outermost and not os.path.exists(path):
                    self._note("absent", path)
                # pytest's own lookups are skipped. It stats every file beside the tests, and opens those that
                # matter.
                elif is_outermost and self._responsible(sys._getframe(1)) != "_pytest":
                    self._note("present", path)
        return ask(*args, **kwargs)

    def on_event(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            with self._quietly() as is_outermost:
                if is_outermost:
                    self._note_event(event, args, sys._getframe(1))

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[bool]:
        """Guard a block of logging, so that it neither logs itself nor raises on a bad path."""
        was_logging, self._thread.is_logging = getattr(self._thread, "is_logging", False), True
        with contextlib.suppress(OSError, ValueError, TypeError):
            try:
                yield not was_logging
            finally:
                self._thread.is_logging = was_logging

    def _note_event(self, event: str, args: tuple[Any, ...], caller: types.FrameType) -> None:
        if event == "open":
            if not args[2] & os.O_DIRECTORY:
                is_new = args[2] & (os.O_TRUNC | os.O_EXCL | os.O_WRONLY)
                self._note("written" if is_new else "file", args[0])
        elif event in ("os.listdir", "os.scandir"):
            self._note("modules" if _package(caller) in _LISTERS_OF_MODULES else "listing", args[0] or ".")
        elif event == "os.rename":
            self._note("written", args[1])
        elif event.startswith("tempfile."):
            self._note("temporary", args[0])
        elif event in _READS:
            self._note("file", args[event == "import"])
            if event == "sqlite3.connect":
                self._note("written", args[0])
        elif self._responsible(caller) not in _TOOLS:
            self._note_outsider(event, args)

    def _note_outsider(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            # A Unix socket is how `multiprocessing` reaches its own processes.
            if isinstance(args[1], tuple):
                self._write("unseen", "opens a connection")
            return
        program = os.fsdecode(args[0]) if event != "os.system" else "a shell"
        # A child Python process writes to this log too, so its reads are not unseen.
        if program != sys.executable and os.path.basename(program) != "nvidia-smi":
            self._write("unseen", f"runs {program}")

    def _responsible(self, frame: types.FrameType | None) -> str:
        """The package of the nearest caller that is a tool, or is outside the standard library."""
        while frame and _package(frame) in sys.stdlib_module_names and _package(frame) not in _TOOLS:
            frame = frame.f_back
        return _package(frame) if frame else ""

    def _note(self, kind: str, path: Any) -> None:
        """Log one use of a path.

        Raises TypeError for a file descriptor, whose file was logged when opened.
        """
        name = os.fsdecode(path)
        name = name if name.startswith("/") else os.path.join(os.getcwd(), name)
        if name.endswith(".pyc") and kind == "file":
            # Log the source instead. An import always tries the `.pyc`, and reads the source only if that is
            # stale.
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name)
        # Looking for a module is not logged. If the module matters, its import is.
        if not (kind == "present" and name.endswith(".py")):
            self._write(kind, name)

    def _write(self, kind: str, name: str) -> None:
        if (kind, name) not in self._seen:
            self._seen.add((kind, name))
            # Reopen the log with `os.open` each time, since a test may close every descriptor or replace
            # `open`.
            log = os.open(self._log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(log, f"{json.dumps([kind, name])}\n".encode())
            finally:
                os.close(log)


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
