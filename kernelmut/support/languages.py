"""The kernel languages that can be mutated."""

import enum


class Language(enum.StrEnum):
    """A kernel language."""

    TRITON = "triton"
    CUDA = "cuda"


CUDA_SUFFIXES = (".cu", ".cuh")
"""How the name of a CUDA source file ends."""
CUDA_RULE_PREFIX = "cuda-"
"""How the id of every CUDA rule starts. A stored mutant's language follows from its rule."""
CUDA_PROBLEM_PREFIX = "cuda/"
"""How the id of every bundled CUDA problem starts, as in `cuda/L1/23`."""


def language_of(rule: str) -> Language:
    """The language of the rule with this id."""
    return Language.CUDA if rule.startswith(CUDA_RULE_PREFIX) else Language.TRITON
