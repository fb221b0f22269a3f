"""The `mutate` command."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import DEFAULT_PROTOCOL, hint
from kernelmut.cli.options import TARGET_HELP
from kernelmut.cli.output import complain, progress_bars, show
from kernelmut.cli.views.edits import edits_view, omissions_view
from kernelmut.cli.views.layout import text
from kernelmut.mutation.edit import Edit
from kernelmut.mutation.omission import Omission
from kernelmut.spec.targets.model_files import declares_substrate
from kernelmut.spec.targets.target import is_path
from kernelmut.support.languages import CUDA_SUFFIXES, Language
from kernelmut.support.syntax import read_source
from kernelmut.support.words import count


def mutate(
    target: Annotated[str, typer.Argument(help=TARGET_HELP)],
    rule: options.Rules = None,
    family: options.Families = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each mutant as a file in this folder.")
    ] = None,
    json: options.Json = False,
) -> None:
    """List a target's edits with their diffs. The target is never imported."""
    omissions: list[Omission] = []
    with progress_bars() as progress:
        edits = api.mutate(
            target,
            rules=rule or (),
            families=family or (),
            out=out,
            left_out=omissions.append,
            progress=progress,
        )
    keys = ("id", "rule", "language", "family", "file", "function", "line", "before", "after")
    view = [text(f"Wrote {count(len(edits), 'mutant')} to {out}")] if out else edits_view(edits)
    shown = itertools.chain(view, omissions_view(omissions), [_after_mutate(target, edits)])
    show([{key: getattr(edit, key) for key in keys} for edit in edits], json, shown)
    if json:
        for omission in omissions:
            complain(f"not mutated: {omission.message}")


def _after_mutate(target: str, edits: Sequence[Edit]) -> RenderableType:
    """The `audit` command to suggest after `mutate`, for this kind of target."""
    if not is_path(target):
        return hint("audit", "--problem", target, "--protocol", DEFAULT_PROTOCOL)
    is_python = Path(target).is_file() and not target.endswith(CUDA_SUFFIXES)
    if is_python and declares_substrate(read_source(Path(target))):
        return hint("audit", target, "--protocol", DEFAULT_PROTOCOL)
    file = target if is_python else "FILE"
    if {edit.language for edit in edits} == {Language.CUDA}:
        return hint("audit", file, "--reference", "PROBLEM", "--protocol", DEFAULT_PROTOCOL)
    return hint("audit", file, "--pytest", "TESTS")
