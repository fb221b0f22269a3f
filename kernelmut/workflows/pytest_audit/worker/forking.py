"""A fork server. It alone signals and reaps its children, so a process id is never stale.

Whatever a worker has started ends with that worker, even if it has left the worker's session.
"""

import contextlib
import gc
import importlib
import json
import os
import shutil
import signal
import socket

from kernelmut.runtime import descendants
from kernelmut.workflows.pytest_audit.worker import Message

_LONGEST_REQUEST = 2**16


def serve_forks(control: socket.socket, scratch: str | None = None) -> tuple[socket.socket, Message]:
    """Returns only in a child, with its own socket and the request that made it.

    The server ends when `control` closes, and removes `scratch`, since the audit may have been killed.
    """
    descendants.adopt_orphans()
    # The suite may have started these as it was imported, for its tests to use.
    helpers = descendants.children()
    running: set[int] = set()
    dying: set[int] = set()
    with contextlib.suppress(ConnectionError):
        while True:
            raw, fds, _, _ = socket.recv_fds(control, _LONGEST_REQUEST, 1)
            if not raw:
                break
            request = json.loads(raw)
            if dead := {child for child in dying if os.waitpid(child, os.WNOHANG)[0]}:
                dying -= dead
                descendants.end_children(sparing=helpers | running | dying)
            if "import" in request:
                answer = 0
                for name in request["import"]:
                    with contextlib.suppress(Exception):
                        importlib.import_module(name)
                gc.freeze()
            elif "end" in request:
                running.remove(child := request["end"])
                _kill(child)
                # A process takes a while to give up its GPU, and other requests should not wait for that.
                dying |= set() if request["wait"] else {child}
                answer = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if request["wait"] else 0
            elif answer := os.fork():
                running.add(answer)
                os.close(fds[0])
            else:
                control.close()
                os.setsid()
                descendants.end_with_parent()
                # While the worker lives, its orphans are its own, so the end of another worker spares them.
                descendants.adopt_orphans()
                os.set_inheritable(fds[0], False)
                return socket.socket(fileno=fds[0]), request
            control.send(str(answer).encode())
    for child in running:
        _kill(child)
    descendants.end_children(sparing=())
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _kill(child: int) -> None:
    """With the processes that its tests started in its group."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
