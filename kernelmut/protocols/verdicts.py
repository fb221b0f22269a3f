"""What a checker says of each program in a matrix. Where the cells cannot tell, the answer is None."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kernelmut.matrix.rows import MarginRow, Outcome, ProbeRow
from kernelmut.matrix.tables import NOT_RUN, ProblemMatrix
from kernelmut.probe.recipe import Probe
from kernelmut.protocols.lookup import Checker
from kernelmut.protocols.protocol import Protocol
from kernelmut.protocols.suite import Suite
from kernelmut.witness import died, ended

Rejected = bool | None


def rejects(cases: Iterable[Rejected]) -> Rejected:
    """One failing case rejects a program. It is accepted only if every case is known to pass."""
    verdicts = list(cases)
    return True if True in verdicts else None if None in verdicts else False


def case_verdicts(problem: ProblemMatrix, checker: Checker) -> list[list[Rejected]]:
    """For each program, whether each of the checker's cases rejects it."""
    if isinstance(checker, Suite):
        return _suite_verdicts(problem, checker)
    return protocol_verdicts(problem, checker, checker.reference_tf32)


def case_probes(problem: ProblemMatrix, protocol: Protocol) -> list[ProbeRow | None]:
    return [problem.protocol_cases.get(name) for name in protocol.case_names]


def case_margins(
    problem: ProblemMatrix, protocol: Protocol, tf32: str, programs: Sequence[int] | None = None
) -> list[list[MarginRow | None]]:
    """For each program, or each of `programs`, its margin on each case."""
    mutants = problem.mutants if programs is None else [problem.mutants[at] for at in programs]
    cases = [probe.key if probe else -1 for probe in case_probes(problem, protocol)]
    margins, relative_to = problem.margins, protocol.comparison.relative_to
    return [[margins.get((mutant.key, case, tf32, relative_to)) for case in cases] for mutant in mutants]


def protocol_verdicts(problem: ProblemMatrix, protocol: Protocol, tf32: str) -> list[list[Rejected]]:
    comparison = protocol.comparison.name
    hangs_in_pool = np.any(ended(problem.cells[:, :, 0, 0], Outcome.HUNG) & problem.in_pool, axis=1).tolist()

    def verdict(row: MarginRow | None, hangs: bool) -> Rejected:
        if row is None:
            return None
        # Our limit is far tighter than a benchmark's, so at full size it may have cut off a slow run.
        if comparison in row.rejected_by or (hangs and row.outcome == Outcome.HUNG):
            return True
        return False if comparison in row.accepted_by else None

    margins = case_margins(problem, protocol, tf32)
    return [[verdict(row, hangs) for row in rows] for rows, hangs in zip(margins, hangs_in_pool, strict=True)]


def suite_failures(problem: ProblemMatrix) -> NDArray[np.bool_]:
    """By program and probe, what a suite can see: it runs on plain memory, with no guard."""
    cells = problem.cells[:, :, 0, 0]
    failed = cells["wrong"] | died(cells) | ended(cells, Outcome.WRONG_SHAPE, Outcome.NO_COMPILE)
    return np.asarray(failed & problem.valid)


def _suite_verdicts(problem: ProblemMatrix, suite: Suite) -> list[list[Rejected]]:
    by_recipe = {probe.recipe: index for index, probe in enumerate(problem.probes)}
    probes = [probe for _, probe in suite.problems.get(problem.row.id, [])]
    model = Probe.from_recipe(problem.probes[0].recipe)
    for probe in probes:
        probe.require_names(model.sizes, model.values, f"in {suite.name}, a probe of {problem.row.id}")
    columns = [by_recipe.get(probe.recipe) for probe in probes]
    cells = problem.cells[:, :, 0, 0]
    known = (cells["outcome"] != NOT_RUN) & ~ended(cells, Outcome.UNSUPPORTED)
    return [
        [bool(failed[at]) if at is not None and answered[at] else None for at in columns or [None]]
        for failed, answered in zip(suite_failures(problem), known, strict=True)
    ]
