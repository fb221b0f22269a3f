"""Choose which of a problem's faults R3's prompt shows, and which faults every rung is scored on."""

from collections.abc import Sequence
from dataclasses import dataclass

from kernelmut.analysis.scoring.scores import headline_verdicts, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.errors import InputError
from kernelmut.matrix.rows import MutantRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.targets.target import Target
from kernelmut.support import hashing
from kernelmut.support.languages import Language, language_of

_SHOWN = 10


@dataclass(frozen=True)
class FaultSplit:
    """One problem's headline faults, split into those that the baseline checker misses and catches."""

    judged: JudgedProblems
    target: Target
    missed: Sequence[str]
    caught: Sequence[str]

    def choose_shown(self, seed: int) -> list[str]:
        """Choose up to ten faults for R3's prompt: at most half of the misses, and then caught faults."""

        def shuffled(ids: Sequence[str]) -> list[str]:
            return sorted(ids, key=lambda name: hashing.key("shown", seed, name))

        return shuffled([*shuffled(self.missed)[: len(self.missed) // 2], *shuffled(self.caught)][:_SHOWN])

    def rows(self, ids: Sequence[str]) -> list[MutantRow]:
        by_id = {row.id: row for row in self.judged.problem.mutants}
        return [by_id[name] for name in ids if name in by_id]


def faults_missed_by(baseline: Checker, judged: Sequence[JudgedProblems]) -> list[FaultSplit]:
    """A `FaultSplit` for each problem in which the baseline misses a fault.

    Lowered models are skipped, since they have no kernel source for a prompt to show.
    """
    found = []
    for each in (each for each in judged if not each.problem.row.lowering):
        if any(language_of(row.rule or "") is Language.CUDA for row in each.problem.mutants):
            raise takes_no_cuda(each.problem.row.id, ". Leave them out with --language triton")
        headline = headline_verdicts(verdicts_on(each, baseline))
        missed, caught = (
            [v.finding.mutant.id for v in headline if v.rejected is rejected] for rejected in (False, True)
        )
        if missed:
            found.append(FaultSplit(each, _stored_target(each.problem), missed, caught))
    return found


def takes_no_cuda(problem: str, advice: str = "") -> InputError:
    """The error for a problem with CUDA kernels. A prompt would show their comments, which name mistakes."""
    return InputError(f"`ladder` takes only Triton, and {problem} has CUDA kernels{advice}")


def _stored_target(problem: ProblemMatrix) -> Target:
    if problem.target is None:
        name = problem.row.id
        raise InputError(f"damaged matrix: the source that it holds for {name} does not declare that problem")
    require_own_source(problem.target)
    return problem.target


def require_own_source(target: Target) -> None:
    """Raise if a target's code is outside its declaring file, which is all that a prompt shows."""
    if target.substrate.is_elsewhere:
        raise InputError(f"`ladder` cannot take {target.id}, whose code is not in its schema's file")
