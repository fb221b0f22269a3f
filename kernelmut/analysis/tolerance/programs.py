"""The correct programs of a problem, whose errors a tolerance has to allow."""

from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.matrix.rows import ProgramKind
from kernelmut.matrix.witness import MutantClass

_NEVER_RUN = (
    MutantClass.EQUIVALENT,
    MutantClass.DUPLICATE,
    MutantClass.UNVIABLE,
    MutantClass.UNREACHED,
    MutantClass.ALWAYS_FAILS,
)


def correct_programs(judged: JudgedProblems) -> list[int]:
    """The positions of the original and of the harmless rewrites that run a protocol's cases."""
    rewrites = (each for each in judged.findings if each.mutant.kind == ProgramKind.HARMLESS)
    sound = (each for each in rewrites if each.index not in judged.problem.crashed_rewrites)
    return [judged.problem.original, *(each.index for each in sound if each.verdict not in _NEVER_RUN)]
