"""The run's side of its worker processes: start them, talk to them, and end them."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Generator
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from kernelmut.errors import IncompleteError
from kernelmut.runtime.messages import WorkerConfig

# What a faulty program brings on itself, and the alarm with which a worker ends a call that takes too long.
_OWN_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL", "SIGABRT", "SIGTRAP", "SIGSYS", "SIGALRM")


class WorkerLost(Exception):
    """The worker died, or was silent for too long. The message is for people: decide by the attributes."""

    def __init__(
        self, detail: str, *, hung: bool = False, signal: int | None = None, exit_code: int | None = None
    ) -> None:
        super().__init__(detail)
        self.hung = hung
        """It was silent for too long, so the run ended it."""
        self.signal = signal
        """The signal that it died of."""
        self.exit_code = exit_code
        """Its exit code, if it exited by itself."""

    @classmethod
    def by_signal(cls, number: int) -> "WorkerLost":
        return cls(signal.strsignal(number) or f"signal {number}", signal=number)

    @property
    def from_outside(self) -> bool:
        """Whether a user, a scheduler or the out-of-memory killer ended it. That is no program's fault."""
        return self.signal is not None and all(self.signal != signal.Signals[name] for name in _OWN_SIGNALS)


def cause_of(failure: Exception) -> str:
    """One line of a worker's traceback. Of CUDA's messages, which have several, the first tells most."""
    text = str(failure).strip()
    return str((re.findall(r"^[\w.]+(?:Error|Exception)\b.*", text, re.MULTILINE) or [text])[-1])


def compile_cache() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRITON_CACHE_DIR") or home / "kernelmut" / "triton")


def triton_settings(*, interpret: bool) -> dict[str, str]:
    return {
        "TRITON_INTERPRET": str(int(interpret)),
        "TRITON_CACHE_DIR": str(compile_cache()),
        # Equal code has equal binaries only without line numbers.
        "TRITON_DISABLE_LINE_INFO": "1",
        "TRITON_STORE_BINARY_ONLY": "1",
    }


class ForkServer:
    """A handle on the process that forks workers. Triton fixes at import whether it interprets."""

    def __init__(self, *, interpret: bool) -> None:
        environment = os.environ | {
            **triton_settings(interpret=interpret),
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join(entry or str(Path.cwd()) for entry in sys.path),
        }
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Faulty kernels make compilers and drivers print a lot. It is read only if the zygote fails.
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kernelmut.worker.server", str(theirs.fileno())],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                # Ctrl-C must reach the run alone, or it would be recorded as the crash of a mutant.
                start_new_session=True,
            )

    def request(self, message: str, *fds: int) -> int:
        with self._lock, contextlib.suppress(OSError, ValueError):
            socket.send_fds(self._control, [message.encode()], fds)
            return int(self._control.recv(64))
        raise IncompleteError(f"cannot start a worker: {self.stderr_tail()}")

    def stderr_tail(self) -> str:
        with contextlib.suppress(OSError, ValueError):
            size = os.fstat(self._log.fileno()).st_size
            tail = os.pread(self._log.fileno(), 2000, max(0, size - 2000)).decode(errors="replace")
            return tail.strip().rpartition("\n")[2]
        return ""

    def close(self) -> None:
        """End every worker. Threads that wait on one get an `IncompleteError`."""
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.wait()
        self._control.close()
        self._log.close()


class Worker:
    def __init__(self, server: ForkServer, config: WorkerConfig) -> None:
        self._server = server
        self._connection, theirs = Pipe()
        with theirs:
            self.pid = server.request("fork", theirs.fileno())
            self._connection.send(config)
        self.alive = True
        self.patience = 0.0
        """Seconds to wait for the next answer. The reader of a stream may change it as it goes."""

    def stream(self, job: object, patience: float) -> Generator[Any]:
        """The answers to one task. A worker whose answers are not all read is ended."""
        self.patience = patience
        finished = False
        try:
            self._connection.send(job)
            while self._connection.poll(self.patience):
                answer = self._connection.recv()
                if answer is None:
                    finished = True
                    return
                if isinstance(answer, Exception):
                    raise answer
                yield answer
            raise WorkerLost(f"no answer in {self.patience:.0f} s", hung=True)
        except (EOFError, OSError):
            status = self.end()
            if status < 0:
                raise WorkerLost.by_signal(-status) from None
            raise WorkerLost(self._server.stderr_tail() or "the worker exited", exit_code=status) from None
        finally:
            # A zygote that has been closed has ended its workers already.
            with contextlib.suppress(IncompleteError):
                if not finished:
                    self.end()

    def end(self) -> int:
        if not self.alive:
            return 0
        self.alive = False
        self._connection.close()
        return self._server.request(str(self.pid))
