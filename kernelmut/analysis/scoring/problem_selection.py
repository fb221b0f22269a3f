"""Which problems of the shipped census to score a checker on. Only some checkers have met all of them."""

from collections.abc import Sequence

from kernelmut.analysis.scoring.scores import has_inputs
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_verdicts
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol


def problems_run_by_all(
    judged: Sequence[JudgedProblems], checkers: Sequence[Checker]
) -> list[JudgedProblems]:
    """The problems that each of the protocols has met, or has no inputs for.

    A suite is scored on all, since one that lacks a problem lets its faults through. So is a protocol that
    has met none.
    """
    common = list(judged)
    for protocol in (checker for checker in checkers if isinstance(checker, Protocol)):
        if met := {each.problem.row.id for each in judged if _has_met(protocol, each.problem)}:
            common = [
                each
                for each in common
                if each.problem.row.id in met or not has_inputs(each.problem, protocol)
            ]
    return common


def _has_met(protocol: Protocol, problem: ProblemMatrix) -> bool:
    """A rejection is not enough, since it may come from one case that another protocol shares."""
    verdicts = case_verdicts(problem, protocol)[problem.original]
    return bool(verdicts) and None not in verdicts
