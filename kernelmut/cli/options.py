"""The options that several commands share."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from kernelmut.errors import InputError

WORKING_MATRIX = Path(".kernelmut")
TARGET_HELP = "A substrate (softmax), a problem or level (L1/23, L1), or a path to kernels or models."
_RUNNING, _WHAT_IF = "Running", "What if"

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
NoSettings = Annotated[bool, typer.Option("--no-settings", help="Ignore the settings in pyproject.toml.")]
Matrix = Annotated[
    Path | None,
    typer.Option(
        "--matrix", metavar="DIR", help="The folder of results to read. By default the shipped census."
    ),
]
TargetsToRun = Annotated[
    list[str] | None, typer.Argument(help=f"Code to measure, unless its results are stored. {TARGET_HELP}")
]
WorkingMatrix = Annotated[
    Path | None,
    typer.Option(
        "--matrix",
        metavar="DIR",
        help=f"The folder of results. By default the shipped census, or {WORKING_MATRIX} if given targets.",
    ),
]
Protocols = Annotated[
    list[str] | None,
    typer.Option(
        "--protocol",
        "-p",
        metavar="NAME",
        help="The check to use: the name or file of a protocol or suite, or file.py:function.",
    ),
]
Atol = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="Score the protocols as if this were their atol.", rich_help_panel=_WHAT_IF
    ),
]
Rtol = Annotated[
    float | None,
    typer.Option(
        metavar="X", help="Score the protocols as if this were their rtol.", rich_help_panel=_WHAT_IF
    ),
]
ReferenceTf32 = Annotated[
    str | None,
    typer.Option(
        metavar="on|cudnn|off",
        help="Score as if the PyTorch reference used TF32 everywhere, only in cuDNN, or nowhere.",
        rich_help_panel=_WHAT_IF,
    ),
]
Problems = Annotated[
    list[str] | None, typer.Option("--problem", metavar="ID", help="Score only this problem, such as L1/23.")
]
Language = Annotated[
    str | None,
    typer.Option(
        metavar="triton|cuda",
        help="Use only this language's results. By default Triton's in the shipped census, else all.",
    ),
]
Rules = Annotated[
    list[str] | None,
    typer.Option("--rule", metavar="ID", help="Use only this mutation rule, such as drop-store."),
]
Families = Annotated[
    list[str] | None,
    typer.Option("--family", metavar="NAME", help="Use only this family of rules, such as boundary."),
]
Device = Annotated[
    str,
    typer.Option(
        metavar="auto|cuda|cpu",
        help="Where kernels run. cpu means Triton's interpreter.",
        rich_help_panel=_RUNNING,
    ),
]
Sample = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="Run a random sample of N mutants, chosen by --seed.", rich_help_panel=_RUNNING
    ),
]
PerProblem = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="Run at most N mutants of each problem, chosen by --seed.", rich_help_panel=_RUNNING
    ),
]
Seed = Annotated[
    int,
    typer.Option(metavar="N", help="The seed that chooses the sample of mutants.", rich_help_panel=_RUNNING),
]
Shard = Annotated[
    str,
    typer.Option(
        metavar="K/N",
        help="Split the run into N parts, and run only part K, counting from 1.",
        rich_help_panel=_RUNNING,
    ),
]
TimeLimit = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        min=0,
        help="Stop after this many seconds, and save the results so that the run can resume.",
        rich_help_panel=_RUNNING,
    ),
]
GpuMemory = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="Use at most this much GPU memory, such as 24GB.", rich_help_panel=_RUNNING
    ),
]
KernelBench = Annotated[
    Path | None,
    typer.Option(
        "--kernelbench",
        metavar="DIR",
        help="A checkout of KernelBench, for the problems of levels 2 and 3.",
        rich_help_panel=_RUNNING,
    ),
]
Ray = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS|local", help="Share the work over a Ray cluster's GPUs.", rich_help_panel=_RUNNING
    ),
]


def parse_shard(shard: str) -> tuple[int, int]:
    """Read `K/N` as two numbers."""
    if not (match := re.fullmatch(r"(\d+)/(\d+)", shard.strip())):
        raise InputError(f"a shard is written K/N, such as 2/4, not '{shard}'")
    return int(match[1]), int(match[2])


def parse_memory(size: str | None) -> int | None:
    """Read a size such as `24GB` as bytes. A gigabyte is 2^30 bytes here, as in a GPU's specification."""
    if size is None:
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *([gm])(?:i?b)?", size.strip().lower())) or not float(
        match[1]
    ):
        raise InputError(f"GPU memory is written with its unit, such as 24GB, not '{size}'")
    return int(float(match[1]) * (2**30 if match[2] == "g" else 2**20))


def typed_among(context: typer.Context, names: Collection[str]) -> list[str]:
    """The flags of the options in `names` that were typed on the command line, not set in a file."""
    sources = {each: context.get_parameter_source(each.name or "") for each in context.command.params}
    return [
        option.opts[0]
        for option, source in sources.items()
        if option.name in names and source and source.name == "COMMANDLINE"
    ]
