"""An audit's results, appended to a file as they come, so that it can resume and run only what is missing."""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from kernelmut.support.files import writing

Entry = tuple[str, str, object]


class Journal:
    """An append-only store of JSON values by kind and name. A later line overrides an earlier one."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self._entries: dict[str, dict[str, Any]] = {}
        self._preceding: Callable[[], Iterable[Entry]] = tuple
        lines = path.read_bytes().splitlines() if path.is_file() else []
        for line in lines:
            # A run that was killed may have left half a line.
            with contextlib.suppress(ValueError, TypeError):
                kind, name, value = json.loads(line)
                self._entries.setdefault(kind, {})[name] = value

    def all(self, kind: str) -> dict[str, Any]:
        with self._lock:
            return dict(self._entries.get(kind, {}))

    def get(self, kind: str, name: str) -> Any:
        return self._entries.get(kind, {}).get(name)

    def put(self, kind: str, name: str, value: object) -> None:
        with self._lock, writing(self.path):
            for entry in (*self._preceding(), (kind, name, value)):
                self._entries.setdefault(entry[0], {})[entry[1]] = entry[2]
                with self.path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps(entry))

    def precede_with(self, entries: Callable[[], Iterable[Entry]]) -> None:
        """From now on, write what `entries()` returns before each new line.

        The audit uses this to store a result's dependencies before the result.
        """
        self._preceding = entries

    def clear(self) -> None:
        with self._lock, writing(self.path):
            self._entries = {}
            self.path.unlink(missing_ok=True)
