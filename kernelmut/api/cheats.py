"""Score protocols on cheats: tricks that replace a whole solution, such as returning zeros."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import (
    AnyPath,
    Names,
    Namings,
    check_names,
    check_names_for,
    checkers_named,
    listed,
    open_matrix,
)
from kernelmut.errors import InputError
from kernelmut.spec.protocols.protocol import Protocol
from kernelmut.spec.protocols.protocol_file import built_in_files
from kernelmut.spec.targets.lookup import without_models
from kernelmut.support.languages import Language, language_named

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.cheat_scores import CheatScore
    from kernelmut.workflows.census.cells import Progress
    from kernelmut.workflows.cheats.run import CheatsReport


@dataclass(frozen=True)
class CheatsResult:
    """The result of `cheats`: the tricks, and each protocol's score on them."""

    device: str
    torch: str
    triton: str
    problems: list[str]
    tricks: dict[str, str]
    """A description of each trick, by its name."""
    protocols: list[CheatScore]
    run: CheatsReport | None


def cheats(
    targets: Names = (),
    *,
    protocols: Namings = (),
    matrix: AnyPath | None = None,
    language: str | None = None,
    device: str = "auto",
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    progress: Progress | None = None,
) -> CheatsResult:
    """Score protocols, by default every built-in one, on the cheats whose results a matrix holds.

    With `targets`, first run the trials that `matrix` lacks, and score only those problems. This runs the
    targets' code. Without `targets`, `matrix` defaults to the shipped one. `gpu_memory` is in bytes.
    The only `language` that cheats run on is `triton`.
    """
    from kernelmut.analysis.scoring.cheat_scores import cheat_score
    from kernelmut.spec.trick_catalogue import TRICKS

    if language_named(language) is Language.CUDA:
        raise InputError("`cheats` takes only Triton, so no matrix has its results for CUDA")
    chosen = _protocols(protocols or list(built_in_files()))
    report = None
    if names := without_models(listed(targets), "cheats"):
        from kernelmut.workflows.cheats.run import CheatsRequest, run_cheats

        if matrix is None:
            raise InputError("name the matrix in which to keep the results for these targets")
        check_names_for(chosen, names)
        request = CheatsRequest(names, chosen, device, time_limit, gpu_memory)
        report = run_cheats(request, Path(matrix), progress or (lambda *_: None))
    stored = open_matrix(matrix)
    if report is None:
        # Stored trials name their substrate but hold no sizes, so dimension names cannot be checked.
        tried = {row.substrate for rows in stored.cheat_rows.values() for row in rows.values()}
        check_names(chosen, tried | {row.substrate for row in stored.problem_rows.values()}, None)
    problems = [name for name in stored.cheat_rows if report is None or name in report.problems]
    return CheatsResult(
        device=stored.environment.device,
        torch=stored.environment.torch,
        triton=stored.environment.triton,
        problems=problems,
        tricks={trick.name: trick.description for trick in TRICKS},
        protocols=[cheat_score(stored, protocol, problems) for protocol in chosen],
        run=report,
    )


def _protocols(namings: Namings) -> list[Protocol]:
    protocols = []
    for checker in checkers_named(namings):
        if not isinstance(checker, Protocol):
            raise InputError(f"{checker.name} is a suite of inputs, which has no harness to cheat")
        protocols.append(checker)
    return protocols
