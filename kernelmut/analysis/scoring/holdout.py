"""The half of the edits that is kept out of a choice or a fit, to test it on."""

from kernelmut.matrix.rows import MutantRow
from kernelmut.support import hashing


def is_held_out(mutant: MutantRow) -> bool:
    """By edit, so that one edit to a shared kernel is never both learned from and tested on."""
    return hashing.key("held-out", mutant.edit) % 2 == 1
