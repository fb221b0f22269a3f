"""Add varied calls for the survivors that a test reaches, and the pool does not.

The pool has a limited number of options and sizes, and a suite may have more: one for each of twenty
activations, say. The calls of a test that reaches such a survivor are then varied alone.
"""

from collections.abc import Collection, Iterator, Sequence

from kernelmut.workflows.pytest_audit import variation
from kernelmut.workflows.pytest_audit.baseline import SuiteTest
from kernelmut.workflows.pytest_audit.gates import GateStore
from kernelmut.workflows.pytest_audit.messages import is_public
from kernelmut.workflows.pytest_audit.probes import Gate, Pool, is_comparable
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.workers import PytestWorkers

_MOST_CALLS = 6
"""How many calls of one test are tried at each depth."""
_ROUNDS = ((0, True), (0, False), (1, False), (2, False))
"""The depth of the calls that each round takes, and whether it changes their sizes."""


def filled_gaps(
    workers: PytestWorkers,
    store: GateStore,
    pool: Pool,
    tests: Sequence[SuiteTest],
    survivors: Sequence[MutantSite],
    referenced: Collection[str],
    budget: variation.Budget,
) -> Pool:
    """The pool, and after it the probes of tests that reach further survivors."""
    pool = list(pool)
    for depth, resized in _ROUNDS:
        valid = (probe.reach.everything for probes in pool for probe in probes if probe.gate["parts"])
        lines = frozenset[tuple[str, int]]().union(*valid)
        jobs = []
        for test in _covering(tests, [site for site in survivors if not site.is_in(lines)]):
            calls = [call for call in test.calls if len(call.get("within", ())) == depth]
            # A method mostly passes its arguments on to a public function, which is recorded too.
            for call in ([each for each in calls if resized and is_public(each)] or calls)[:_MOST_CALLS]:
                for entry in variation.entries([call], budget)[:1]:
                    by_reference = entry.title in referenced and is_comparable(entry)
                    if setting := entry.like_the_suite(resized=resized):
                        jobs.append((Gate(workers, store, entry, by_reference), setting))
        pool += filter(None, workers.map(lambda slot, job: job[0].taken_at(slot, job[1]), jobs))
    return pool


def _covering(tests: Sequence[SuiteTest], sites: Sequence[MutantSite]) -> Iterator[SuiteTest]:
    """Tests that together reach these edits, as far as any does. Those with the smallest calls come first."""
    recorded = (test for test in tests if test.calls and sites)
    for test in sorted(recorded, key=lambda test: (max(map(variation.elements_of, test.calls)), test.id)):
        if len(left := [site for site in sites if not test.reach.holds(site)]) < len(sites):
            sites = left
            yield test
