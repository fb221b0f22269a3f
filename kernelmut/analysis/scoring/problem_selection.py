"""Choose the problems of the shipped census to score on, since most checkers have run on only some."""

import dataclasses
from collections.abc import Sequence

from kernelmut.analysis.scoring.scores import Score, has_inputs, language_rates, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_verdicts
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol


def problems_run_by_all(
    judged: Sequence[JudgedProblems], checkers: Sequence[Checker]
) -> list[JudgedProblems]:
    """The problems that each protocol among `checkers` has either run on or has no inputs for.

    Suites exclude no problem, since a suite that lacks a problem misses its faults. A protocol that has run
    on no problem at all is ignored too.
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


def with_rates_apart(score: Score, checker: Checker, apart: Sequence[JudgedProblems]) -> Score:
    """The score, with a rate for each language of the problems `apart`, which its other figures leave out.

    A language in which the checker scores no fault gets no rate.
    """
    verdicts = [verdicts_on(each, checker) for each in problems_run_by_all(apart, [checker])]
    rates = language_rates(verdicts, checker, in_headline=False)
    scored = {name: own for name, own in rates.items() if own.scored}
    return dataclasses.replace(score, languages=score.languages | scored)


def _has_met(protocol: Protocol, problem: ProblemMatrix) -> bool:
    """Whether the original has a verdict on every case of a protocol.

    An overall rejection would not show that the protocol has run: it may come from a case that another
    protocol shares.
    """
    verdicts = case_verdicts(problem, protocol)[problem.original]
    return bool(verdicts) and None not in verdicts
