"""Fit a tolerance for each operator and dtype, test it on held-out harmless rewrites, and score it."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernelmut.analysis.scoring.holdout import is_held_out
from kernelmut.analysis.scoring.scores import headline_verdicts, is_scaled, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems
from kernelmut.analysis.tolerance.exact_answer import exact_answer_runs
from kernelmut.analysis.tolerance.fitting import SetBy, StoredRuns, all_pass, fit
from kernelmut.analysis.tolerance.programs import correct_programs
from kernelmut.analysis.tolerance.spreads import Errors, errors_of
from kernelmut.matrix.rescoring import FAILS, UNKNOWN
from kernelmut.matrix.rows import Environment, ProgramKind
from kernelmut.matrix.verdicts import Rejected, case_margins, overall
from kernelmut.spec.protocols.comparison import Comparison
from kernelmut.spec.protocols.protocol import Procedure, Protocol


@dataclass(frozen=True)
class HeldOut:
    """The tolerance fitted without the held-out harmless rewrites, and its verdicts on those rewrites."""

    atol: float
    rtol: float
    tried: int
    not_run: int
    rejected: list[str]


@dataclass(frozen=True)
class CalibratedTolerance:
    """The tolerance that `calibrate` recommends for one operator and dtype."""

    atol: float
    rtol: float
    set_by: SetBy
    """What set the tolerance: correct programs' `errors`, the `exact` answer, a `floor`, or the `protocol`.

    The floor is a few ULPs of the largest output. `protocol` means that the protocol's tolerance was kept.
    """
    refitted: bool
    """Whether a held-out rewrite did not pass the first fit, so the fit was repeated on all rewrites."""
    protocol_atol: float
    protocol_rtol: float
    fitted_on: int
    held_out: HeldOut
    still_rejected: list[str]
    """The correct programs that fail for a reason that no tolerance fixes, such as a NaN."""
    errors: Errors


@dataclass(frozen=True)
class CalibrationEffect:
    """The calibrated protocol's score, beside that of the protocol that was given."""

    scored: int
    detected: int
    not_run: int
    not_run_detected_before: int
    common: int
    common_detected: int
    common_detected_before: int
    correct_programs: int
    false_rejections: int
    correct_programs_before: int
    false_rejections_before: int


@dataclass(frozen=True)
class OperatorCalibration:
    """One operator's calibrated tolerances, by dtype."""

    problems: list[str]
    scaled: bool
    tolerances: dict[str, CalibratedTolerance]
    """The tolerance for each dtype."""
    not_calibrated: list[str]
    """The dtypes left unchanged, since no correct run can pass or the exact answer is unmeasured."""
    exact_unmeasured: list[str]
    """The dtypes with a case for which the tolerance that the exact answer needs has not been measured."""
    effect: CalibrationEffect


class Calibrations(NamedTuple):
    operators: dict[str, OperatorCalibration]
    effect: CalibrationEffect
    errors: dict[str, Errors]


class _Half(NamedTuple):
    """The fitting half or the held-out half of a problem's correct programs, with their margins by case."""

    ids: list[str]
    runs: StoredRuns


def calibrate_operators(
    judged: Sequence[JudgedProblems], protocol: Protocol, measured_on: Environment
) -> Calibrations:
    """Fit a tolerance for each operator and dtype, and score the result."""
    by_substrate = defaultdict(list)
    for each in judged:
        by_substrate[each.problem.row.substrate].append(each)
    operators, margins = {}, defaultdict(list)
    for substrate, problems in by_substrate.items():
        procedure = protocol.procedure(substrate)
        dtypes = list(dict.fromkeys(case.dtype for case in procedure.cases))
        tolerances, unmeasured = {}, []
        for dtype in dtypes:
            fitting, held_out = zip(*(_halves(each, procedure, dtype) for each in problems), strict=True)
            own = np.concatenate([half.runs.margins.ravel() for half in (*fitting, *held_out)])
            margins[dtype].append(own)
            comparison = procedure.comparisons[dtype]
            always_raises = procedure.raises_on.issuperset(problem.row.id for problem, _ in problems)
            if always_raises or not _can_pass(fitting, comparison):
                continue
            bounds = [exact_answer_runs(each.problem, procedure, dtype, measured_on) for each in problems]
            if None in bounds:
                unmeasured.append(dtype)
                continue
            exact = [runs.clearable(comparison) for runs in filter(None, bounds)]
            tolerances[dtype] = _calibrated(fitting, held_out, exact, comparison, dtype, errors_of(own))
        operators[substrate] = OperatorCalibration(
            problems=[problem.row.id for problem, _ in problems],
            scaled=any(is_scaled(each, protocol) for each, _ in problems),
            tolerances=tolerances,
            not_calibrated=[dtype for dtype in dtypes if dtype not in tolerances],
            exact_unmeasured=unmeasured,
            effect=_effect(problems, protocol, Protocol(protocol.name, _with(procedure, tolerances))),
        )
    totals = (
        sum(getattr(operator.effect, field.name) for operator in operators.values())
        for field in dataclasses.fields(CalibrationEffect)
    )
    errors = {dtype: errors_of(np.concatenate(own)) for dtype, own in margins.items()}
    return Calibrations(operators, CalibrationEffect(*totals), errors)


def _halves(judged: JudgedProblems, procedure: Procedure, dtype: str) -> tuple[_Half, _Half]:
    """Split a problem's correct programs into a half to fit on, with the original, and a held-out half."""
    problem = judged.problem
    margins = case_margins(problem, procedure, [case for case in procedure.cases if case.dtype == dtype])
    programs = correct_programs(judged)
    held_out = [at for at in programs if at != problem.original and is_held_out(problem.mutants[at])]

    def half(some: list[int]) -> _Half:
        return _Half(
            [problem.mutants[at].id for at in some], StoredRuns(margins[some], problem.margins.labels)
        )

    return half([at for at in programs if at not in held_out]), half(held_out)


def _can_pass(halves: Sequence[_Half], own: Comparison) -> bool:
    return own.rule != "none" and any(len(half.runs.clearable(own).margins) for half in halves)


def _calibrated(
    fitting: Sequence[_Half],
    held_out: Sequence[_Half],
    exact: Sequence[StoredRuns],
    own: Comparison,
    dtype: str,
    errors: Errors,
) -> CalibratedTolerance:
    seen, unseen = ([half.runs.clearable(own) for half in halves] for halves in (fitting, held_out))
    first = fit(seen, exact, own, dtype)
    verdicts = _verdicts(held_out, first.comparison)
    not_run = list(verdicts.values()).count(UNKNOWN)
    refitted = not all_pass(unseen, first.comparison)
    final = fit([*seen, *unseen], exact, own, dtype) if refitted else first
    return CalibratedTolerance(
        atol=final.comparison.atol,
        rtol=final.comparison.rtol,
        set_by=final.set_by,
        refitted=refitted,
        protocol_atol=own.atol,
        protocol_rtol=own.rtol,
        fitted_on=sum(len(np.unique(runs.margins["mutant"])) for runs in seen),
        held_out=HeldOut(
            first.comparison.atol,
            first.comparison.rtol,
            len(verdicts) - not_run,
            not_run,
            _rejected(verdicts),
        ),
        still_rejected=_rejected(_verdicts([*fitting, *held_out], final.comparison)),
        errors=errors,
    )


def _verdicts(halves: Sequence[_Half], comparison: Comparison) -> dict[str, int]:
    return {
        name: verdict
        for half in halves
        for name, verdict in zip(half.ids, overall(half.runs.verdicts(comparison)).tolist(), strict=True)
    }


def _rejected(verdicts: dict[str, int]) -> list[str]:
    return [name for name, verdict in verdicts.items() if verdict == FAILS]


def _with(procedure: Procedure, tolerances: dict[str, CalibratedTolerance]) -> Procedure:
    changed = {
        dtype: procedure.comparisons[dtype]._replace(atol=found.atol, rtol=found.rtol)
        for dtype, found in tolerances.items()
    }
    return procedure.replacing(comparisons={**procedure.comparisons, **changed})


def _effect(problems: Sequence[JudgedProblems], given: Protocol, calibrated: Protocol) -> CalibrationEffect:
    (faults_before, correct_before), (faults, correct) = (_said(problems, p) for p in (given, calibrated))
    pairs = [(rejected, faults_before.get(key)) for key, rejected in faults.items()]
    common = [pair for pair in pairs if None not in pair]
    now = list(faults.values())
    return CalibrationEffect(
        scored=len(now) - now.count(None),
        detected=now.count(True),
        not_run=now.count(None),
        not_run_detected_before=pairs.count((None, True)),
        common=len(common),
        common_detected=sum(bool(rejected) for rejected, _ in common),
        common_detected_before=sum(bool(before) for _, before in common),
        correct_programs=len(correct) - correct.count(None),
        false_rejections=correct.count(True),
        correct_programs_before=len(correct_before) - correct_before.count(None),
        false_rejections_before=correct_before.count(True),
    )


def _said(
    problems: Sequence[JudgedProblems], protocol: Protocol
) -> tuple[dict[int, Rejected], list[Rejected]]:
    """A protocol's verdicts on each headline fault, by key, and on each correct program."""
    faults: dict[int, Rejected] = {}
    correct = []
    for each in problems:
        verdicts = verdicts_on(each, protocol)
        faults |= {v.finding.mutant.key: v.rejected for v in headline_verdicts(verdicts)}
        correct += [v.rejected for v in verdicts if v.finding.mutant.kind != ProgramKind.FAULT]
    return faults, correct
