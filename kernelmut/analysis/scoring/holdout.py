"""The half of the edits that is kept out of a choice or a fit, to test it on."""

from kernelmut.matrix.rows import MutantRow
from kernelmut.support import hashing


def is_held_out(mutant: MutantRow) -> bool:
    """Whether a mutant is in the held-out half.

    The split is by edit, so an edit to a shared kernel is never on both sides.
    """
    return hashing.key("held-out", mutant.edit) % 2 == 1
