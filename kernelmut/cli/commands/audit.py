"""The `audit` command."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.arguments import require_current
from kernelmut.cli import options
from kernelmut.cli.commands import audit_pytest
from kernelmut.cli.endings import hint, require_finished, unless_stopped
from kernelmut.cli.gates import BaselineFile, baseline_for, require_gates
from kernelmut.cli.options import WORKING_MATRIX
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.own_kernel import Example, Reference, require_no_certain_bug, with_schema
from kernelmut.cli.views.audit import matrix_view, run_view, score_view
from kernelmut.cli.views.layout import next_step, text
from kernelmut.errors import IncompleteError, InputError, folded, match_name
from kernelmut.spec.protocols.protocol_file import built_in_files
from kernelmut.support.words import wide_bounds


def audit(
    context: typer.Context,
    targets: options.TargetsToRun = None,
    protocol: options.Protocols = None,
    matrix: Annotated[
        Path | None,
        typer.Option(
            "--matrix",
            "--out",
            metavar="DIR",
            help=f"A kill matrix. By default the shipped one, or with targets {WORKING_MATRIX}.",
        ),
    ] = None,
    problem: options.Problems = None,
    fail_under: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", min=0, max=100, help="Exit with 1 under this detection."),
    ] = None,
    baseline: BaselineFile = None,
    against: Annotated[
        str | None, typer.Option(metavar="NAME", help="The baseline. By default the first.")
    ] = None,
    witness: Annotated[str, typer.Option(metavar="oracle|paper", help="What proves a fault.")] = "oracle",
    atol: options.Atol = None,
    rtol: options.Rtol = None,
    reference_tf32: options.ReferenceTf32 = None,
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
    pytest: audit_pytest.Pytest = None,
    python: audit_pytest.Python = None,
    changed_since: audit_pytest.ChangedSince = None,
    skip_failing: audit_pytest.SkipFailing = False,
    workers: audit_pytest.Workers = None,
    json: options.Json = False,
) -> None:
    """Score protocols: the witnessed faults that each misses, and the correct kernels that it rejects."""
    if pytest is not None:
        audit_pytest.audit_suite(context)
        return
    audit_pytest.refuse_suite_options(context)
    # The test that most kernels have is their example, compared by `assert_close`.
    protocol = protocol or (["torch-assert-close"] if example else None)
    if not protocol:
        raise InputError("name a protocol to audit, as in --protocol kernelbench-official")
    match_name("witness definition", witness, ("oracle", "paper"))
    known = baseline_for(baseline, protocol)
    targets = with_schema(targets, reference, example, matrix or WORKING_MATRIX, device)
    ran = None
    if targets:
        matrix = matrix or WORKING_MATRIX
        with progress_bars() as progress:
            ran = api.run(
                targets,
                matrix,
                protocols=[*protocol, *([against] if against else [])],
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
                atol=atol,
                rtol=rtol,
                reference_tf32=reference_tf32,
                alone=True,
                progress=progress,
            )
    elif rule or family or (sample, per_problem, shard) != (None, None, "1/1"):
        raise InputError(
            "--rule, --family, --sample, --per-problem and --shard choose what to run, so they need a target"
        )
    problems = problem or (ran.run.problems if ran else ())
    result = api.audit(
        protocol,
        matrix=matrix,
        problems=problems,
        witness=witness,
        against=against,
        atol=atol,
        rtol=rtol,
        reference_tf32=reference_tf32,
    )
    result = dataclasses.replace(result, run=ran.run if ran else None)
    view = _audit_view(result, protocol[0], matrix)
    show(result, json, unless_stopped(view, ran.run if ran else None))
    if ran:
        require_finished(ran)
        require_no_certain_bug(ran)
    require_current(result.matrix.failures, result.matrix.outdated)
    require_gates(result.protocols, result.matrix, known, fail_under)
    if not any(rate.scored for each in result.protocols for rate in (each, *each.other_faults.values())):
        raise IncompleteError("no fault was scored")


def _audit_view(result: api.AuditResult, protocol: str, matrix: Path | None) -> Iterator[RenderableType]:
    yield from matrix_view(result.matrix)
    has_run = result.run is not None
    if result.run:
        yield from run_view(result.run)
    if result.what_if:
        yield text(
            f"Rescored with {', '.join(f'{name} = {value}' for name, value in result.what_if.items())}"
        )
    for score in result.protocols:
        yield from score_view(score, problems=len(result.matrix.problems), rescored=bool(result.what_if))
    first = result.protocols[0]
    if (
        has_run
        and "interpreter" in result.matrix.device
        and any(each.unmeasured for each in result.protocols)
    ):
        yield text("\nThe interpreter runs no case in bfloat16, nor one that cannot shrink to its size.")
    # `show` knows a protocol only as it really is.
    if first.misses and not result.what_if:
        own = [] if folded(protocol) in built_in_files() else ["--protocol", protocol]
        yield hint("show", first.misses[0].id, *own, matrix=matrix)
    elif not has_run and first.unmeasured and (not first.scored or wide_bounds(first.bounds)):
        yield next_step("name a target, to run this protocol's cells")
    else:
        yield hint("league", matrix=matrix)
