"""Which mutants each problem's last run selected, and whether that run failed.

The matrix's tables cannot tell this, because they accumulate the results of all runs.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelmut.support.files import replace_atomically
from kernelmut.support.stored import FileFormat, Stored

LAST_RUNS_FILE = "last-runs.json"


class LastRun(NamedTuple):
    """The stored mutants that a problem's last run did not select, and why that run failed, if it did."""

    unselected: frozenset[str] = frozenset()
    """The ids of the programs that only earlier runs selected.

    If the original is among them, the whole problem is left out of scores.
    """
    failure: str | None = None


class _StoredRun(Stored):
    unselected: list[str]
    failure: str | None


_FORMAT = FileFormat(
    "a record of the last runs", dict[str, _StoredRun], advice="Remove it, and run the audit again"
)


def read_last_runs(folder: Path) -> dict[str, LastRun]:
    """Read each problem's last run. A run that selected every mutant and did not fail has no entry."""
    path = folder / LAST_RUNS_FILE
    stored = _FORMAT.read(path) if path.is_file() else {}
    return {problem: LastRun(frozenset(each.unselected), each.failure) for problem, each in stored.items()}


def note_last_runs(folder: Path, changes: Mapping[str, LastRun]) -> None:
    """Record these problems' last runs. The caller holds the folder's lock."""
    before = read_last_runs(folder)
    after = {problem: each for problem, each in (before | dict(changes)).items() if each != LastRun()}
    if after != before:
        data = {
            name: {"unselected": sorted(each.unselected), "failure": each.failure}
            for name, each in after.items()
        }
        replace_atomically(folder / LAST_RUNS_FILE, json.dumps(data, indent=1).encode())


def note_failures(folder: Path, failures: Mapping[str, str]) -> None:
    """Record why these problems' last runs failed. The caller holds the folder's lock."""
    known = read_last_runs(folder)
    note_last_runs(
        folder, {name: known.get(name, LastRun())._replace(failure=why) for name, why in failures.items()}
    )
