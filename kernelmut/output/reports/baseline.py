"""What an earlier report or audit already knew, by ids that outlast moved lines."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from kernelmut.errors import InputError
from kernelmut.output.reports.record import PYTEST, REPORT_FORMAT_VERSION, CheckerResult, Report
from kernelmut.output.reports.regressions import EarlierResult
from kernelmut.support.user_files import read_json
from kernelmut.support.words import count, some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import MatrixSummary
    from kernelmut.output.reports.regressions import Scored


@dataclass(frozen=True)
class Baseline:
    path: Path
    survivors: dict[str, frozenset[str]]
    """Their ids, by the name of the check."""
    device: str | None
    """Its name, with no versions."""
    earlier: dict[str, EarlierResult]
    """All else that it says of each check."""

    @classmethod
    def read(cls, path: Path) -> Self:
        data = read_json(path)
        try:
            if data.get("format_version", 1) > REPORT_FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {data['format_version']}, newer than this kernelmut reads"
                )
            checks, summary = _checks_in(data), data.get("matrix") or {}
            _require_distinct(check["name"] for check in checks)
            survivors = {str(c["name"]): frozenset(miss["id"] for miss in c["misses"]) for c in checks}
            earlier = {str(check["name"]): EarlierResult.of(check, summary) for check in checks}
            device = (summary or data).get("device")
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise InputError(
                f"{path} is no baseline: make one with `kernelmut report --format json` or `audit --json`"
            ) from error
        if not survivors:
            raise InputError(f"the baseline {path} scores no check")
        return cls(path, survivors, _name_of(device) if isinstance(device, str) else None, earlier)

    def require(self, names: Iterable[str]) -> None:
        """Against a check that it never scored, every survivor would pass for new."""
        _require_distinct(names := list(names))
        for name in names:
            if name not in self.survivors:
                raise InputError(
                    f"the baseline {self.path} scores {some_of(list(self.survivors))}, and not {name}"
                )

    def lacks(self, check: str, survivor_id: str) -> bool:
        return survivor_id not in self.survivors[check]

    def regressions(self, scores: Sequence["Scored"], matrix: "MatrixSummary | None") -> list[str]:
        """What has got worse beside new survivors, as clauses. A test suite has no matrix."""
        found: list[str] = []
        for each in scores:
            unreached = (
                matrix.unreached if matrix else each.untested if isinstance(each, CheckerResult) else []
            )
            found += self.earlier[each.name].regressions(each, unreached, matrix.mutants if matrix else None)
        return list(dict.fromkeys(found))

    def applied_to(self, report: Report) -> Report:
        self.require(tally.name for tally in report.protocols)
        marked = list(map(self._marked, report.protocols))
        notes = list(report.notes)
        notes += (f"Since the baseline, {e}." for e in self.regressions(report.protocols, report.matrix))
        if self.device not in (None, _name_of(report.device)) and any(each.new_misses for each in marked):
            notes.append(f"The baseline was measured on {self.device}, so a survivor may only seem new.")
        return dataclasses.replace(report, notes=notes, protocols=marked, baseline=str(self.path))

    def _marked(self, tally: CheckerResult) -> CheckerResult:
        misses = [dataclasses.replace(each, new=self.lacks(tally.name, each.id)) for each in tally.misses]
        fixed = len(self.survivors[tally.name].intersection(tally.caught))
        notes = [f"It now catches {count(fixed, 'survivor')} of the baseline."] * bool(fixed)
        return dataclasses.replace(tally, misses=misses, notes=tally.notes + notes)


def _require_distinct(names: Iterable[str]) -> None:
    for name, uses in Counter(names).items():
        if uses > 1:
            raise InputError(f"a baseline knows checks by name, and {uses} are named {name}: rename a file")


def _name_of(device: str) -> str:
    return device.partition(",")[0]


def _checks_in(data: dict[str, Any]) -> list[dict[str, Any]]:
    if PYTEST not in data:
        return list(data["protocols"])
    from kernelmut.output.reports.from_pytest import tally_of

    return [dataclasses.asdict(tally_of(data, {}, Path()))]
