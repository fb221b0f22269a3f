"""The `ladder` command."""

from json import loads
from pathlib import Path
from typing import Annotated, Any

import typer

from kernelmut import api
from kernelmut.api.ladder import LadderResult
from kernelmut.api.run import RunResult
from kernelmut.cli import options
from kernelmut.cli.endings import DEFAULT_PROTOCOL, ending, hint, require_finished, unless_stopped
from kernelmut.cli.options import WORKING_MATRIX
from kernelmut.cli.output import progress_bars, show
from kernelmut.cli.views.ladder import ladder_view
from kernelmut.cli.views.layout import next_step, text
from kernelmut.errors import BaselineError, InputError
from kernelmut.support.words import count

_MODEL = "The model"


def _model_option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(metavar=metavar, help=help, rich_help_panel=_MODEL)


def ladder(
    targets: options.TargetsToRun = None,
    matrix: options.WorkingMatrix = None,
    problem: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Use only this problem, such as L1/23.")
    ] = None,
    language: options.Language = None,
    baseline: Annotated[
        str, typer.Option(metavar="NAME", help="Score on the faults that this protocol misses.")
    ] = DEFAULT_PROTOCOL,
    inputs: Annotated[
        int | None,
        typer.Option(
            metavar="K",
            help="Inputs that each rung chooses per problem. By default as in --answers, or else 3.",
        ),
    ] = None,
    seed: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The seed of the inputs and of the mutants in prompts. By default as in --answers, or 0.",
        ),
    ] = None,
    answers: Annotated[
        Path | None,
        _model_option("The file of the model's saved answers. --endpoint adds the missing ones.", "FILE"),
    ] = None,
    prompts: Annotated[
        Path | None, _model_option("Write the prompts to this file, to ask a model by hand.", "FILE")
    ] = None,
    endpoint: Annotated[
        str | None,
        _model_option("The OpenAI-compatible API to ask. Put any API key in `KERNELMUT_API_KEY`.", "URL"),
    ] = None,
    model: Annotated[str | None, _model_option("The language model to ask at --endpoint.", "NAME")] = None,
    param: Annotated[
        list[str] | None,
        _model_option("A parameter to send with each prompt, such as temperature=0.", "KEY=VALUE"),
    ] = None,
    structured: Annotated[
        bool,
        typer.Option(
            "--structured",
            help="Ask the endpoint to enforce the answer's JSON schema.",
            rich_help_panel=_MODEL,
        ),
    ] = False,
    timeout: Annotated[
        float, _model_option("The time limit for one answer from the model.", "SECONDS")
    ] = 300,
    device: options.Device = "auto",
    time_limit: options.TimeLimit = None,
    gpu_memory: options.GpuMemory = None,
    json: options.Json = False,
) -> None:
    """Measure how much knowing the faults helps a language model to choose test inputs."""
    with progress_bars() as progress:
        result = api.ladder(
            targets or (),
            matrix=matrix or (WORKING_MATRIX if targets else None),
            problems=problem or (),
            language=language,
            baseline=baseline,
            inputs=inputs,
            seed=seed,
            answers=answers,
            prompts=prompts,
            endpoint=endpoint,
            model=model,
            parameters=dict(map(_parse_parameter, param or ())),
            structured=structured,
            timeout=timeout,
            device=device,
            time_limit=time_limit,
            gpu_memory=options.parse_memory(gpu_memory),
            progress=progress,
        )
    view = list(ladder_view(result))
    if prompts and prompts.exists():
        advice = f"fill in its model and each answer, and give it as --answers {prompts}"
        view = [text(f"Wrote the prompts to {prompts}"), next_step(advice)]
    elif not targets and any(rung.recipes["not-run"] for rung in result.rungs):
        view.append(next_step("name targets, to run these recipes"))
    then = hint("synth", matrix=matrix or (WORKING_MATRIX if targets else None), language=language)
    show(result, json, unless_stopped(ending(view, then), result.run))
    if result.run:
        require_finished(RunResult(result.matrix, result.run))
        _require_sound_originals(result)


def _parse_parameter(setting: str) -> tuple[str, object]:
    """Split `KEY=VALUE`. The value is parsed as JSON if it can be, and otherwise stays a string."""
    name, equals, value = setting.partition("=")
    if not (name and equals):
        raise InputError(f"a parameter is written KEY=VALUE, such as temperature=0, not '{setting}'")
    try:
        return name, loads(value, parse_constant=str)
    except ValueError:
        return name, value


def _require_sound_originals(result: LadderResult) -> None:
    failures = [
        f"{each.problem}: on {rung.name}'s input {each.number}, {each.reason}"
        for rung in result.rungs
        for each in rung.discarded
        if each.fate == "original-fails"
    ]
    if failures:
        others = f" (and {count(len(failures) - 1, 'more input')})" if len(failures) > 1 else ""
        raise BaselineError(failures[0] + others)
