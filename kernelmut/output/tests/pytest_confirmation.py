"""Run a written test file as its user will: on the original code, and on the survivors that it is for."""

import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import BaselineError, KernelmutError
from kernelmut.workflows.pytest_audit.baseline import FAILING, FLAKY, NEEDS_GPU
from kernelmut.workflows.pytest_audit.request import PytestRequest
from kernelmut.workflows.pytest_audit.run import audit_suite
from kernelmut.workflows.pytest_audit.saved import StoredRerun
from kernelmut.workflows.pytest_audit.selection import EditSelection


class Confirmation(NamedTuple):
    """What a run of the written tests showed."""

    killed: Sequence[str] = ()
    """The ids of the survivors that they kill."""
    failing: Sequence[str] = ()
    """The names of the tests that fail on the original code."""
    obstacle: str | None = None
    """Why they could not be run, if they were not."""


def confirm(
    file: Path, killers: Mapping[str, str], rerun: StoredRerun | None, device: str | None
) -> Confirmation:
    """Audit the test file against some mutants, on the kind of device that found their witnesses.

    `killers` gives each mutant's id the name of the test that was written for it, which runs first.
    """
    if not rerun:
        return Confirmation(obstacle="the audit was made by an earlier version")
    with tempfile.TemporaryDirectory(prefix="kernelmut-") as scratch:
        request = PytestRequest(
            list(map(Path, rerun.paths)),
            shlex.quote(str(file.absolute())),
            Path(scratch),
            EditSelection(rerun.rules, rerun.families, ids=list(killers)),
            python=rerun.python,
            device="cpu" if "interpreter" in (device or "") else "cuda",
            skip_failing=True,
            searches=False,
            workers=rerun.workers,
            likely_killers=killers,
        )
        try:
            audit = audit_suite(request, lambda *_: None)
        except BaselineError as error:
            raise BaselineError(
                f"every test in {file} fails on your code, so do not commit it: {error}"
            ) from error
        except KernelmutError as error:
            return Confirmation(obstacle=str(error))
    if audit.stopped or not audit.edits:
        return Confirmation(obstacle=audit.stopped or "the code has changed since the audit")
    failing = [name for why in (FAILING, FLAKY, NEEDS_GPU) for name in audit.tests.left_out.get(why, ())]
    return Confirmation(
        [edit.id for edit in audit.edits if edit.status == "killed"],
        [name.rpartition("::")[2] for name in failing],
    )
