"""Read an earlier report or audit as a baseline. Mutants are matched by id, so moving a line is no change."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

from kernelmut.errors import InputError
from kernelmut.output.reports.record import PYTEST, REPORT_FORMAT_VERSION, CheckerResult, Report
from kernelmut.output.reports.regressions import EarlierResult, StoredCheck, StoredSummary
from kernelmut.support.stored import FileFormat, Stored
from kernelmut.support.user_files import read_json
from kernelmut.support.words import count, some_of
from kernelmut.workflows.pytest_audit.saved import AUDIT_FORMAT

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import MatrixSummary
    from kernelmut.output.reports.regressions import Scored


class _StoredBaseline(Stored):
    device: str | None = None
    matrix: StoredSummary | None = None
    protocols: list[StoredCheck]


_FORMAT = FileFormat(
    "a baseline",
    _StoredBaseline,
    REPORT_FORMAT_VERSION,
    advice="Make one with `kernelmut report --format json` or `audit --json`",
)


@dataclass(frozen=True)
class Baseline:
    """An earlier result, against which new survivors and other regressions are found."""

    path: Path
    survivors: dict[str, frozenset[str]]
    """The ids of the known survivors, by the name of the check."""
    device: str | None
    """The name of the device, without library versions."""
    earlier: dict[str, EarlierResult]
    """The baseline's other results for each check, such as the faults caught, by the name of the check."""

    @classmethod
    def read(cls, path: Path) -> Self:
        data = read_json(path)
        if isinstance(data, dict) and PYTEST in data:
            from kernelmut.output.reports.from_pytest import tally_of

            audit = AUDIT_FORMAT.parse(data, path)
            data = {"device": audit.device, "protocols": [dataclasses.asdict(tally_of(audit, {}, Path()))]}
        stored = _FORMAT.parse(data, path)
        if not (checks := stored.protocols):
            raise InputError(f"the baseline {path} scores no check")
        _require_distinct(check.name for check in checks)
        survivors = {check.name: frozenset(miss.id for miss in check.misses) for check in checks}
        earlier = {check.name: EarlierResult.of(check, stored.matrix) for check in checks}
        device = (stored.matrix or stored).device
        return cls(path, survivors, device and _name_of(device), earlier)

    def require(self, names: Iterable[str]) -> None:
        """Raise unless the baseline scored these checks, since every survivor would otherwise look new."""
        _require_distinct(names := list(names))
        for name in names:
            if name not in self.survivors:
                raise InputError(
                    f"the baseline {self.path} scores {some_of(list(self.survivors))}, and not {name}"
                )

    def lacks(self, check: str, survivor_id: str) -> bool:
        return survivor_id not in self.survivors[check]

    def regressions(self, scores: Sequence["Scored"], matrix: "MatrixSummary | None") -> list[str]:
        """Describe each regression since the baseline, other than new survivors, in a short phrase.

        `matrix` is None when the scores come from `audit --pytest`, which has no kill matrix.
        """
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
