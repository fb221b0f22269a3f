"""Decide which stored results a run may reuse, and record what its own results depend on."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelmut.matrix.tables import Matrix
from kernelmut.spec.protocols.check_function import CheckFunction
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.targets.dependencies import DependencyRecord, versioned
from kernelmut.spec.targets.reads import ReadHasher
from kernelmut.spec.targets.target import Target, is_bundled


def reads_log(scratch: Path, code: int) -> Path:
    """The file in which workers log what a user's problem or check reads. `code` is the key of its code."""
    return scratch / f"reads_{code:015x}.jsonl"


@dataclass
class _Watched:
    record: DependencyRecord
    reader: ReadHasher
    log: Path
    bytes_taken: int = 0


class Reuse:
    """Decides which stored results of users' problems and checks still hold, and records new dependencies."""

    def __init__(self, matrix: Matrix, scratch: Path) -> None:
        self._matrix, self._scratch = matrix, scratch
        self._watched: dict[Path, _Watched] = {}
        self._lock = threading.Lock()
        self.not_reused: dict[str, str] = {}
        """For each problem or check whose stored results cannot be reused, the reason."""

    def claim_problem(self, target: Target, code: int) -> None:
        """Decide whether a problem's stored results still hold. `code` is the content key of its code."""
        key, matrix = code, self._matrix
        if not is_bundled(target.location):
            reader = ReadHasher.of_target(target)
            record, why = matrix.dependencies.claim(
                code, reader, lambda version: versioned(code, version) in matrix.problem_keys
            )
            self._watch(target.id, record, reader, why)
            key = record.key
        if target.id in matrix.problem_rows and key not in matrix.problem_keys:
            self.not_reused.setdefault(target.id, "its code has changed")

    def claim_checks(self, checkers: Sequence[Checker]) -> None:
        for checker in checkers:
            if isinstance(checker, Protocol) and (function := checker.usual.function):
                self._claim_check(checker.name, function)

    def _claim_check(self, name: str, function: CheckFunction) -> None:
        reader, stored = function.reader(), self._matrix.reference_names
        record, why = self._matrix.dependencies.claim(
            function.code, reader, lambda version: function.name_at(version) in stored
        )
        self._watch(name, record, reader, why)

    def _watch(self, name: str, record: DependencyRecord, reader: ReadHasher, why: str | None) -> None:
        log = reads_log(self._scratch, record.code)
        log.touch()
        self._watched[log] = _Watched(record, reader, log)
        self.not_reused |= {name: why} if why else {}

    def save(self) -> None:
        self._matrix.dependencies.write(self._matrix.folder)

    def take_reads(self, log: Path | None) -> None:
        """Store the new reads in `log` as dependencies. Call this before storing a worker's result."""
        with self._lock:
            if log and _take(self._watched[log]):
                self.save()


def _take(watched: _Watched) -> int:
    """Add a log's new lines to its dependency record, and return how many reads were new."""
    if watched.log.stat().st_size == watched.bytes_taken:
        return 0
    with watched.log.open("rb") as file:
        file.seek(watched.bytes_taken)
        # A worker may be in the middle of a line.
        *lines, _ = file.read().split(b"\n")
    watched.bytes_taken += sum(len(line) + 1 for line in lines)
    new = sorted(watched.reader.logged(lines) - watched.record.states.keys())
    watched.record.states.update({read: watched.reader.state(read) for read in new})
    return len(new)
