"""A checker's verdict on each program in a matrix. A verdict that the stored cells cannot give is unknown."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.margins import NOT_RUN
from kernelmut.matrix.rescoring import FAILS, PASSES, UNKNOWN, Verdicts, recorded, rescore
from kernelmut.matrix.rows import MutantRow, Outcome, ProbeRow
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.witness import died, ended
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.protocols.cases import ProtocolCase
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol import Procedure
from kernelmut.spec.protocols.suite import Suite

_WINDOWED = re.compile("conv|pool")
Rejected = bool | None
_AS_REJECTED = np.array([False, True, None])


def rejects(cases: Iterable[Rejected]) -> Rejected:
    """Combine a program's verdicts on several cases: True if any case rejects it.

    The result is False if every case is known to pass, and None otherwise.
    """
    verdicts = list(cases)
    return True if True in verdicts else None if None in verdicts else False


def overall(verdicts: Verdicts) -> Verdicts:
    """Apply `rejects` to each row of a grid of programs and cases."""
    return np.where((verdicts == FAILS).any(axis=1), FAILS, verdicts.min(axis=1)).astype(np.int8)


def case_verdicts(problem: ProblemMatrix, checker: Checker) -> list[list[Rejected]]:
    """For each program, whether each of the checker's cases rejects it."""
    if isinstance(checker, Suite):
        verdicts = _suite_verdicts(problem, checker)
    else:
        verdicts = procedure_verdicts(problem, checker.procedure(problem.row.substrate))
    rejected: list[list[Rejected]] = _AS_REJECTED[verdicts].tolist()
    return rejected


def case_probes(problem: ProblemMatrix, procedure: Procedure) -> list[ProbeRow | None]:
    """The stored probe of each of a procedure's cases, or None for one that has not run."""
    places = (problem.protocol_cases.get(case.name) for case in procedure.cases)
    return [None if at is None else problem.probes[at] for at in places]


def case_margins(
    problem: ProblemMatrix, procedure: Procedure, cases: Sequence[ProtocolCase] | None = None
) -> NDArray[np.void]:
    """A grid of margins by program and case, for all of the procedure's cases or only `cases`."""
    places = [problem.protocol_cases.get(case.name) for case in cases or procedure.cases]
    function = procedure.function
    names = (function.name_in(problem.dependencies),) if function else procedure.reference_names
    return problem.margins.grid(places, names, procedure.relative_to)


def procedure_verdicts(
    problem: ProblemMatrix, procedure: Procedure, cases: Sequence[ProtocolCase] | None = None
) -> Verdicts:
    """A grid of verdicts by program and case."""
    return verdicts_from(case_margins(problem, procedure, cases), problem, procedure, cases)


def verdicts_from(
    margins: NDArray[np.void],
    problem: ProblemMatrix,
    procedure: Procedure,
    cases: Sequence[ProtocolCase] | None = None,
) -> Verdicts:
    """A procedure's verdicts on a grid from `case_margins`. One grid can be reused for many tolerances."""
    labels = problem.margins.labels
    if procedure.function:
        verdicts = recorded(margins, labels, procedure.function.name_in(problem.dependencies))
    else:
        verdicts = np.empty(margins.shape, np.int8)
        dtypes = np.array([case.dtype for case in cases or procedure.cases])
        for dtype in set(dtypes.tolist()):
            own = dtypes == dtype
            verdicts[:, own] = rescore(margins.compress(own, axis=1), labels, procedure.comparisons[dtype])
    # Our time limit is far tighter than a benchmark's, so a hang at full size may be only a slow run. It
    # counts as a failure only if the program also hangs on a small probe of the pool.
    if (hung := ended(margins, Outcome.HUNG)).any():
        hangs_in_pool = np.any(ended(problem.cells[:, :, 0, 0], Outcome.HUNG) & problem.in_pool, axis=1)
        verdicts[hung & hangs_in_pool[:, None]] = FAILS
    if (misshapen := ended(margins, Outcome.WRONG_SHAPE)).any():
        may_hide = np.array([_may_hide_its_shape(problem, each) for each in problem.mutants])
        verdicts[misshapen & may_hide[:, None]] = UNKNOWN
    if problem.row.id in procedure.raises_on:
        verdicts[margins["outcome"] != NOT_RUN] = FAILS
    return verdicts


def _may_hide_its_shape(problem: ProblemMatrix, mutant: MutantRow) -> bool:
    """Whether a later pooling layer might hide the wrong shape that this mutant's call returns.

    We stop a run at the first wrong shape, but the model's final output could still have the right one.
    """
    call = problem.call_of(mutant)
    return call is not None and "pooling" in call.followed_by and bool(_WINDOWED.search(call.substrate))


def suite_failures(problem: ProblemMatrix) -> NDArray[np.bool_]:
    """A program-by-probe array of whether a suite that includes the probe would reject the program.

    A suite runs on ordinary memory with no guards, so hostile memory and stray writes do not count.
    """
    cells = problem.cells[:, :, 0, 0]
    failed = cells["wrong"] | died(cells) | ended(cells, Outcome.WRONG_SHAPE, Outcome.NO_COMPILE)
    return np.asarray(failed & problem.valid)


def _suite_verdicts(problem: ProblemMatrix, suite: Suite) -> Verdicts:
    by_recipe = {probe.recipe: index for index, probe in enumerate(problem.probes)}
    probes = [probe for _, probe in suite.problems.get(problem.row.id, [])]
    model = probe_from_recipe(problem.probes[0].recipe)
    for probe in probes:
        probe.require_names(
            model.sizes,
            probe.values if probe.backward else model.values,
            f"in {suite.name}, a probe of {problem.row.id}",
        )
    columns = np.array([by_recipe.get(probe.recipe, -1) for probe in probes] or [-1])
    cells = problem.cells[:, columns, 0, 0]
    known = (cells["outcome"] != NOT_RUN) & ~ended(cells, Outcome.UNSUPPORTED) & (columns >= 0)
    failed = np.where(suite_failures(problem)[:, columns], FAILS, PASSES)
    return np.where(known, failed, UNKNOWN).astype(np.int8)
