"""The public functions. Each command is a thin layer over one of them.

Results are frozen dataclasses whose fields are the keys of `--json`. Expected failures are subclasses of
`kernelmut.errors.KernelmutError`. No function here imports torch or Triton into the caller's process.
LibCST, Arrow and the solver are slow to import, so only the functions that need them import them.
"""

import importlib
from typing import TYPE_CHECKING

from kernelmut.api.audit import audit
from kernelmut.api.catalogue import catalogue
from kernelmut.api.cheats import cheats
from kernelmut.api.check import Checker, check
from kernelmut.api.doctor import doctor
from kernelmut.api.init import init
from kernelmut.api.ladder import ladder
from kernelmut.api.leagues import compare, league
from kernelmut.api.mend import mend
from kernelmut.api.mutant import replay, show
from kernelmut.api.mutate import mutate
from kernelmut.api.pytest_audit import audit_pytest, synth_pytest
from kernelmut.api.referee import referee
from kernelmut.api.report import report
from kernelmut.api.run import merge, run
from kernelmut.api.synth import synth
from kernelmut.api.tolerance import calibrate, tolerance

__all__ = [
    "Checker",
    "audit",
    "audit_pytest",
    "calibrate",
    "catalogue",
    "cheats",
    "check",
    "compare",
    "doctor",
    "init",
    "ladder",
    "league",
    "mend",
    "merge",
    "mutate",
    "referee",
    "replay",
    "report",
    "run",
    "show",
    "synth",
    "synth_pytest",
    "tolerance",
]

if TYPE_CHECKING:
    from kernelmut.api.results import *  # noqa: F403
else:

    def __getattr__(name: str) -> type:
        """A result type, such as `api.CheckResult`. Some lie in modules that are slow to import."""
        if name[0].isupper() and name in (results := importlib.import_module(f"{__name__}.results")).__all__:
            return getattr(results, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
