"""The code that faults are shown in."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.spec.targets.lowered_model import substrate_at
from kernelmut.support.syntax import read_source


def sources_of(problems: Sequence[ProblemMatrix]) -> dict[str, str]:
    """The source of each file that has faults, as it was measured.

    A matrix stores one file for each problem and none for a model, so other files are read from disk.
    """
    stored = {each.row.file: each.row.source for each in problems if not each.row.lowering}
    sites = {mutant.call_site for each in problems for mutant in each.mutants if mutant.call_site}
    known = {kernel.location: kernel.source for kernel in map(substrate_at, sites)} | stored
    edited = {each.file_of(mutant) for each in problems if not each.row.lowering for mutant in each.mutants}
    return sources_on_disk(edited - known.keys()) | known


def sources_on_disk(files: Iterable[str]) -> dict[str, str]:
    """Read these Python files.

    One that cannot be read gives an empty text, and its faults show only diffs.
    """
    sources = dict.fromkeys(files, "")
    for file in sources:
        with contextlib.suppress(InputError):
            if file.endswith(".py"):
                sources[file] = read_source(Path(file))
    return sources


def line_of(before: str, recorded: int, lines: Sequence[str]) -> int | None:
    """The line that now holds an edit's code, nearest to the recorded one. None if it is gone."""
    first = before.partition("\n")[0].strip()
    if 0 < recorded <= len(lines) and lines[recorded - 1].strip() == first:
        return recorded
    places = (number for number, line in enumerate(lines, start=1) if line.strip() == first)
    return min(places, key=lambda number: abs(number - recorded), default=None)
