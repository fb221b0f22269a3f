"""Add varied calls for the survivors that the pool does not reach.

The pool has a limited number of options and sizes, and a suite may have more: one for each of twenty
activations, say. The calls of a test that reaches such a survivor are then varied alone. For those
that no test reaches, an argument takes the other values that the code compares it with: strings, or None.
"""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

from kernelmut.workflows.pytest_audit import variation
from kernelmut.workflows.pytest_audit.baseline import SuiteTest
from kernelmut.workflows.pytest_audit.gates import GateStore
from kernelmut.workflows.pytest_audit.messages import Argument, RecordedCall, is_public, title_of
from kernelmut.workflows.pytest_audit.options import with_values
from kernelmut.workflows.pytest_audit.probes import Gate, Pool, is_comparable
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.thresholds import compared_strings, compared_with_none
from kernelmut.workflows.pytest_audit.workers import PytestWorkers

_MOST_CALLS = 6
"""How many calls of one test are tried at each depth."""
_MOST_NAMES, _MOST_NONES, _MOST_FIRST = 32, 8, 3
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
    sources: Collection[str],
) -> Pool:
    """The pool, with probes that reach further survivors after it, and probes that need no compiler first."""
    pool = list(pool)

    def missed() -> list[MutantSite]:
        valid = (probe.reach.everything for probes in pool for probe in probes if probe.gate["parts"])
        lines = frozenset[tuple[str, int]]().union(*valid)
        return [site for site in survivors if not site.is_in(lines)]

    def varied(calls: Iterable[RecordedCall], *, resized: bool) -> Pool:
        jobs = []
        for entry in (entry for call in calls for entry in variation.entries([call], budget)[:1]):
            by_reference = entry.title in referenced and is_comparable(entry)
            if setting := entry.like_the_suite(resized=resized):
                jobs.append((Gate(workers, store, entry, by_reference), setting))
        return list(filter(None, workers.map(lambda slot, job: job[0].taken_at(slot, job[1]), jobs)))

    for depth, resized in _ROUNDS:
        calls: list[RecordedCall] = []
        for test in _covering(tests, missed()):
            own = [call for call in test.calls if len(call.get("within", ())) == depth]
            # A method mostly passes its arguments on to a public function, which is recorded too.
            calls += ([each for each in own if resized and is_public(each)] or own)[:_MOST_CALLS]
        pool += varied(calls, resized=resized)
    if missed():
        recorded = [call for test in tests for call in test.calls]
        recorded.sort(key=lambda call: (not is_public(call), variation.elements_of(call)))
        pool += varied(itertools.islice(_with_other_names(recorded, sources), _MOST_NAMES), resized=False)
        pool += varied(itertools.islice(_with_none(recorded, sources), _MOST_NONES), resized=False)
    # A survivor has been compiled for its tests' sizes, and a ragged size may take five times as long again.
    compiled = _covering([test for test in tests if test.reach.specialisations], survivors)
    outermost = (next((c for c in test.calls if not c.get("within")), None) for test in compiled)
    cheap = (call for call in outermost if call and variation.elements_of(call) <= budget.elements)
    first = varied(itertools.islice(cheap, _MOST_FIRST), resized=False)
    return [*first, *(probes for probes in pool if probes not in first)]


def _with_other_names(calls: Sequence[RecordedCall], sources: Iterable[str]) -> Iterator[RecordedCall]:
    """The first call that has a string option, with each value that the code knows and no test passes."""
    passed = {e["value"] for call in calls for e in call["arguments"] if isinstance(e.get("value"), str)}
    for names in compared_strings(*sources):
        places = ((c, at) for c in calls for at, e in enumerate(c["arguments"]) if e.get("value") in names)
        for call, at in itertools.islice(places, 1):
            for name in (name for name in names if name not in passed):
                passed.add(name)
                yield with_values(call, {at: name})


def _with_none(calls: Sequence[RecordedCall], sources: Iterable[str]) -> Iterator[RecordedCall]:
    """A public function's first call, with None for each optional argument that every test passes."""
    optional = compared_with_none(*sources)
    given = [
        (call, at, each) for call in calls if is_public(call) for at, each in enumerate(call["arguments"])
    ]
    tried = {(title_of(call), each["name"]) for call, _, each in given if each.get("value", ...) is None}
    for call, at, each in given:
        is_replaceable = not (call.get("within") or {"related", "role", "path"} & each.keys())
        if (
            is_replaceable
            and each["name"] in optional
            and (key := (title_of(call), each["name"])) not in tried
        ):
            tried.add(key)
            none = Argument(name=each["name"], keyword=each["keyword"], value=None)
            none["positional"] = each.get("positional", False)
            yield {**call, "arguments": [*call["arguments"][:at], none, *call["arguments"][at + 1 :]]}


def _covering(tests: Sequence[SuiteTest], sites: Sequence[MutantSite]) -> Iterator[SuiteTest]:
    """Tests that together reach these edits, as far as any does. Those with the smallest calls come first."""
    recorded = (test for test in tests if test.calls and sites)
    for test in sorted(recorded, key=lambda test: (max(map(variation.elements_of, test.calls)), test.id)):
        if len(left := [site for site in sites if not test.reach.holds(site)]) < len(sites):
            sites = left
            yield test
