"""The command that chooses inputs."""

from pathlib import Path
from typing import Annotated

import typer

from kernelmut import api
from kernelmut.api.synth import FORMATS
from kernelmut.cli import options
from kernelmut.cli.endings import GATE_FAILED, hint
from kernelmut.cli.output import show
from kernelmut.errors import match_name
from kernelmut.reports import views
from kernelmut.reports.hidden_tests_view import hidden_tests_view
from kernelmut.reports.layout import next_step


def synth(
    matrix: options.Matrix = None,
    budget: Annotated[int | None, typer.Option(metavar="K", help="Inputs per problem. By default 2.")] = None,
    target: Annotated[float | None, typer.Option(metavar="PERCENT", help="The detection to reach.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE|DIR", help="Write the suite here as JSON, or the hidden tests in here."),
    ] = None,
    format: Annotated[
        str,
        typer.Option(metavar="suite|kernelbench", help="A suite, or hidden tests for KernelBench-Verified."),
    ] = "suite",
    tolerance: Annotated[
        float | None, typer.Option(metavar="X", help="The atol and rtol of hidden tests. By default 1e-3.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Choose the few inputs that catch the most faults, by integer programming."""
    if match_name("format", format, FORMATS) == "kernelbench":
        tests = api.synth(
            matrix=matrix, budget=budget, target=target, out=out, format="kernelbench", tolerance=tolerance
        )
        show(tests, json, hidden_tests_view(tests, out))
        return
    result = api.synth(matrix=matrix, budget=budget, target=target, out=out, tolerance=tolerance)
    then = (
        hint("audit", "--protocol", out, matrix=matrix)
        if out
        else next_step("add --out suite.json to keep it")
    )
    show(vars(result) | {"suite": result.suite.to_json()}, json, [*views.synthesis_view(result), then])
    if not result.target_met:
        raise typer.Exit(GATE_FAILED)
