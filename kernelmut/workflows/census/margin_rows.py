"""Turn a worker's results on a protocol's case into rows of the matrix."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence

from kernelmut.matrix.rows import FORWARD, MARGIN_DIGITS, MarginRow, Memory, ProgramKind, round_up
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.runtime import readings
from kernelmut.runtime.probe_jobs import CellResult
from kernelmut.spec.protocols.check_function import CheckFunction
from kernelmut.spec.protocols.comparison import Comparison, ReferenceKind

_PLAIN_RUN = (FORWARD, Memory.ZEROS, 0)


def margin_rows(
    results: Iterable[CellResult],
    problem: ProblemMatrix,
    probe: int,
    references: Sequence[ReferenceKind],
    comparisons: Sequence[Comparison],
) -> Iterator[MarginRow]:
    """The rows that store a case's results.

    A row replaces any older row for its cell, and keeps that row's verdicts under other comparisons.
    """
    names, side = [comparison.name for comparison in comparisons], comparisons[0].relative_to
    count = readings.margin_readings(len(comparisons))
    earlier = [
        problem.margins.grid([probe], (kind.name, kind.name_at_any_tf32), side)["label"][:, 0].tolist()
        for kind in references
    ]
    settings = [list(map(references.index, kind.at_each_tf32)) for kind in references]

    @functools.cache
    def verdicts(label: int, *failures: float) -> tuple[list[str], list[str]]:
        accepted_by, rejected_by = problem.margins.labels[label][2:] if label >= 0 else ((), ())
        failed = dict.fromkeys(accepted_by, 0.0) | dict.fromkeys(rejected_by, 1.0)
        failed.update(zip(names, failures, strict=True))
        return sorted(name for name in failed if not failed[name]), sorted(filter(failed.__getitem__, failed))

    def row(result: CellResult, reference: int, name: str, found: Sequence[float]) -> MarginRow:
        key = (problem.probes[probe].key, result.program, *_PLAIN_RUN, name, side)
        if not found:
            return MarginRow(*key, result.outcome, result.stray_write, [], [])
        said = verdicts(earlier[reference][problem.places[result.program]], *found[readings.FIRST_VERDICT :])
        numbers = (found[readings.REFERENCE_SCALE], *found[: readings.RELATIVE_ERROR])
        margins = [round_up(number, MARGIN_DIGITS) for number in numbers]
        is_correct = problem.mutants[problem.places[result.program]].kind != ProgramKind.FAULT
        details = (found[readings.RELATIVE_ERROR], found[readings.ULPS])
        errors = [round_up(error, MARGIN_DIGITS) if is_correct else None for error in details]
        scale = found[readings.CANDIDATE_SCALE]
        flags = scale == math.inf, scale == 0
        return MarginRow._make(
            (*key, result.outcome, result.stray_write, *said, *margins, *errors, *flags, None)
        )

    for result in results:
        found = [result.readings[at * count : (at + 1) * count] for at in range(len(references))]
        for at, kind in enumerate(references):
            if any(found[other] != found[at] for other in settings[at]):
                yield row(result, at, kind.name, found[at])
            elif kind.tf32 == "off":
                yield row(result, at, kind.name_at_any_tf32, found[at])


def function_row(
    result: CellResult, problem: ProblemMatrix, probe: int, function: CheckFunction
) -> MarginRow:
    """The row that stores the verdict of a user's check function on one program."""
    name = function.name_in(problem.dependencies)
    rejected = [name for reading in result.readings if reading]
    accepted = [name for reading in result.readings if not reading]
    is_correct = problem.mutants[problem.places[result.program]].kind != ProgramKind.FAULT
    key = (probe, result.program, *_PLAIN_RUN, name, "candidate")
    row = MarginRow(*key, result.outcome, result.stray_write, accepted, rejected)
    return row._replace(exception=result.detail) if is_correct else row
