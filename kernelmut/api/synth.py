"""Choose inputs: as a suite, or as hidden tests for KernelBench."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from kernelmut.api.arguments import AnyPath, open_matrix
from kernelmut.errors import InputError, match_name
from kernelmut.files import write_atomically
from kernelmut.protocols.suite import read_suite

if TYPE_CHECKING:
    from kernelmut.cover.synthesis import Synthesis
    from kernelmut.export.hidden_tests import HiddenTests

FORMATS = ("suite", "kernelbench")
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
) -> HiddenTests: ...


def synth(
    *,
    matrix: AnyPath | None = None,
    budget: int | None = None,
    target: float | None = None,
    out: AnyPath | None = None,
    format: str = "suite",
    tolerance: float | None = None,
) -> Synthesis | HiddenTests:
    """Choose the best `budget` inputs per problem (two by default), or the fewest for `target` percent.

    With the format `kernelbench`, `out` is a folder that gets hidden tests for KernelBench-Verified, scored
    at `tolerance` (1e-3 by default).
    """
    if budget is not None and target is not None:
        raise InputError("give a budget or a target, not both")
    if budget is not None and budget < 1:
        raise InputError(f"the budget must be at least one input per problem, not {budget}")
    path = None if out is None else Path(out)
    if match_name("format", str(format), FORMATS) == "kernelbench":
        if target is not None:
            raise InputError("hidden tests are chosen under a budget, and not for a target")
        return _hidden_tests(matrix, budget or _USUAL_BUDGET, tolerance, path)
    if tolerance is not None:
        raise InputError("a suite is judged against fp64, so a tolerance needs the format kernelbench")
    return _suite(matrix, budget or _USUAL_BUDGET, target, path)


def _suite(matrix: AnyPath | None, budget: int, target: float | None, out: Path | None) -> Synthesis:
    from kernelmut.audit.summary import judge
    from kernelmut.cover.synthesis import synthesise
    from kernelmut.witness import Definition

    if target is not None and not 0 < target <= 100:
        raise InputError(f"the target is a percentage above 0 and at most 100, not {target:g}")
    if out is not None and out.exists() and not _holds_suite_or_nothing(out):
        raise InputError(f"{out} exists and is not a suite, so it is left as it is")
    stored = open_matrix(matrix)
    judged = judge(stored.problems(), Definition.ORACLE)
    synthesis = synthesise(judged, stored.environment, budget=None if target else budget, target=target)
    if out is not None:
        write_atomically(out, (json.dumps(synthesis.suite.to_json(), indent=1) + "\n").encode())
    return synthesis


def _hidden_tests(
    matrix: AnyPath | None, budget: int, tolerance: float | None, out: Path | None
) -> HiddenTests:
    from kernelmut.audit.summary import judge
    from kernelmut.export.hidden_tests import export
    from kernelmut.witness import Definition

    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise InputError(f"the tolerance must be a number above 0, not {tolerance!r}")
    if out is not None and out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file, and hidden tests need a folder")
    stored = open_matrix(matrix)
    judged = judge(stored.problems(), Definition.ORACLE)
    folder = None if matrix is None else Path(matrix)
    return export(judged, stored.environment, budget=budget, tolerance=tolerance, matrix=folder, out=out)


def _holds_suite_or_nothing(path: Path) -> bool:
    try:
        if path.stat().st_size:
            read_suite(path)
    except InputError:
        return False
    return True
