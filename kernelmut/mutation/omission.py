"""Code that could not be mutated."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass


class Obstacle(enum.StrEnum):
    """Why some code could not be mutated."""

    UNREADABLE = "unreadable"
    GENERATED = "generated-source"
    OTHER_JIT = "other-jit"
    NO_JIT = "no-jit"
    UNFOLLOWED = "unfollowed-call"
    ASSEMBLY = "inline-assembly"
    UNPARSED = "unparsed"
    MACRO = "macro"


@dataclass(frozen=True)
class Omission:
    """A piece of code that could not be mutated, and the reason."""

    obstacle: Obstacle
    file: str
    message: str  # One line, which names the place and the reason.


Finding = tuple[int, Obstacle, str]
"""A line, the obstacle there, and the reason in words."""


def omissions_from(findings: Iterable[Finding], file: str) -> list[Omission]:
    """The omissions of one file, each once and in order of line."""
    return [
        Omission(obstacle, file, f"{file}:{line}: {reason}")
        for line, obstacle, reason in sorted(set(findings))
    ]
