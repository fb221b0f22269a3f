"""Records of the files, modules and variables that a user's code read while it was measured.

Stored results are valid only while all of those are unchanged. A result's key hashes only the code, so a
version number separates results for the same code with different data.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kernelmut.errors import InputError
from kernelmut.spec.targets.reads import ABSENT, Read, ReadHasher, ReadKind
from kernelmut.support import hashing
from kernelmut.support.files import replace_atomically
from kernelmut.support.stored import FileFormat, Stored

DEPENDENCIES_FILE = "dependencies.json"
UNRECORDED = 0
"""The version of results with no record of reads: those of bundled code, and of older matrices."""


def versioned(code: int, version: int) -> int:
    """The key of results for this code under one version of its data."""
    return code if version == UNRECORDED else hashing.key(code, version)


@dataclass
class DependencyRecord:
    """What one problem or check read when it was measured, with a hash of each item's state."""

    code: int
    """The key of a problem or of a check."""
    version: int
    states: dict[Read, str] = field(default_factory=dict)

    @property
    def key(self) -> int:
        return versioned(self.code, self.version)

    def inputs(self) -> Iterator[tuple[Read, str]]:
        """What the code read, without the files that it writes itself, such as a log."""
        for read, state in self.states.items():
            is_file = read.source in (ReadKind.FILE, ReadKind.PATH)
            if not (is_file and Read(ReadKind.WRITTEN, read.name) in self.states):
                yield read, state

    def changed(self, reader: ReadHasher) -> Read | None:
        return next((read for read, state in self.inputs() if reader.state(read) != state), None)

    def why_not_reusable(self, reader: ReadHasher) -> str | None:
        if read := self.changed(reader):
            return f"{read} has changed"
        for read, state in self.states.items():
            if read.source == ReadKind.OUTSIDE:
                return f"it asks {read}, whose answer may have changed"
            # A file that the code writes still counts here, since the code may have read it before writing.
            is_rewritten = read.source == ReadKind.FILE and Read(ReadKind.WRITTEN, read.name) in self.states
            if is_rewritten and reader.state(read) != state:
                return f"{read} has changed"
        return None


class _StoredRecord(Stored):
    code: int
    version: int
    reads: list[tuple[ReadKind, str, str]]


_FORMAT = FileFormat(
    "a record of what code has read",
    list[_StoredRecord],
    advice="Remove it, and the next run measures your own code again",
)


class Dependencies:
    """The dependency records of one matrix, ordered from least to most recently used."""

    def __init__(self, records: Iterable[DependencyRecord] = ()) -> None:
        self.records = {record.key: record for record in records}
        self._current: dict[int, int] = {}

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / DEPENDENCIES_FILE
        return cls(
            DependencyRecord(each.code, each.version, {Read(kind, name): s for kind, name, s in each.reads})
            for each in (_FORMAT.read(path) if path.is_file() else ())
        )

    def write(self, folder: Path) -> None:
        data = [
            {
                "code": each.code,
                "version": each.version,
                "reads": [[*read, state] for read, state in each.states.items()],
            }
            for each in self.records.values()
        ]
        if data and list(self.records.values()) != list(self.read(folder).records.values()):
            replace_atomically(folder / DEPENDENCIES_FILE, json.dumps(data).encode())

    def of(self, code: int) -> list[DependencyRecord]:
        """The records for this code, the most recently used first."""
        return [record for record in reversed(self.records.values()) if record.code == code]

    def claim(
        self, code: int, reader: ReadHasher, has_results: Callable[[int], bool]
    ) -> tuple[DependencyRecord, str | None]:
        """Choose the record that this run adds to: one whose reads are unchanged, or else a new version.

        Also returns why earlier results cannot be reused, or None. `has_results` says whether the matrix
        holds any results for a version.
        """
        why = "nothing says what it read then" if has_results(UNRECORDED) else None
        known, reasons = self.of(code), []
        for record in known:
            if (reason := record.why_not_reusable(reader)) is None:
                why = None
                break
            reasons.append(reason)
        else:
            taken = {each.version for each in known}
            version = next(each for each in itertools.count(1) if each not in taken and not has_results(each))
            record, why = DependencyRecord(code, version), reasons[0] if reasons else why
        record.states = reader.declared | record.states
        self.records.pop(record.key, None)
        self.records[record.key], self._current[code] = record, record.version
        return record, why

    def claimed_version(self, code: int) -> int:
        return self._current.get(code, UNRECORDED)

    def current_version(self, code: int, reader: Callable[[], ReadHasher]) -> int:
        """The version that matches the current state of what the code reads. It may have no results yet."""
        if code not in self._current:
            known = self.of(code)
            unused = max((record.version + 1 for record in known), default=UNRECORDED)
            self._current[code] = next((each.version for each in known if not each.changed(reader())), unused)
        return self._current[code]

    def edited_since(self, problem_key: int, file: Path) -> Read | None:
        """A file that the problem read and that has been edited since it was measured, or None.

        Missing files and changed variables are ignored: they show only that the matrix is being read
        elsewhere.
        """
        record, reader = self.records.get(problem_key), ReadHasher(file, [], {})
        for read, state in record.inputs() if record else ():
            is_file = read.source in (ReadKind.OWN_FILE, ReadKind.FILE, ReadKind.PATH)
            if is_file and reader.state(read) not in (state, ABSENT):
                return read
        return None

    def join(self, other: "Dependencies", where: Path) -> None:
        """Merge in the records of the matrix at `where`.

        Raises if the same code read different data there.
        """
        for key, theirs in other.records.items():
            ours = self.records.setdefault(key, DependencyRecord(theirs.code, theirs.version))
            for read, state in theirs.inputs():
                if ours.states.get(read, state) != state:
                    raise InputError(f"{read} was not the same for {where} as for the other matrices")
            ours.states = theirs.states | ours.states

    def versions_alone(self) -> "Dependencies":
        """The records without their reads.

        A shard gets these, so that it uses the same versions as its run.
        """
        return Dependencies(DependencyRecord(each.code, each.version) for each in self.records.values())
