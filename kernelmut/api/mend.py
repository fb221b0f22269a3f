"""Rescue a damaged matrix."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath

if TYPE_CHECKING:
    from kernelmut.matrix.repair import Mending


def mend(matrix: AnyPath) -> Mending:
    """Set a matrix's unreadable files aside and keep the rest. What it lost then counts as not run."""
    from kernelmut.matrix.repair import mend_matrix

    return mend_matrix(Path(matrix))
