"""How detection grows with a suite's size. Inputs are chosen greedily, since a solver would take minutes."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelmut.analysis.cover.instance import CoverInstance, greedy_within_budget
from kernelmut.analysis.cover.synthesis import candidates_for, instance_for
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.rows import MutantRow

BUDGETS = range(1, 6)


@dataclass(frozen=True)
class DetectionAtSize:
    """What a suite with `budget` inputs per problem detects."""

    budget: int
    """The most inputs allowed per problem. A problem gets fewer if no further input catches a new fault."""
    inputs: int
    scored: int
    detected: int
    held_out_scored: int
    held_out_detected: int


def size_curve(judged: Sequence[JudgedProblems]) -> list[DetectionAtSize]:
    """The detection of greedy suites of growing size. Empty if there is no fault to choose inputs for."""

    def learned(mutant: MutantRow) -> bool:
        return not is_held_out(mutant)

    judged = [each for each in judged if (each.problem.valid & each.problem.in_pool).any()]
    whole, half, held_out = [], [], []
    for each in judged:
        whole.append(instance_for(each, candidates_for(each, lambda _: True), lambda _: True))
        offered = candidates_for(each, learned)
        half.append(instance_for(each, offered, learned))
        held_out.append(instance_for(each, offered, is_held_out))
    if not _faults(whole):
        return []
    # The greedy choice for a smaller budget is a prefix of that for the largest, so one run is enough.
    longest = greedy_within_budget(whole, BUDGETS[-1]), greedy_within_budget(half, BUDGETS[-1])
    sizes = []
    for budget in BUDGETS:
        chosen, from_half = ([probes[:budget] for probes in choice] for choice in longest)
        detected, unseen = (
            sum(map(CoverInstance.covered, whole, chosen)),
            sum(map(CoverInstance.covered, held_out, from_half)),
        )
        sizes.append(
            DetectionAtSize(
                budget, sum(map(len, chosen)), _faults(whole), detected, _faults(held_out), unseen
            )
        )
    return sizes


def _faults(instances: Sequence[CoverInstance]) -> int:
    return sum(len(instance.kills) for instance in instances)
