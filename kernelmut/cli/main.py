"""The commands."""

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import RenderableType

from kernelmut import __version__, api
from kernelmut.cli import endings, options, standings, suite_audit
from kernelmut.cli.cheats import cheats
from kernelmut.cli.check import check, replay_failure
from kernelmut.cli.endings import GATE_FAILED, hint, require_finished
from kernelmut.cli.group import Commands
from kernelmut.cli.init import Example, Reference, init, report_left_out, with_schema
from kernelmut.cli.ladder import ladder
from kernelmut.cli.mend import mend
from kernelmut.cli.options import TARGET_HELP, WORKING_MATRIX
from kernelmut.cli.output import complain, progress_bars, show
from kernelmut.cli.referee import referee
from kernelmut.cli.report import BaselineFile, baseline_for, report, require_no_new_survivors
from kernelmut.cli.synth import synth
from kernelmut.cli.tolerance import calibrate, tolerance
from kernelmut.errors import IncompleteError, InputError, KernelmutError, match_name
from kernelmut.files import DISK_FULL
from kernelmut.models.files import in_checkout
from kernelmut.mutation.omission import Omission
from kernelmut.reports import views
from kernelmut.reports.audit_view import matrix_view, score_view
from kernelmut.reports.layout import count, next_step, text, wide_bounds

if TYPE_CHECKING:
    from kernelmut.audit.scores import Score


app = typer.Typer(
    cls=Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)


def main() -> None:
    # Syntax trees and matrices are many objects in few cycles, which the default scans again and again.
    gc.set_threshold(1_000_000)
    try:
        app(prog_name="kernelmut")
    except KernelmutError as error:
        complain(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in DISK_FULL:
            raise
        complain(f"cannot write {error.filename or 'a file or the output'}: {error.strerror}")
        sys.exit(InputError.exit_code)
    finally:
        # Nor is there any need to scan them on the way out.
        gc.freeze()


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    no_settings: options.NoSettings = False,
) -> None:
    """Measure how good a correctness check for GPU kernels is."""


@app.command("list")
def list_catalogue(
    kind: Annotated[str, typer.Argument(help="rules, substrates, problems, protocols or suites.")],
    json: options.Json = False,
) -> None:
    """List what kernelmut comes with."""
    entries = api.catalogue(kind)
    show(entries, json, [*views.catalogue_view(entries), endings.after_list(entries, kind)])


@app.command()
def mutate(
    target: Annotated[str, typer.Argument(help=TARGET_HELP)],
    rule: options.Rules = None,
    family: options.Families = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write each mutant here as a file.")] = None,
    json: options.Json = False,
) -> None:
    """List a target's edits with their diffs. The target is never imported."""
    omissions: list[Omission] = []
    edits = api.mutate(target, rules=rule or (), families=family or (), out=out, left_out=omissions.append)
    keys = ("id", "rule", "family", "file", "function", "line", "before", "after")
    view = [text(f"Wrote {count(len(edits), 'mutant')} to {out}")] if out else views.edits_view(edits)
    shown = itertools.chain(view, views.omissions_view(omissions), [endings.after_mutate(target)])
    show([{key: getattr(edit, key) for key in keys} for edit in edits], json, shown)
    if json:
        for omission in omissions:
            complain(f"not mutated: {omission.message}")


@app.command()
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
    ran = text(f"Ran {count(result.run.cells, 'cell')} in {result.run.seconds:.0f} s")
    then = hint("audit", "--protocol", protocol[0], matrix=out) if protocol else hint("synth", matrix=out)
    view = endings.unless_stopped([*matrix_view(result.matrix), ran, then], result.run)
    show(_matrix_json(result.matrix) | {"run": result.run}, json, view)
    report_left_out(out, result.run.problems)
    require_finished(result)


@app.command()
def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Shards, or other matrices.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The kill matrix to build or extend.")],
    json: options.Json = False,
) -> None:
    """Join matrices that were measured on the same kind of device."""
    matrix = api.merge(sources, out)
    show(_matrix_json(matrix), json, [*matrix_view(matrix), hint("synth", matrix=out)])


@app.command()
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
    pytest: suite_audit.Pytest = None,
    python: suite_audit.Python = None,
    changed_since: suite_audit.ChangedSince = None,
    skip_failing: suite_audit.SkipFailing = False,
    workers: suite_audit.Workers = None,
    json: options.Json = False,
) -> None:
    """Score protocols: the witnessed faults that each misses, and the correct kernels that it rejects."""
    if pytest is not None:
        suite_audit.audit_suite(context)
        return
    suite_audit.refuse_suite_options(context)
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
    view = _audit_view(result, matrix, has_run=bool(ran))
    show(result, json, endings.unless_stopped(view, ran.run if ran else None))
    if ran:
        report_left_out(matrix or WORKING_MATRIX, ran.run.problems)
        require_finished(ran)
    if known:
        require_no_new_survivors(result.protocols, known)
    if fail_under is not None:
        _require_detection(result, fail_under)


app.command()(standings.league)
app.command()(standings.compare)
app.command()(check)
app.command()(cheats)
app.command()(init)
app.command()(synth)
app.command()(ladder)
app.command()(tolerance)
app.command()(calibrate)
app.command()(referee)
app.command()(mend)
app.command()(report)


@app.command("show")
def show_mutant(
    mutant: Annotated[str, typer.Argument(metavar="ID", help="A mutant's id, or the start of its edit's.")],
    matrix: options.Matrix = None,
    protocol: options.Protocols = None,
    json: options.Json = False,
) -> None:
    """Show a mutant's diff, its witness, and why each protocol misses it."""
    matrix = matrix or _working_matrix_with(mutant)
    dossier = api.show(mutant, matrix=matrix, protocols=protocol or ())
    checker = (protocol or [endings.DEFAULT_PROTOCOL])[:1]
    checkout = ["--kernelbench", "DIR"] if dossier.call and in_checkout(dossier.call.model) else []
    hints = [hint("replay", dossier.id, *checkout, matrix=matrix)] if dossier.witness else []
    otherwise = hint("audit", "--problem", dossier.id.rpartition(":")[0], "-p", *checker, matrix=matrix)
    show(dossier, json, endings.ending([*views.dossier_view(dossier), *hints], otherwise))


@app.command()
def replay(
    witness: Annotated[
        str, typer.Argument(metavar="ID|FILE", help="A mutant, or JSON of `show` or `check`.")
    ],
    matrix: options.Matrix = None,
    device: options.Device = "auto",
    kernelbench: options.KernelBench = None,
    json: options.Json = False,
) -> None:
    """Run a witness again. Exits with 1 if the mutant does not fail this time."""
    if replay_failure(witness, device, kernelbench, json):
        return
    matrix = matrix or _working_matrix_with(witness)
    result = api.replay(witness, matrix=matrix, device=device, kernelbench=kernelbench)
    show(result, json, [*views.replay_view(result), hint("synth", matrix=matrix)])
    if not result.reproduced:
        raise typer.Exit(GATE_FAILED)


@app.command()
def doctor(json: options.Json = False) -> None:
    """Show versions, the device, and what will not work here."""
    diagnosis = api.doctor()
    show(diagnosis, json, [*views.diagnosis_view(diagnosis), hint("audit", "-p", endings.DEFAULT_PROTOCOL)])


def _working_matrix_with(mutant: str) -> Path | None:
    """Where `audit TARGET` keeps its results, if this mutant is among them and not in the shipped matrix."""

    def holds(matrix: Path | None) -> bool:
        with contextlib.suppress(InputError):
            return bool(api.show(mutant, matrix=matrix))
        return False

    return WORKING_MATRIX if WORKING_MATRIX.is_dir() and holds(WORKING_MATRIX) and not holds(None) else None


def _audit_view(result: api.Audit, matrix: Path | None, *, has_run: bool) -> Iterator[RenderableType]:
    yield from matrix_view(result.matrix)
    if result.what_if:
        yield text(
            f"Rescored with {', '.join(f'{name} = {value}' for name, value in result.what_if.items())}"
        )
    for score in result.protocols:
        yield from score_view(score, problems=len(result.matrix.problems), rescored=bool(result.what_if))
    first = result.protocols[0]
    if has_run and "interpreter" in result.matrix.device and any(map(_unmeasured, result.protocols)):
        yield text("\nThe interpreter runs no case in bfloat16, nor one that cannot shrink to its size.")
    # `show` knows a protocol only as it really is.
    if first.misses and not result.what_if:
        yield hint("show", first.misses[0].id, matrix=matrix)
    elif not has_run and _unmeasured(first) and (not first.scored or wide_bounds(first.bounds)):
        yield next_step("name a target, to run this protocol's cells")
    else:
        yield hint("league", matrix=matrix)


def _matrix_json(matrix: object) -> dict[str, object]:
    """The summary's keys at the top, and again under `matrix`, where `audit` has them."""
    return vars(matrix) | {"matrix": matrix}


def _require_detection(result: api.Audit, least: float) -> None:
    for score in result.protocols:
        # A fault that was not run is no miss, so the gate must fail even with every such fault caught.
        unknown = _unmeasured(score)
        if score.scored and 100 * (score.detected + unknown) < least * (score.scored + unknown):
            complain(f"{score.name} detects {score.detection:.2%}, which is under {least:g}%")
            raise typer.Exit(GATE_FAILED)
    for score in result.protocols:
        # A fault that was not run is no pass, so the bar must hold even if every such fault is missed.
        unknown = _unmeasured(score)
        if not score.scored or 100 * score.detected < least * (score.scored + unknown):
            raise IncompleteError(
                f"{score.name} scores {count(score.scored, 'fault')} and was not run on {unknown:,},"
                f" so it is not shown to reach {least:g}%"
            )


def _unmeasured(score: "Score") -> int:
    return sum(rate.not_run for rate in score.problems.values() if rate.in_benchmark)
