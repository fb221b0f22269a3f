"""The audit's side of the suite's processes: start them, talk to them, and end them."""

import contextlib
import itertools
import json
import os
import select
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import kernelmut
from kernelmut.errors import IncompleteError, InputError
from kernelmut.runtime.workers import triton_settings
from kernelmut.support.files import write_atomically
from kernelmut.workflows.pytest_audit.worker import Message, was_killed_from_outside

_STARTING_SECONDS = 900.0
_COMPILING_SECONDS = 600.0
_CLOSING_SECONDS = 60.0
_POLL_SECONDS = 0.2
_MODULES_AT_ONCE = 500
_SITE = """import os
from kernelmut.workflows.pytest_audit.worker.mutant_import import customise_site
customise_site(os.path.dirname(__file__))
"""


class Stopped(Exception):
    """The audit is over, and what was under way counts for nothing."""


class CannotStart(Exception):
    """A worker did not get as far as running tests."""


class MachineFailed(CannotStart):
    """The cause lay outside the suite: CUDA did not start, memory ran out, or the worker was killed."""


class ServerLost(CannotStart):
    """A fork server has ended, and its workers with it."""


class _Channel:
    """Every wait ends as soon as the audit is stopped."""

    def __init__(self, connection: socket.socket, is_stopped: Callable[[], bool]) -> None:
        self.connection, self._is_stopped = connection, is_stopped

    def read(self, seconds: float) -> bytes | None:
        """Nothing if the other side is gone, and None if it is silent for so long."""
        deadline, poller = time.monotonic() + seconds, select.poll()
        poller.register(self.connection, select.POLLIN)
        while not self._is_stopped():
            if poller.poll(1000 * _POLL_SECONDS):
                with contextlib.suppress(OSError):
                    return self.connection.recv(2**16)
                return b""
            if time.monotonic() > deadline:
                return None
        raise Stopped


class _ForkServer(_Channel):
    def __init__(self, connection: socket.socket, is_stopped: Callable[[], bool], log: Path) -> None:
        super().__init__(connection, is_stopped)
        self.has_answered = False
        self._log, self._lock = log, threading.Lock()

    def request(self, message: Message, *fds: int) -> int:
        with self._lock:
            with contextlib.suppress(OSError):
                socket.send_fds(self.connection, [json.dumps(message).encode()], fds)
            if answer := self.read(_STARTING_SECONDS):
                self.has_answered = True
                return int(answer)
        raise ServerLost(_stderr_tail(self._log))


class PytestWorker(_Channel):
    """One pytest session that has collected the suite."""

    def __init__(self, server: _ForkServer, request: Message, is_stopped: Callable[[], bool]) -> None:
        ours, theirs = socket.socketpair()
        super().__init__(ours, is_stopped)
        self.is_alive = True
        self._server, self._log, self._unread = server, Path(request["log"]), b""
        with theirs:
            self._process = server.request(request, theirs.fileno())
        greeting = self._answer(_STARTING_SECONDS)
        if greeting["outcome"] != "ready":
            self.end()
            if greeting["outcome"] == "no-memory":
                raise MachineFailed(greeting["detail"])
            told = greeting["outcome"] == "uncollected" and greeting["detail"]
            raise CannotStart(told or _stderr_tail(self._log))

    def ask(self, request: Message, seconds: float) -> Message:
        with contextlib.suppress(OSError):
            self.connection.sendall(json.dumps(request).encode() + b"\n")
        return self._answer(seconds)

    def end(self) -> None:
        if self.is_alive:
            with contextlib.suppress(ServerLost, Stopped):
                self._end(wait=False)

    def _end(self, *, wait: bool) -> int:
        self.is_alive = False
        self.connection.close()
        return self._server.request({"end": self._process, "wait": wait})

    def _answer(self, seconds: float) -> Message:
        limit = seconds
        while True:
            while b"\n" not in self._unread:
                if (data := self.read(limit)) is None:
                    self.end()
                    return {"outcome": "hung", "detail": f"no answer in {limit:.0f} s"}
                if not data:
                    return self._death()
                self._unread += data
            line, _, self._unread = self._unread.partition(b"\n")
            answer: Message = json.loads(line)
            if "compiling" not in answer:
                return answer
            limit = _COMPILING_SECONDS if answer["compiling"] else seconds

    def _death(self) -> Message:
        try:
            code = self._end(wait=True)
        except ServerLost as error:
            raise IncompleteError(
                "the process that starts the suite's workers was killed. The same command resumes"
            ) from error
        # The usual cause is the out-of-memory killer, and the remedy is the same for any other.
        if was_killed_from_outside(code):
            return {"outcome": "no-memory", "detail": f"it was ended by {signal.Signals(-code).name}"}
        return {"outcome": "crashed", "detail": signal.strsignal(-code) if code < 0 else f"exit code {code}"}


class Interpreter:
    """The suite's Python, as a source of workers."""

    def __init__(
        self, python: str, device: str, settings: Message, scratch: Path, is_stopped: Callable[[], bool]
    ) -> None:
        self._scratch, self._is_stopped = scratch, is_stopped
        self._numbers = itertools.count()
        self._collector: _ForkServer | None = None
        self.log = scratch / "collection.log"
        write_atomically(scratch / "settings.json", json.dumps(settings | {"scratch": str(scratch)}).encode())
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._root = _ForkServer(ours, is_stopped, self.log)
        command = [python, "-m", "kernelmut.workflows.pytest_audit.worker", str(theirs.fileno())]
        with theirs, self.log.open("ab") as log:
            try:
                self._process = subprocess.Popen(
                    [*command, str(scratch / "settings.json")],
                    env=_environment(scratch, device),
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    # Ctrl-C must reach the audit alone, or it would be recorded as the crash of a mutant.
                    start_new_session=True,
                )
            except OSError as error:
                ours.close()
                raise InputError(f"cannot run {python}: {error.strerror}") from error

    def first_worker(self) -> PytestWorker:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._collector = _ForkServer(ours, self._is_stopped, self.log)
        with theirs:
            self._root.request({"collector": True}, theirs.fileno())
        with contextlib.suppress(MachineFailed):
            return self.worker()
        # Some import may have started CUDA behind PyTorch's back, so every worker must do its own importing.
        self._collector.connection.close()
        self._collector = None
        return self.worker()

    def worker(self, mutant: Message | None = None) -> PytestWorker:
        """With a mutant, that is in place from the first import."""
        server = self._root if mutant or not self._collector else self._collector
        log = self._scratch / f"worker-{next(self._numbers)}.log"
        return PytestWorker(server, {"log": str(log), "mutant": mutant}, self._is_stopped)

    def preload(self, modules: Sequence[str]) -> None:
        """Spares later workers the imports that tests have made. With CUDA about, one might start it."""
        for start in range(0, len(modules), _MODULES_AT_ONCE) if self._collector else ():
            assert self._collector
            self._collector.request({"import": modules[start : start + _MODULES_AT_ONCE]})

    def close(self) -> None:
        """A server ends its descendants when its socket closes. One that never answered has none."""
        for server in filter(None, (self._collector, self._root)):
            server.connection.close()
        try:
            self._process.wait(timeout=_CLOSING_SECONDS if self._root.has_answered else 2)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def _environment(scratch: Path, device: str) -> dict[str, str]:
    # The suite's Python sees our package through a link, and so nothing else of our environment.
    shim = scratch / "path"
    write_atomically(shim / "sitecustomize.py", _SITE.encode())
    (shim / "kernelmut").symlink_to(Path(kernelmut.__file__).parent)
    defaults = triton_settings(interpret=False) | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    forced = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(shim), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        # This way of asking for a GPU leaves CUDA usable in forks.
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    if device != "auto":
        forced["TRITON_INTERPRET"] = str(int(device == "cpu"))
    return defaults | {"PYTHONHASHSEED": "0"} | dict(os.environ) | forced


def _stderr_tail(log: Path) -> str:
    with contextlib.suppress(OSError):
        lines = [line.strip() for line in log.read_text(encoding="utf-8", errors="replace").splitlines()]
        telling = [line for line in lines if "error" in line.lower() and not line.startswith("=")]
        if said := telling or list(filter(None, lines)):
            return said[-1].removeprefix("E ").strip()[:300]
    return "it ended without a word"
