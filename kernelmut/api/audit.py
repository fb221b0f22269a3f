"""Score checkers on a stored matrix."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kernelmut.api.arguments import (
    AnyPath,
    Names,
    Namings,
    checkers_named,
    judged_apart,
    judged_by,
    open_matrix,
    rescored,
)
from kernelmut.errors import InputError, match_name
from kernelmut.spec.protocols.lookup import Naming

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import Score
    from kernelmut.analysis.scoring.summary import MatrixSummary
    from kernelmut.workflows.census.run import RunReport


@dataclass(frozen=True)
class AuditResult:
    """The result of `audit`: a matrix's summary, and each checker's score."""

    matrix: MatrixSummary
    protocols: list[Score]
    what_if: dict[str, float | str] = dataclasses.field(default_factory=dict)
    """The `atol`, `rtol` and `reference_tf32` that were given for rescoring."""
    run: RunReport | None = None
    """What was measured first, if the command line was given targets."""


def audit(
    protocols: Namings,
    *,
    matrix: AnyPath | None = None,
    problems: Names = (),
    language: str | None = None,
    witness: str = "oracle",
    against: Naming | None = None,
    atol: float | None = None,
    rtol: float | None = None,
    reference_tf32: str | None = None,
) -> AuditResult:
    """Score protocols and suites on a stored matrix, by default the shipped one.

    Each protocol is compared with `against`, by default the first protocol, on the faults that both score.
    `atol`, `rtol` and `reference_tf32` rescore `protocols` from their stored margins, but not `against`.
    Without `against`, a rescored protocol is compared with its own unchanged version.

    `language` is `triton` or `cuda`. With no `language` and no `problems`, the shipped census is scored on
    Triton, and each score's `languages` has the rate on CUDA too.
    """
    from kernelmut.analysis.scoring.problem_selection import problems_run_by_all, with_rates_apart
    from kernelmut.analysis.scoring.scores import score
    from kernelmut.analysis.scoring.summary import summarise
    from kernelmut.matrix.witness import WitnessDefinition

    named = checkers_named(protocols)
    checkers = rescored(named, atol, rtol, reference_tf32)
    if not checkers:
        raise InputError("name a protocol to audit, such as kernelbench-official")
    if against:
        baselines = checkers_named(against) * len(checkers)
    else:
        baselines = checkers[:1] * len(checkers) if checkers == named else named
    definition = WitnessDefinition(match_name("witness definition", witness, WitnessDefinition))
    stored = open_matrix(matrix)
    judged = judged_by([*checkers, *baselines[:1]], stored, problems, definition, language)
    apart = judged_apart(stored, problems, definition, language)
    whole_census = matrix is None and not problems
    changes = {"atol": atol, "rtol": rtol, "reference_tf32": reference_tf32 and reference_tf32.casefold()}
    scores = []
    for checker, baseline in zip(checkers, baselines, strict=True):
        own = problems_run_by_all(judged, [checker]) if whole_census else judged
        scores.append(with_rates_apart(score(own, checker, baseline), checker, apart))
    return AuditResult(
        summarise(stored, judged, definition),
        scores,
        {name: value for name, value in changes.items() if value is not None},
    )
