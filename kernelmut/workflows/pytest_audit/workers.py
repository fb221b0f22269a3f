"""Threads that each keep a worker busy, and share the GPU's memory."""

import contextlib
import copy
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from typing import TypeVar, cast

from kernelmut.errors import IncompleteError
from kernelmut.runtime.exits import WorkerFailed
from kernelmut.runtime.pool import WorkerPool
from kernelmut.runtime.workers import ServerLost, Stopped
from kernelmut.workflows.pytest_audit.interpreter import (
    CannotStart,
    Interpreter,
    MachineFailed,
    PytestWorker,
)
from kernelmut.workflows.pytest_audit.messages import (
    BuildBinary,
    MeasureGates,
    Reply,
    Request,
    WorkerAnswer,
)
from kernelmut.workflows.pytest_audit.sites import MutantSite

LOST = ("crashed", "hung")
_MEMORY_RETRIES = 4
_MUTANTS_PER_GPU_WORKER = 200
"""How many mutants a worker runs before it retires, since Triton frees no binary."""
_BUILD_SECONDS = 120.0
_SLOTS_PER_STANDBY = 4
_MOST_THREADS = 1024
_POLL_SECONDS, _STRAGGLER_SECONDS = 0.1, 5.0
_Job = TypeVar("_Job")
_Done = TypeVar("_Done")


class _Memory:
    """The budget of GPU memory that workers share.

    A request starts as soon as its memory fits. A request that exceeds the whole budget runs alone.
    """

    def __init__(self) -> None:
        self.budget = 0
        self._taken = self._large_waiting = 0
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def holding(self, amount: int) -> Iterator[None]:
        amount = min(amount, self.budget)
        # A large request goes first, since a stream of smaller ones would never leave room for it.
        is_large = amount > self.budget // 2
        with self._changed:
            self._large_waiting += is_large
            self._changed.wait_for(
                lambda: (
                    not amount
                    or (self._taken + amount <= self.budget and (is_large or not self._large_waiting))
                )
            )
            self._large_waiting -= is_large
            self._taken += amount
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._taken -= amount
                self._changed.notify_all()


class PytestWorkers:
    """Runs work on a suite's workers in parallel, within a budget of GPU memory."""

    def __init__(self, interpreter: Interpreter, stop: threading.Event, note: Callable[[str], None]) -> None:
        self.interpreter, self.note = interpreter, note
        self.memory = _Memory()
        self.can_swap = True
        self._stop = stop
        self.has_started = False
        """Whether a worker has collected the suite.

        If so, later failures to collect are not the suite's fault.
        """
        self.slots = [WorkerSlot(self)]
        self._threads = ThreadPoolExecutor(_MOST_THREADS)
        self._standbys: deque[Future[PytestWorker]] = deque()
        self._stragglers: set[Future[None]] = set()
        self._lock = threading.Lock()

    def grow(self, workers: int, memory: int, *, reuse: bool) -> None:
        """Add slots up to `workers`, and set their memory budget.

        Without `reuse`, each mutant gets a new worker, which is cheap when there is no CUDA to start.
        """
        self.memory.budget = memory
        self.slots += [WorkerSlot(self) for _ in range(workers - 1)]
        for slot in self.slots:
            slot.pool.retire_after = _MUTANTS_PER_GPU_WORKER if reuse else 1

    def among(self, slots: Sequence["WorkerSlot"]) -> "PytestWorkers":
        """A view whose `map` uses only these slots."""
        view = copy.copy(self)
        view.slots = list(slots)
        return view

    def beside(self, count: int) -> "PytestWorkers":
        """A view whose `map` uses further slots, and does not stop the audit if it fails."""
        view = self.among([WorkerSlot(self) for _ in range(count)])
        view._stop = threading.Event()
        return view

    def in_background(self, work: Callable[[], object]) -> None:
        """Do work that only saves time. The audit repeats it if it fails, and so meets the same error."""

        def attempt() -> None:
            try:
                work()
            except Exception as error:
                if not isinstance(error, Stopped):
                    self.note(f"work in the background failed: {error!r}")

        self._threads.submit(attempt)

    def keep_standbys(self) -> None:
        """From now on, have started workers ready to replace those that crash."""
        with self._lock:
            for _ in range(math.ceil(len(self.slots) / _SLOTS_PER_STANDBY)):
                self._standbys.append(self._threads.submit(self.interpreter.worker))

    def standby(self) -> PytestWorker | None:
        """The standby that was started earliest, if there is one. Another is started in its place."""
        with self._lock:
            if not self._standbys:
                return None
            self._standbys.append(self._threads.submit(self.interpreter.worker))
            starting = self._standbys.popleft()
        with contextlib.suppress(CannotStart):
            return starting.result()
        return None

    def preload(self, modules: Sequence[str]) -> None:
        """Make later workers start with these modules imported, unless that keeps them from starting."""
        try:
            self.interpreter.preload_if_safe(modules).end()
        except (CannotStart, ServerLost) as error:
            self.note(f"no module is preloaded: {error}")
        else:
            self.note(f"preloaded {len(modules)} modules")

    def close(self) -> None:
        """Stop all work, and end the workers."""
        self._stop.set()
        with self._lock:
            standbys = list(self._standbys)
            self._standbys.clear()
        self._threads.shutdown()
        for each in standbys:
            if not each.exception():
                each.result().end()
        for slot in self.slots:
            slot.replace()

    def map(self, work: Callable[["WorkerSlot", _Job], _Done], jobs: Sequence[_Job]) -> list[_Done]:
        waiting, done = deque(enumerate(jobs)), dict[int, _Done]()
        with ThreadPoolExecutor(len(self.slots)) as threads:
            self._wait([threads.submit(_serve, slot, work, waiting, done) for slot in self.slots])
        return [done[at] for at in range(len(jobs))]

    def map_most(self, work: Callable[["WorkerSlot", _Job], _Done], jobs: Sequence[_Job]) -> list[_Done]:
        """Like `map`, but the last jobs are left running if they are slow, and their results are left out.

        One mutant may take minutes to compile, and the other workers should not wait for it.
        """
        waiting, done = deque(enumerate(jobs)), dict[int, _Done]()
        running = {self._threads.submit(_serve, slot, work, waiting, done) for slot in self.slots}
        while waiting:
            running = self._wait(running, _POLL_SECONDS)
        self._stragglers |= self._wait(running, _STRAGGLER_SECONDS)
        return [result for _, result in sorted(done.copy().items())]

    def wait_for_stragglers(self) -> bool:
        """Wait for the jobs that `map_most` left running, and return whether there were any."""
        stragglers, self._stragglers = self._stragglers, set()
        self._wait(stragglers)
        return bool(stragglers)

    def _wait(self, futures: Collection[Future[None]], seconds: float | None = None) -> set[Future[None]]:
        """Those of these futures that still run after so long. If one fails, all work is stopped."""
        try:
            done, running = wait(futures, seconds, FIRST_EXCEPTION)
            for future in done:
                future.result()
        except BaseException:
            self._stop.set()
            raise
        return running

    def pause(self, seconds: float) -> None:
        if self._stop.wait(seconds):
            raise Stopped


def _serve(
    slot: "WorkerSlot",
    work: Callable[["WorkerSlot", _Job], _Done],
    waiting: deque[tuple[int, _Job]],
    done: dict[int, _Done],
) -> None:
    """Run waiting jobs on a slot until none is left. A slot that other work holds is used once it is free."""
    while waiting:
        if not slot.lock.acquire(timeout=_POLL_SECONDS):
            continue
        try:
            at, job = waiting.popleft()
        except IndexError:
            return  # Another thread took the last job.
        else:
            done[at] = work(slot, job)
        finally:
            slot.lock.release()


class WorkerSlot:
    """One thread's workers: one that swaps mutants in and out, and one for a mutant that must be imported."""

    def __init__(self, shared: PytestWorkers) -> None:
        self._shared = shared
        self.lock = threading.Lock()
        """Held by the thread that uses this slot."""
        self._is_clean = True
        self.pool = WorkerPool(lambda: self._start(None), 1, retire_after=1)
        self._importing = WorkerPool(lambda: self._start(self._imported), 1, retire_after=1)
        self._imported: MutantSite | None = None
        self._unswappable: str | None = None
        self._mutants_finished = 0
        self._builds: dict[str, WorkerAnswer] = {}

    def ask(self, request: Request[Reply], site: MutantSite | None, seconds: float, memory: int = 0) -> Reply:
        """Send a request about a mutant, or the original if `site` is None. Retries if memory runs out."""
        budget = self._shared.memory.budget
        for attempt in range(_MEMORY_RETRIES + 1):
            # The first retry reserves more memory. Later ones run alone, which stalls every other worker.
            amount = (memory, max(2 * memory, budget // 4))[attempt] if attempt < 2 else budget
            answer = self._exchange(request, site, seconds, amount)
            if answer["outcome"] != "no-memory":
                break
            self._shared.note(f"no memory for {str(request)[:200]}: {answer['detail']}")
            if attempt or answer.get("leaks"):
                self.replace()
                self._shared.pause(attempt)
        if answer["outcome"] == "no-disk":
            raise IncompleteError(f"the suite cannot write to its disk ({answer['detail']})")
        if answer["outcome"] == "error":
            raise WorkerFailed(f"a worker failed:\n{answer['detail']}")
        return answer

    def build(self, site: MutantSite, keys: Sequence[str]) -> WorkerAnswer:
        """Compile these binaries for a mutant, and compare them with the original's.

        The outcome is `unviable` if any fails to compile, else `differs` if any differs or `keys` is empty,
        else `same`.
        """
        for key in keys:
            if key not in self._builds:
                answer = self.ask(BuildBinary(key), site, _BUILD_SECONDS)
                self._builds[key] = answer | {"outcome": "unviable"} if answer["outcome"] in LOST else answer
        answers = [self._builds[key] for key in keys]
        answers.sort(key=lambda each: (each["outcome"] != "unviable", each["outcome"] == "same"))
        return answers[0] if answers else {"outcome": "differs"}

    def swaps(self, site: MutantSite) -> bool:
        """Whether this mutant shares a worker with the original."""
        return bool(site.definition) and self._shared.can_swap and site.edit.id != self._unswappable

    def unbuilt(self, keys: Sequence[str]) -> int:
        return sum(key not in self._builds for key in keys)

    def replace(self) -> None:
        """End both workers, so that the next request gets a fresh one."""
        self.pool.retire()
        self._importing.retire()

    def finish_mutant(self) -> None:
        self._builds, self._mutants_finished = {}, self._mutants_finished + 1
        self._importing.retire()

    def _exchange(
        self, request: Request[Reply], site: MutantSite | None, seconds: float, memory: int
    ) -> Reply:
        imported = self._imported = None if site and self.swaps(site) else site
        pool = self._importing if imported else self.pool
        # Expected values must come from a worker that no test and no mutant has changed.
        leased = pool.lease(
            self._mutants_finished, fresh=isinstance(request, MeasureGates) and not self._is_clean
        )
        try:
            with leased as worker, self._shared.memory.holding(memory):
                answer = worker.ask(request, site.message if site else None, seconds)
                self._is_clean = self._is_clean if imported else worker.is_clean
                outcome = answer["outcome"]
                if outcome in (*LOST, "stale") or (outcome == "failed" and answer.get("leaks")):
                    worker.end()
        except CannotStart as error:
            if not self._shared.has_started:
                raise
            if imported and not isinstance(error, MachineFailed):
                return cast(Reply, WorkerAnswer(outcome="unviable", detail=str(error)))
            raise IncompleteError(f"cannot start a worker: {error}") from error
        if outcome == "stale" and not imported:
            self._shared.can_swap = False
        elif outcome == "cannot-swap" and site:
            self._unswappable = site.edit.id
        else:
            return answer
        return self._exchange(request, site, seconds, memory)

    def _start(self, imported: MutantSite | None) -> PytestWorker:
        shared, start = self._shared, time.monotonic()
        for attempt in range(_MEMORY_RETRIES):
            try:
                worker = None if imported or attempt else shared.standby()
                worker = worker or shared.interpreter.worker(imported.message if imported else None)
                break
            except CannotStart as error:
                shared.note(f"a worker did not start: {error}")
                is_final = not shared.has_started or (imported and not isinstance(error, MachineFailed))
                if is_final or attempt == _MEMORY_RETRIES - 1:
                    raise
                shared.pause(1 + attempt)
        assert worker
        shared.has_started = True
        shared.note(f"started a worker in {time.monotonic() - start:.1f} s")
        return worker
