"""Results, appended as they come. One mechanism gives resuming and running only what is missing."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelmut.errors import InputError


class Journal:
    """A line holds a kind, a name and a value. A later line overrides an earlier one."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._entries: dict[str, dict[str, Any]] = {}
        lines = path.read_bytes().splitlines() if path.is_file() else []
        for line in lines:
            # A run that was killed may have left half a line.
            with contextlib.suppress(ValueError, TypeError):
                kind, name, value = json.loads(line)
                self._entries.setdefault(kind, {})[name] = value
        if not all(_hash(Path(file)) == digest for file, digest in self.all("file").items()):
            self._entries = {}
            path.unlink()

    def all(self, kind: str) -> dict[str, Any]:
        with self._lock:
            return dict(self._entries.get(kind, {}))

    def get(self, kind: str, name: str) -> Any:
        return self._entries.get(kind, {}).get(name)

    def put(self, kind: str, name: str, value: object) -> None:
        with self._lock:
            self._entries.setdefault(kind, {})[name] = value
            try:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps([kind, name, value]))
            except OSError as error:
                raise InputError(f"cannot write {self._path}: {error.strerror}") from error

    def depend_on(self, files: Mapping[str, str]) -> None:
        """Everything is forgotten once one of these, given with its hash, has changed."""
        for file, digest in files.items():
            if self.get("file", file) is None:
                self.put("file", file, digest)


def _hash(file: Path) -> str | None:
    with contextlib.suppress(OSError):
        return hashlib.sha256(file.read_bytes()).hexdigest()
    return None
