"""Synthesise a suite from a matrix, and say how well it does on faults that it was not chosen for."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.analysis.cover import ilp
from kernelmut.analysis.cover.instance import Choice, CoverInstance, greedy_to_reach, greedy_within_budget
from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.scoring.scores import fault_verdicts, rate, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.errors import InputError
from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rows import Environment, MutantRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import suite_failures
from kernelmut.matrix.witness import Exposure, ceiling
from kernelmut.spec.probes.pool import BROAD, SHARP, NamedProbe
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.protocols.suite import Suite

_Faults = Callable[[MutantRow], bool]


@dataclass(frozen=True)
class Synthesis:
    """The suite that `synth` chose, and what it detects."""

    suite: Suite
    device: str
    scored: int
    detected: int
    detection: float | None
    inputs: int
    optimal: bool
    """Whether the solver proved that no better choice exists."""
    held_out_scored: int
    held_out_detection: float | None
    greedy_inputs: int
    greedy_detection: float | None
    target_met: bool


class _Solved(NamedTuple):
    """A solved set cover. `choice` and `greedy` hold indices into each problem's list of probes."""

    choice: Choice
    optimal: bool
    greedy: Choice
    target_met: bool


def synthesise(
    judged: Sequence[JudgedProblems], environment: Environment, *, budget: int | None, target: float | None
) -> Synthesis:
    """Choose a suite by set cover. Give either `budget` (inputs per problem) or `target` (a percentage)."""
    judged = [each for each in judged if (each.problem.valid & each.problem.in_pool).any()]
    if not any(finding.is_headline for _, findings in judged for finding in findings):
        raise InputError("the matrix has no witnessed fault to choose inputs for")
    goal = f"at most {budget} per problem" if budget else f"the fewest that detect {target:g}%"
    description = f"Inputs chosen by set cover, {goal}, from a matrix measured on {environment}"

    def solve(faults: _Faults) -> _Solved:
        candidates = [candidates_for(each, faults) for each in judged]
        instances = [instance_for(each, own, faults) for each, own in zip(judged, candidates, strict=True)]
        if budget:
            solution = ilp.most_within_budget(instances, budget)
            greedy, met = greedy_within_budget(instances, budget), True
        else:
            wanted = math.ceil(Fraction(str(target)) / 100 * sum(len(each.kills) for each in instances))
            reachable = min(wanted, sum(instance.coverable for instance in instances))
            solution = ilp.fewest_to_reach(instances, reachable)
            greedy, met = greedy_to_reach(instances, reachable), reachable == wanted

        def placed(choice: Choice) -> Choice:
            return [[own[at] for at in chosen] for own, chosen in zip(candidates, choice, strict=True)]

        return _Solved(placed(solution.choice), solution.optimal, placed(greedy), met)

    def suite_of(choice: Choice) -> Suite:
        problems = {
            each.problem.row.id: _named(each.problem, at) for each, at in zip(judged, choice, strict=True)
        }
        return Suite(f"budget-{budget}" if budget else f"target-{target:g}", description, problems)

    def audited(choice: Choice, faults: _Faults = lambda _: True) -> tuple[int, int, float | None]:
        suite = suite_of(choice)
        verdicts = (verdict for each in judged for verdict in fault_verdicts(verdicts_on(each, suite)))
        result = rate(v for v in verdicts if v.finding.is_headline and faults(v.finding.mutant))
        return result.scored, result.detected, result.detection

    solution, from_half = solve(lambda _: True), solve(lambda mutant: not is_held_out(mutant))
    scored, detected, detection = audited(solution.choice)
    held_out_scored, _, held_out_detection = audited(from_half.choice, is_held_out)
    return Synthesis(
        suite=suite_of(solution.choice),
        device=str(environment),
        scored=scored,
        detected=detected,
        detection=detection,
        inputs=sum(map(len, solution.choice)),
        optimal=solution.optimal,
        held_out_scored=held_out_scored,
        held_out_detection=held_out_detection,
        greedy_inputs=sum(map(len, solution.greedy)),
        greedy_detection=audited(solution.greedy)[2],
        target_met=solution.target_met,
    )


def candidates_for(judged: JudgedProblems, faults: _Faults) -> list[int]:
    """The positions of the probes that a suite may use.

    These are the valid probes of the pool, and the dense fp32 probes that the witness search found for the
    faults that `faults` selects. A found probe is included only if every headline fault has run on it.
    """
    problem, findings = judged
    headline = [finding.index for finding in findings if finding.is_headline]
    found = [
        at
        for at, finders in problem.found_probes.items()
        if any(map(faults, finders)) and ceiling(problem.probes[at]) == Exposure.VALUES
        if (problem.cells["outcome"][headline, at, 0, 0] != NOT_RUN).all()
    ]
    return sorted({*np.flatnonzero(problem.valid & problem.in_pool).tolist(), *found})


def instance_for(judged: JudgedProblems, probes: Sequence[int], faults: _Faults) -> CoverInstance:
    """The set-cover instance of these probes and the headline faults that `faults` selects."""
    problem, findings = judged
    rows = [finding.index for finding in findings if finding.is_headline and faults(finding.mutant)]
    return instance_of(problem, probes, suite_failures(problem)[np.ix_(rows, probes)])


def instance_of(problem: ProblemMatrix, probes: Sequence[int], kills: NDArray[np.bool_]) -> CoverInstance:
    """Build a set-cover instance from a fault-by-probe table. A probe costs its number of input elements."""
    elements = np.array([problem.probes[probe].elements for probe in probes])
    names = [problem.probes[probe].name for probe in probes]
    hedges = [[at for at, name in enumerate(names) if name.startswith(shape)] for shape in (BROAD, SHARP)]
    return CoverInstance(
        kills,
        elements * len(probes) + np.arange(len(probes)),
        list(filter(None, hedges)),
    )


def _named(problem: ProblemMatrix, chosen: Sequence[int]) -> list[NamedProbe]:
    rows = sorted((problem.probes[at] for at in chosen), key=lambda row: (row.elements, row.name))
    return [NamedProbe(row.name, probe_from_recipe(row.recipe)) for row in rows]
