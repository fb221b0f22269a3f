"""Find the source code that a report shows around its faults."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelmut.errors import InputError
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.spec.targets.lowered_model import substrate_at
from kernelmut.support.languages import CUDA_SUFFIXES
from kernelmut.support.syntax import read_source
from kernelmut.support.user_files import read_cuda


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
    """Read these Python and CUDA files, and return their texts by path.

    An unreadable file gives an empty text, so a report shows only the diffs of its faults.
    """
    sources = dict.fromkeys(files, "")
    for file in sources:
        with contextlib.suppress(InputError):
            if file.endswith(".py"):
                sources[file] = read_source(Path(file))
            elif file.endswith(CUDA_SUFFIXES):
                sources[file] = read_cuda(Path(file))
    return sources


def line_of(before: str, recorded: int, lines: Sequence[str]) -> int | None:
    """The number of the line that matches an edit's unedited code, `before`. None if no line does.

    Lines may have moved since the audit, so this takes the match nearest to the line number `recorded`.
    """
    first = before.partition("\n")[0].strip()
    if 0 < recorded <= len(lines) and lines[recorded - 1].strip() == first:
        return recorded
    places = (number for number, line in enumerate(lines, start=1) if line.strip() == first)
    return min(places, key=lambda number: abs(number - recorded), default=None)
