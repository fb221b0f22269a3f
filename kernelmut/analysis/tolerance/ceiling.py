"""Find the validity ceiling in a sweep's results: the input scale above which correct programs fail."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernelmut.analysis.tolerance.sweep import SIGNS
from kernelmut.matrix.rescoring import FAILS, UNKNOWN, Verdicts
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.verdicts import case_margins, overall, procedure_verdicts
from kernelmut.spec.protocols.protocol import Procedure


@dataclass(frozen=True)
class ScaleStep:
    """How many correct programs are rejected at one input scale."""

    scale: float
    rejected: int
    not_run: int
    original_error: float | None
    """The original's largest absolute error."""


@dataclass(frozen=True)
class OwnCases:
    """How many correct programs a protocol rejects on its own cases.

    The sweep runs at smaller sizes, so its results may differ from these.
    """

    rejected: int
    not_run: int
    original_error: float | None


@dataclass(frozen=True)
class Ceiling:
    """The input scale up to which a protocol accepts every correct program."""

    passes_up_to: float | None
    """The largest scale such that every correct program passes at it and at every smaller scale."""
    fails_at: float | None
    """The smallest scale at which a correct program is known to fail."""
    steps: list[ScaleStep]


def ceilings(problem: ProblemMatrix, sweep: Procedure, programs: Sequence[int]) -> dict[str, Ceiling]:
    """The validity ceilings for inputs that are all positive (`same`) and that have `mixed` signs."""
    found = {}
    for signs, values in SIGNS.items():
        cases = [case for case in sweep.cases if case.inputs.values == values]
        verdicts = procedure_verdicts(problem, sweep, cases)[list(programs)]
        margins = case_margins(problem, sweep, cases)[problem.original]
        steps = [
            ScaleStep(case.scale, *_counts(verdicts[:, at]), _largest_error(margins[[at]]))
            for at, case in enumerate(cases)
        ]
        passed = itertools.takewhile(lambda step: not step.rejected and not step.not_run, steps)
        found[signs] = Ceiling(
            passes_up_to=max((step.scale for step in passed), default=None),
            fails_at=min((step.scale for step in steps if step.rejected), default=None),
            steps=steps,
        )
    return found


def own_cases(problem: ProblemMatrix, procedure: Procedure, programs: Sequence[int]) -> OwnCases:
    """Count the correct programs that a protocol's own cases reject."""
    verdicts = overall(procedure_verdicts(problem, procedure)[list(programs)])
    return OwnCases(*_counts(verdicts), _largest_error(case_margins(problem, procedure)[problem.original]))


def _counts(verdicts: Verdicts) -> tuple[int, int]:
    return int((verdicts == FAILS).sum()), int((verdicts == UNKNOWN).sum())


def _largest_error(margins: NDArray[np.void]) -> float | None:
    """The largest absolute error over some cases, or None unless every one was measured."""
    largest = float(margins["atols"][:, 0].max())
    return None if math.isnan(largest) else largest
