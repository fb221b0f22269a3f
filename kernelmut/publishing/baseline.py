"""The survivors that an earlier report or audit already knew, by ids that outlast moved lines."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kernelmut.errors import InputError
from kernelmut.publishing.record import PYTEST, REPORT_FORMAT_VERSION, Report, Tally
from kernelmut.user_files import read_json
from kernelmut.words import count, some_of


@dataclass(frozen=True)
class Baseline:
    path: Path
    survivors: dict[str, frozenset[str]]
    """Their ids, by the name of the check."""

    @classmethod
    def read(cls, path: Path) -> Self:
        data = read_json(path)
        try:
            if data.get("format_version", 1) > REPORT_FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {data['format_version']}, newer than this kernelmut reads"
                )
            survivors = _survivors_in(data)
        except (KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path} is no baseline: make one with `kernelmut report --format json` or `audit --json`"
            ) from error
        if not survivors:
            raise InputError(f"the baseline {path} scores no check")
        return cls(path, survivors)

    def require(self, names: Iterable[str]) -> None:
        """Against a check that it never scored, every survivor would pass for new."""
        for name in names:
            if name not in self.survivors:
                raise InputError(
                    f"the baseline {self.path} scores {some_of(list(self.survivors))}, and not {name}"
                )

    def lacks(self, check: str, survivor_id: str) -> bool:
        return survivor_id not in self.survivors[check]

    def applied_to(self, report: Report) -> Report:
        self.require(tally.name for tally in report.protocols)
        marked = list(map(self._marked, report.protocols))
        return dataclasses.replace(report, protocols=marked, baseline=str(self.path))

    def _marked(self, tally: Tally) -> Tally:
        misses = [dataclasses.replace(each, new=self.lacks(tally.name, each.id)) for each in tally.misses]
        fixed = len(self.survivors[tally.name].intersection(tally.caught))
        notes = [f"It now catches {count(fixed, 'survivor')} of the baseline."] * bool(fixed)
        return dataclasses.replace(tally, misses=misses, notes=tally.notes + notes)


def _survivors_in(data: dict[str, Any]) -> dict[str, frozenset[str]]:
    if PYTEST in data:
        return {PYTEST: frozenset(edit["id"] for edit in data["edits"] if edit["status"] == "witnessed")}
    return {
        str(check["name"]): frozenset(miss["id"] for miss in check["misses"]) for check in data["protocols"]
    }
