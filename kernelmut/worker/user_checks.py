"""Load a check that a user wrote in Python, and bind it to one probe."""

import ast
import functools
import random
import sys
import traceback
import types
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from kernelmut.runtime.probe_jobs import FunctionJob
from kernelmut.worker.execution.batches import ProgramRun
from kernelmut.worker.inputs import draw_inputs, keyword_options
from kernelmut.worker.launcher_calls import Launcher
from kernelmut.worker.read_log import reading
from kernelmut.worker.torch_compat.tf32 import allowing_tf32, tf32_allowed

_MODULE_NAME = "kernelmut_check"
_LONGEST_MESSAGE = 400


class UserCheck:
    """A user's check, bound to one probe.

    Calling it returns whether the check accepts a candidate. The check rejects by returning False or by
    failing an assertion.
    """

    def __init__(self, verdict_on: Callable[[Launcher], object]) -> None:
        self._verdict_on = verdict_on
        self.assertion: str | None = None
        """A description of the assertion that failed in the last call, if any."""

    def __call__(self, candidate: Launcher) -> bool:
        self.assertion = None
        try:
            verdict = self._verdict_on(candidate)
        except AssertionError as error:
            self.assertion = _described(error)
            return False
        # A non-empty tuple or dictionary is always truthy, so such a check would accept every fault.
        if not (verdict is None or isinstance(verdict, bool | np.bool_ | torch.Tensor)):
            raise TypeError(f"a check returns a bool or None, not a {type(verdict).__name__}")
        return verdict is None or bool(verdict)

    def explained(self, run: ProgramRun) -> ProgramRun:
        """The run, with the last call's failed assertion as its detail if it has no other."""
        return run._replace(detail=run.detail or self.assertion)


def load_check(job: FunctionJob, reference: Launcher, device: torch.device) -> UserCheck:
    """Run the needed statements of a check's file, and bind its function to one probe."""
    file, substrate, probe = job.function.path, job.subject.substrate, job.probe
    module = sys.modules[_MODULE_NAME] = types.ModuleType(_MODULE_NAME)
    module.__file__ = str(file)
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    # Restore the TF32 settings afterwards, so that a check's changes do not affect later jobs.
    with allowing_tf32(*tf32_allowed()), reading(for_check=True):
        exec(compile(ast.Module(job.function.statements, []), file, "exec", dont_inherit=True), vars(module))
        allows_tf32 = tf32_allowed()
    check = getattr(module, job.function.function)
    bound_reference = _of_the_problem(functools.partial(reference, **keyword_options(substrate, probe)))

    def verdict_on(candidate: Launcher) -> object:
        # Reseed, so that every program runs on the same random inputs, whatever ran before it.
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(probe.seed % 2**32)
        with allowing_tf32(*allows_tf32), reading(for_check=True):
            return check(_of_the_problem(candidate), bound_reference, draw_inputs(substrate, probe, device))

    return UserCheck(verdict_on)


def _of_the_problem(function: Launcher) -> Launcher:
    """Wrap a problem's function, so that what it reads counts for the problem and not for the check."""
    return reading(for_check=False)(function)


def _described(error: AssertionError) -> str:
    """Describe a failed assertion with its line in the check's file, since a bare `assert` has no message."""
    frames = traceback.walk_tb(error.__traceback__)
    own = [(frame, line) for frame, line in frames if frame.f_globals.get("__name__") == _MODULE_NAME]
    place = "".join(f" at {Path(frame.f_code.co_filename).name}:{line}" for frame, line in own[-1:])
    message = " ".join(str(error).split())[:_LONGEST_MESSAGE]
    return f"{type(error).__name__}{place}" + f": {message}" * bool(message)
