"""A process that imports torch and Triton once, and forks workers on request.

It never initialises CUDA, which a forked child could not use. It alone signals and reaps its children, so
a process id is never stale, and it ends them all when the run that started it goes away. Whatever a worker
has started ends with that worker.
"""

import contextlib
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from kernelmut.runtime import descendants


def main(control_fd: int) -> None:
    """Each request is `fork`, with the new worker's socket, `models`, or the id of a worker to end."""
    from kernelmut.worker import service

    service.warm_up()
    descendants.adopt_orphans()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    control = socket.socket(fileno=control_fd)
    children: set[int] = set()
    forks = 0
    try:
        while True:
            request, fds, _, _ = socket.recv_fds(control, 64, 1)
            if not request:
                return
            if request == b"models":
                service.import_for_models()
                answer = 0
            elif request != b"fork":
                children.remove(int(request))
                answer = _end(int(request))
                descendants.end_children(sparing=children)
            else:
                # The first worker only describes the device, and a run with nothing to do needs no other.
                forks += 1
                if forks == 2:
                    service.hash_compiler()
                answer = os.fork()
                if answer == 0:
                    control.close()
                    _work(service.serve, Connection(fds[0]))
                children.add(answer)
                os.close(fds[0])
            control.send(str(answer).encode())
    finally:
        descendants.end_children(sparing=())


def _work(serve: Callable[[Connection], None], connection: Connection) -> NoReturn:
    """A worker's whole life. The connection stays open to the end, so the run reads the true exit status."""
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A program that signals its own process group must not reach the other workers.
        os.setpgid(0, 0)
        descendants.end_with_parent()
        # While the worker lives, its orphans are its own, so the end of another worker spares them.
        descendants.adopt_orphans()
        # A child that held the connection open would make the worker's crash look like a hang.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        serve(connection)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _end(child: int) -> int:
    """Kill a child and wait until it is gone, and its GPU memory with it. Returns how it ended."""
    os.kill(child, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError, SystemExit):
        main(int(sys.argv[1]))
    os._exit(0)
