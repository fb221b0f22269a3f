"""Locate a fault for SARIF: its columns, and the hash by which GitHub code scanning identifies its line."""

import re
import struct
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kernelmut.output.reports.record import ReportedMutant

_HASHED_CHARACTERS = 100
_MULTIPLIER = 37
_END_OF_FILE = "\uffff"
_TOKEN = re.compile(r"\w+(?:\.\d\w*)?|\S")


class SourceChange(NamedTuple):
    """The tokens that an edit replaces, their replacement, and the offset of `old` in the unedited code."""

    old: str
    new: str
    start: int


def change_of(fault: ReportedMutant) -> SourceChange:
    """The tokens that a fault changes.

    An insertion or a deletion includes a neighbouring token, so that neither side is empty.
    """
    old, new = (list(_TOKEN.finditer(code)) for code in (fault.before, fault.after))
    words = [[token[0] for token in tokens] for tokens in (old, new)]
    shortest = min(len(old), len(new))
    if not shortest or words[0] == words[1]:
        return SourceChange(fault.before, fault.after, 0)
    most = shortest - 1
    head = next((at for at in range(most) if words[0][at] != words[1][at]), most)
    tail = next((at for at in range(most - head) if words[0][-1 - at] != words[1][-1 - at]), most - head)
    start = old[head].start()
    return SourceChange(
        fault.before[start : old[-1 - tail].end()],
        fault.after[new[head].start() : new[-1 - tail].end()],
        start,
    )


def region_of(fault: ReportedMutant, lines: Sequence[str]) -> dict[str, int]:
    """The SARIF region of the tokens that a fault changes, with columns in code points.

    If `lines` do not hold the unedited code at the fault's line, the region has only a line number.
    """
    edited = fault.before.split("\n")
    held = lines[fault.line - 1 :][: len(edited)]
    if [line.strip() for line in held] != [line.strip() for line in edited]:
        return {"startLine": fault.line}

    def position(offset: int) -> tuple[int, int]:
        """The 1-based line and column in the file of an offset into `fault.before`, which is dedented."""
        *above, own = fault.before[:offset].split("\n")
        at = len(above)
        return fault.line + at, len(held[at].rstrip()) - len(edited[at].rstrip()) + len(own) + 1

    change = change_of(fault)
    start, end = position(change.start), position(change.start + len(change.old))
    return dict(zip(("startLine", "startColumn", "endLine", "endColumn"), (*start, *end), strict=True))


def line_hashes(source: str) -> list[str]:
    """Each line's `primaryLocationLineHash`, as GitHub's action for uploading SARIF computes it.

    The hash covers 100 UTF-16 units from the line's start, not counting spaces and tabs. A counter is
    appended to tell equal hashes apart.
    """
    text = re.sub(r"[ \t]", "", re.sub(r"\r\n?", "\n", source)) + _END_OF_FILE
    encoded = text.encode("utf-16-le", "surrogatepass")
    units = struct.unpack(f"<{len(encoded) // 2}H", encoded) + (0,) * _HASHED_CHARACTERS
    seen: Counter[int] = Counter()
    hashes = []
    for start in [0, *(at for at, unit in enumerate(units, start=1) if unit == ord("\n"))]:
        value = 0
        for unit in units[start : start + _HASHED_CHARACTERS]:
            value = (value * _MULTIPLIER + unit) % 2**64
        seen[value] += 1
        hashes.append(f"{value:x}:{seen[value]}")
    return hashes
