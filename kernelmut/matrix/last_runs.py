"""What the last run of each problem selected, and whether it failed. The tables hold every run's results."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.support import user_files
from kernelmut.support.files import replace_atomically

LAST_RUNS_FILE = "last-runs.json"


class LastRun(NamedTuple):
    unselected: frozenset[str] = frozenset()
    """The ids of the programs that only earlier runs selected. With the original's, none is scored."""
    failure: str | None = None


def read_last_runs(folder: Path) -> dict[str, LastRun]:
    """By problem id. One that took every stored program, and did not fail, has no entry."""
    path = folder / LAST_RUNS_FILE
    if not path.is_file():
        return {}
    try:
        return {
            problem: LastRun(
                frozenset(map(str, each["unselected"])), each["failure"] and str(each["failure"])
            )
            for problem, each in user_files.read_json(path).items()
        }
    except (InputError, AttributeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged. Remove it, and run the audit again") from error


def note_last_runs(folder: Path, changes: Mapping[str, LastRun]) -> None:
    """The caller holds the folder's lock."""
    before = read_last_runs(folder)
    after = {problem: each for problem, each in (before | dict(changes)).items() if each != LastRun()}
    if after != before:
        data = {
            name: each._asdict() | {"unselected": sorted(each.unselected)} for name, each in after.items()
        }
        replace_atomically(folder / LAST_RUNS_FILE, json.dumps(data, indent=1).encode())


def note_failures(folder: Path, failures: Mapping[str, str]) -> None:
    """Given the reason by problem id. The caller holds the folder's lock."""
    known = read_last_runs(folder)
    note_last_runs(
        folder, {name: known.get(name, LastRun())._replace(failure=why) for name, why in failures.items()}
    )
