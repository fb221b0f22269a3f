"""The public functions. Each command is a thin layer over one of them.

Results are frozen dataclasses whose fields are the keys of `--json`. Expected failures are subclasses of
`kernelmut.errors.KernelmutError`. No function here imports torch or Triton into the caller's process.
LibCST, Arrow and the solver take a while to import, so only the functions that need them do.
"""

from kernelmut.api.audit import AuditResult as AuditResult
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
from kernelmut.api.run import RunResult as RunResult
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
