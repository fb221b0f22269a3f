"""The commands that build a kill matrix."""

from pathlib import Path
from typing import Annotated

import typer

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import hint, require_finished, unless_stopped
from kernelmut.cli.options import TARGET_HELP
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.own_kernel import Example, Reference, require_no_certain_bug, with_schema
from kernelmut.cli.views.audit import matrix_view, run_view


def run(
    targets: Annotated[list[str], typer.Argument(help=TARGET_HELP)],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The kill matrix to build or extend.")],
    protocol: options.Protocols = None,
    rule: options.Rules = None,
    family: options.Families = None,
    device: options.Device = "auto",
    sample: options.Sample = None,
    per_problem: options.PerProblem = None,
    seed: options.Seed = 0,
    shard: options.Shard = "1/1",
    time_limit: options.TimeLimit = None,
    gpu_memory: options.GpuMemory = None,
    ray: options.Ray = None,
    kernelbench: options.KernelBench = None,
    reference: Reference = None,
    example: Example = None,
    json: options.Json = False,
) -> None:
    """Build or extend a kill matrix. Cells that it already holds are not run again."""
    targets = with_schema(targets, reference, example, out, device)
    with progress_bars() as progress:
        result = api.run(
            targets,
            out,
            protocols=protocol or (),
            device=device,
            rules=rule or (),
            families=family or (),
            sample=sample,
            per_problem=per_problem,
            seed=seed,
            shard=options.parse_shard(shard),
            time_limit=time_limit,
            gpu_memory=options.parse_memory(gpu_memory),
            ray=ray,
            kernelbench=kernelbench,
            progress=progress,
        )
    then = hint("audit", "--protocol", protocol[0], matrix=out) if protocol else hint("synth", matrix=out)
    view = unless_stopped([*matrix_view(result.matrix), *run_view(result.run), then], result.run)
    show(_matrix_json(result.matrix) | {"run": result.run}, json, view)
    require_finished(result)
    require_no_certain_bug(result)


def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Shards, or other matrices.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The kill matrix to build or extend.")],
    json: options.Json = False,
) -> None:
    """Join matrices that were measured on the same kind of device."""
    matrix = api.merge(sources, out)
    show(_matrix_json(matrix), json, [*matrix_view(matrix), hint("synth", matrix=out)])


def _matrix_json(matrix: object) -> dict[str, object]:
    """The summary's keys at the top, and again under `matrix`, where `audit` has them."""
    return vars(matrix) | {"matrix": matrix}
