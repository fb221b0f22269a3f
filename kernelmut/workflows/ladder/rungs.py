"""Each rung's recipes, and the suite that they make."""

from collections.abc import Mapping, Sequence

from kernelmut.spec.probes.pool import NamedProbe
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.protocols.suite import Suite
from kernelmut.workflows.ladder.answers import Answers
from kernelmut.workflows.ladder.faults import FaultSplit
from kernelmut.workflows.ladder.recipes import RecipeOutcome, UnusableRecipe, answered_probes, random_probes
from kernelmut.workflows.ladder.validity import Gates

RUNGS = {
    "R0": "random inputs",
    "R1": "a generic prompt",
    "R2": "and the fault families",
    "R3": "and ten real mutants",
}

Recipes = Mapping[str, Sequence[Probe | UnusableRecipe]]
"""One rung's recipes, by problem."""


def written_recipes(answers: Answers, problems: Sequence[FaultSplit]) -> dict[str, Recipes]:
    """The recipes of R0 and of each answered rung. A problem that lacks any of those answers is left out."""
    rungs = answers.answered_rungs
    answered = [
        (faults.target, texts)
        for faults in problems
        for sheet in [answers.problems.get(faults.target.id)]
        for texts in [sheet.answered if sheet else {}]
        if texts.keys() >= set(rungs)
    ]
    inputs, seed = answers.inputs, answers.seed
    return {"R0": {target.id: random_probes(target, inputs, seed) for target, _ in answered}} | {
        rung: {target.id: answered_probes(target, texts[rung], inputs, seed) for target, texts in answered}
        for rung in rungs
    }


def through_gates(recipes: Recipes, gates: Mapping[str, Gates]) -> Recipes:
    """The same recipes, with each probe that is invalid or not yet tried replaced by an `UnusableRecipe`."""

    def through(entry: Probe | UnusableRecipe, own: Gates) -> Probe | UnusableRecipe:
        if isinstance(entry, UnusableRecipe):
            return entry
        return own.get(entry.recipe, UnusableRecipe(RecipeOutcome.NOT_RUN, "not tried yet")) or entry

    return {problem: [through(each, gates[problem]) for each in own] for problem, own in recipes.items()}


def suite_of(rung: str, recipes: Recipes) -> Suite:
    """A rung's usable recipes as a suite."""
    problems = {
        problem: [
            NamedProbe(f"ladder/{rung}/{number}", entry)
            for number, entry in enumerate(own, start=1)
            if isinstance(entry, Probe)
        ]
        for problem, own in recipes.items()
    }
    return Suite(f"ladder-{rung}", RUNGS[rung], problems)
