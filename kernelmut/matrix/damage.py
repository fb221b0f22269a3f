"""The error for a damaged matrix that `kernelmut mend` can repair."""

import shlex
from pathlib import Path

from kernelmut.errors import InputError


class DamagedMatrix(InputError):
    """A matrix has a lost or unreadable file. The message gives the command that repairs the matrix."""

    def __init__(self, folder: Path, how: str) -> None:
        super().__init__(folder, how)

    def __str__(self) -> str:
        folder, how = self.args
        command = shlex.join(["kernelmut", "mend", str(folder)])
        return f"damaged matrix: {how}. `{command}` keeps the rest, and a run measures what was lost"
