"""Code that could not be mutated."""

import enum
from dataclasses import dataclass


class Obstacle(enum.StrEnum):
    """Why some code could not be mutated."""

    UNREADABLE = "unreadable"
    GENERATED = "generated-source"
    OTHER_JIT = "other-jit"
    NO_JIT = "no-jit"
    UNFOLLOWED = "unfollowed-call"
    ASSEMBLY = "inline-assembly"


@dataclass(frozen=True)
class Omission:
    """A piece of code that could not be mutated, and the reason."""

    obstacle: Obstacle
    file: str
    message: str  # One line, which names the place and the reason.
