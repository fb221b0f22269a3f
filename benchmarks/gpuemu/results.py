"""The results file, which is written again whenever an entry has more to say."""

import contextlib
import json
import math
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.gpuemu.corpus import Entry
from benchmarks.gpuemu.trial import CORRECT, FAULTY, STRATEGIES
from kernelmut.support.files import write_atomically
from kernelmut.workflows.census.mutants import mutant_id

_Json = dict[str, Any]
_PASSED, _FAILED = ".", "x"


class Results:
    def __init__(self, path: Path, entries: Sequence[Entry], *, reduced: bool) -> None:
        self._path, self._reduced = path, reduced
        self._started, self._lock = time.monotonic(), threading.Lock()
        self.device: str | None = None
        self.entries: dict[str, _Json] = {entry.name: {"has_twin": bool(entry.twin)} for entry in entries}
        self.errors: list[str] = []

    def add(self, entry: Entry, step: str, found: object) -> None:
        with self._lock:
            self.entries[entry.name][step] = found
        self._write()

    @contextlib.contextmanager
    def surviving(self, entry: Entry, step: str) -> Iterator[None]:
        """An error in one step of one entry is recorded, and costs no other."""
        try:
            yield
        except Exception as error:
            self.errors.append(f"{entry.name}, {step}: {type(error).__name__}: {error}")
            self._write()

    def _write(self) -> None:
        with self._lock:
            document = {
                "device": self.device,
                "reduced": self._reduced,
                "seconds": round(time.monotonic() - self._started, 1),
                "errors": self.errors,
                "totals": self.totals(),
                "entries": self.entries,
            }
            write_atomically(self._path, f"{json.dumps(_finite(document), indent=1)}\n".encode())

    def totals(self) -> _Json:
        """Each is a pair: so many, of so many. An entry that was not judged counts against us."""
        entries = list(self.entries.values())
        failures = [own.get("oracle", {}).get("twin_failures", 0) for own in entries if own["has_twin"]]

        def failed(strategy: str, side: str) -> list[int]:
            marks = "".join(own.get("strategies", {}).get(strategy, {}).get(side, "") for own in entries)
            return [marks.count(_FAILED), len(marks)]

        return {
            "flagged": [sum(count > 0 for count in failures), len(failures)],
            "passed": [sum(own.get("oracle", {}).get("passed", False) for own in entries), len(entries)],
            "replayed": [sum(own.get("replay", {}).get("identical", 0) for own in entries), sum(failures)],
            "strategies": {
                name: {side: failed(name, side) for side in (FAULTY, CORRECT)} for name in STRATEGIES
            },
        }


def as_marks(failed: dict[str, dict[str, list[bool]]]) -> _Json:
    """A character for each case."""
    return {
        strategy: {
            side: "".join(_FAILED if fails else _PASSED for fails in own) for side, own in sides.items()
        }
        for strategy, sides in failed.items()
    }


def describe_twin(entry: Entry) -> _Json:
    assert entry.twin
    if (edit := entry.edit) is None:
        return {"fault": entry.twin.fault}
    site = {name: getattr(edit, name) for name in ("rule", "function", "before", "after")}
    return {"fault": entry.twin.fault, "mutant": mutant_id(entry.target, edit), **site}


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
