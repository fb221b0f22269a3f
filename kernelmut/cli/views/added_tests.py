"""What running the tests that `synth` wrote for a suite's survivors showed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import text
from kernelmut.support.words import count, some_of

if TYPE_CHECKING:
    from kernelmut.output.tests.pytest_survivors import AddedTests


def confirmation_view(added: AddedTests) -> Iterator[RenderableType]:
    """Whether the written tests pass on the user's code and kill the survivors."""
    if not added.out:
        return
    if added.why_not_run:
        yield text(f"They were not run: {added.why_not_run}.")
    else:
        killed = added.witnessed - len(added.not_killed)
        yield text(
            f"Run with pytest, they kill {killed} of the {added.witnessed}, and none fails on your code."
        )
    if added.left_out:
        yield text(f"Left out, since they fail on your code: {some_of(added.left_out)}")
    if added.not_killed:
        yield text(f"Not killed: {some_of(added.not_killed)}")
    if added.needing_gpu:
        yield gpu_only_view(added.needing_gpu)


def gpu_only_view(tests: int) -> RenderableType:
    """The line that says how many generated tests are skipped without a GPU."""
    skipped = count(tests, "test")
    return text(f"Only a GPU runs {skipped}, since the interpreter rounds to bfloat16 and fp8 wrongly.")
