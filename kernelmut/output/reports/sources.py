"""The code that faults are shown in."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.spec.targets.lowered_model import substrate_at
from kernelmut.support.syntax import read_source


def sources_of(problems: Sequence[ProblemMatrix]) -> dict[str, str]:
    """By file, as it was measured.

    A matrix keeps one file for each problem and none for a model, so any others are as they are now.
    """
    stored = {each.row.file: each.row.source for each in problems if not each.row.lowering}
    sites = {mutant.call_site for each in problems for mutant in each.mutants if mutant.call_site}
    known = {kernel.location: kernel.source for kernel in map(substrate_at, sites)} | stored
    edited = {each.file_of(mutant) for each in problems if not each.row.lowering for mutant in each.mutants}
    return sources_on_disk(edited - known.keys()) | known


def sources_on_disk(files: Iterable[str]) -> dict[str, str]:
    """One that is gone, or is no Python, is empty: its faults are still shown, by their diffs."""
    sources = dict.fromkeys(files, "")
    for file in sources:
        with contextlib.suppress(InputError):
            if file.endswith(".py"):
                sources[file] = read_source(Path(file))
    return sources


def line_of(before: str, recorded: int, lines: Sequence[str]) -> int | None:
    """Where an edit's code is, nearest to its recorded line. The source may have moved since."""
    first = before.partition("\n")[0].strip()
    if 0 < recorded <= len(lines) and lines[recorded - 1].strip() == first:
        return recorded
    places = (number for number, line in enumerate(lines, start=1) if line.strip() == first)
    return min(places, key=lambda number: abs(number - recorded), default=None)
