"""Why a checker missed a fault: its tolerance hid it, or its inputs never triggered it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.rows import ProbeRow, ProgramKind
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_margins, case_probes
from kernelmut.matrix.witness import Exposure, ceiling, exposures
from kernelmut.spec.allowance import FP32_EPSILON
from kernelmut.spec.probes.pool import INITIAL, MINIATURE
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.spec.protocols.suite import Suite

TOLERANCE, DTYPE, UNEXPLAINED = "tolerance", "dtype", "unexplained"
_SEPARATION = 10
"""A fault counts as triggered when its error is this many times that of every correct program."""
_PLAIN = {"distribution": "normal", "scale": 1.0, "offset": 0.0}


class _Aspects(NamedTuple):
    """The three aspects in which two inputs can differ."""

    shape: Mapping[str, int] | None
    """The sizes. None for a case at sampled sizes, whose shape is then left out of comparisons."""
    values: Mapping[str, Any]
    weights: Mapping[str, Any]


def miss_causes(problem: ProblemMatrix, checker: Checker, missed: Sequence[int]) -> list[str]:
    """The cause of each miss: `tolerance`, or which of `shape`, `values` and `weights` must change."""
    if isinstance(checker, Suite):
        recipes = {probe.recipe for _, probe in checker.problems.get(problem.row.id, [])}
        columns = [at for at, row in enumerate(problem.probes) if row.recipe in recipes]
        changes = _fewest_changes(problem, [problem.probes[at] for at in columns], missed)
        triggered = _triggered_by_cells(problem, columns, missed)
    else:
        procedure = checker.procedure(problem.row.substrate)
        if procedure.function:
            return [UNEXPLAINED] * len(missed)
        rows = zip(procedure.cases, case_probes(problem, procedure), strict=True)
        cases = [row for case, row in rows if row and case.dtype == "float32"]
        changes = _fewest_changes(problem, cases, missed) if cases else [DTYPE] * len(missed)
        triggered = _triggered_by_margins(problem, procedure, missed)
    return [TOLERANCE if hid else change for hid, change in zip(triggered, changes, strict=True)]


def _fewest_changes(problem: ProblemMatrix, rows: Sequence[ProbeRow], missed: Sequence[int]) -> list[str]:
    """For each missed fault, the fewest aspects of a checker's input that must change to give a witness.

    `rows` are the checker's inputs. Each result is a name such as `shape+values`.
    """
    tried = np.flatnonzero(problem.valid | problem.in_pool).tolist()
    judged = [at for at in tried if ceiling(problem.probes[at]) >= Exposure.CRASH]
    aspects = _aspects([*(problem.probes[at] for at in judged), *rows])
    probes, own = aspects[: len(judged)], aspects[len(judged) :]
    pool = [each for each, at in zip(probes, judged, strict=True) if problem.in_pool[at]]
    miniature = probes[judged.index(_miniature(problem))].shape
    cases: list[_Aspects] = []
    for case, row in zip(own, rows, strict=True):
        # The official shape is too large to try other values on, so use the pool's small version of it.
        if row.specialised:
            case = case._replace(shape=miniature)
        elif row.is_case:
            case = _as_in_pool(case, pool)
        # Draws that differ only in their seeds are one case here.
        cases += [case] * (case not in cases)
    changes = [min(_changes(case, probe) for case in cases) for probe in probes]
    order = sorted(range(len(judged)), key=changes.__getitem__)
    # If no aspect differs, the fault shows on the small shape but not at full size, so blame the shape.
    names = ["+".join(_Aspects._fields[at] for at in changes[probe][1]) or "shape" for probe in order]
    witnesses = exposures(problem, programs=missed)[:, np.take(judged, order), 0, 0] >= Exposure.CRASH
    return [names[own.argmax()] if own.any() else "shape" for own in witnesses]


def _as_in_pool(case: _Aspects, pool: Sequence[_Aspects]) -> _Aspects:
    """Restate a sampled case's aspects so that they can be compared with those of the pool's probes.

    Its shape is ignored, and values or weights that the pool never draws count as standard normal.
    """
    known_values, known_weights = [each.values for each in pool], [each.weights for each in pool]
    return _Aspects(
        None,
        case.values if case.values in known_values else dict.fromkeys(case.values, _PLAIN),
        case.weights if case.weights in known_weights else dict.fromkeys(case.weights, _PLAIN),
    )


def _miniature(problem: ProblemMatrix) -> int:
    """The position of the pool's `miniature` probe, a small stand-in for the official shape.

    If no probe has that name, this is 0, since the first probe then has the miniature's shape.
    """
    return next((at for at, row in enumerate(problem.probes) if row.name.startswith(f"{MINIATURE}/")), 0)


def _changes(case: _Aspects, probe: _Aspects) -> tuple[int, list[int]]:
    """The number of aspects in which a case and a probe differ, and the indices of those aspects."""
    differing = [at for at in range(len(case)) if case[at] is not None and case[at] != probe[at]]
    return len(differing), differing


def _aspects(rows: Sequence[ProbeRow]) -> list[_Aspects]:
    def plain(values: dict[str, Any]) -> dict[str, Any]:
        scaled_at_random = values["distribution"] == "uniform-times-scalar"
        return values | {"distribution": "uniform"} if scaled_at_random else values

    recipes = json.loads(f"[{','.join(row.recipe for row in rows)}]")
    weights = {
        name
        for recipe in recipes
        for name, values in recipe["values"].items()
        if values["distribution"] == INITIAL.distribution
    }
    return [
        _Aspects(
            recipe["sizes"],
            {name: plain(values) for name, values in recipe["values"].items() if name not in weights},
            {name: recipe["values"][name] for name in weights},
        )
        for recipe in recipes
    ]


def _triggered_by_margins(problem: ProblemMatrix, procedure: Procedure, faults: Sequence[int]) -> list[bool]:
    """Whether a tighter tolerance would tell each fault from the correct programs, with TF32 off."""
    margins = case_margins(problem, procedure.without_tf32())
    errors = np.stack([margins["atols"][..., 0], margins["tolerance"]], axis=2)
    errors[np.isnan(errors)] = 0
    scales = np.nan_to_num(margins["reference_scale"][problem.original])
    one_ulp = FP32_EPSILON * np.stack([scales, scales / (1 + scales)], axis=1)
    correct = errors[[row.kind != ProgramKind.FAULT for row in problem.mutants]].max(axis=0)
    return _any(errors[list(faults)] > _SEPARATION * np.maximum(correct, one_ulp))


def _triggered_by_cells(problem: ProblemMatrix, probes: Sequence[int], faults: Sequence[int]) -> list[bool]:
    gates = [problem.gates.get(problem.probes[at].key) for at in probes]
    noise = np.array([max((gate and gate.noise) or 0, FP32_EPSILON) for gate in gates])
    return _any(problem.cells["error"][:, :, 0, 0][np.ix_(faults, probes)] > _SEPARATION * noise)


def _any(by_fault: NDArray[np.bool_]) -> list[bool]:
    return [bool(own.any()) for own in by_fault]
