"""Code that could not be mutated."""

import enum
from dataclasses import dataclass


class Obstacle(enum.StrEnum):
    UNREADABLE = "unreadable"
    GENERATED = "generated-source"
    OTHER_JIT = "other-jit"
    NO_JIT = "no-jit"
    UNFOLLOWED = "unfollowed-call"
    ASSEMBLY = "inline-assembly"


@dataclass(frozen=True)
class Omission:
    obstacle: Obstacle
    file: str
    message: str  # One line, which names the place and the reason.
