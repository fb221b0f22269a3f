"""Score an existing pytest suite, and write the tests that it lacks."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, Names, listed
from kernelmut.errors import InputError
from kernelmut.workflows.pytest_audit.results import PytestAudit
from kernelmut.workflows.pytest_audit.saved import RESULT_FOLDER

if TYPE_CHECKING:
    from kernelmut.output.tests.pytest_survivors import AddedTests
    from kernelmut.workflows.pytest_audit.log import Progress
    from kernelmut.workflows.pytest_audit.run import OnWitness


def audit_pytest(
    file: AnyPath | Sequence[AnyPath],
    pytest: str,
    *,
    out: AnyPath | None = None,
    reference: str | None = None,
    python: AnyPath | None = None,
    changed_since: str | None = None,
    skip_failing: bool = False,
    rules: Names = (),
    families: Names = (),
    sample: int | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    progress: Progress | None = None,
    on_witness: OnWitness | None = None,
) -> PytestAudit:
    """Run a pytest suite on each mutant of `file`, and report which mutants it misses.

    `file` is a file or a folder, or a list of them. `pytest` holds the command-line arguments that select the
    tests, such as `"tests/test_norm.py -k fast"`.
    This runs the tests' code. Results are kept in the folder `out`, so repeating the call resumes the audit.
    `reference` is a `file.py:function` with the same arguments as the public function of `file`. `python` is
    the interpreter that runs the suite. `gpu_memory` is in bytes. `on_witness` is called, from another
    thread, with each survivor as its witness is found.
    """
    from kernelmut.workflows.pytest_audit.request import PytestRequest
    from kernelmut.workflows.pytest_audit.run import audit_suite
    from kernelmut.workflows.pytest_audit.selection import EditSelection

    if not (paths := list(map(Path, listed(file)))):
        raise InputError('--pytest needs files or folders of kernels, as in: audit src --pytest "tests"')
    request = PytestRequest(
        paths,
        pytest,
        RESULT_FOLDER if out is None else Path(out),
        EditSelection(listed(rules), listed(families), sample, seed, changed_since),
        reference=reference,
        python=None if python is None else str(python),
        device=device,
        workers=workers,
        gpu_memory=gpu_memory,
        time_limit=time_limit,
        skip_failing=skip_failing,
    )
    return audit_suite(request, progress or (lambda *_: None), on_witness)


def synth_pytest(out: AnyPath, *, audit: AnyPath | None = None) -> AddedTests:
    """Write tests to `out` that kill the witnessed survivors of `audit_pytest`.

    `audit` is the folder with that audit's results.
    """
    from kernelmut.output.tests.pytest_survivors import write_witnesses

    return write_witnesses(RESULT_FOLDER if audit is None else Path(audit), Path(out))
