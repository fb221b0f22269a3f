"""Run the rungs' recipes: first on the originals, to see that they are valid, and then on every mutant."""

import dataclasses
import math
import time
from collections.abc import Mapping
from pathlib import Path

from kernelmut.matrix.tables import Matrix
from kernelmut.runtime.executor import Executor
from kernelmut.spec.targets.target import bundled_targets, resolve
from kernelmut.workflows.census.cells import Progress
from kernelmut.workflows.census.run import CensusRequest, RunReport, extend_matrix, interruptible
from kernelmut.workflows.ladder.rungs import Recipes, suite_of, through_gates
from kernelmut.workflows.ladder.validity import stored_gates, try_on_originals


def run_recipes(
    request: CensusRequest, written: Mapping[str, Recipes], folder: Path, deadline: float, progress: Progress
) -> RunReport:
    """Run the rungs' recipes on the mutants.

    `request` is the one that measured the baseline checker, whose results must already be in the matrix.
    """
    targets = [target for target in resolve(request.targets) if target.id in written["R0"]]
    with interruptible(), Executor(request.device, request.gpu_memory) as executor:
        untried = [suite_of(rung, recipes) for rung, recipes in written.items()]
        try_on_originals(executor, targets, untried, folder, deadline, progress)
        if time.monotonic() > deadline:
            return RunReport([], stopped="the time limit was reached")
        matrix = Matrix(folder)
        gates = stored_gates(matrix, matrix.problems(written["R0"]))
        suites = [suite_of(rung, through_gates(recipes, gates)) for rung, recipes in written.items()]
        request = dataclasses.replace(
            request,
            targets=[each.id if each in bundled_targets() else str(each.path) for each in targets],
            checkers=[*request.checkers, *suites],
            time_limit=None if deadline == math.inf else deadline - time.monotonic(),
        )
        return extend_matrix(executor, request, folder, progress)
