"""Score every rung on the same faults."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kernelmut.analysis.scoring.scores import Rate, ScoredProgram, rate, verdicts_on
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.tables import Matrix
from kernelmut.matrix.verdicts import rejects
from kernelmut.spec.probes.recipe import Probe
from kernelmut.workflows.ladder.answers import Answers
from kernelmut.workflows.ladder.faults import FaultSplit
from kernelmut.workflows.ladder.recipes import RecipeOutcome, UnusableRecipe
from kernelmut.workflows.ladder.rungs import RUNGS, Recipes, suite_of, through_gates
from kernelmut.workflows.ladder.validity import stored_gates


@dataclass(frozen=True)
class Discarded:
    """A recipe that was not used, and why."""

    problem: str
    number: int
    """The recipe's position in the answer, counted from 1."""
    fate: str
    reason: str
    probe: Probe | None


@dataclass(frozen=True)
class Rung(Rate):
    """One rung's detection, and what became of its recipes."""

    name: str
    description: str
    false_rejections: int
    recipes: dict[str, int]
    """How many recipes had each `RecipeOutcome`."""
    discarded: list[Discarded]
    problems: dict[str, Rate]


def shown_mutants(answers: Answers, problems: Sequence[FaultSplit]) -> dict[str, list[str]]:
    """The mutants in R3's prompt for each problem: those on record, or else those that would be chosen."""
    return {
        faults.target.id: sheet.shown if sheet else faults.choose_shown(answers.seed)
        for faults in problems
        for sheet in [answers.problems.get(faults.target.id)]
    }


def score_rungs(
    matrix: Matrix,
    problems: Sequence[FaultSplit],
    shown: Mapping[str, Sequence[str]],
    written: Mapping[str, Recipes],
) -> list[Rung]:
    """Score each rung on the faults that have run every usable recipe of every rung.

    One catch is enough for a verdict, but counting such faults early would bias an interrupted run: it would
    have its catches, and none of its misses.
    """
    gates = stored_gates(matrix, [faults.judged.problem for faults in problems])
    gated = {rung: through_gates(recipes, gates) for rung, recipes in written.items()}
    scored: dict[str, dict[str, list[ScoredProgram]]] = {rung: {} for rung in RUNGS}
    false_rejections: Counter[str] = Counter()
    for faults in problems:
        problem = faults.target.id
        verdicts = {rung: _verdicts(faults, rung, gated.get(rung, {}).get(problem)) for rung in RUNGS}
        wanted = set(faults.missed) - set(shown[problem])
        indices = [finding.index for finding in faults.judged.findings if finding.mutant.id in wanted]
        whole = {at for at in indices if all(None not in verdicts[rung][at].cases for rung in gated)}
        for rung, own in verdicts.items():
            scored[rung][problem] = [
                own[at] if at in whole else own[at]._replace(rejected=None) for at in indices
            ]
            false_rejections[rung] += sum(
                bool(v.rejected) for v in own if v.finding.mutant.kind != ProgramKind.FAULT
            )

    def rung_score(rung: str) -> Rung:
        entries = [
            (problem, number, before, after)
            for problem, own in written.get(rung, {}).items()
            for number, (before, after) in enumerate(zip(own, gated[rung][problem], strict=True), start=1)
        ]
        fates = Counter(
            after.fate if isinstance(after, UnusableRecipe) else RecipeOutcome.USED for *_, after in entries
        )
        return Rung(
            **vars(rate(fault for own in scored[rung].values() for fault in own)),
            name=rung,
            description=RUNGS[rung],
            false_rejections=false_rejections[rung],
            recipes={fate.value: fates[fate] for fate in RecipeOutcome},
            discarded=[
                Discarded(problem, number, *after, before if isinstance(before, Probe) else None)
                for problem, number, before, after in entries
                if isinstance(after, UnusableRecipe) and after.fate != RecipeOutcome.NOT_RUN
            ],
            problems={problem: rate(own) for problem, own in scored[rung].items()},
        )

    return list(map(rung_score, RUNGS))


def _verdicts(
    faults: FaultSplit, rung: str, recipes: Sequence[Probe | UnusableRecipe] | None
) -> list[ScoredProgram]:
    """One rung's verdict on each program. An unusable recipe counts as an input that catches nothing."""
    if recipes is None:
        spent: list[bool | None] = [None]
    else:
        spent = [
            None if each.fate == RecipeOutcome.NOT_RUN else False
            for each in recipes
            if isinstance(each, UnusableRecipe)
        ]
    suite = suite_of(rung, {faults.target.id: recipes or []})
    has_probes = bool(suite.problems[faults.target.id])
    return [
        verdict._replace(cases=cases, rejected=rejects(cases))
        for verdict in verdicts_on(faults.judged, suite)
        for cases in [[*(verdict.cases if has_probes else []), *spent]]
    ]
