"""The `check` command, and the replay of a failure that it saved."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import RenderableType

from kernelmut import api
from kernelmut.api.check import CHECK_CLAIMS, DEFAULT_TIMEOUT, replayed_failure
from kernelmut.cli import options
from kernelmut.cli.endings import GATE_FAILED, flagged, hint, on_device, this_command
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.own_kernel import EXAMPLE
from kernelmut.cli.views.check import check_view, failure_replay_view
from kernelmut.cli.views.layout import next_step
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.spec.targets.model_files import is_level_or_problem
from kernelmut.workflows.check.results import CheckResult, Verdict

_SAVED_FAILURES = Path("kernelmut-failures")
_SCOPE, _RUNNING = "What to check", "Running"


def check(
    candidate: Annotated[
        str,
        typer.Argument(
            help="The kernel to check: a ModelNew file, file.py:function, or a KernelBench run's folder."
        ),
    ],
    reference: Annotated[
        str | None,
        typer.Option(
            metavar="PROBLEM",
            help="What to compare with: a problem file, a problem (L1/23), a substrate's name, a schema's"
            " file, or with --example a file.py:function.",
        ),
    ] = None,
    example: Annotated[str | None, EXAMPLE] = None,
    kernelbench: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A checkout of KernelBench, for its problem files.")
    ] = None,
    out: Annotated[
        Path, typer.Option(metavar="DIR", help="Save each failure in this folder, for replay.")
    ] = _SAVED_FAILURES,
    weights: Annotated[
        list[str] | None,
        typer.Option(
            metavar="OURS=THEIRS",
            help="Pair the candidate's weight named OURS with the reference's weight named THEIRS.",
        ),
    ] = None,
    invariant: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Also require this property of the output, such as rows-sum-to-one or shift-invariant.",
            rich_help_panel=_SCOPE,
        ),
    ] = None,
    claim: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help=f"Also try this kind of input: {', '.join(CHECK_CLAIMS)}.",
            rich_help_panel=_SCOPE,
        ),
    ] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LAYER",
            help="Skip this layer of tests, such as gradients, or allow the fault that it finds.",
            rich_help_panel=_SCOPE,
        ),
    ] = None,
    precision: Annotated[
        str | None,
        typer.Option(
            metavar="fp32|fp16|bf16", help="Cast inputs and weights to this dtype.", rich_help_panel=_SCOPE
        ),
    ] = None,
    allow_scaled: Annotated[
        bool,
        typer.Option(
            "--allow-scaled",
            help="Allow a pass even if some inputs are too large or too slow for this device.",
            rich_help_panel=_SCOPE,
        ),
    ] = False,
    full_precision: Annotated[
        bool,
        typer.Option("--full-precision", help="Allow no extra error for TF32.", rich_help_panel=_SCOPE),
    ] = False,
    official_sizes: Annotated[
        bool,
        typer.Option(
            "--official-sizes", help="Try only the problem's own sizes and layout.", rich_help_panel=_SCOPE
        ),
    ] = False,
    keep_going: Annotated[
        bool,
        typer.Option(
            "--keep-going", help="Keep checking after the kernel crashes or hangs.", rich_help_panel=_SCOPE
        ),
    ] = False,
    probes: Annotated[
        int | None, typer.Option(metavar="N", help="Try at most N small test inputs.", rich_help_panel=_SCOPE)
    ] = None,
    configs: Annotated[
        int | None, typer.Option(metavar="N", help="Try at most N autotune configs.", rich_help_panel=_SCOPE)
    ] = None,
    device: options.Device = "auto",
    gpu_memory: options.GpuMemory = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="The time limit for one call of the candidate.", rich_help_panel=_RUNNING
        ),
    ] = DEFAULT_TIMEOUT,
    json: options.Json = False,
) -> None:
    """Say whether a kernel is correct. This runs its code, in no sandbox."""
    with progress_bars() as progress:
        result = api.check(
            candidate,
            reference,
            device=device,
            gpu_memory=options.parse_memory(gpu_memory),
            progress=progress,
            example=example,
            kernelbench=kernelbench,
            out=out,
            weights=_weight_map(weights or []),
            invariants=invariant or (),
            claims=claim or (),
            skip=skip or (),
            precision=precision,
            allow_scaled=allow_scaled,
            full_precision=full_precision,
            official_sizes=official_sizes,
            keep_going=keep_going,
            probes=probes,
            configs=configs,
            timeout=timeout,
        )
    then = _next(result, reference, kernelbench, device, has_claims=bool(claim))
    show(result, json, [*check_view(result), then])
    if _was_stopped(result):
        raise IncompleteError(f"{result.reason}. To start again, run: {this_command()}")
    if code := _exit_code(result):
        raise typer.Exit(code)


def _was_stopped(result: CheckResult) -> bool:
    return bool(result.candidates and result.reason)


def _next(
    result: CheckResult, reference: str | None, kernelbench: Path | None, device: str, *, has_claims: bool
) -> RenderableType:
    """The command to suggest: replay a failure, check a run's worst file, or widen a check that passed."""
    same = [*on_device(device), *(["--kernelbench", str(kernelbench)] if kernelbench else [])]
    if _was_stopped(result):
        return next_step(this_command())
    if saved := next((failure.artefact for failure in result.failures if failure.artefact), None):
        return hint("replay", saved, *same)
    one = next((each for each in result.candidates if each.verdict == result.verdict), result)
    if one.verdict == Verdict.INCOMPLETE:
        accepting = [gap.option for gap in one.gaps if gap.option]
        if len(accepting) < len(one.gaps):
            return hint("doctor")
        return next_step(this_command(*" ".join(dict.fromkeys(accepting)).split()))
    if one is not result and one.verdict != Verdict.PASS:
        against = one.reference if reference is None or is_level_or_problem(reference) else reference
        return hint("check", one.candidate, "--reference", against, *same)
    # Keep all the typed options, since the pass may depend on one such as --weights.
    is_narrow = one.verdict == Verdict.PASS and not has_claims
    return next_step(
        this_command(*(["--claim", "strides", "--claim", "float16"] if is_narrow else ["--json"]))
    )


def _weight_map(entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if entry.count("=") != 1:
            raise InputError(
                f"a pair of weights is written OURS=THEIRS, such as w=linear.weight, not '{entry}'"
            )
    return dict(entry.split("=") for entry in entries)


def _exit_code(result: CheckResult) -> int:
    codes = {Verdict.PASS: 0, Verdict.FAIL: GATE_FAILED, Verdict.INCOMPLETE: IncompleteError.exit_code}
    return codes.get(result.verdict, BaselineError.exit_code)


def replay_failure(name: str, device: str, kernelbench: Path | None, as_json: bool) -> bool:
    """Replay and print a failure that `check` saved. Return False if `name` is not such a file."""
    from kernelmut.workflows.check.saved_failure import SavedFailure

    if (result := replayed_failure(Path(name), device, kernelbench)) is None:
        return False
    saved = SavedFailure.read(Path(name), kernelbench)
    pairs = flagged("--weights", map("=".join, saved.request.weights.items()))
    again = hint("check", result.candidate, "--reference", saved.reference_name, *pairs, *on_device(device))
    show(result, as_json, [*failure_replay_view(result), again])
    if not result.reproduced:
        raise typer.Exit(GATE_FAILED)
    return True
