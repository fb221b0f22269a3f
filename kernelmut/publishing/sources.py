"""The code that faults are shown in."""

from collections.abc import Sequence

from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.models.lowered import substrate_at


def sources_of(problems: Sequence[ProblemMatrix]) -> dict[str, str]:
    """By file, as it was measured. A model keeps no source, so its kernels may be the installed ones."""
    stored = {each.row.file: each.row.source for each in problems if not each.row.lowering}
    sites = {mutant.call_site for each in problems for mutant in each.mutants if mutant.call_site}
    return {kernel.location: kernel.source for kernel in map(substrate_at, sites)} | stored


def line_of(before: str, recorded: int, lines: Sequence[str]) -> int | None:
    """Where an edit's code is, nearest to its recorded line. The source may have moved since."""
    first = before.partition("\n")[0].strip()
    if 0 < recorded <= len(lines) and lines[recorded - 1].strip() == first:
        return recorded
    places = (number for number, line in enumerate(lines, start=1) if line.strip() == first)
    return min(places, key=lambda number: abs(number - recorded), default=None)
