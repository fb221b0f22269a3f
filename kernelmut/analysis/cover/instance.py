"""A set-cover instance, and its greedy solution."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Choice = list[list[int]]
"""For each problem, the positions of its chosen probes."""
_PROMISE_UNITS = 1000


class CoverInstance(NamedTuple):
    """One problem's set-cover instance: which probe catches which fault, and what each probe costs."""

    kills: NDArray[np.bool_]
    """Whether each probe (column) catches each fault (row)."""
    costs: NDArray[np.int64]
    """The cost of each probe. No two are equal, so every solver breaks a tie the same way."""
    hedges: Sequence[Sequence[int]] = ()
    """Groups of probes that tend to catch unseen faults. If the budget allows, a suite has one of each."""

    @property
    def promise(self) -> NDArray[np.int64]:
        """A score for how likely each probe is to catch unseen faults.

        It sums over the faults that the probe catches, and a fault that few probes catch counts for more.
        """
        weights = _PROMISE_UNITS // np.maximum(1, self.kills.sum(axis=1))
        return np.asarray(weights @ self.kills)

    def covered(self, probes: Sequence[int]) -> int:
        return int(self.kills[:, list(probes)].any(axis=1).sum())

    @property
    def coverable(self) -> int:
        return int(self.kills.any(axis=1).sum())

    def best_addition(self, probes: Sequence[int]) -> tuple[int, int]:
        """The probe that catches the most faults that `probes` miss, and the number of those faults.

        Ties go to the cheapest probe.
        """
        gains = self.kills[~self.kills[:, list(probes)].any(axis=1)].sum(axis=0)
        best = int(np.lexsort((self.costs, -gains))[0])
        return best, int(gains[best])


def greedy_within_budget(instances: Sequence[CoverInstance], budget: int) -> Choice:
    """Choose up to `budget` probes per problem, each time the one that catches most further faults."""
    choice = [[instance.best_addition([])[0]] for instance in instances]
    for instance, probes in zip(instances, choice, strict=True):
        while len(probes) < budget and (addition := instance.best_addition(probes))[1]:
            probes.append(addition[0])
    return choice


def greedy_to_reach(instances: Sequence[CoverInstance], faults: int) -> Choice:
    """Choose one probe per problem, then keep adding the best probe until `faults` faults are caught."""
    choice = greedy_within_budget(instances, 1)
    while sum(map(CoverInstance.covered, instances, choice)) < faults:
        additions = list(map(CoverInstance.best_addition, instances, choice))
        problem = max(range(len(instances)), key=lambda at: additions[at][1])
        choice[problem].append(additions[problem][0])
    return choice
