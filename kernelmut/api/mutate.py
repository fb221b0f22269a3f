"""List a target's edits."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, Names, listed

if TYPE_CHECKING:
    from kernelmut.mutation.edit import Edit
    from kernelmut.mutation.omission import Omission
    from kernelmut.workflows.census.cells import Progress


def mutate(
    target: AnyPath,
    *,
    rules: Names = (),
    families: Names = (),
    out: AnyPath | None = None,
    left_out: Callable[[Omission], object] = lambda _: None,
    progress: Progress | None = None,
) -> list[Edit]:
    """List a target's edits, and with `out` write each mutant there as `<file>_<id>.py`, or `.cu` or `.cuh`.

    `left_out` is called with each piece of code that could not be mutated.
    """
    from kernelmut.mutation.mutants import list_edits, write_mutants

    edits, omissions = list_edits(str(target), listed(rules), listed(families), progress or (lambda *_: None))
    for omission in omissions:
        left_out(omission)
    if out is not None:
        write_mutants(edits, Path(out))
    return edits
