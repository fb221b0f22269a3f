"""Examine the installation."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelmut.workflows.doctor import Diagnosis


def doctor() -> Diagnosis:
    """Report the installed versions, the device that would run kernels, and what will not work here."""
    from kernelmut.workflows.doctor import diagnose

    return diagnose()
