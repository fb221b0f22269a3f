"""The public functions that examine a protocol's tolerance."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.analysis.tolerance.sweep import MOST_ELEMENTS, SCALES, SIGNS, sweep_of
from kernelmut.api.arguments import (
    AnyPath,
    Names,
    check_names_for,
    checkers_named,
    judged_by,
    listed,
    open_matrix,
)
from kernelmut.errors import IncompleteError, InputError
from kernelmut.spec.protocols.lookup import has_tolerance
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.targets.lookup import without_models
from kernelmut.support.words import some_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import JudgedProblems, MatrixSummary
    from kernelmut.analysis.tolerance.calibration import CalibrationEffect, OperatorCalibration
    from kernelmut.analysis.tolerance.problem import ProblemTolerance
    from kernelmut.analysis.tolerance.spreads import Errors
    from kernelmut.workflows.census.cells import Progress
    from kernelmut.workflows.census.run import RunReport


@dataclass(frozen=True)
class SweepReport:
    """The settings of the sweep that finds the input scale at which correct code starts to fail."""

    scales: list[float]
    signs: dict[str, str]
    most_elements: int


@dataclass(frozen=True)
class ToleranceResult:
    """The result of `tolerance`."""

    matrix: MatrixSummary
    protocol: str
    sweep: SweepReport
    problems: dict[str, ProblemTolerance]
    run: RunReport | None


@dataclass(frozen=True)
class CalibrationResult:
    """The result of `calibrate`."""

    matrix: MatrixSummary
    protocol: str
    safety_factor: int
    floor_ulps: int
    operators: dict[str, OperatorCalibration]
    effect: CalibrationEffect
    errors: dict[str, Errors]
    """The errors of correct programs in each dtype, over all operators."""
    run: RunReport | None


def tolerance(
    protocol: AnyPath,
    *,
    targets: Names = (),
    matrix: AnyPath | None = None,
    problems: Names = (),
    language: str | None = None,
    device: str = "auto",
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    progress: Progress | None = None,
) -> ToleranceResult:
    """Report how strict a protocol's tolerance is on each problem.

    The result gives the largest error that still passes, and the input scale at which correct code starts to
    fail. With `targets`, first measure any results of their correct programs that `matrix` lacks. This runs
    the targets' code.
    """
    from kernelmut.analysis.scoring.summary import summarise
    from kernelmut.analysis.tolerance.problem import analyse
    from kernelmut.matrix.witness import WitnessDefinition

    given, report = _with_tolerance(protocol), None
    if targets := without_models(listed(targets), "tolerance"):
        report = _measure([given, sweep_of(given)], targets, matrix, device, time_limit, gpu_memory, progress)
    stored = open_matrix(matrix)
    chosen = listed(problems) or (report.problems if report else ())
    judged = _operators(judged_by([given], stored, chosen, WitnessDefinition.ORACLE, language))
    return ToleranceResult(
        matrix=summarise(stored, judged, WitnessDefinition.ORACLE),
        protocol=given.name,
        sweep=SweepReport(
            list(SCALES), {signs: str(values) for signs, values in SIGNS.items()}, MOST_ELEMENTS
        ),
        problems={each.problem.row.id: analyse(each, given) for each in judged},
        run=report,
    )


def calibrate(
    protocol: AnyPath,
    *,
    targets: Names = (),
    matrix: AnyPath | None = None,
    problems: Names = (),
    language: str | None = None,
    out: AnyPath | None = None,
    device: str = "auto",
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    progress: Progress | None = None,
) -> CalibrationResult:
    """Fit a tight tolerance for each operator and dtype that still accepts correct code and the exact answer.

    `out` gets a protocol file that extends `protocol` with those tolerances, unless the run stopped early.
    With `targets`, first measure any results of their correct programs that `matrix` lacks. This runs the
    targets' code.
    """
    from kernelmut.analysis.scoring.summary import summarise
    from kernelmut.analysis.tolerance.calibration import calibrate_operators
    from kernelmut.analysis.tolerance.exact_answer import against_exact
    from kernelmut.analysis.tolerance.fitting import FLOOR_ULPS, SAFETY_FACTOR
    from kernelmut.analysis.tolerance.protocol_text import require_writable, write_protocol
    from kernelmut.matrix.witness import WitnessDefinition

    given, report = _with_tolerance(protocol), None
    if out is not None:
        require_writable(Path(out), str(protocol))
    if targets := without_models(listed(targets), "calibrate"):
        checkers = [given, against_exact(given)]
        report = _measure(checkers, targets, matrix, device, time_limit, gpu_memory, progress)
    stored = open_matrix(matrix)
    chosen = listed(problems) or (report.problems if report else ())
    judged = _operators(judged_by([given], stored, chosen, WitnessDefinition.ORACLE, language))
    found = calibrate_operators(judged, given, stored.environment)
    if not (report and (report.stopped or report.baseline_failures)):
        _require_calibrated(found.operators.values(), given)
        if out is not None:
            write_protocol(Path(out), str(protocol), found.operators, stored.environment)
    summary = summarise(stored, judged, WitnessDefinition.ORACLE)
    return CalibrationResult(summary, given.name, SAFETY_FACTOR, FLOOR_ULPS, *found, report)


def _measure(
    protocols: Sequence[Protocol],
    targets: Names,
    matrix: AnyPath | None,
    device: str,
    time_limit: float | None,
    gpu_memory: int | None,
    progress: Progress | None,
) -> RunReport:
    """Run the protocols on the correct programs of `targets`. The first protocol is the user's."""
    from kernelmut.matrix.store import read_environment
    from kernelmut.workflows.census.mutants import MutantSelection
    from kernelmut.workflows.census.run import CensusRequest, run_census

    if matrix is None:
        raise InputError("running targets needs a matrix to keep the results in")
    check_names_for(protocols[:1], listed(targets))
    request = CensusRequest(
        listed(targets), protocols, MutantSelection(faults=False), device, time_limit, gpu_memory
    )
    report = run_census(request, Path(matrix), progress or (lambda *_: None))
    if report.remarks and "interpreter" in read_environment(Path(matrix)).device:
        raise IncompleteError(f"{some_of(list(report.remarks))} could not be run, since CUDA needs a GPU")
    return report


def _require_calibrated(operators: Collection[OperatorCalibration], given: Protocol) -> None:
    if any(each.tolerances for each in operators):
        return
    if any(each.exact_unmeasured for each in operators):
        raise InputError(
            f"the matrix does not show what the exact answer needs on every case of {given.name}, so a fitted"
            " tolerance might reject it; `kernelmut calibrate TARGET` with this protocol measures that"
        )
    raise InputError(
        f"the matrix holds no correct run that {given.name} could be calibrated on;"
        " `kernelmut audit TARGET` with this protocol measures them"
    )


def _operators(judged: list[JudgedProblems]) -> list[JudgedProblems]:
    """Drop the lowered models. Tolerances are set per substrate, and all models share one substrate."""
    operators = [each for each in judged if not each.problem.row.lowering]
    if judged and not operators:
        raise InputError(
            "these problems are lowered models, and tolerances are examined for substrates alone"
        )
    return operators


def _with_tolerance(naming: AnyPath) -> Protocol:
    checkers = checkers_named(naming)
    if len(checkers) != 1:
        raise InputError("name one protocol, such as kernelbench-official")
    [checker] = checkers
    if has_tolerance(checker) and any(each.compares_values for each in checker.procedures):
        return checker
    raise InputError(f"{checker.name} does not compare by atol and rtol, so it has no tolerance to examine")
