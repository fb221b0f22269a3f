"""The saved verdicts, and the figures that they add up to."""

import json
import statistics
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.check.items import BUNDLED, GROUPS, Item
from kernelmut.errors import InputError
from kernelmut.support.files import write_atomically

Record = dict[str, Any]
CRASHED, CUT_OFF = "crashed", "cut-off"
"""Beside the verdicts of `check`: it raised or died itself, or the time limit came while it ran."""

LEAST_BUGS = 5
LEAST_FAULTS_FAILED = 0.99
MOST_WARM_SECONDS = 2.0
MOST_SECONDS_FOR_A_REFERENCE = 120


def is_surprise(group: str, expected: str, record: Record) -> bool:
    if group == "references":
        is_fair = record["verdict"] in (expected, "unrefereeable")
        return not is_fair or record["seconds"] > MOST_SECONDS_FOR_A_REFERENCE
    return bool(record["verdict"] != expected)


class Results:
    """One device's records. A record counts only for the files that it was measured on."""

    def __init__(self, path: Path, items: Mapping[str, list[Item]], environment: str) -> None:
        self._path = path
        saved = json.loads(path.read_bytes()) if path.exists() else {"environment": environment, "items": {}}
        if saved["environment"] != environment:
            raise InputError(f"{path} was measured on {saved['environment']}: give another --out")
        self._environment = environment
        self._runs: list[Record] = saved.get("runs", [])
        self._records: dict[str, dict[str, Record]] = {
            group: saved["items"].get(group, {}) for group in GROUPS
        }
        self._listed = {group: saved.get("summary", {}).get(group, {}).get("items", 0) for group in GROUPS}
        for group, listed in items.items():
            self._listed[group] = len(listed)
            contents = {item.name: item.content for item in listed}
            kept = self._records[group].items()
            self._records[group] = {
                name: each for name, each in kept if contents.get(name) == each["content"]
            }

    def is_due(self, item: Item, *, retry: bool) -> bool:
        record = self._records[item.group].get(item.name, {"verdict": CUT_OFF})
        return record["verdict"] == CUT_OFF or (retry and is_surprise(item.group, item.expected, record))

    def begin_run(self, **settings: object) -> None:
        self._runs.append(settings)

    def add(self, item: Item, record: Record) -> None:
        record = {"expected": item.expected, "about": item.about, **record}
        record |= {"content": item.content, "run": len(self._runs) - 1}
        earlier = self._records[item.group].get(item.name, {})
        # A retry must not hide what the first try said.
        if (first := earlier.get("first_verdict", earlier.get("verdict", CUT_OFF))) != CUT_OFF:
            record["first_verdict"] = first
        if item.group in (*BUNDLED, "references") and not is_surprise(item.group, item.expected, record):
            del record["detail"]
        self._records[item.group][item.name] = record
        self._save()

    def summary(self) -> dict[str, Record]:
        summary = {
            group: _counts(group, self._records[group], listed) for group, listed in self._listed.items()
        }
        summary["bugs"] |= _bugs(self._records["bugs"])
        summary["faults"] |= _faults(
            self._records["faults"], self._records["substrates"], summary["faults"]["items"]
        )
        summary["speed"] |= _speed(self._records["speed"], summary["speed"]["items"])
        return summary

    def _save(self) -> None:
        """An item on each line, which keeps the file short and its diffs readable."""
        head = {"environment": self._environment, "summary": self.summary(), "runs": self._runs}
        groups = ",\n".join(
            f'  "{group}": {{\n'
            + ",\n".join(f"    {json.dumps(name)}: {json.dumps(each)}" for name, each in records.items())
            + "\n  }"
            for group, records in self._records.items()
        )
        text = json.dumps(head, indent=1).removesuffix("\n}") + f',\n "items": {{\n{groups}\n }}\n}}\n'
        write_atomically(self._path, text.encode())


def _counts(group: str, records: Mapping[str, Record], listed: int) -> Record:
    finished = {name: each for name, each in records.items() if each["verdict"] != CUT_OFF}
    surprises = [name for name, each in finished.items() if is_surprise(group, each["expected"], each)]
    return {
        "items": listed,
        "not_run": listed - len(finished),
        "verdicts": dict(Counter(each["verdict"] for each in finished.values())),
        "scaled_passes": sum(each["verdict"] == "pass" and each["scaled"] for each in finished.values()),
        "most_seconds": max((each.get("seconds", 0) for each in finished.values()), default=None),
        "surprises": surprises,
        "met": 0 < len(finished) == listed and not surprises,
    }


def _bugs(records: Mapping[str, Record]) -> Record:
    """A failure before the fix means something only if the fix passes."""
    verdicts = {name: each["verdict"] for name, each in records.items()}
    numbers = sorted({int(name.partition("/")[0]) for name in records})
    shown = [
        n for n in numbers if (verdicts.get(f"{n}/before"), verdicts.get(f"{n}/fixed")) == ("fail", "pass")
    ]
    return {"told_from_their_fixes": shown, "met": len(shown) >= LEAST_BUGS}


def _faults(records: Mapping[str, Record], originals: Mapping[str, Record], listed: int) -> Record:
    """An error is no detection, and neither is a failure where the original fails too."""
    finished = sum(each["verdict"] != CUT_OFF for each in records.values())
    rejected = {name for name, each in originals.items() if each["verdict"] == "fail"}
    counted = [each for name, each in records.items() if name.partition(":")[0] not in rejected]
    detected = sum(each["verdict"] == "fail" for each in counted)
    return {
        "detected": detected,
        "share": round(detected / finished, 4) if finished else None,
        "met": bool(listed) and detected >= LEAST_FAULTS_FAILED * listed,
    }


def _speed(records: Mapping[str, Record], listed: int) -> Record:
    """Only a pass at the official sizes has done all the work."""
    whole = [each for each in records.values() if each["verdict"] == "pass" and not each["scaled"]]
    seconds = [each["warm_seconds"] for each in whole]
    median = round(statistics.median(seconds), 2) if seconds else None
    return {
        "timed": len(seconds),
        "median_warm_seconds": median,
        "most_warm_seconds": round(max(seconds), 2) if seconds else None,
        "met": median is not None and len(seconds) == listed and median <= MOST_WARM_SECONDS,
    }
