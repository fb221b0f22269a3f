"""The pools of varied calls for the pieces of an audit, and the comparison with the user's reference."""

import contextlib
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernelmut.errors import InputError
from kernelmut.support import hashing
from kernelmut.workflows.pytest_audit import related, scoring, variation
from kernelmut.workflows.pytest_audit.baseline import SuiteTest
from kernelmut.workflows.pytest_audit.gaps import Gaps
from kernelmut.workflows.pytest_audit.gates import GateStore
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import ReferenceImport, key_of, title_of
from kernelmut.workflows.pytest_audit.probes import Pool, build_pool, functions_of, is_comparable
from kernelmut.workflows.pytest_audit.rewrite_check import RewriteCheck
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.workers import PytestWorkers

_SLOTS_PER_HELPER = 4


class Pools:
    """Builds each piece's pool, from the calls of the tests that reach its files."""

    def __init__(
        self,
        workers: PytestWorkers,
        journal: Journal,
        store: GateStore,
        tests: Sequence[SuiteTest],
        budget: variation.Budget,
        reference: ReferenceImport | None,
    ) -> None:
        self._tests, self._budget = tests, budget
        self.was_cut = False
        """Whether the last pool lacks calls, because its time ran out."""
        self._built: set[str] = set()
        self._workers, self._journal, self._store = workers, journal, store
        self._rewrites = RewriteCheck(workers)
        self._reference = reference["name"] if reference else None
        self._referenced: set[str] | None = None
        calls = [call for test in tests for call in test.calls]
        self._entries = variation.entries(calls, budget, has_reference=bool(reference))
        self._files: dict[str, set[str]] = defaultdict(set)
        for test in tests:
            files = {file for file, _ in test.reach.everything}
            for call in test.calls:
                self._files[title_of(call)] |= files
        if reference and not any(map(is_comparable, self._entries)):
            raise InputError(
                f"{self._reference} has no call to be compared on. The tests must reach a kernel"
                " through a function that takes tensors and plain values: a reference would not get the"
                " weights or options of a module"
            )

    def must_compare(self, sources: Mapping[str, str]) -> bool:
        """Whether there is a reference, with which these files have yet to be compared."""
        return bool(self._reference) and not self._journal.get("compared", _key(sources))

    @contextlib.contextmanager
    def preparing(self, sources: Mapping[str, str]) -> Iterator[None]:
        """Vary these files' calls on a few further workers during this block, ahead of `build`.

        The first steps of a pool follow one another, and would leave most cores idle.
        """
        ending = threading.Event()
        helpers = self._workers.beside(len(self._workers.slots) // _SLOTS_PER_HELPER)
        store, name = self._store.until(ending), self._reference

        def prepare() -> None:
            try:
                referenced = functions_of(name, self._entries, helpers, store) if name else ()
                build_pool(helpers, store, self._entries_of(sources), referenced, sources, (), math.inf)
            finally:
                for slot in helpers.slots:
                    slot.replace()

        if helpers.slots and _key(sources) not in self._built:
            self._workers.in_background(prepare)
        try:
            yield
        finally:
            ending.set()

    def _entries_of(self, sources: Mapping[str, str]) -> list[variation.EntryFunction]:
        return [each for each in self._entries if self._files[each.title] & sources.keys()]

    def build(
        self,
        sources: Mapping[str, str],
        survivors: Sequence[MutantSite],
        advance: Callable[[], None],
        seconds: float,
    ) -> Pool:
        """The pool for the survivors in these files. After `seconds`, only the most needed calls are run."""
        self._store.advance, self._store.skipped = advance, 0
        if self._reference and self._referenced is None:
            self._referenced = functions_of(self._reference, self._entries, self._workers, self._store)
        entries = self._entries_of(sources)
        workers, store, referenced = self._workers, self._store, self._referenced or ()
        # A piece may be searched in several rounds, and the later ones run no further settings.
        end = time.monotonic() + (0.0 if _key(sources) in self._built and seconds < math.inf else seconds)
        self._built.add(_key(sources))
        pool = build_pool(workers, store, entries, referenced, sources, survivors, end)
        gaps = Gaps(workers, store, pool, self._tests, survivors, referenced, self._budget, self._rewrites)
        pool = gaps.filled(sources, end)
        self.was_cut = bool(store.skipped)
        probes = [probe for probes in pool for probe in probes]
        held = {f"{key_of(e)} in {p.call['name']}" for p in probes for e in related.held_in(p.call)}
        for name in held - self._journal.all("held fixed").keys():
            self._journal.put("held fixed", name, True)
        for probe in probes:
            if probe.gate["disagrees"]:
                self._journal.put("disagreement", probe.call["key"], scoring.described(probe.call))
        compared = [entry.name for entry in entries if entry.title in (self._referenced or ())]
        if compared and not any(probe.gate["by_reference"] for probe in probes):
            raise InputError(
                f"{self._reference} must take the arguments of {' or '.join(dict.fromkeys(compared))},"
                " and return tensors of the same shapes"
            )
        self._journal.put("compared", _key(sources), True)
        return pool


def _key(sources: Mapping[str, str]) -> str:
    return hashing.digest(sorted(sources))[:16]
