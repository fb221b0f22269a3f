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
    """The problems that every one of the protocols has run on, or has no inputs for.

    Suites narrow nothing, since a suite that lacks a problem misses its faults. Nor does a protocol that has
    run on no problem.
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
    """Whether the original has run every case of a protocol. One rejection may come from a shared case."""
    verdicts = case_verdicts(problem, protocol)[problem.original]
    return bool(verdicts) and None not in verdicts
