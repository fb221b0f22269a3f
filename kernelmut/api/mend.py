"""Repair a damaged matrix."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath

if TYPE_CHECKING:
    from kernelmut.matrix.repair import Repair


def mend(matrix: AnyPath) -> Repair:
    """Set a matrix's unreadable files aside and keep the rest. Lost results then count as not run."""
    from kernelmut.matrix.repair import repair_matrix

    return repair_matrix(Path(matrix))
