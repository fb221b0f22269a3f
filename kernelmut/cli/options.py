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

Json = Annotated[bool, typer.Option("--json", help="Print one JSON value.")]
NoSettings = Annotated[bool, typer.Option("--no-settings", help="Ignore the settings in pyproject.toml.")]
Matrix = Annotated[
    Path | None, typer.Option("--matrix", metavar="DIR", help="A kill matrix. By default the shipped one.")
]
TargetsToRun = Annotated[list[str] | None, typer.Argument(help=f"Run what is missing first. {TARGET_HELP}")]
WorkingMatrix = Annotated[
    Path | None,
    typer.Option(
        "--matrix",
        metavar="DIR",
        help=f"A kill matrix. By default the shipped one, or with targets {WORKING_MATRIX}.",
    ),
]
Protocols = Annotated[
    list[str] | None,
    typer.Option(
        "--protocol", "-p", metavar="NAME", help="A protocol or a suite, its file, or file.py:function."
    ),
]
Atol = Annotated[
    float | None, typer.Option(metavar="X", help="Rescore with this atol.", rich_help_panel=_WHAT_IF)
]
Rtol = Annotated[
    float | None, typer.Option(metavar="X", help="Rescore with this rtol.", rich_help_panel=_WHAT_IF)
]
ReferenceTf32 = Annotated[
    str | None,
    typer.Option(metavar="on|cudnn|off", help="Where the reference may use TF32.", rich_help_panel=_WHAT_IF),
]
Problems = Annotated[
    list[str] | None, typer.Option("--problem", metavar="ID", help="Score only this problem.")
]
Rules = Annotated[list[str] | None, typer.Option("--rule", metavar="ID", help="Only this rule.")]
Families = Annotated[list[str] | None, typer.Option("--family", metavar="NAME", help="Only this family.")]
Device = Annotated[
    str, typer.Option(metavar="auto|cuda|cpu", help="cpu is Triton's interpreter.", rich_help_panel=_RUNNING)
]
Sample = Annotated[
    int | None, typer.Option(metavar="N", help="Only N mutants, drawn by --seed.", rich_help_panel=_RUNNING)
]
PerProblem = Annotated[
    int | None,
    typer.Option(
        metavar="N", help="At most N mutants of each problem, drawn by --seed.", rich_help_panel=_RUNNING
    ),
]
Seed = Annotated[int, typer.Option(metavar="N", help="Which sample to draw.", rich_help_panel=_RUNNING)]
Shard = Annotated[
    str, typer.Option(metavar="K/N", help="Only the K-th of N parts, from 1.", rich_help_panel=_RUNNING)
]
TimeLimit = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", min=0, help="Then save and stop, to resume later.", rich_help_panel=_RUNNING
    ),
]
GpuMemory = Annotated[
    str | None,
    typer.Option(metavar="SIZE", help="Use at most this much, as in 24GB.", rich_help_panel=_RUNNING),
]
KernelBench = Annotated[
    Path | None,
    typer.Option(
        "--kernelbench",
        metavar="DIR",
        help="A checkout of KernelBench, for L2 and L3.",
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
    """The flags of those of these options that were typed on the command line, and not set in a file."""
    sources = {each: context.get_parameter_source(each.name or "") for each in context.command.params}
    return [
        option.opts[0]
        for option, source in sources.items()
        if option.name in names and source and source.name == "COMMANDLINE"
    ]
