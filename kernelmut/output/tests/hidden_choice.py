"""Choose one problem's hidden tests from the inputs that correct kernels pass, and count what they catch."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.analysis.cover import ilp
from kernelmut.analysis.cover.instance import CoverInstance, greedy_within_budget
from kernelmut.matrix.rescoring import FAILS, UNKNOWN
from kernelmut.output.tests.hidden_evidence import CandidateInput, InputEvidence

_Faults = NDArray[np.bool_]


@dataclass(frozen=True)
class HiddenTestCounts:
    """How many witnessed faults the benchmark's standard trials detect, alone and with hidden tests added.

    `with_same_size` adds the tests at the official sizes, and `with_resized` adds the resized tests too.
    """

    scored: int = 0
    standard: int = 0
    with_same_size: int = 0
    with_resized: int = 0
    not_run: int = 0
    """The faults that count as missed only because a chosen test has no verdict on them."""

    @classmethod
    def total(cls, tallies: Iterable["HiddenTestCounts"]) -> "HiddenTestCounts":
        return cls(*map(sum, zip(*map(astuple, tallies), strict=True)))

    def share(self, detected: int) -> float | None:
        return detected / self.scored if self.scored else None


class HiddenTestChoice(NamedTuple):
    """The tests chosen for one problem: those at its official sizes, and those at other sizes."""

    same_size: list[CandidateInput]
    resized: list[CandidateInput]
    optimal: bool


def select(
    evidence: InputEvidence, budget: int, faults: _Faults, *, greedy: bool = False
) -> HiddenTestChoice:
    """Choose the same-size tests by set cover, and then resized ones for the faults that are left."""
    left, optimal, chosen = faults & ~evidence.standard, True, []
    for resized in (False, True):
        tests = [each for each in evidence.admissible if each.resized == resized]
        if tests:
            kills = np.stack([test.verdicts[left] == FAILS for test in tests], axis=1)
            instances = [CoverInstance(kills, np.arange(1, len(tests) + 1))]
            if greedy:
                [places], proved = greedy_within_budget(instances, budget), False
            else:
                [places], proved = ilp.most_within_budget(instances, budget)
            tests, optimal = [tests[at] for at in sorted(places)], optimal and proved
        chosen.append(tests)
        left = left & ~caught(evidence, tests)
    return HiddenTestChoice(chosen[0], chosen[1], optimal)


def caught(evidence: InputEvidence, tests: Sequence[CandidateInput]) -> _Faults:
    """For each fault, whether the standard trials or these tests catch it."""
    return np.asarray(np.any([evidence.standard, *(test.verdicts == FAILS for test in tests)], axis=0))


def tally(evidence: InputEvidence, selection: HiddenTestChoice, faults: _Faults) -> HiddenTestCounts:
    """Count the faults that a choice of tests catches."""
    tests = [*selection.same_size, *selection.resized]
    by_all = caught(evidence, tests)
    unknown = np.any([test.verdicts == UNKNOWN for test in tests], axis=0) & ~by_all
    counted = (faults, evidence.standard, caught(evidence, selection.same_size), by_all, unknown)
    return HiddenTestCounts(*(int(np.sum(each & faults)) for each in counted))
