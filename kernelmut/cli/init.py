"""The command that infers a schema, and the options with which other commands take a function as a target."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.init import infer_into
from kernelmut.cli import options
from kernelmut.cli.endings import hint
from kernelmut.cli.output import note, show
from kernelmut.errors import BaselineError, InputError
from kernelmut.reports.layout import plain_lines, text
from kernelmut.reports.suspicions_view import suspicions_view

_PANEL = "Your own kernel"
_EXAMPLE_HELP = 'A call of the function, such as "f(torch.randn(64, 1000), eps=1e-5)".'
Example = Annotated[str | None, typer.Option(metavar="CALL", help=_EXAMPLE_HELP, rich_help_panel=_PANEL)]
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:FUNCTION",
        help="The same in PyTorch, with the same arguments.",
        rich_help_panel=_PANEL,
    ),
]


def init(
    function: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="What launches your kernel.")],
    example: Annotated[str, typer.Option(metavar="CALL", help=_EXAMPLE_HELP, rich_help_panel=_PANEL)],
    reference: Reference = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A new file. By default FUNCTION_schema.py.")
    ] = None,
    device: options.Device = "auto",
    json: options.Json = False,
) -> None:
    """Infer which inputs your kernel takes, and write that out as a target for you to edit."""
    schema = api.init(function, example=example, reference=reference, out=out, device=device)

    def view() -> Iterator[RenderableType]:
        yield plain_lines((line, "") for line in schema.text.splitlines())
        yield text(f"\nWrote {schema.file}", "bold")
        yield from suspicions_view({schema.problem: schema.suspected_bugs})
        yield hint("audit", schema.file, "--protocol", "torch-assert-close")

    show(schema, json, view())


def with_schema(
    targets: Sequence[str] | None, reference: str | None, example: str | None, matrix: Path, device: str
) -> list[str]:
    """The same targets, with a function replaced by the file of its inferred schema."""
    targets = list(targets or ())
    functions = [name for name in targets if name.rpartition(":")[0].endswith(".py")]
    if not functions and (reference or example):
        raise InputError("--reference and --example describe a target that is named as file.py:function")
    if not functions:
        return targets
    if len(functions) > 1:
        raise InputError("one --example describes one function: give each of several a schema with `init`")
    if example is None:
        raise InputError(f'{functions[0]} needs an example call, as in --example "f(torch.randn(64, 1000))"')
    note(f"Trying {functions[0]}, to infer which inputs it takes")
    schema = infer_into(matrix, functions[0], reference, example, device)
    for remark in schema.notes:
        note(f"{schema.problem}: {remark}")
    return [schema.file if name in functions else name for name in targets]


def require_no_certain_bug(ran: api.Run) -> None:
    """Last, since all else holds without the inputs that show one."""
    for problem in ran.run.problems:
        if certain := [bug for bug in ran.matrix.suspected_bugs.get(problem, []) if bug.certain]:
            raise BaselineError(
                f"the unmutated {problem} is wrong on {certain[0].input}: {certain[0].failure}. Fix it,"
                " make it raise there, or leave such inputs out of a schema from `kernelmut init`"
            )
