"""A pool of threads whose urgent jobs overtake the others."""

import collections
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
_Job = tuple[Callable[[], Any], Future[Any]]


class PriorityThreadPool:
    """A thread pool that runs waiting jobs in order of priority."""

    def __init__(self, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads)
        self._urgent: collections.deque[_Job] = collections.deque()
        self._others: collections.deque[_Job] = collections.deque()

    def submit(self, work: Callable[[], _T], *, urgent: bool) -> Future[_T]:
        future: Future[_T] = Future()
        (self._urgent if urgent else self._others).append((work, future))
        # The thread picks its job only when it starts, so a later urgent job can overtake this one.
        self._threads.submit(self._do_next)
        return future

    def cancel(self) -> None:
        """Drop the jobs that have not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        while job := self._take():
            job[1].cancel()

    def join(self) -> None:
        self._threads.shutdown()

    def _take(self) -> _Job | None:
        for jobs in (self._urgent, self._others):
            try:
                return jobs.popleft()
            except IndexError:
                continue
        return None

    def _do_next(self) -> None:
        if job := self._take():
            work, future = job
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
