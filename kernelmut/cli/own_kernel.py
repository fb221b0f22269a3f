"""Options and helpers for commands whose target is the user's own function, module or solution."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelmut import api
from kernelmut.api.own_targets import are_solutions, with_schemas
from kernelmut.api.run import RunResult
from kernelmut.cli.endings import DEFAULT_PROTOCOL
from kernelmut.cli.output import note, progress_bars
from kernelmut.errors import BaselineError, InputError

_PANEL = "Your own kernel"
EXAMPLE = typer.Option(
    metavar="CALL",
    help='An example call of your kernel, such as "f(torch.randn(64, 1000), eps=1e-5)".',
    rich_help_panel=_PANEL,
)
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION",
        help="A PyTorch function or module that computes the same as your kernel, from the same arguments."
        " For a KernelBench solution, its problem.",
        rich_help_panel=_PANEL,
    ),
]


@dataclass(frozen=True)
class OwnKernel:
    """The options that describe a target which is named as `file.py:function`, or is a solution."""

    reference: Reference = None
    example: Annotated[str | None, EXAMPLE] = None

    def usual_protocol(self, targets: Sequence[str]) -> str | None:
        """The check that such targets usually get: `assert_close` on the example call, or KernelBench's."""
        if self.example:
            return "torch-assert-close"
        return DEFAULT_PROTOCOL if self.reference or are_solutions(targets, None, None) else None

    def require_a_target(self, targets: Sequence[str] | None) -> None:
        if not targets and (self.reference or self.example):
            raise InputError("--reference and --example describe a target, and none is named")

    def run(self, targets: Sequence[str], matrix: Path, **settings: Any) -> RunResult:
        """Call `api.run`. Schemas are inferred first, so that their notes do not break the progress bars."""
        shared: dict[str, Any] = {
            name: settings.get(name) for name in ("device", "kernelbench", "time_limit")
        }
        own = with_schemas(targets, matrix, **vars(self), **shared, note=note)
        settings["time_limit"] = own.time_limit
        with progress_bars() as progress:
            result = api.run(own.names, matrix, progress=progress, **settings)
        result.run.left_out = own.left_out
        return result


def require_no_certain_bug(ran: RunResult) -> None:
    """Raise if an original is certainly wrong on some input.

    Call this after printing the scores, which leave such inputs out and so are still valid.
    """
    for problem in ran.run.problems:
        if certain := [bug for bug in ran.matrix.suspected_bugs.get(problem, []) if bug.certain]:
            raise BaselineError(
                f"the unmutated {problem} is wrong on {certain[0].input}: {certain[0].failure}. Fix it,"
                " make it raise there, or leave such inputs out of a schema from `kernelmut init`"
            )
