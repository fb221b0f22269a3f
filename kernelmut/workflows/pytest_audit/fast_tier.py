"""Choose the fastest subset of the tests that still kills every killed mutant."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from kernelmut.analysis.cover.ilp import cheapest_to_reach
from kernelmut.analysis.cover.instance import CoverInstance
from kernelmut.workflows.pytest_audit.baseline import SuiteTest
from kernelmut.workflows.pytest_audit.messages import TrialRecord
from kernelmut.workflows.pytest_audit.results import FastTier
from kernelmut.workflows.pytest_audit.sites import MutantSite
from kernelmut.workflows.pytest_audit.trials import TestRuns
from kernelmut.workflows.pytest_audit.workers import WorkerSlot

_FEW_KILLS, _FURTHER_TESTS = 12, 3


def alternatives(
    sites: Sequence[MutantSite], verdicts: Mapping[str, TrialRecord], tests: Sequence[SuiteTest]
) -> list[tuple[MutantSite, list[SuiteTest]]]:
    """Pair killed mutants with further tests to try on them, which may allow a faster subset.

    A mutant's run stops at its first killer. If that test kills few others, tests with more kills per second
    might replace it.
    """
    killed = [site for site in sites if verdicts[site.edit.id]["tests"]]
    kills = Counter(verdicts[site.edit.id]["tests"][0] for site in killed)
    ranked = sorted(
        (test for test in tests if kills[test.id]), key=lambda test: test.seconds / kills[test.id]
    )
    names = [test.id for test in ranked]
    found = []
    for site in killed:
        verdict = verdicts[site.edit.id]
        killer = verdict["tests"][0]
        if killer in names and kills[killer] <= _FEW_KILLS and not verdict.get("compared"):
            better = [test for test in ranked[: names.index(killer)] if test.reaches(site)]
            found.append(
                (site, [test for test in better if test.id not in verdict["spared"]][:_FURTHER_TESTS])
            )
    return [each for each in found if each[1]]


def further_kills(
    slot: WorkerSlot, trials: TestRuns, site: MutantSite, tests: Sequence[SuiteTest]
) -> list[str]:
    """Those of these tests that also kill a mutant."""
    return [test.id for test in tests if trials.attempt(slot, site, test)["outcome"] == "killed"]


def fastest_tests(killers: Sequence[Sequence[str]], tests: Sequence[SuiteTest]) -> FastTier:
    """Choose the fastest tests that keep every kill. `killers` holds the killing tests of each mutant."""
    useful = sorted(
        (test for test in tests if any(test.id in each for each in killers)), key=lambda t: t.seconds
    )
    if not useful:
        return FastTier([], 0.0, optimal=True)
    kills = np.array([[test.id in each for test in useful] for each in killers])
    # Costs are in units of 0.1 ms. Adding the rank breaks ties.
    costs = np.array(
        [round(1e4 * test.seconds) + rank + 1 for rank, test in enumerate(useful)], dtype=np.int64
    )
    instance = CoverInstance(kills, costs)
    [chosen], optimal = cheapest_to_reach([instance], instance.coverable)
    seconds = sum(useful[at].seconds for at in chosen)
    return FastTier([useful[at].id for at in sorted(chosen)], round(seconds, 3), optimal)
