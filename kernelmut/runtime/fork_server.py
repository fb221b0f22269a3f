"""The loop of a fork server: a process that has imported slow libraries once, and forks workers on request.

A server never initialises CUDA, because a forked child could not then use it. Only the server signals and
reaps its children, so a process id is never stale. This module uses only the standard library, because `audit
--pytest` runs it in the user's Python.
"""

import contextlib
import gc
import importlib
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any, NamedTuple

from kernelmut.runtime import descendants

_LONGEST_REQUEST = 2**16


class Fork(NamedTuple):
    """The socket and the settings that a newly forked child receives."""

    fd: int
    """The file descriptor of the child's end of its socket to the parent."""
    settings: Any
    """The JSON value that the parent gave with its request."""

    def connection(self) -> Connection:
        """Make this process a worker, and return its connection to the parent."""
        connection = Connection(self.fd)
        # Close it in any process that the worker forks. If it stayed open there, a crash would look like a
        # hang.
        os.register_at_fork(after_in_child=connection.close)
        return connection


def serve_forks(fd: int, *, at_exit: Callable[[], object] = lambda: None) -> Fork:
    """Answer the requests of `workers.ForkServer` on this socket. Only a forked child returns.

    The server exits when the socket closes or on SIGTERM, and ends all its descendants first.
    """
    descendants.adopt_orphans()
    own_handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    control, children = socket.socket(fileno=fd), _Children()
    with contextlib.suppress(ConnectionError, SystemExit):
        while True:
            raw, fds, _, _ = socket.recv_fds(control, _LONGEST_REQUEST, 2)
            if not raw:
                break
            request, answer = json.loads(raw), 0
            children.reap()
            if "call" in request:
                resolve_name(request["call"])(*request["arguments"])
            elif "end" in request:
                answer = children.end(request["end"], wait=request["wait"])
            elif answer := os.fork():
                children.running.add(answer)
                for each in fds:
                    os.close(each)
            else:
                control.close()
                signal.signal(signal.SIGTERM, own_handler)
                _isolate(*fds)
                return Fork(fds[0], request["fork"])
            control.send(str(answer).encode())
    for child in children.running:
        _kill(child)
    descendants.end_children(sparing=())
    at_exit()
    os._exit(0)


def preload(modules: Iterable[str]) -> None:
    """Import these modules in a server, so that its later workers need not. Failures are ignored."""
    for name in modules:
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()


class _Children:
    """A server's workers.

    Ending a worker also ends every process that it started, even in another session.
    """

    def __init__(self) -> None:
        # Children that exist already are never killed as orphans. A test suite may have started them on
        # import.
        self._inherited = descendants.children()
        self.running: set[int] = set()
        self._dying: set[int] = set()

    def end(self, child: int, *, wait: bool) -> int:
        """Kill a worker. With `wait`, return its exit status once it has exited and freed its GPU memory."""
        self.running.remove(child)
        _kill(child)
        if not wait:
            self._dying.add(child)
            return 0
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        self._end_orphans()
        return status

    def reap(self) -> None:
        if dead := {child for child in self._dying if os.waitpid(child, os.WNOHANG)[0]}:
            self._dying -= dead
            self._end_orphans()

    def _end_orphans(self) -> None:
        descendants.end_children(sparing=self._inherited | self.running | self._dying)


def _isolate(connection: int, log: int | None = None) -> None:
    """Isolate a new child from the server and from the other workers."""
    # A program that signals its own process group must not reach the other workers.
    os.setsid()
    descendants.end_with_parent()
    # The worker adopts its own orphans, so that the clean-up after another worker does not kill them.
    descendants.adopt_orphans()
    os.set_inheritable(connection, False)
    # Mutants crash all the time, and no core file should land among the user's files.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if log is not None:
        for stream in (1, 2):
            os.dup2(log, stream)
        os.close(log)


def _kill(child: int) -> None:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
