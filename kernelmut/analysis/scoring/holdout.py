"""The held-out half of the edits, which tests a suite or a tolerance that was chosen on the other half."""

from kernelmut.matrix.rows import MutantRow
from kernelmut.support import hashing


def is_held_out(mutant: MutantRow) -> bool:
    """Whether a mutant is in the held-out half.

    The split is by edit, so an edit to a shared kernel is never on both sides.
    """
    return hashing.key("held-out", mutant.edit) % 2 == 1
