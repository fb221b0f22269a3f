"""The knowledge ladder: what a writer of tests gains from knowing the faults."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelmut.api.arguments import (
    AnyPath,
    Names,
    check_names_for,
    checkers_named,
    judged_by,
    listed,
    open_matrix,
)
from kernelmut.errors import InputError
from kernelmut.spec.protocols.lookup import Naming
from kernelmut.spec.targets.lookup import without_models
from kernelmut.spec.targets.target import resolve
from kernelmut.support.files import sole_writer_of

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.summary import MatrixSummary
    from kernelmut.matrix.tables import Matrix
    from kernelmut.workflows.census.cells import Progress
    from kernelmut.workflows.census.run import RunReport
    from kernelmut.workflows.ladder.answers import Answers
    from kernelmut.workflows.ladder.faults import FaultSplit
    from kernelmut.workflows.ladder.scoring import Rung

_DEFAULT_INPUTS = 3


@dataclass(frozen=True)
class LadderResult:
    """The result of `ladder`: each rung's detection of the faults that the baseline protocol misses."""

    matrix: MatrixSummary
    baseline: str
    model: str | None
    inputs: int
    seed: int
    missed: int
    """The number of headline faults that the baseline protocol misses."""
    left_out: int
    """How many of the missed faults are shown in rung R3's prompt. No rung is scored on them."""
    rungs: list[Rung]
    unanswered: list[str]
    changed_prompts: list[str]
    run: RunReport | None


def ladder(
    targets: Names = (),
    *,
    matrix: AnyPath | None = None,
    problems: Names = (),
    language: str | None = None,
    baseline: Naming = "kernelbench-official",
    inputs: int | None = None,
    seed: int | None = None,
    answers: AnyPath | None = None,
    prompts: AnyPath | None = None,
    endpoint: str | None = None,
    model: str | None = None,
    parameters: Mapping[str, Any] | None = None,
    structured: bool = False,
    timeout: float = 300,
    device: str = "auto",
    time_limit: float | None = None,
    gpu_memory: int | None = None,
    progress: Progress | None = None,
) -> LadderResult:
    """Score random inputs and a language model's inputs on the faults that the `baseline` protocol misses.

    The model is asked three times, and told more about the faults each time. `answers` is a file of its saved
    answers, to which `endpoint` and `model` add the missing ones. To ask a model by hand, give `prompts`, a
    file to write the prompts to. With `targets`, the cells that `matrix` lacks are measured first, which runs
    the targets' code. No answer is ever run as code.
    """
    from kernelmut.analysis.scoring.summary import summarise
    from kernelmut.matrix.witness import WitnessDefinition
    from kernelmut.workflows.census.mutants import has_cuda
    from kernelmut.workflows.census.run import CensusRequest, run_census
    from kernelmut.workflows.ladder.client import Endpoint
    from kernelmut.workflows.ladder.faults import faults_missed_by, require_own_source, takes_no_cuda
    from kernelmut.workflows.ladder.requests import add_prompts, ask, changed_prompts
    from kernelmut.workflows.ladder.run import run_recipes
    from kernelmut.workflows.ladder.rungs import written_recipes
    from kernelmut.workflows.ladder.scoring import score_rungs, shown_mutants

    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    progress = progress or (lambda *_: None)
    if prompts is not None and (answers is not None or endpoint is not None):
        raise InputError("prompts are written out instead of asking an endpoint or reading answers")
    if endpoint is None and (model or parameters or structured):
        raise InputError("a model and its settings need an endpoint to ask")
    if endpoint is not None and (not (model or "").strip() or answers is None):
        raise InputError("an endpoint needs the name of a model, and a file to keep its answers in")
    targets = without_models(listed(targets), "ladder") if targets else ()
    if targets and matrix is None:
        raise InputError("targets need a matrix to keep their results in")
    client = None
    if endpoint is not None:
        client = Endpoint(endpoint, str(model), parameters or {}, structured=structured, timeout=timeout)
    if prompts is not None and Path(prompts).exists():
        raise InputError(f"{prompts} exists, so it is left as it is")
    saved = _saved_answers(answers, model, inputs, seed)
    [checker] = checkers_named([baseline])
    if targets:
        check_names_for([checker], targets)
        for target in resolve(listed(targets)):
            require_own_source(target)
            if has_cuda(target):
                raise takes_no_cuda(target.id)

    request = CensusRequest(
        listed(targets), [checker], device=device, time_limit=time_limit, gpu_memory=gpu_memory
    )
    report = run_census(request, Path(matrix), progress) if targets and matrix is not None else None

    def read() -> tuple[Matrix, MatrixSummary, list[FaultSplit]]:
        stored = open_matrix(matrix)
        chosen = problems or (report.problems if report else ())
        judged = judged_by([checker], stored, chosen, WitnessDefinition.ORACLE, language)
        return stored, summarise(stored, judged, WitnessDefinition.ORACLE), faults_missed_by(checker, judged)

    stored, summary, faults = read()
    # Wait for a finished census, or the mutants shown to R3 would be chosen from only some of the faults.
    if not (report and report.stopped):
        if (client or prompts is not None) and not faults:
            raise InputError(
                f"{checker.name} has no known miss in these problems, so there is nothing to ask"
            )
        if client and answers is not None:
            with sole_writer_of(Path(answers)):
                # Read the answers again, since another run may have added to them meanwhile.
                saved = _saved_answers(answers, model, inputs, seed)
                add_prompts(saved, faults)
                ask(client, saved, faults, Path(answers), deadline, progress)
        written = written_recipes(saved, faults)
        if prompts is not None:
            add_prompts(saved, faults)
            saved.save(Path(prompts))
        elif report and written["R0"].keys() & report.problems:
            later = run_recipes(request, written, stored.folder, deadline, progress)
            report.cells, report.stopped = report.cells + later.cells, later.stopped
            report.seconds += later.seconds
            report.baseline_failures |= later.baseline_failures
            stored, summary, faults = read()

    written, shown = written_recipes(saved, faults), shown_mutants(saved, faults)
    return LadderResult(
        matrix=summary,
        baseline=checker.name,
        model=saved.model,
        inputs=saved.inputs,
        seed=saved.seed,
        missed=sum(len(each.missed) for each in faults),
        left_out=sum(len({*each.missed} & {*shown[each.target.id]}) for each in faults),
        rungs=score_rungs(stored, faults, shown, written),
        unanswered=[each.target.id for each in faults if each.target.id not in written["R0"]],
        changed_prompts=changed_prompts(saved, faults),
        run=report,
    )


def _saved_answers(path: AnyPath | None, model: str | None, inputs: int | None, seed: int | None) -> Answers:
    """Read or start a file of answers. Options may not contradict an existing file's settings."""
    from kernelmut.workflows.ladder.answers import MOST_INPUTS, Answers, read_answers

    if inputs is not None and not 1 <= inputs <= MOST_INPUTS:
        raise InputError(f"a rung takes from 1 to {MOST_INPUTS} inputs per problem, not {inputs}")
    if path is None or (model and not Path(path).exists()):
        return Answers(model, inputs or _DEFAULT_INPUTS, seed or 0)
    saved = read_answers(Path(path))
    if model and not saved.answered_rungs:
        saved.model = model
    for name, given in {"model": model, "inputs": inputs, "seed": seed}.items():
        if given is not None and given != getattr(saved, name):
            raise InputError(f"{path} was made with {name} {getattr(saved, name)}, not {given}")
    return saved
