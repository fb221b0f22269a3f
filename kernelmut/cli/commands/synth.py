"""The command that chooses inputs."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelmut import api
from kernelmut.api.own_targets import are_solutions
from kernelmut.api.synth import check_request
from kernelmut.cli import options
from kernelmut.cli.endings import GATE_FAILED, hint, require_finished
from kernelmut.cli.option_groups import RunOptions
from kernelmut.cli.output import note, show
from kernelmut.cli.own_kernel import OwnKernel, require_no_certain_bug
from kernelmut.cli.views.added_tests import confirmation_view
from kernelmut.cli.views.hidden_tests import hidden_tests_view
from kernelmut.cli.views.layout import next_step
from kernelmut.cli.views.pytest_audit import added_tests_view
from kernelmut.cli.views.pytest_suite import pytest_suite_view
from kernelmut.cli.views.suspected_bugs import suspicions_view
from kernelmut.cli.views.synthesis import synthesis_view
from kernelmut.errors import InputError
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE, RESULT_FOLDER


def synth(
    context: typer.Context,
    *,
    targets: options.TargetsToRun = None,
    matrix: options.WorkingMatrix = None,
    budget: Annotated[
        int | None,
        typer.Option(
            metavar="K",
            help="Choose at most K inputs per problem. By default 2, or as needed for --format pytest.",
        ),
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help="Choose the fewest inputs that detect this percentage of the faults."
        ),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE|DIR",
            help="Where to write the suite's JSON, the pytest file, or the folder of hidden tests.",
        ),
    ] = None,
    format: Annotated[
        str,
        typer.Option(
            metavar="suite|kernelbench|pytest",
            help="What to write: a suite of inputs, hidden tests for KernelBench-Verified, or a pytest file.",
        ),
    ] = "suite",
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="X",
            help="The atol and rtol of the hidden tests of --format kernelbench. By default 1e-3.",
        ),
    ] = None,
    problem: options.Problems = None,
    language: options.Language = None,
    kernelbench: options.KernelBench = None,
    own_kernel: OwnKernel,
    running: RunOptions,
    json: options.Json = False,
) -> None:
    """Choose the few inputs that catch the most faults, by integer programming."""
    if _synth_for_suite(context):
        return
    format = check_request(budget, target, out, format, tolerance)
    ran = None
    own_kernel.require_a_target(targets)
    if format == "kernelbench" and are_solutions(targets or (), own_kernel.reference, own_kernel.example):
        raise InputError("hidden tests are written for a problem, so name its file in place of a solution")
    if targets:
        matrix = matrix or options.WORKING_MATRIX
        ran = own_kernel.run(targets, matrix, alone=True, kernelbench=kernelbench, **running.keywords())
        require_finished(ran)
        problem = problem or ran.run.problems
    elif running.selects_mutants:
        raise InputError("--rule, --family and --sample choose what to run, so they need a target")
    elif format == "pytest" and not (matrix or problem):
        if options.WORKING_MATRIX.is_dir():
            matrix = options.WORKING_MATRIX
        else:
            note("no audit has run in this folder, so these tests are for the bundled kernels")

    request: dict[str, Any] = {"matrix": matrix, "budget": budget, "target": target, "out": out}
    request |= {"tolerance": tolerance, "problems": problem or (), "language": language}
    suspected, target_met = ran.matrix.suspected_bugs if ran else {}, True
    if format == "kernelbench":
        tests = api.synth(format="kernelbench", **request)
        show(tests, json, hidden_tests_view(tests, out))
    elif format == "pytest":
        suite = api.synth(format="pytest", **request)
        show(suite, json, pytest_suite_view(suite))
        target_met = suite.target_met
    else:
        result = api.synth(format="suite", **request)
        then = (
            hint("audit", "--protocol", out, matrix=matrix, language=language)
            if out
            else next_step("add --out suite.json to keep it")
        )
        data = vars(result) | {"suite": result.suite.to_json()}
        data |= {"suspected_bugs": suspected} if ran else {}
        show(data, json, [*synthesis_view(result), *suspicions_view(suspected), then])
        target_met = result.target_met
    if ran:
        require_no_certain_bug(ran)
    if not target_met:
        raise typer.Exit(GATE_FAILED)


def _synth_for_suite(context: typer.Context) -> bool:
    """Write tests for the survivors of `audit --pytest`. Return False if that is not what was asked."""
    given = context.params
    folder = Path(given["matrix"] or RESULT_FOLDER)
    if given.get("targets") or not (folder / RESULT_FILE).is_file():
        return False
    if str(given["format"]).casefold() != "pytest":
        if given["matrix"]:
            raise InputError(f"{folder} holds the audit of a test suite, which needs --format pytest")
        return False
    # Without --matrix, use whichever ran last: the audit of a test suite, or that of a protocol.
    audited = (folder / RESULT_FILE).stat().st_mtime
    if not given["matrix"] and any(
        each.stat().st_mtime > audited for each in options.WORKING_MATRIX.rglob("*")
    ):
        return False
    if typed := options.typed_among(context, given.keys() - {"matrix", "format", "out", "json"}):
        raise InputError(
            f"{typed[0]} does not go with the audit of a suite: its tests kill every witnessed survivor"
        )
    if not given["out"]:
        raise InputError("name the test file to write, as in --out test_survivors.py")
    added = api.synth_pytest(given["out"], audit=folder)
    then = next_step(shlex.join(["pytest", added.out])) if added.out else hint("mutate", added.file)
    show(added, given["json"], [*added_tests_view(added), *confirmation_view(added), then])
    return True
