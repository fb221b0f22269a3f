"""How commands end: with the command to run next, or with the exit code of what went wrong."""

import itertools
import shlex
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from rich.console import RenderableType

from kernelmut.api.run import RunResult
from kernelmut.cli.views.layout import is_next_step, next_step
from kernelmut.errors import BaselineError, IncompleteError, failures_in_words

GATE_FAILED = 1
DEFAULT_PROTOCOL = "kernelbench-official"


class _Stoppable(Protocol):
    @property
    def stopped(self) -> str | None: ...


def hint(*words: object, matrix: Path | None = None, language: str | None = None) -> RenderableType:
    """The last line of a result: a kernelmut command to run next."""
    results = {"--language": language, "--matrix": matrix}
    flags = (word for flag, value in results.items() if value for word in (flag, value))
    return next_step(shlex.join(map(str, ["kernelmut", *words, *flags])))


def flagged(flag: str, values: Iterable[str] | None) -> list[str]:
    """Command-line words that repeat `flag` before each of `values`."""
    return [word for value in values or () for word in (flag, value)]


def on_device(device: str) -> list[str]:
    """The `--device` words for a suggested command, or none for the default device."""
    return [] if device == "auto" else ["--device", device]


def new_test_file(stem: str) -> str:
    """A name for a test file that does not exist yet.

    The user's suite may include an earlier generated file, and overwriting it would lose those tests.
    """
    names = (f"{stem}_{number}.py" if number > 1 else f"{stem}.py" for number in itertools.count(1))
    return next(name for name in names if not Path(name).exists())


def tests_for_survivors(file: str, audit: Path | None) -> RenderableType:
    """The next step that writes tests for the survivors of `audit --pytest`."""
    name = new_test_file(f"test_{Path(file).stem}_survivors")
    return hint("synth", "--format", "pytest", "--out", name, matrix=audit)


def require_finished(result: RunResult) -> None:
    """Raise if a run stopped early, an original failed, or a harmless rewrite has a witness."""
    if failures := result.run.baseline_failures:
        raise BaselineError(failures_in_words(failures))
    if result.matrix.harmless.witnessed:
        raise BaselineError(
            "a harmless rewrite has a witness, so the oracle cannot be trusted on this kernel"
        )
    if result.run.stopped:
        raise unfinished(result.run.stopped)


def unfinished(why: str) -> IncompleteError:
    """The error for a run that stopped early. It gives the command that resumes."""
    return IncompleteError(
        f"{why}. The results so far are saved, and the same command resumes: {this_command()}"
    )


def this_command(*more: str) -> str:
    """The command line of this process, with any further words."""
    return shlex.join(["kernelmut", *sys.argv[1:], *more])


def ending(view: Iterable[RenderableType], otherwise: RenderableType) -> Iterator[RenderableType]:
    """Yield a view's parts, and then `otherwise` if the view suggests no next step itself."""
    has_one = False
    for part in view:
        has_one |= is_next_step(part)
        yield part
    if not has_one:
        yield otherwise


def unless_stopped(view: Iterable[RenderableType], run: _Stoppable | None) -> Iterator[RenderableType]:
    """The view, with its next step replaced by the command that resumes if the run stopped early."""
    if not (run and run.stopped):
        return iter(view)
    return ending((part for part in view if not is_next_step(part)), next_step(this_command()))
