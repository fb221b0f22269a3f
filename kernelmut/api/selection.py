"""Choose which of a matrix's problems a command reads, by name and by language."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernelmut.errors import InputError, folded, match_name
from kernelmut.spec.targets.target import names_selecting
from kernelmut.support.languages import CUDA_PROBLEM_PREFIX, Language, language_named, twin_of

if TYPE_CHECKING:
    from kernelmut.matrix.tables import Matrix, ProblemMatrix


def select(matrix: Matrix, names: Sequence[str], language: str | None) -> list[ProblemMatrix]:
    """The problems that `names` select, by default all, with only the mutants of `language` if it is given.

    With neither, the shipped census gives only Triton, so that its scores stay comparable between releases.
    """
    wanted = language_named(language)
    if wanted is None and not names and matrix.is_shipped:
        wanted = Language.TRITON
    for name in names:
        require_cuda_for(name, matrix)
    ids = _named(matrix, names, wanted) if names else set(matrix.problem_rows)
    if wanted is None:
        return matrix.selected_problems(ids)
    if not (held := matrix.problems_in(wanted)):
        raise _lacks(matrix, wanted)
    if not ids & held:
        raise InputError(f"{_name_of(matrix)} has no {wanted.label} results for {', '.join(names)}")
    return matrix.selected_problems(ids & held, wanted)


def left_out_by_default(matrix: Matrix, names: Sequence[str], language: str | None) -> list[ProblemMatrix]:
    """The CUDA problems of the shipped census, if `select` leaves them out only because nothing was named."""
    is_default = matrix.is_shipped and not names and language is None
    cuda = matrix.problems_in(Language.CUDA) if is_default else set()
    return matrix.selected_problems(cuda) if cuda else []


def require_cuda_for(name: str, matrix: Matrix) -> None:
    """Raise if a problem's or a mutant's name is of bundled CUDA code, and the shipped census has no CUDA."""
    is_cuda = f"{folded(name)}/".startswith(CUDA_PROBLEM_PREFIX)
    if is_cuda and matrix.is_shipped and not matrix.problems_in(Language.CUDA):
        raise _lacks(matrix, Language.CUDA)


def _named(matrix: Matrix, names: Sequence[str], language: Language | None) -> set[str]:
    """The ids of the problems that these names select. In CUDA, `L1/23` also selects `cuda/L1/23`."""
    by_name: dict[str, set[str]] = {}
    for row in matrix.problem_rows.values():
        own = names_selecting(row.id, row.substrate)
        if language is Language.CUDA:
            own |= names_selecting(twin_of(row.id), row.substrate)
        for name in own:
            by_name.setdefault(name, set()).add(row.id)
    return {each for name in names for each in by_name[match_name("problem", name, by_name)]}


def _lacks(matrix: Matrix, language: Language) -> InputError:
    advice = ". With a GPU, `kernelmut run cuda --out DIR` measures some, which --matrix DIR then reads"
    return InputError(f"{_name_of(matrix)} has no {language.label} results{advice * matrix.is_shipped}")


def _name_of(matrix: Matrix) -> str:
    return "the shipped census" if matrix.is_shipped else str(matrix.folder)
