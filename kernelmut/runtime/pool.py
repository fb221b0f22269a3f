"""A set of workers that threads borrow, with the lost and the worn replaced."""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from kernelmut.runtime.messages import WorkerConfig
from kernelmut.runtime.workers import ForkServer, Worker


@dataclass(eq=False)
class _Post:
    worker: Worker | None = None
    job: Hashable = None
    jobs_served: int = 0


class WorkerPool:
    """Triton frees neither compiler state nor loaded binaries, so a worker retires after `most_jobs`."""

    def __init__(
        self, server: ForkServer, config: WorkerConfig, size: int, *, most_jobs: int, standby: bool = False
    ) -> None:
        self.size = size
        self.lost = 0
        self._server, self._config, self._most_jobs, self._keeps_standby = server, config, most_jobs, standby
        self._standby: Worker | None = None
        self._posts = [_Post() for _ in range(size)]
        self._idle = list(self._posts)
        self._changed = threading.Condition()

    @property
    def pids(self) -> list[int]:
        return [worker.pid for post in self._posts if (worker := post.worker) and worker.alive]

    @contextlib.contextmanager
    def lease(self, job: Hashable, *, fresh: bool = False) -> Iterator[Worker]:
        """The worker that last had this job and still holds its caches, or else the one idle longest.

        A `fresh` one has run nothing yet.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._idle)
            suitable = (post for post in self._idle if (post.worker is None if fresh else post.job == job))
            post = next(suitable, self._idle[0])
            self._idle.remove(post)
        try:
            if post.worker and (fresh or (post.job != job and post.jobs_served >= self._most_jobs)):
                post.worker.end()
                post.worker = None
            if post.worker is None:
                post.worker, post.job, post.jobs_served = self._hire(), None, 0
            post.jobs_served += post.job != job
            post.job = job
            yield post.worker
        finally:
            with self._changed:
                if post.worker and not post.worker.alive:
                    post.worker = None
                    self.lost += 1
                self._idle.append(post)
                self._changed.notify()

    def _hire(self) -> Worker:
        if not self._keeps_standby:
            return Worker(self._server, self._config)
        # A CUDA context takes most of a second to make, so the next worker makes its own in advance.
        successor = Worker(self._server, self._config)
        with self._changed:
            worker, self._standby = self._standby, successor
        return worker or Worker(self._server, self._config)
