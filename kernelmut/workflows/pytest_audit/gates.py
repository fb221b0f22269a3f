"""Run varied calls on the original, and keep the answers until the audit has finished."""

import copy
import json
import math
import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelmut.support import hashing
from kernelmut.support.files import write_atomically
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.messages import CallGate, GatesAnswer, MeasureGates, VariedCall
from kernelmut.workflows.pytest_audit.workers import WorkerSlot

_GATE_SECONDS = 120.0


class GateStore:
    """The gates of varied calls, beside the expected values that workers save in the same folder.

    A resumed audit reads them, so one whose time runs out while calls are varied still makes progress.
    """

    def __init__(self, folder: Path, journal: Journal) -> None:
        self.advance: Callable[[], None] = lambda: None
        self._folder, self._journal = folder, journal
        self.skipped = 0
        """How many settings were not run for lack of time."""
        self._ending: threading.Event | None = None
        self._locks: dict[str, threading.Lock] = {}
        # Expected values are named by their call alone, so those of another audit must not stay.
        if not (owner := folder / f"{journal.path.stem}.owner").exists():
            self.discard()
            write_atomically(owner, b"")
            write_atomically(folder / ".gitignore", b"*\n")

    def until(self, ending: threading.Event) -> "GateStore":
        """A view that reports no progress, and finds every call invalid once this event is set."""
        view = copy.copy(self)
        view.advance, view._ending = lambda: None, ending
        return view

    def holds(self, calls: Sequence[VariedCall], *, by_reference: bool) -> bool:
        key = _key(calls, by_reference)
        return (self._folder / f"{key}.json").exists() and bool(self._journal.get("gated", key))

    def measure(self, slot: WorkerSlot, calls: Sequence[VariedCall], *, by_reference: bool) -> GatesAnswer:
        if self._ending and self._ending.is_set():
            return {"outcome": "gated", "gates": []}
        key = _key(calls, by_reference)
        file = self._folder / f"{key}.json"
        answer: GatesAnswer
        with self._locks.setdefault(key, threading.Lock()):
            if self.holds(calls, by_reference=by_reference):
                answer = json.loads(file.read_bytes())
            else:
                answer = slot.ask(MeasureGates(list(calls), by_reference), None, _GATE_SECONDS)
                if answer["outcome"] != "no-memory":
                    write_atomically(file, json.dumps(answer).encode())
                    self._journal.put("gated", key, True)
        self.advance()
        return answer

    def discard(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)


def partly_written(gate: CallGate) -> set[tuple[str, int]]:
    """The results in which a call leaves elements uninitialised. A one-element placeholder does not count."""
    return {
        (part, at)
        for part, results in gate["parts"].items()
        for at, each in enumerate(results)
        if "unwritten" in each and math.prod(each["shape"]) > 1
    }


def _key(calls: Sequence[VariedCall], by_reference: bool) -> str:
    return hashing.digest([call["key"] for call in calls], by_reference)[:16]
