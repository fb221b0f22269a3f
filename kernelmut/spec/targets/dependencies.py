"""What a user's code read while it was measured. Its results hold only while all of that is unchanged.

A key covers the code alone. Results for the same code under other data are kept apart by a version.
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
"""The version of bundled code, and of results from before reads were recorded."""


def versioned(code: int, version: int) -> int:
    """The key of results for this code under one version of its data."""
    return code if version == UNRECORDED else hashing.key(code, version)


@dataclass
class DependencyRecord:
    """What one problem or check read when it was measured, with a hash of each thing."""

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
            # It may have read the file before it wrote to it.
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
    """The dependency records of one matrix. If two are for the same code, the later one was used last."""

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
        """The last used first."""
        return [record for record in reversed(self.records.values()) if record.code == code]

    def claim(
        self, code: int, reader: ReadHasher, has_results: Callable[[int], bool]
    ) -> tuple[DependencyRecord, str | None]:
        """The record for a run to extend, and why it is a new one if the code has been measured before.

        `has_results` says whether the matrix holds any for a version.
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
        """The version whose results hold for the code as things are now. It may have none."""
        if code not in self._current:
            known = self.of(code)
            unused = max((record.version + 1 for record in known), default=UNRECORDED)
            self._current[code] = next((each.version for each in known if not each.changed(reader())), unused)
        return self._current[code]

    def edited_since(self, problem_key: int, file: Path) -> Read | None:
        """A file of the problem that is here, and is not what was measured.

        A file that is absent, and a variable, say only that the matrix is being read somewhere else.
        """
        record, reader = self.records.get(problem_key), ReadHasher(file, [], {})
        for read, state in record.inputs() if record else ():
            is_file = read.source in (ReadKind.OWN_FILE, ReadKind.FILE, ReadKind.PATH)
            if is_file and reader.state(read) not in (state, ABSENT):
                return read
        return None

    def join(self, other: "Dependencies", where: Path) -> None:
        """Take over the records of the matrix in `where`, unless its code found something else."""
        for key, theirs in other.records.items():
            ours = self.records.setdefault(key, DependencyRecord(theirs.code, theirs.version))
            for read, state in theirs.inputs():
                if ours.states.get(read, state) != state:
                    raise InputError(f"{read} was not the same for {where} as for the other matrices")
            ours.states = theirs.states | ours.states

    def versions_alone(self) -> "Dependencies":
        """The records with only their versions, which make a shard extend the same results as its run."""
        return Dependencies(DependencyRecord(each.code, each.version) for each in self.records.values())
