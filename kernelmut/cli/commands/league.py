"""The commands that compare checkers."""

from typing import Annotated

import typer

from kernelmut import api
from kernelmut.cli import options
from kernelmut.cli.endings import DEFAULT_PROTOCOL, ending, flagged, hint
from kernelmut.cli.output import show
from kernelmut.cli.views.league import difference_view, league_view


def compare(
    first: Annotated[str, typer.Argument(metavar="A", help="The protocol or suite to use as the baseline.")],
    second: Annotated[str, typer.Argument(metavar="B", help="The protocol or suite to compare with A.")],
    matrix: options.Matrix = None,
    problem: options.Problems = None,
    language: options.Language = None,
    json: options.Json = False,
) -> None:
    """Show the faults that one checker catches and another misses, and what makes the difference."""
    result = api.compare(first, second, matrix=matrix, problems=problem or (), language=language)
    differing = [*result.only_second, *result.only_first]
    words = ["show", differing[0].id] if differing else ["league"]
    then = hint(*words, "-p", first, "-p", second, matrix=matrix, language=None if differing else language)
    show(result, json, ending(difference_view(result), then))


def league(
    protocol: options.Protocols = None,
    matrix: options.Matrix = None,
    problem: options.Problems = None,
    language: options.Language = None,
    json: options.Json = False,
) -> None:
    """Rank checkers, by default every built-in one: detection, false rejections, cheats stopped and cost."""
    result = api.league(protocol or (), matrix=matrix, problems=problem or (), language=language)
    as_named = sorted(result.protocols, key=lambda each: each.position)
    namings = protocol or [each.name for each in as_named if each.scored]
    words = ["compare", *namings[:2]] if namings[1:] else ["audit", "-p", *(namings or [DEFAULT_PROTOCOL])]
    same_problems = flagged("--problem", problem)
    show(result, json, [*league_view(result), hint(*words, *same_problems, matrix=matrix, language=language)])
