"""The error for a matrix that mending can make usable again."""

import shlex
from pathlib import Path

from kernelmut.errors import InputError


class DamagedMatrix(InputError):
    """A matrix has a lost or unreadable file. The message says how to mend it."""

    def __init__(self, folder: Path, how: str) -> None:
        super().__init__(folder, how)

    def __str__(self) -> str:
        folder, how = self.args
        command = shlex.join(["kernelmut", "mend", str(folder)])
        return f"damaged matrix: {how}. `{command}` keeps the rest, and a run measures what was lost"
