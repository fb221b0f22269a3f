"""Two checkers side by side: the faults that only one catches, and whether inputs or tolerance did it."""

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
    """`inputs` or `tolerance`: which difference decided it. None if the stored cells cannot tell."""


@dataclass(frozen=True)
class Gain:
    """The faults that the second checker detects, less those of the first. The three parts sum to it."""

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
    """The faults that both score."""
    first_detected: int
    second_detected: int
    gain: Gain
    families: dict[str, Gain]
    only_first: list[CaughtFault]
    only_second: list[CaughtFault]


class _Steps(NamedTuple):
    """One fault's verdicts, as first the inputs and then the tolerance change."""

    mutant: MutantRow
    first: bool
    between: Rejected
    second: bool


def difference(judged: Sequence[JudgedProblems], first: Checker, second: Checker, device: str) -> Difference:
    """Compare two checkers, and split the gain of the second into its inputs and its tolerance."""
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
        # With one of them comparing nothing, there is no tolerance to carry over.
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
