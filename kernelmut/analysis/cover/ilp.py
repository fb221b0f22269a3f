"""Set cover as an integer linear programme, written to work alike on PuLP 3 and 4."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import highspy
import numpy as np
import pulp

from kernelmut.analysis.cover.instance import Choice, CoverInstance, greedy_to_reach, greedy_within_budget

_SECONDS_PER_SOLVE = 60


class CoverSolution(NamedTuple):
    choice: Choice
    optimal: bool


def most_within_budget(instances: Sequence[CoverInstance], budget: int) -> CoverSolution:
    """Choose at most `budget` probes per problem that catch the most faults.

    Ties go to the probes most likely to catch unseen faults, and then to the cheapest.
    """
    solutions = []
    for instance in instances:
        [best] = greedy_within_budget([instance], budget)
        model = _Model([instance], hedged=True)
        model.require(model.size <= budget)
        [chosen], most_proved = model.minimise(-model.caught, [best])
        best = max(chosen, best, key=instance.covered)
        model.require(model.caught >= instance.covered(best))
        [chosen], preferred_proved = model.minimise(model.reluctance(instance, budget), [best])
        chosen = chosen if instance.covered(chosen) >= instance.covered(best) else best
        solutions.append((chosen, most_proved and preferred_proved))
    return CoverSolution([probes for probes, _ in solutions], all(proved for _, proved in solutions))


def fewest_to_reach(instances: Sequence[CoverInstance], faults: int) -> CoverSolution:
    """Choose the fewest probes, over all problems, that catch at least `faults` faults.

    Ties go to the cheapest probes. The caller ensures that so many faults can be caught.
    """
    start = greedy_to_reach(instances, faults)
    model = _Model(instances)
    model.require(model.caught >= faults)
    fewest, fewest_proved = model.minimise(model.size, start)
    fewest = min(fewest, start, key=lambda choice: sum(map(len, choice)))
    model.require(model.size <= sum(map(len, fewest)))
    cheapest, cheapest_proved = model.minimise(model.cost, fewest)
    if sum(map(CoverInstance.covered, instances, cheapest)) < faults:
        return CoverSolution(start, optimal=False)
    return CoverSolution(cheapest, fewest_proved and cheapest_proved)


def cheapest_to_reach(instances: Sequence[CoverInstance], faults: int) -> CoverSolution:
    """Choose the cheapest probes that catch at least `faults` faults. The caller ensures that some do."""
    model = _Model(instances)
    model.require(model.caught >= faults)
    return model.minimise(model.cost, greedy_to_reach(instances, faults))


class _Model:
    """The integer programme that chooses probes for one or more problems.

    Every problem keeps at least one probe: a suite that never runs a kernel would pass anything.
    """

    def __init__(self, instances: Sequence[CoverInstance], *, hedged: bool = False) -> None:
        self._programme = pulp.LpProblem("cover", pulp.LpMinimize)
        self._picks: list[dict[int, Any]] = []
        caught, costs = [], []
        for problem, instance in enumerate(instances):
            probes = sorted({*_undominated(instance), *(_best_hedges(instance) if hedged else ())})
            picks = {
                at: self._programme.add_variable(f"pick_{problem}_{at}", cat=pulp.LpBinary) for at in probes
            }
            self._picks.append(picks)
            self.require(pulp.lpSum(picks.values()) >= 1)
            costs += [int(instance.costs[at]) * pick for at, pick in picks.items()]
            # Faults that are caught by exactly the same probes share one variable.
            groups, sizes = np.unique(instance.kills[:, probes], axis=0, return_counts=True)
            for number, (killers, size) in enumerate(zip(groups, sizes, strict=True)):
                if killers.any():
                    group = self._programme.add_variable(f"caught_{problem}_{number}", cat=pulp.LpBinary)
                    self.require(pulp.lpSum(picks[probes[at]] for at in np.flatnonzero(killers)) >= group)
                    caught.append(int(size) * group)
        self.caught, self.cost = pulp.lpSum(caught), pulp.lpSum(costs)
        self.size = pulp.lpSum(pick for picks in self._picks for pick in picks.values())
        self._has_faults = bool(caught)

    def reluctance(self, instance: CoverInstance, budget: int) -> Any:
        """The objective to minimise when several choices of one problem's probes catch equally many faults.

        In strict order of priority, it prefers a probe from each group in `instance.hedges`, then a higher
        `instance.promise`, then a lower cost.
        """
        [picks] = self._picks
        promise = instance.promise
        ranks = instance.costs.argsort().argsort() + 1
        per_promise = budget * len(ranks) + 1
        per_hedge = per_promise * (budget * int(promise.max()) + 1)
        terms = [int(ranks[at] - per_promise * promise[at]) * pick for at, pick in picks.items()]
        for number, group in enumerate(instance.hedges):
            taken = self._programme.add_variable(f"hedge_{number}", cat=pulp.LpBinary)
            self.require(pulp.lpSum(picks[at] for at in group if at in picks) >= taken)
            terms.append(-per_hedge * taken)
        return pulp.lpSum(terms)

    def require(self, constraint: Any) -> None:
        self._programme += constraint

    def minimise(self, objective: Any, fallback: Choice) -> CoverSolution:
        if not self._has_faults:
            return CoverSolution(fallback, optimal=True)
        self._programme.setObjective(objective)
        self._programme.solve(pulp.HiGHS(msg=False, timeLimit=_SECONDS_PER_SOLVE, gapRel=0, threads=1))
        # PuLP 3 says "optimal" after a time-out too, so ask the solver itself.
        solver = self._programme.solverModel
        if solver.getInfo().primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
            return CoverSolution(fallback, optimal=False)
        choice = [[at for at, pick in picks.items() if (pick.value() or 0) > 0.5] for picks in self._picks]
        return CoverSolution(choice, solver.getModelStatus() == highspy.HighsModelStatus.kOptimal)


def _undominated(instance: CoverInstance) -> list[int]:
    """The probes worth considering. A probe is dropped if one cheaper probe catches all that it catches."""
    kept: list[int] = []
    for probe in np.argsort(instance.costs):
        if not any((instance.kills[:, other] >= instance.kills[:, probe]).all() for other in kept):
            kept.append(int(probe))
    return kept


def _best_hedges(instance: CoverInstance) -> list[int]:
    """The probes of each group in `instance.hedges` that no cheaper probe of the same group makes redundant.

    A suite should take a probe from each group, even if a probe outside the group catches the same faults.
    """
    kept = []
    for group in map(list, instance.hedges):
        kept += [
            group[at] for at in _undominated(CoverInstance(instance.kills[:, group], instance.costs[group]))
        ]
    return kept
