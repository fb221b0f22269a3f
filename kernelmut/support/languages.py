"""The kernel languages that can be mutated."""

import enum

from kernelmut.errors import match_name


class Language(enum.StrEnum):
    """A kernel language."""

    TRITON = "triton"
    CUDA = "cuda"

    @property
    def label(self) -> str:
        """The language's name in a sentence."""
        return "CUDA" if self is Language.CUDA else "Triton"


CUDA_SUFFIXES = (".cu", ".cuh")
"""How the name of a CUDA source file ends."""
CUDA_RULE_PREFIX = "cuda-"
"""How the id of every CUDA rule starts. A stored mutant's language follows from its rule."""
CUDA_PROBLEM_PREFIX = "cuda/"
"""How the id of every bundled CUDA problem starts, as in `cuda/L1/23`."""


def language_of(rule: str) -> Language:
    """The language of the rule with this id."""
    return Language.CUDA if rule.startswith(CUDA_RULE_PREFIX) else Language.TRITON


def language_named(name: str | None) -> Language | None:
    """The language that a user names, in any letter case. None if no name is given."""
    return None if name is None else Language(match_name("language", str(name), Language))


def twin_of(problem_id: str) -> str:
    """The id of the Triton problem that a bundled CUDA problem also solves. Any other id is unchanged."""
    return problem_id.removeprefix(CUDA_PROBLEM_PREFIX)
