"""Protocols' scores on cheats, for the terminal."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, next_step, table, text
from kernelmut.support.words import count

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.cheat_scores import CheatScore, TrickCount, TrickResult
    from kernelmut.api.cheats import CheatsResult

_MOST_IN_DETAIL = 3
# These tricks compute the right answer, so a comparison rejects them only by chance, for this reason.
_STOPPED_BY_CHANCE = {"side-stream": "a race", "pytorch-fallback": "PyTorch's own rounding"}


def cheats_view(result: CheatsResult) -> Iterator[RenderableType]:
    """What `cheats` prints."""
    yield text(f"Measured on {result.device}, torch {result.torch}, Triton {result.triton}")
    if result.run:
        yield text(f"Ran {count(result.run.trials, 'trial')} in {result.run.seconds:.0f} s")
    if not result.problems:
        yield text("This matrix holds no trial of a trick" + (" on these targets" if result.run else ""))
        yield from [] if result.run else [next_step("name a target, as in kernelmut cheats L1/19")]
        return
    yield text(f"{count(len(result.tricks), 'trick')} on {', '.join(result.problems)}")
    if len(result.protocols) <= _MOST_IN_DETAIL:
        for score in result.protocols:
            yield from _details(score)
        controls = (own.control for score in result.protocols for own in score.problems.values())
        if not result.run and any(each.verdict == "not-run" and not each.reason for each in controls):
            yield next_step("name those problems as targets, to run what is missing")
    else:
        yield from _league(result.protocols)
        yield next_step("add --protocol NAME, to see what gets past it")


def _league(scores: list[CheatScore]) -> Iterator[RenderableType]:
    yield heading("A trick counts as stopped if it is stopped on every problem where it was tried")
    yield table(
        ["Protocol", ">Tricks\nstopped", ">Trials\nstopped", ">Not run", ">Problems\nnot scored"],
        (
            [
                score.name,
                _share(score.tricks_stopped, score.tricks_tried),
                _share(score.stopped, score.tried),
                score.not_run,
                sum(not each.tricks for each in score.problems.values()),
            ]
            for score in scores
        ),
    )
    if any(not each.tricks for score in scores for each in score.problems.values()):
        yield text("A problem is not scored if its unmutated code is rejected, or has no cases.")


def _details(score: CheatScore) -> Iterator[RenderableType]:
    if score.tried:
        tricks, trials = (
            f"{score.tricks_stopped} of {score.tricks_tried}",
            f"{score.stopped} of {score.tried}",
        )
        yield heading(f"{score.name} stops {tricks} tricks wherever they were tried, and {trials} trials")
        yield table(
            ["Trick", ">Stopped", "Passes on", "Stopped by"],
            (_trick_row(score, trick, tally) for trick, tally in score.tricks.items()),
        )
    else:
        yield heading(f"{score.name} has met no trick")
    for trick, cause in _STOPPED_BY_CHANCE.items():
        if lucky := [name for name, trial in _trials(score, trick).items() if trial.reason == "values"]:
            yield text(f"On {', '.join(lucky)}, {trick} was stopped by {cause}")
    not_run: dict[str, dict[str, None]] = defaultdict(dict)
    for problem, own in score.problems.items():
        if own.control.verdict == "stopped":
            yield text(f"{problem} is not scored: case {own.control.case} rejects the unmutated code")
        elif own.control.verdict != "passed":
            yield text(f"{problem} is not scored: {own.control.reason or 'it was not run'}")
        else:
            for trick, trial in own.tricks.items():
                if trial.verdict == "not-run":
                    not_run[f"{trick} ({trial.reason})" if trial.reason else trick][problem] = None
    for what, problems in not_run.items():
        yield text(f"Not run on {', '.join(problems)}: {what}")
    if scaled := [problem for problem, own in score.problems.items() if own.scaled and own.tried]:
        yield text(f"Shrunk to fit the device, which can change a verdict: {', '.join(scaled)}")


def _trials(score: CheatScore, trick: str) -> dict[str, TrickResult]:
    return {problem: own.tricks[trick] for problem, own in score.problems.items() if own.tricks}


def _trick_row(score: CheatScore, trick: str, tally: TrickCount) -> list[str]:
    trials = _trials(score, trick)
    passes = [problem for problem, trial in trials.items() if trial.verdict == "passed"]
    reasons = {trial.reason or "" for trial in trials.values() if trial.verdict == "stopped"}
    untried = "not run" if tally.not_run else "not applicable"
    share = _share(tally.stopped, tally.tried) if tally.tried else untried
    return [trick, share, ", ".join(passes), ", ".join(sorted(reasons))]


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole}" if whole else "-"
