"""The correct programs of a problem, whose errors a tolerance has to allow."""

from kernelmut.analysis.scoring.summary import Judged
from kernelmut.matrix.rows import Kind
from kernelmut.matrix.witness import Class

_NEVER_RUN = (Class.EQUIVALENT, Class.DUPLICATE, Class.UNVIABLE, Class.UNREACHED, Class.ALWAYS_FAILS)


def correct_programs(judged: Judged) -> list[int]:
    """The original, and then each harmless rewrite that a census takes to a protocol's cases."""
    rewrites = (each for each in judged.findings if each.mutant.kind == Kind.HARMLESS)
    sound = (each for each in rewrites if each.index not in judged.problem.crashed_rewrites)
    return [judged.problem.original, *(each.index for each in sound if each.verdict not in _NEVER_RUN)]
