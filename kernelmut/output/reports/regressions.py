"""Find the ways in which a check's result has got worse since a baseline, other than new survivors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from pydantic import Field

from kernelmut.support.stored import Stored
from kernelmut.support.words import count, some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import Score
    from kernelmut.output.reports.record import CheckerResult

    Scored = Score | CheckerResult


class _WithId(Stored):
    id: str


class StoredCheck(Stored):
    """The keys of one check's entry that are read when a report or an audit is used as a baseline.

    A list is None if the file is from an earlier release that did not write it.
    """

    name: str
    misses: list[_WithId]
    detected: int = 0
    not_run: int = 0
    false_rejections: int = 0
    caught: list[str] | None = None
    also_caught: tuple[str, ...] = ()
    falsely_rejected: list[_WithId] | None = None
    unjudged: list[str] | None = None
    unsearched: list[str] | None = None
    untested: list[str] | None = None


class StoredSummary(Stored):
    """The keys of a matrix's summary that are read when a report or an audit is used as a baseline."""

    device: str | None = None
    mutants: int | None = None
    funnel: dict[str, int] = Field(default_factory=dict)
    unreached: list[str] | None = None


class KnownMutants(NamedTuple):
    """A set of programs listed in a baseline.

    `ids` is None if an earlier release stored only their number.
    """

    ids: frozenset[str] | None
    total: int

    @classmethod
    def of(cls, ids: Iterable[str] | None, total: int) -> KnownMutants:
        return cls(None if ids is None else frozenset(ids), total)

    def beyond(self, now: Sequence[str], noun: str) -> str | None:
        """Describe the programs in `now` that are not in this set. None if there are none."""
        if self.ids is None:
            more = len(now) - self.total
            return f"{count(more, noun)} more, among {some_of(now)}" if more > 0 else None
        new = [name for name in now if name not in self.ids]
        return f"{count(len(new), noun)}: {some_of(new)}" if new else None


@dataclass(frozen=True)
class EarlierResult:
    """What a baseline says of one check."""

    caught: KnownMutants
    falsely_rejected: KnownMutants
    unreached: KnownMutants | None
    """The mutants that nothing ran. None in a test suite's report from an earlier release."""
    unjudged: KnownMutants
    unsearched: KnownMutants
    mutants: int | None

    @classmethod
    def of(cls, check: StoredCheck, matrix: StoredSummary | None) -> EarlierResult:
        """Build the result from one check's entry in a baseline, and the baseline's matrix summary."""
        funnel, rejected = matrix.funnel if matrix else {}, check.falsely_rejected
        caught = None if check.caught is None else [*check.caught, *check.also_caught]
        unreached = None if check.untested is None else KnownMutants.of(check.untested, 0)
        return cls(
            caught=KnownMutants.of(caught, check.detected),
            falsely_rejected=KnownMutants.of(
                None if rejected is None else [each.id for each in rejected], check.false_rejections
            ),
            unreached=KnownMutants.of(matrix.unreached, funnel.get("unreached", 0)) if matrix else unreached,
            unjudged=KnownMutants.of(check.unjudged, check.not_run),
            unsearched=KnownMutants.of(check.unsearched, funnel.get("not-run", 0)),
            mutants=matrix.mutants if matrix else None,
        )

    def regressions(self, now: Scored, unreached: Sequence[str], mutants: int | None) -> Iterator[str]:
        """Yield a phrase for each way in which `now` is worse than this result, other than new survivors.

        One way is that a mutant which was caught passes. If the check has dropped the input that was the
        mutant's only witness, the mutant is unwitnessed, and so is not listed as a survivor.
        """
        if lost := [name for name in now.also_passed if name in (self.caught.ids or ())]:
            yield f"{now.name} passes {count(len(lost), 'mutant')} that it detected before: {some_of(lost)}"
        fewer = self.caught.total - now.detected - now.not_run - len(now.unsearched)
        if self.caught.ids is None and self.mutants == mutants and fewer > 0:
            yield f"{now.name} detects {count(fewer, 'fault')} fewer, among as many mutants"
        if new := self.falsely_rejected.beyond([each.id for each in now.falsely_rejected], "correct program"):
            yield f"{now.name} newly rejects {new}"
        if self.unreached and (new := self.unreached.beyond(unreached, "mutant")):
            yield f"no test or input runs some new code, which has {new}"

    def unknowns(self, now: Scored, survivors: Collection[str]) -> Iterator[str]:
        """Yield phrases for the newly unjudged or unsearched mutants, any of which may be a new survivor.

        `survivors` holds the ids of the baseline's survivors.
        """
        known = {*survivors, *(self.unjudged.ids or ()), *(self.unsearched.ids or ())}
        if new := self.unjudged.beyond([name for name in now.unjudged if name not in known], "fault"):
            yield f"{now.name} has no verdict on {new}"
        known.update(now.unjudged)
        if new := self.unsearched.beyond([name for name in now.unsearched if name not in known], "mutant"):
            yield f"{now.name} may miss what no search has settled, which is {new}"
