"""Run the tests on a mutant, until one kills it."""

import threading
from collections import Counter
from collections.abc import Sequence

from kernelmut.workflows.pytest_audit.baseline import FLAKY, SuiteTest
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import AnswerKind, RunTest, TrialRecord, WorkerAnswer
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.workers import LOST, WorkerSlot

_LEAST_SECONDS, SLOWDOWN_LIMIT = 10.0, 20
_COMPILE_SECONDS = 0.3
_LEAST_WITH_INDUCTOR = 120.0
"""The shortest time limit, in seconds, for a test that uses `torch.compile`.

Its compile time cannot be excluded from the limit, and a mutant is never in its caches.
"""
_VETTING_RUNS, _VETTING_SECONDS = 6, 2.0
_PRECEDENCE: tuple[AnswerKind, ...] = ("no-memory", "unviable", "passed", "same")
_FAILURES = ("failed", *LOST)


class TestRuns:
    """Runs tests on mutants, and confirms each kill against the original."""

    def __init__(self, tests: Sequence[SuiteTest], journal: Journal, *, is_partial: bool) -> None:
        """With `is_partial`, further tests are to come, so a survivor's record lists those that it passed."""
        self.tests, self._journal, self._is_partial = tests, journal, is_partial
        self._tries: Counter[tuple[str, str]] = Counter()
        self._kills: Counter[tuple[str, str]] = Counter()
        self._vetted: set[str] = set()
        self._lock = threading.Lock()

    def is_trusted(self, test: str) -> bool:
        return not self._journal.get("left out", test)

    def judge(self, slot: WorkerSlot, site: MutantSite, first: str | None = None) -> TrialRecord:
        """Run the tests that reach a mutant until one kills it, the likeliest cheap kill first.

        `first` names a test function to begin with. The order decides which test is named as the killer, but
        never whether the mutant is killed.
        """
        waiting = {test.id: test for test in self.tests if test.reaches(site)}
        builds = {name: test.reach.builds(site) for name, test in waiting.items()}
        passed: Counter[str] = Counter()
        outcomes: dict[AnswerKind, str | None] = {}
        spared: list[str] = []
        earlier: TrialRecord | None = self._journal.get("trial", site.edit.id)
        if earlier and earlier["outcome"] not in ("killed", "no-memory") and "spared" in earlier:
            outcomes[earlier["outcome"]] = earlier["detail"]
            spared = [name for name in earlier["spared"] if waiting.pop(name, None)]

        def price(test: SuiteTest) -> float:
            if test.function.rpartition("::")[2] == first:
                return 0.0
            seconds = test.seconds + _COMPILE_SECONDS * slot.unbuilt(builds[test.id])
            return seconds * (1 + passed[test.function]) / self._chance(site, test)

        while waiting:
            test = waiting.pop(min(waiting.values(), key=price).id)
            if not self.is_trusted(test.id):
                continue
            answer = self.attempt(slot, site, test)
            outcome = answer["outcome"]
            with self._lock:
                for name in (test.id, f"{test.function}[") if outcome in ("passed", "killed") else ():
                    self._tries[site.edit.function, name] += 1
                    self._kills[site.edit.function, name] += outcome == "killed"
            if outcome == "killed":
                return {"outcome": "killed", "tests": [test.id], "spared": spared, "detail": answer["detail"]}
            spared.append(test.id)
            passed[test.function] += outcome == "passed"
            outcomes.setdefault(outcome, answer.get("detail"))
        # A mutant that does not compile for some test is `unviable`, and is not credited to the suite.
        outcome = next((each for each in _PRECEDENCE if each in outcomes), "unreached")
        record = TrialRecord(outcome=outcome, tests=[], detail=outcomes.get(outcome))
        return record | {"spared": spared} if self._is_partial else record

    def attempt(self, slot: WorkerSlot, site: MutantSite, test: SuiteTest) -> WorkerAnswer:
        """Run one test on a mutant. A kill must fail twice, with the original passing in between."""
        is_traced = not (test.spawns or test.copies)
        if is_traced and (built := slot.build(site, test.reach.builds(site)))["outcome"] != "differs":
            return built
        answer = self._run(slot, site, test)
        if answer["outcome"] == "failed" and self._control(slot, test)["outcome"] == "passed":
            answer = self._run(slot, site, test)
        elif answer["outcome"] in _FAILURES:
            answer = self._in_a_new_worker(slot, site, test)
        if answer["outcome"] in _FAILURES:
            return answer | {"outcome": "killed"}
        return answer if answer["outcome"] in ("unviable", "no-memory") else {"outcome": "passed"}

    def _in_a_new_worker(self, slot: WorkerSlot, site: MutantSite, test: SuiteTest) -> WorkerAnswer:
        """Run the original and then the mutant in a new worker, since the last worker may be damaged.

        If the original fails there too, the test is left out as flaky.
        """
        slot.replace()
        control = self._control(slot, test)
        if control["outcome"] in LOST:
            # Another worker's fault can stall the whole device.
            control = self._control(slot, test)
        if control["outcome"] == "no-memory":
            return control
        if control["outcome"] != "passed":
            self._journal.put("failure", test.id, control.get("detail"))
            self._journal.put("left out", test.id, FLAKY)
            slot.replace()
            return {"outcome": "passed"}
        answer = self._run(slot, site, test, patience=2)
        if answer["outcome"] != "passed":
            slot.replace()
        return answer

    def _control(self, slot: WorkerSlot, test: SuiteTest) -> WorkerAnswer:
        """Run a test on the original.

        Before a test's first kill counts, it must pass several times in a row.
        """
        affordable = max(1, int(_VETTING_SECONDS / max(test.seconds, 1e-3)))
        for _ in range(1 if test.id in self._vetted else min(_VETTING_RUNS, affordable)):
            if (answer := self._run(slot, None, test, patience=3))["outcome"] != "passed":
                return answer
        self._vetted.add(test.id)
        return answer

    def _run(
        self, slot: WorkerSlot, site: MutantSite | None, test: SuiteTest, patience: int = 1
    ) -> WorkerAnswer:
        least = _LEAST_WITH_INDUCTOR if test.copies else _LEAST_SECONDS
        seconds = patience * max(least, SLOWDOWN_LIMIT * test.seconds)
        if test.alone:
            slot.replace()
        answer = slot.ask(RunTest(test.id, spawns=test.spawns), site, seconds, test.memory)
        if test.alone:
            slot.replace()
        return answer

    def _chance(self, site: MutantSite, test: SuiteTest) -> float:
        """Estimate the chance that a test kills a mutant.

        The estimate uses earlier kills in the same function, by this test and by its other parametrised
        cases.
        """
        own, siblings = (site.edit.function, test.id), (site.edit.function, f"{test.function}[")
        prior = (self._kills[siblings] + 0.5) / (self._tries[siblings] + 1)
        return (self._kills[own] + 2 * prior) / (self._tries[own] + 2)
