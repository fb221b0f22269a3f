"""Why a checker missed a fault: its tolerance hid it, or its inputs never triggered it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.rows import Kind, MarginRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.oracle.allowance import FP32_EPSILON
from kernelmut.probe.pool import INITIAL, MINIATURE
from kernelmut.protocols.lookup import Checker
from kernelmut.protocols.protocol import Protocol
from kernelmut.protocols.verdicts import case_margins, case_probes
from kernelmut.witness import Exposure, exposures

TOLERANCE = "tolerance"
_SEPARATION = 10
"""A fault counts as triggered when its error is this many times that of every correct program."""


class _Aspects(NamedTuple):
    shape: Mapping[str, int]
    values: Mapping[str, Any]
    weights: Mapping[str, Any]


def miss_causes(problem: ProblemMatrix, checker: Checker, missed: Sequence[int]) -> list[str]:
    """For each fault, `tolerance`, or the fewest of `shape`, `values` and `weights` that must change."""
    aspects = _aspects(problem)
    if isinstance(checker, Protocol):
        # The pool's miniature stands for the official shape, which is too large to vary values on.
        shape = aspects[_miniature(problem)].shape
        rows = filter(None, case_probes(problem, checker))
        cases = [aspects[problem.probes.index(row)]._replace(shape=shape) for row in rows]
        triggered = _triggered_by_margins(problem, checker, missed)
    else:
        recipes = {probe.recipe for _, probe in checker.problems.get(problem.row.id, [])}
        columns = [at for at, row in enumerate(problem.probes) if row.recipe in recipes]
        cases = [aspects[at] for at in columns]
        triggered = _triggered_by_cells(problem, columns, missed)
    # Draws that differ only in their seeds are one case here.
    cases = [case for at, case in enumerate(cases) if case not in cases[:at]]
    changes = [min(_changes(case, probe) for case in cases) for probe in aspects]

    def fewest_changes(witnesses: NDArray[np.bool_]) -> str:
        _, fewest = min((changes[probe] for probe in np.flatnonzero(witnesses).tolist()), default=(0, []))
        # A fault that shows on the miniature, with the checker's own values, is drowned by the full size.
        return "+".join(_Aspects._fields[at] for at in fewest) or "shape"

    witnesses = exposures(problem, programs=missed)[:, :, 0, 0] >= Exposure.CRASH
    return [TOLERANCE if hid else fewest_changes(own) for hid, own in zip(triggered, witnesses, strict=True)]


def _miniature(problem: ProblemMatrix) -> int:
    """A pool names no probe so if that shape is the same as its first."""
    return next((at for at, row in enumerate(problem.probes) if row.name.startswith(f"{MINIATURE}/")), 0)


def _changes(case: _Aspects, probe: _Aspects) -> tuple[int, list[int]]:
    """How many aspects differ, and which."""
    differing = [at for at in range(len(case)) if case[at] != probe[at]]
    return len(differing), differing


def _aspects(problem: ProblemMatrix) -> list[_Aspects]:
    def plain(values: dict[str, Any]) -> dict[str, Any]:
        scaled_at_random = values["distribution"] == "uniform-times-scalar"
        return values | {"distribution": "uniform"} if scaled_at_random else values

    recipes = json.loads(f"[{','.join(row.recipe for row in problem.probes)}]")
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


def _triggered_by_margins(problem: ProblemMatrix, protocol: Protocol, faults: Sequence[int]) -> list[bool]:
    """Whether a tighter tolerance would tell each fault from the correct programs, with TF32 off."""

    def errors(programs: Sequence[int]) -> NDArray[np.float64]:
        def of(row: MarginRow | None) -> tuple[float, float]:
            return (row.atol_at_rtol_0 or 0, row.tolerance or 0) if row else (0, 0)

        return np.array([list(map(of, rows)) for rows in case_margins(problem, protocol, "off", programs)])

    [original] = case_margins(problem, protocol, "off", [problem.original])
    scales = np.array([(row and row.reference_scale) or 0 for row in original])
    one_ulp = FP32_EPSILON * np.stack([scales, scales / (1 + scales)], axis=1)
    correct = errors([at for at, row in enumerate(problem.mutants) if row.kind != Kind.FAULT]).max(axis=0)
    return list((errors(faults) > _SEPARATION * np.maximum(correct, one_ulp)).any(axis=(1, 2)))


def _triggered_by_cells(problem: ProblemMatrix, probes: Sequence[int], faults: Sequence[int]) -> list[bool]:
    gates = [problem.gates.get(problem.probes[at].key) for at in probes]
    noise = np.array([max((gate and gate.noise) or 0, FP32_EPSILON) for gate in gates])
    return list(
        (problem.cells["error"][:, :, 0, 0][np.ix_(faults, probes)] > _SEPARATION * noise).any(axis=1)
    )
