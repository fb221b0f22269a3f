"""Compare two checkers: which faults only one catches, and whether its inputs or tolerance are the reason."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelmut.analysis.scoring.scores import headline_verdicts, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.rows import MutantRow
from kernelmut.matrix.verdicts import Rejected
from kernelmut.mutation.rule import FAMILIES
from kernelmut.spec.protocols.lookup import Checker, has_tolerance
from kernelmut.spec.protocols.protocol import Protocol


@dataclass(frozen=True)
class CaughtFault:
    """A fault that only one of two checkers catches."""

    id: str
    family: str
    rule: str
    by: str | None
    """Why only one checker catches the fault: its `inputs` or its `tolerance`. None if that is unknown."""


@dataclass(frozen=True)
class Gain:
    """How many more faults the second checker detects than the first. `faults` is the other fields' sum.

    `unsplit` is the part that the stored results cannot attribute to either `inputs` or `tolerance`.
    """

    faults: int
    inputs: int
    tolerance: int
    unsplit: int


@dataclass(frozen=True)
class Difference:
    """Two checkers compared on the faults that both score."""

    first: str
    second: str
    device: str
    common: int
    """The number of faults on which both checkers have a verdict."""
    first_detected: int
    second_detected: int
    gain: Gain
    families: dict[str, Gain]
    only_first: list[CaughtFault]
    only_second: list[CaughtFault]


class _Steps(NamedTuple):
    """Whether one fault is rejected by the first checker, by the second, and by a mix of the two.

    The mix, `between`, has the second checker's inputs and the first checker's tolerance.
    """

    mutant: MutantRow
    first: bool
    between: Rejected
    second: bool


def difference(judged: Sequence[JudgedProblems], first: Checker, second: Checker, device: str) -> Difference:
    """Compare two checkers, and split the second's gain into parts due to its inputs and to its tolerance."""
    faults = [steps for each in judged for steps in _steps(each, first, second)]
    return Difference(
        first=first.name,
        second=second.name,
        device=device,
        common=len(faults),
        first_detected=sum(fault.first for fault in faults),
        second_detected=sum(fault.second for fault in faults),
        gain=_gain(faults),
        families={name: _gain([f for f in faults if f.mutant.family == name]) for name in FAMILIES},
        only_first=[_caught(fault) for fault in faults if fault.first > fault.second],
        only_second=[_caught(fault) for fault in faults if fault.second > fault.first],
    )


def _steps(judged: JudgedProblems, first: Checker, second: Checker) -> Iterator[_Steps]:
    def said(checker: Checker) -> dict[MutantRow, Rejected]:
        return {
            each.finding.mutant: each.rejected for each in headline_verdicts(verdicts_on(judged, checker))
        }

    between: dict[MutantRow, Rejected] = {}
    if has_tolerance(first) and has_tolerance(second):
        own, other = (each.procedure(judged.problem.row.substrate) for each in (second, first))
        # If either checker compares no values, there is no tolerance to swap.
        if own.compares_values and other.compares_values:
            between = said(Protocol(second.name, own.with_tolerances_of(other)))
    by_second = said(second)
    for mutant, by_first in said(first).items():
        if by_first is not None and (rejected := by_second.get(mutant)) is not None:
            yield _Steps(mutant, by_first, between.get(mutant), rejected)


def _gain(faults: Sequence[_Steps]) -> Gain:
    total = sum(fault.second - fault.first for fault in faults)
    inputs = sum(fault.between - fault.first for fault in faults if fault.between is not None)
    tolerance = sum(fault.second - fault.between for fault in faults if fault.between is not None)
    return Gain(total, inputs, tolerance, total - inputs - tolerance)


def _caught(fault: _Steps) -> CaughtFault:
    by = None if fault.between is None else "inputs" if fault.between == fault.second else "tolerance"
    return CaughtFault(fault.mutant.id, str(fault.mutant.family), str(fault.mutant.rule), by)
