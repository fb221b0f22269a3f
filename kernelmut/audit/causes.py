"""Why a checker missed a fault: its tolerance hid it, or its inputs never triggered it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from kernelmut.matrix.rows import Kind, MarginRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.oracle.allowance import FP32_EPSILON
from kernelmut.probe.pool import INITIAL, MINIATURE
from kernelmut.probe.recipe import Probe, Values
from kernelmut.protocols.lookup import Checker
from kernelmut.protocols.protocol import Protocol
from kernelmut.protocols.verdicts import case_margins, case_probes
from kernelmut.witness import Exposure, exposures

TOLERANCE = "tolerance"
_SEPARATION = 10
"""A fault counts as triggered when its error is this many times that of every correct program."""


class _Aspects(NamedTuple):
    shape: Mapping[str, int]
    values: Mapping[str, Values]
    weights: Mapping[str, Values]


class MissCauses:
    """Explains one checker's misses on one problem."""

    def __init__(self, problem: ProblemMatrix, checker: Checker) -> None:
        self._problem = problem
        probes = [Probe.from_recipe(row.recipe) for row in problem.probes]
        weights = {name for probe in probes for name, values in probe.values.items() if values == INITIAL}
        self._aspects = [_aspects(probe, weights) for probe in probes]
        self._witnesses = exposures(problem)[:, :, 0, 0] >= Exposure.CRASH
        if isinstance(checker, Protocol):
            # The pool's miniature stands for the official shape, which is too large to vary values on.
            miniature = next(at for at, row in enumerate(problem.probes) if row.name.startswith(MINIATURE))
            cases = [problem.probes.index(row) for row in case_probes(problem, checker) if row]
            self._cases = [self._aspects[at]._replace(shape=probes[miniature].sizes) for at in cases]
            self._triggered = _triggered_by_margins(problem, checker)
        else:
            recipes = {probe.recipe for _, probe in checker.problems.get(problem.row.id, [])}
            cases = [at for at, row in enumerate(problem.probes) if row.recipe in recipes]
            self._cases = [self._aspects[at] for at in cases]
            self._triggered = _triggered_by_cells(problem, cases)

    def of(self, mutant: int) -> str:
        """`tolerance`, or the fewest of `shape`, `values` and `weights` that must change, joined by `+`."""
        if self._triggered[mutant]:
            return TOLERANCE
        differences = [
            [
                at
                for at, (theirs, ours) in enumerate(zip(self._aspects[probe], case, strict=True))
                if theirs != ours
            ]
            for probe in np.flatnonzero(self._witnesses[mutant])
            for case in self._cases
        ]
        fewest = min(differences, key=lambda aspects: (len(aspects), aspects), default=[])
        # A fault that shows on the miniature, with the checker's own values, is drowned by the full size.
        return "+".join(_Aspects._fields[at] for at in fewest) or "shape"


def _aspects(probe: Probe, weights: set[str]) -> _Aspects:
    def plain(values: Values) -> Values:
        return Values("uniform") if values.distribution == "uniform-times-scalar" else values

    return _Aspects(
        probe.sizes,
        {name: plain(values) for name, values in probe.values.items() if name not in weights},
        {name: values for name, values in probe.values.items() if name in weights},
    )


def _triggered_by_margins(problem: ProblemMatrix, protocol: Protocol) -> list[bool]:
    """Whether a tighter tolerance would tell each program from the correct ones, with TF32 out of the way."""

    def errors(row: MarginRow | None) -> tuple[float, float]:
        return (row.atol_at_rtol_0 or 0, row.tolerance or 0) if row else (0, 0)

    margins = case_margins(problem, protocol, "off")
    found = np.array([[errors(row) for row in rows] for rows in margins])
    scales = np.array([(row and row.reference_scale) or 0 for row in margins[problem.original]])
    one_ulp = FP32_EPSILON * np.stack([scales, scales / (1 + scales)], axis=1)
    correct = found[[row.kind != Kind.FAULT for row in problem.mutants]].max(axis=0)
    return list((found > _SEPARATION * np.maximum(correct, one_ulp)).any(axis=(1, 2)))


def _triggered_by_cells(problem: ProblemMatrix, probes: list[int]) -> list[bool]:
    gates = [problem.gates.get(problem.probes[at].key) for at in probes]
    noise = np.array([max((gate and gate.noise) or 0, FP32_EPSILON) for gate in gates])
    return list((problem.cells["error"][:, probes, 0, 0] > _SEPARATION * noise).any(axis=1))
