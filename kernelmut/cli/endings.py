"""How commands end: with the command to run next, or with the exit code of what went wrong."""

import shlex
from pathlib import Path

from rich.console import RenderableType

from kernelmut import api
from kernelmut.errors import BaselineError, IncompleteError, failures_in_words
from kernelmut.reports.layout import next_step

GATE_FAILED = 1


def hint(*words: object, matrix: Path | None) -> RenderableType:
    return next_step(
        shlex.join(["kernelmut", *map(str, words), *(["--matrix", str(matrix)] if matrix else [])])
    )


def require_finished(result: api.Run) -> None:
    if failures := result.run.baseline_failures:
        raise BaselineError(failures_in_words(failures))
    if result.matrix.harmless.witnessed:
        raise BaselineError(
            "a harmless rewrite has a witness, so the oracle cannot be trusted on this kernel"
        )
    if result.run.stopped:
        raise IncompleteError(
            f"{result.run.stopped}. The results so far are saved, and the same command resumes"
        )
