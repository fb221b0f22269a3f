"""Options and helpers for commands whose target is the user's own function, module or solution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from kernelmut.api.init import InferredSchema, infer_into, infer_solution
from kernelmut.api.run import RunResult
from kernelmut.cli.output import note
from kernelmut.errors import BaselineError, IncompleteError, InputError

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


def functions_among(targets: Sequence[str] | None) -> list[str]:
    """The targets that are named as `file.py:function`."""
    return [name for name in targets or () if name.rpartition(":")[0].endswith(".py")]


def note_trials(function: str) -> None:
    """Say that inference has begun. It has no progress bar, since each trial decides the next."""
    note(f"Trying {function}, to infer which inputs it takes")


@dataclass(frozen=True)
class OwnKernel:
    """The options that describe a target which is named as `file.py:function`."""

    reference: Reference = None
    example: Annotated[str | None, EXAMPLE] = None

    def with_schema(
        self, targets: Sequence[str] | None, matrix: Path, device: str, kernelbench: Path | None = None
    ) -> list[str]:
        """The same targets, with a function or a solution replaced by the file of its inferred schema."""
        from kernelmut.workflows.check.lookup import is_run_directory, solutions_named

        targets = list(targets or ())
        functions = functions_among(targets)
        are_solutions = targets and (self.reference or all(map(is_run_directory, targets)))
        if are_solutions and not (functions or self.example or functions_among([self.reference or ""])):
            return _schemas_of(solutions_named(targets, self.reference, kernelbench), matrix, device)
        if not functions and (self.reference or self.example):
            raise InputError("--reference and --example describe a target that is named as file.py:function")
        if not functions:
            return targets
        if len(functions) > 1:
            raise InputError(
                "one --example describes one function: give each of several a schema with `init`"
            )
        [function] = functions
        if self.example is None:
            raise InputError(f'{function} needs an example call, as in --example "f(torch.randn(64, 1000))"')
        note_trials(function)
        file = _noted(infer_into(matrix, function, self.reference, self.example, device))
        return [file if name == function else name for name in targets]


def _noted(schema: InferredSchema) -> str:
    """Print a schema's notes, and return its file."""
    for remark in schema.notes:
        note(f"{schema.problem}: {remark}")
    return schema.file


def _schemas_of(solutions: Mapping[Path, Path], matrix: Path, device: str) -> list[str]:
    """Each solution's schema. Of several, one that is wrong or has no Triton kernel is left out."""
    files = []
    for solution, problem in solutions.items():
        note_trials(solution.name)
        try:
            files.append(_noted(infer_solution(matrix, solution, problem, device)))
        except (BaselineError, IncompleteError, InputError) as error:
            if len(solutions) == 1:
                raise
            note(f"{solution.name} is left out: {error}")
    if not files:
        raise BaselineError(f"none of the {len(solutions)} solutions can be audited")
    return files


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
