"""Add varied calls for the survivors that the pool does not reach.

The pool has a limited number of options and sizes, and a suite may have more: one for each of twenty
activations, say. The calls of a test that reaches such a survivor are then varied alone. For those that no
test reaches, arguments take other values and sizes, and then functions that no test calls are called. Each
step runs only while some survivor is unreached.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelmut.workflows.pytest_audit import guesses, siblings, variation
from kernelmut.workflows.pytest_audit.baseline import SuiteTest
from kernelmut.workflows.pytest_audit.borrowing import borrowed_calls
from kernelmut.workflows.pytest_audit.gates import GateStore
from kernelmut.workflows.pytest_audit.messages import RecordedCall, is_public, title_of
from kernelmut.workflows.pytest_audit.other_values import Attempts, with_none, with_other_names
from kernelmut.workflows.pytest_audit.probes import CallProbe, Gate, Pool, is_comparable
from kernelmut.workflows.pytest_audit.rewrite_check import RewriteCheck
from kernelmut.workflows.pytest_audit.search import MOST_SETTINGS
from kernelmut.workflows.pytest_audit.sibling_pool import SiblingPool
from kernelmut.workflows.pytest_audit.signatures import file_of
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.workers import PytestWorkers, WorkerSlot

_MOST_CALLS = 6
"""How many calls of one test are tried at each depth."""
_MOST_NAMES, _MOST_NONES, _MOST_GUESSES, _MOST_LONG, _MOST_FIRST = 32, 8, 6, 6, 3
_MOST_SIBLINGS, _MOST_SIBLING_VALUES = 4, 4
_ROUNDS = ((0, True), (0, False), (1, False), (2, False))
"""The depth of the calls that each round takes, and whether it changes their sizes."""


class _Accepted(NamedTuple):
    call: RecordedCall
    probes: list[CallProbe]


@dataclass
class Gaps:
    """Extends a pool until it reaches every survivor, or no way to vary a call is left."""

    workers: PytestWorkers
    store: GateStore
    pool: Pool
    tests: Sequence[SuiteTest]
    survivors: Sequence[MutantSite]
    referenced: Collection[str]
    budget: variation.Budget
    rewrites: RewriteCheck

    def filled(self, sources: Mapping[str, str], end: float) -> Pool:
        """The pool, with probes that reach further survivors after it, and those that need no compiler first.

        No long axis is tried after the time `end`, since such a call may be slow to compile.
        """
        self.pool = list(self.pool)
        for depth, resized in _ROUNDS:
            calls: list[RecordedCall] = []
            for test in _covering(self.tests, self._missed()):
                own = [call for call in test.calls if len(call.get("within", ())) == depth]
                # A method mostly passes its arguments on to a public function, which is recorded too.
                calls += ([each for each in own if resized and is_public(each)] or own)[:_MOST_CALLS]
            self.pool += self._varied(([call] for call in calls), resized=resized)
        recorded = [call for test in self.tests for call in test.calls]
        recorded.sort(key=lambda call: (not is_public(call), variation.elements_of(call)))
        for other_values, most in ((with_other_names, _MOST_NAMES), (with_none, _MOST_NONES)):
            if self._missed():
                self.pool += self._varied(itertools.islice(other_values(recorded, sources.values()), most))
        if self._missed():
            self._add_guesses(list(itertools.islice(self._to_guess(recorded), _MOST_GUESSES)))
        if self._missed():
            self._add_if_further(self._with_long_axes(end))
        for sibling, lenders in itertools.islice(self._siblings(recorded, sources), _MOST_SIBLINGS):
            self._add_sibling(sibling, lenders, sources, end)
        # A survivor has been compiled for its tests' sizes, and a ragged size may take five times as long.
        compiled = _covering([test for test in self.tests if test.reach.specialisations], self.survivors)
        outermost = (next((c for c in test.calls if not c.get("within")), None) for test in compiled)
        cheap = ([call] for call in outermost if call and variation.elements_of(call) <= self.budget.elements)
        first = self._varied(itertools.islice(cheap, _MOST_FIRST))
        return [*first, *(probes for probes in self.pool if probes not in first)]

    def _missed(self) -> list[MutantSite]:
        lines = _valid_lines(self.pool)
        return [site for site in self.survivors if not site.is_in(lines)]

    def _add_if_further(self, found: Pool) -> None:
        """Add the settings that reach a survivor which the pool misses. Others would only cost compiling."""
        missed = self._missed()
        for probes in found:
            lines = _valid_lines([probes])
            if any(site.is_in(lines) for site in missed):
                self.pool.append(probes)

    def _gate(self, call: RecordedCall) -> Gate | None:
        for entry in variation.entries([call], self.budget)[:1]:
            by_reference = entry.title in self.referenced and is_comparable(entry) and not _has_a_guess(call)
            return Gate(self.workers, self.store, entry, by_reference)
        return None

    def _varied(self, jobs: Iterable[Attempts], *, resized: bool = False) -> Pool:
        return [each.probes for each in self._accepted(jobs, resized=resized) if each]

    def _accepted(self, jobs: Iterable[Attempts], *, resized: bool = False) -> list[_Accepted | None]:
        """For each job, its first call that the original accepts."""

        def first(slot: WorkerSlot, attempts: Attempts) -> _Accepted | None:
            for call in attempts:
                if (gate := self._gate(call)) and (setting := gate.entry.like_the_suite(resized=resized)):
                    probes = gate.taken_at(slot, setting)
                    if probes and (not _has_a_guess(call) or guesses.is_sound(probes[0].gate)):
                        return _Accepted(call, probes)
            return None

        return self.workers.map(first, list(jobs))

    def _add_guesses(self, wanted: Sequence[guesses.Omitted]) -> None:
        """Guess each argument alone. One that fails is tried beside another, as a bias may need a weight."""
        tokens = self.budget.tokens
        found = self._accepted(guesses.with_a_guess(each, tokens) for each in wanted)
        self._add_if_further([each.probes for each in found if each])
        if self._missed():
            pairs = list(zip(wanted, found, strict=True))
            beside = {title_of(e.call): e.call for own, e in reversed(pairs) if e and own.kind == "floats"}
            again = (
                guesses.with_a_guess(own._replace(call=beside[title_of(own.call)]), tokens)
                for own, accepted in pairs
                if not accepted and title_of(own.call) in beside
            )
            self._add_if_further(self._varied(again))

    def _to_guess(self, recorded: Sequence[RecordedCall]) -> Iterator[guesses.Omitted]:
        """The arguments that no test passes to the public functions in the pool, each with a small call."""
        waiting = {title_of(probe.call) for probes in self.pool for probe in probes if probe.gate["parts"]}
        for call in recorded:
            if is_public(call) and not call.get("within") and title_of(call) in waiting:
                waiting.remove(title_of(call))
                if (omitted := guesses.never_given(call, recorded)) and (small := self._made_small(call)):
                    yield from (each._replace(call=small) for each in omitted)

    def _made_small(self, call: RecordedCall) -> RecordedCall | None:
        """A recorded call at the first plain sizes and dtype that the original accepts."""
        if not (gate := self._gate(call)):
            return None
        plain, _ = replace(gate, by_reference=False).first_valid()
        return guesses.at_setting(gate.entry, plain, call) if plain else None

    def _siblings(
        self, recorded: Sequence[RecordedCall], sources: Mapping[str, str]
    ) -> Iterator[tuple[siblings.Sibling, list[RecordedCall]]]:
        """Each function that nothing calls so far, with the calls of its file, if those suit it."""
        files = {call["module"]: file_of(call) for call in {e["module"]: e for e in recorded}.values()}
        tested = frozenset[tuple[str, int]]().union(*(test.reach.everything for test in self.tests))
        for file, source in sources.items():
            lenders, tried = [call for call in recorded if files[call["module"]] == file], set()
            while lenders and (missed := self._missed()):
                found = siblings.uncalled(file, source, tested | _valid_lines(self.pool), missed)
                waiting = (each for each in found if each.name not in tried)
                sibling = next((e for e in waiting if borrowed_calls(e, lenders, with_gradients=False)), None)
                if not sibling:
                    break
                tried.add(sibling.name)
                yield sibling, lenders

    def _add_sibling(
        self,
        sibling: siblings.Sibling,
        lenders: Sequence[RecordedCall],
        sources: Mapping[str, str],
        end: float,
    ) -> None:
        """Add a function's calls, if they reach further survivors and give no harmless rewrite a witness."""
        missed, known = self._missed(), len(self.pool)
        if not (found := SiblingPool(self.workers, self.store, self.budget).build(sibling, lenders, end)):
            return
        self.pool += found.pool
        for probes in found.spare:
            self._add_if_further([probes])
        if any(site.is_in(sibling.reach) for site in self._missed()):
            calls, texts = [found.call], [sibling.source]
            jobs = [*with_none(calls, texts), *with_other_names(calls, texts)]
            self._add_if_further(self._varied(jobs[:_MOST_SIBLING_VALUES]))
            self._add_guesses(guesses.never_given(found.call, calls)[:_MOST_SIBLING_VALUES])
        # Keep no more settings than one search takes, so that `RewriteCheck` runs them all.
        own = self.pool[known:][:MOST_SETTINGS]
        del self.pool[known:]
        lines, controls = _valid_lines(own), [site for site in self.survivors if site.is_harmless]
        if any(site.is_in(lines) for site in missed):
            passes = self.rewrites.passes(own, controls, sibling, sources[sibling.file])
            self.workers.note(f"{sibling.name}, which no test calls, is {'used' if passes else 'left out'}")
            if passes:
                self.pool += own

    def _with_long_axes(self, end: float) -> Pool:
        """Probes with an axis beyond the limits that other files name.

        They vary the calls of those tests that enter the functions of the most unreached survivors.
        """
        # A library may cache what its heuristics chose, so only some of a function's calls show them.
        limits: dict[str, set[int]] = defaultdict(set)
        for call in (call for test in self.tests for call in test.calls):
            limits[title_of(call)].update(call.get("limits", ()))
        missed = self._missed()
        starts: dict[tuple[frozenset[str], str], RecordedCall] = {}
        for test in self.tests:
            for call in (call for call in test.calls if limits[title_of(call)] and not call.get("within")):
                lines = test.reach.everything
                if near := frozenset(site.edit.id for site in missed if site.is_near(lines)):
                    starts.setdefault((near, title_of(call)), call)
        jobs = []
        for (_, title), call in sorted(starts.items(), key=lambda start: -len(start[0][0])):
            if (gate := self._gate(call)) and (plain := gate.entry.like_the_suite(resized=True)):
                longer = (
                    gate.entry.beyond(plain.sizes, each) for each in sorted(limits[title], reverse=True)
                )
                jobs += [(gate, replace(plain, sizes=sizes)) for sizes in next(filter(None, longer), [])]
        return self.workers.map(lambda slot, job: job[0].taken_at(slot, job[1], end), jobs[:_MOST_LONG])


def _valid_lines(pool: Pool) -> frozenset[tuple[str, int]]:
    valid = (probe.reach.everything for probes in pool for probe in probes if probe.gate["parts"])
    return frozenset[tuple[str, int]]().union(*valid)


def _has_a_guess(call: RecordedCall) -> bool:
    return any(each.get("guessed") or each.get("borrowed") for each in call["arguments"])


def _covering(tests: Sequence[SuiteTest], sites: Sequence[MutantSite]) -> Iterator[SuiteTest]:
    """Tests that together reach these edits, as far as any does. Those with the smallest calls come first."""
    recorded = (test for test in tests if test.calls and sites)
    for test in sorted(recorded, key=lambda test: (max(map(variation.elements_of, test.calls)), test.id)):
        if len(left := [site for site in sites if not test.reach.holds(site)]) < len(sites):
            sites = left
            yield test
