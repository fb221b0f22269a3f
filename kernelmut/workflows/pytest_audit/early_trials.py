"""Run mutants on the workers that a baseline of few tests leaves idle."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence

from kernelmut.workflows.pytest_audit import baseline
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import Describe
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.trials import TestRuns
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

_POLL_SECONDS, _DESCRIBING_SECONDS = 0.2, 120.0


class EarlyTrials:
    """Runs mutants on the tests that have been measured so far.

    A kill is final whatever the other tests do. A survivor is recorded as outdated, and so meets those later.
    """

    def __init__(self, journal: Journal, names: Sequence[str], sites: Sequence[MutantSite]) -> None:
        self._journal, self._names = journal, names
        self._untried = {site: None for site in sites if not journal.get("trial", site.edit.id)}
        self._trials, self._reached = TestRuns([], journal, is_partial=True), list[MutantSite]()
        self._measured = 0
        self._lock, self._ending = threading.Lock(), threading.Event()

    @contextlib.contextmanager
    def beside(self, workers: PytestWorkers, tests: int) -> Iterator[PytestWorkers]:
        """Use the slots that so many tests do not need during this block, and yield the others."""
        needed = max(1, tests)
        for slot in workers.slots[needed:][: len(self._untried) * bool(tests)]:
            workers.in_background(functools.partial(self._serve, workers, slot))
        try:
            yield workers.among(workers.slots[:needed])
        finally:
            self._ending.set()

    def _serve(self, workers: PytestWorkers, slot: WorkerSlot) -> None:
        with slot.lock:
            slot.ask(Describe(), None, _DESCRIBING_SECONDS)  # This starts its worker.
            while not self._ending.is_set():
                if not (job := self._next()):
                    self._ending.wait(_POLL_SECONDS)
                    continue
                trials, site = job
                trial = trials.judge(slot, site)
                slot.finish_mutant()
                workers.note(f"{site.edit.id} {site.edit.rule} during the baseline: {trial['outcome']}")
                if not self._journal.get("trial", site.edit.id):
                    self._journal.put("trial", site.edit.id, trial | {"outdated": not trial["tests"]})

    def _next(self) -> tuple[TestRuns, MutantSite] | None:
        with self._lock:
            if (measured := len(self._journal.all("test"))) > self._measured:
                self._measured, tests = measured, baseline.usable_tests(self._journal, self._names)
                self._trials = TestRuns(tests, self._journal, is_partial=True)
                self._reached = baseline.reached_by(tests, list(self._untried))
            if not self._reached:
                return None
            del self._untried[site := self._reached.pop(0)]
            return self._trials, site
