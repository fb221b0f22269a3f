"""How a check's result has got worse since a baseline, beside its new survivors."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelmut.support.words import count, some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import Score
    from kernelmut.output.reports.record import CheckerResult

    Scored = Score | CheckerResult


class KnownMutants(NamedTuple):
    """Some programs of a baseline. One from an earlier release may give only their number."""

    ids: frozenset[str] | None
    total: int

    @classmethod
    def of(cls, ids: Iterable[Any] | None, total: Any) -> KnownMutants:
        return cls(None if ids is None else frozenset(map(str, ids)), int(total or 0))

    def beyond(self, now: Sequence[str], noun: str) -> str | None:
        """Those of `now` that it lacks, in words."""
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
    """None for a test suite's report from an earlier release."""
    unjudged: KnownMutants
    unsearched: KnownMutants
    mutants: int | None

    @classmethod
    def of(cls, check: Mapping[str, Any], matrix: Mapping[str, Any]) -> EarlierResult:
        """From a score or a report's entry, and the summary beside it."""
        funnel, rejected = matrix.get("funnel", {}), check.get("falsely_rejected")
        caught = [*check["caught"], *check.get("also_caught", ())] if "caught" in check else None
        unreached = KnownMutants.of(matrix.get("unreached"), funnel.get("unreached")) if matrix else None
        return cls(
            caught=KnownMutants.of(caught, check.get("detected")),
            falsely_rejected=KnownMutants.of(
                rejected and [each["id"] for each in rejected], check.get("false_rejections")
            ),
            unreached=KnownMutants.of(check["untested"], 0)
            if "untested" in check and not matrix
            else unreached,
            unjudged=KnownMutants.of(check.get("unjudged"), check.get("not_run")),
            unsearched=KnownMutants.of(check.get("unsearched"), funnel.get("not-run")),
            mutants=matrix.get("mutants"),
        )

    def regressions(self, now: Scored, unreached: Sequence[str], mutants: int | None) -> Iterator[str]:
        """A mutant may survive and be no miss: its witness may have been an input that the check dropped."""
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
        """What may be a new survivor, for all that is known. `survivors` are the baseline's."""
        known = {*survivors, *(self.unjudged.ids or ()), *(self.unsearched.ids or ())}
        if new := self.unjudged.beyond([name for name in now.unjudged if name not in known], "fault"):
            yield f"{now.name} has no verdict on {new}"
        known.update(now.unjudged)
        if new := self.unsearched.beyond([name for name in now.unsearched if name not in known], "mutant"):
            yield f"{now.name} may miss what no search has settled, which is {new}"
