"""Choose inputs: as a suite, as hidden tests for KernelBench, or as a pytest file."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from kernelmut.api.arguments import AnyPath, Names, judged_by, open_matrix, require_current
from kernelmut.errors import InputError, match_name
from kernelmut.spec.protocols.suite import read_suite
from kernelmut.spec.targets.target import is_bundled
from kernelmut.support.files import write_atomically

if TYPE_CHECKING:
    from kernelmut.analysis.cover.synthesis import Synthesis
    from kernelmut.output.tests.hidden_tests import HiddenTests
    from kernelmut.output.tests.pytest_suite import PytestSuite

FORMATS = ("suite", "kernelbench", "pytest")
_USUAL_BUDGET = 2


@overload
def synth(
    *,
    matrix: AnyPath | None = None,
    budget: int | None = None,
    target: float | None = None,
    out: AnyPath | None = None,
    format: Literal["suite"] = "suite",
    tolerance: float | None = None,
    problems: Names = (),
    language: str | None = None,
) -> Synthesis: ...


@overload
def synth(
    *,
    matrix: AnyPath | None = None,
    budget: int | None = None,
    target: float | None = None,
    out: AnyPath | None = None,
    format: Literal["kernelbench"],
    tolerance: float | None = None,
    problems: Names = (),
    language: str | None = None,
) -> HiddenTests: ...


@overload
def synth(
    *,
    matrix: AnyPath | None = None,
    budget: int | None = None,
    target: float | None = None,
    out: AnyPath | None = None,
    format: Literal["pytest"],
    tolerance: float | None = None,
    problems: Names = (),
    language: str | None = None,
) -> PytestSuite: ...


def synth(
    *,
    matrix: AnyPath | None = None,
    budget: int | None = None,
    target: float | None = None,
    out: AnyPath | None = None,
    format: str = "suite",
    tolerance: float | None = None,
    problems: Names = (),
    language: str | None = None,
) -> Synthesis | HiddenTests | PytestSuite:
    """Choose the best `budget` inputs per problem (two by default), or the fewest that detect `target`
    percent.

    With the format `kernelbench`, `out` is a folder that gets hidden tests for KernelBench-Verified, scored
    at `tolerance` (1e-3 by default). With `pytest`, `out` is a test file, which by default gets the fewest
    tests that catch every fault that a test can. For a kernel with no reference, writing that file runs the
    kernel.
    """
    from kernelmut.analysis.scoring.summary import failures_of
    from kernelmut.matrix.witness import WitnessDefinition

    path = None if out is None else Path(out)
    format = check_request(budget, target, path, format, tolerance)
    stored = open_matrix(matrix)
    judged = judged_by([], stored, problems, WitnessDefinition.ORACLE, language)
    require_current(failures_of(stored, [e for e in judged if not is_bundled(e.problem.row.file)]), {})
    if format == "pytest":
        from kernelmut.output.tests import pytest_suite

        return pytest_suite.export(judged, stored.environment, budget, target, path)
    budget = budget or _USUAL_BUDGET
    if format == "kernelbench":
        from kernelmut.output.tests.hidden_tests import export

        folder = None if matrix is None else Path(matrix)
        return export(judged, stored.environment, budget=budget, tolerance=tolerance, matrix=folder, out=path)

    from kernelmut.analysis.cover.synthesis import synthesise

    synthesis = synthesise(judged, stored.environment, budget=None if target else budget, target=target)
    if path is not None:
        write_atomically(path, (json.dumps(synthesis.suite.to_json(), indent=1) + "\n").encode())
    return synthesis


def check_request(
    budget: int | None, target: float | None, out: Path | None, format: str, tolerance: float | None
) -> str:
    """Raise if the options of `synth` contradict each other, and return the format's canonical name."""
    if budget is not None and target is not None:
        raise InputError("give a budget or a target, not both")
    if budget is not None and budget < 1:
        raise InputError(f"the budget must be at least one input per problem, not {budget}")
    format = match_name("format", str(format), FORMATS)
    if format == "kernelbench":
        if target is not None:
            raise InputError("hidden tests are chosen under a budget, and not for a target")
        if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
            raise InputError(f"the tolerance must be a number above 0, not {tolerance!r}")
        if out is not None and out.exists() and not out.is_dir():
            raise InputError(f"{out} is a file, and hidden tests need a folder")
        return format
    if tolerance is not None:
        raise InputError("a suite is judged against fp64, so a tolerance needs the format kernelbench")
    if target is not None and not 0 < target <= 100:
        raise InputError(f"the target is a percentage above 0 and at most 100, not {target:g}")
    if out is not None and format == "pytest":
        from kernelmut.output.tests.pytest_file import require_writable

        require_writable(out)
    elif out is not None and out.exists() and not _holds_suite_or_nothing(out):
        raise InputError(f"{out} exists and is not a suite, so it is left as it is")
    return format


def _holds_suite_or_nothing(path: Path) -> bool:
    try:
        if path.stat().st_size:
            read_suite(path)
    except InputError:
        return False
    return True
