"""A fork server. It alone signals and reaps its children, so a process id is never stale."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import signal
import socket

from kernelmut.suite_audit.inside import Message

_PR_SET_PDEATHSIG = 1
_LONGEST_REQUEST = 2**16


def serve_forks(control: socket.socket) -> tuple[socket.socket, Message]:
    """Returns only in a child, with its own socket and the request that made it."""
    running: set[int] = set()
    dying: set[int] = set()
    with contextlib.suppress(ConnectionError):
        while True:
            raw, fds, _, _ = socket.recv_fds(control, _LONGEST_REQUEST, 1)
            if not raw:
                break
            request = json.loads(raw)
            dying = {child for child in dying if not os.waitpid(child, os.WNOHANG)[0]}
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
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
                os.set_inheritable(fds[0], False)
                return socket.socket(fileno=fds[0]), request
            control.send(str(answer).encode())
    for child in running:
        _kill(child)
    for child in running | dying:
        os.waitpid(child, 0)
    os._exit(0)


def _kill(child: int) -> None:
    """With the processes that its tests started."""
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
