"""Whether a problem can be judged at all."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import AnyPath, listed
from kernelmut.errors import InputError
from kernelmut.matrix.rulings import Ruling, read_rulings, shipped_file
from kernelmut.spec.targets.model_files import (
    ModelFile,
    checkout_problems,
    is_level_or_problem,
    models_at,
    problems_named,
)
from kernelmut.support.files import sole_writer_of

if TYPE_CHECKING:
    from kernelmut.workflows.census.cells import Progress

_BENCHMARK_LEVELS = ("L1/", "L2/", "L3/")


@dataclass(frozen=True)
class RefereeResult:
    """The result of `referee`. `--json` prints its `problems`."""

    problems: list[Ruling]
    obstacles: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why each measured problem failed or cannot be judged. Shipped results are left out."""
    measured: int = 0
    """The number of problems that were run, not counting those whose results `out` already held."""
    stopped: str | None = None
    """Why the run ended early, if it did."""


def referee(
    targets: AnyPath | Sequence[AnyPath] = (),
    *,
    kernelbench: AnyPath | None = None,
    device: str = "auto",
    out: AnyPath | None = None,
    time_limit: float | None = None,
    progress: Progress | None = None,
) -> RefereeResult:
    """Say of each problem whether its reference can judge a kernel, and which wrong answers pass its check.

    A target that is a path is measured, which runs its code. A level or a problem id is measured if
    `kernelbench` names a checkout, and is otherwise read from the shipped results. `out` is a file that keeps
    the measurements, so that a later call can reuse them.
    """
    deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)
    names = listed(targets)
    looked_up = [] if kernelbench else list(filter(is_level_or_problem, names))
    files = _files([name for name in names if name not in looked_up], kernelbench)
    if not files:
        if out:
            raise InputError("--out keeps what is measured, so it needs a problem file or --kernelbench DIR")
        return RefereeResult(_shipped(looked_up))
    from kernelmut.runtime.executor import Executor
    from kernelmut.workflows.census.run import interruptible
    from kernelmut.workflows.referee.run import RefereeQueue

    shipped = _shipped(looked_up) if looked_up else []
    with sole_writer_of(Path(out)) if out else contextlib.nullcontext():
        queue = RefereeQueue(files, Path(out) if out else None)
        with interruptible(), Executor(device) as executor:
            queue.complete(executor, deadline, progress or (lambda *_: None))
    obstacles = {ruling.problem: reason for ruling in queue.rulings if (reason := ruling.obstacle)}
    return RefereeResult(shipped + queue.rulings, obstacles, queue.measured, queue.stopped)


def _shipped(names: Sequence[str]) -> list[Ruling]:
    if not shipped_file().exists():
        raise InputError("this copy of kernelmut has no shipped results: measure them with --kernelbench DIR")
    rulings = read_rulings(shipped_file())
    known = [ModelFile(each.problem, each.title, Path(), each.file) for each in rulings]
    chosen = {file.id for name in names for file in problems_named(name, known)}
    return [ruling for ruling in rulings if not names or ruling.problem in chosen]


def _files(names: Sequence[str], checkout: AnyPath | None) -> list[ModelFile]:
    problems = checkout_problems(Path(checkout)) if checkout else []
    if not names:
        return [problem for problem in problems if problem.id.startswith(_BENCHMARK_LEVELS)] or problems
    named = (problems_named(name, problems) if is_level_or_problem(name) else _at(name) for name in names)
    return _told_apart(list({file.location: file for files in named for file in files}.values()))


def _at(name: str) -> list[ModelFile]:
    path = Path(name)
    if path.is_file():
        return [ModelFile.at(path)]
    if not path.is_dir():
        raise InputError(f"'{name}' is no file or folder, nor a level or problem such as L1 or L1/23")
    if not (files := models_at(path)):
        raise InputError(f"{path} has no file that defines Model, get_inputs and get_init_inputs")
    return files


def _told_apart(files: Sequence[ModelFile]) -> list[ModelFile]:
    """The same files, with those that share a name identified by their paths."""
    uses = Counter(file.id for file in files)
    return [
        dataclasses.replace(file, id=os.path.relpath(file.path)) if uses[file.id] > 1 else file
        for file in files
    ]
