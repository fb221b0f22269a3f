"""The knowledge ladder, for the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, table, text
from kernelmut.support.words import count, percent, percent_range, some_of

if TYPE_CHECKING:
    from kernelmut.api.ladder import LadderResult
    from kernelmut.workflows.ladder.scoring import Rung


def ladder_view(ladder: LadderResult) -> Iterator[RenderableType]:
    """What `ladder` prints."""
    yield text(f"Measured on {ladder.matrix.measured_on}")
    if not ladder.missed:
        yield text(f"{ladder.baseline} has no known miss in these problems, so there is nothing to score")
        return
    yield text(f"{ladder.baseline} misses {count(ladder.missed, 'witnessed fault')}")
    yield text(f"Set aside for R3's prompts, and scored for no rung: {ladder.left_out:,}")
    writer = f"R1 to R3 by {ladder.model}" if ladder.model else "no model's answers"
    yield heading(f"{count(ladder.inputs, 'input')} per problem, seed {ladder.seed}, {writer}")
    headers = ["Rung", "Given", ">Scored", ">Caught", ">Detection", ">Interval", ">Not run"]
    yield table(headers, map(_detection_row, ladder.rungs))
    if scored := [name for name, own in ladder.rungs[0].problems.items() if own.scored]:
        yield text(f"The scored faults are in {count(len(scored), 'problem')}: {', '.join(scored)}")
    if taking_part := [rung for rung in ladder.rungs if any(rung.recipes.values())]:
        yield text("")
        fates = (f">{fate.replace('-', ' ').capitalize()}" for fate in taking_part[0].recipes)
        yield table(["Recipes", *fates], ([rung.name, *rung.recipes.values()] for rung in taking_part))
    if ladder.unanswered:
        yield text(f"\nNot scored, for want of answers: {some_of(ladder.unanswered)}")
    if ladder.changed_prompts:
        changed = ", ".join(ladder.changed_prompts)
        yield text(f"These answered another prompt than would be written now: {changed}", "yellow")
    for rung in ladder.rungs:
        for each in rung.discarded:
            if each.fate == "original-fails":
                where = f"{rung.name}'s input {each.number} ({each.probe})"
                yield text(f"The unmutated {each.problem} fails on {where}: {each.reason}", "bold red")
        if rung.false_rejections:
            yield text(f"{rung.name} rejects {count(rung.false_rejections, 'correct program')}", "bold red")


def _detection_row(rung: Rung) -> list[object]:
    interval = percent_range(rung.interval)
    counts = f"{rung.scored:,}", f"{rung.detected:,}"
    return [rung.name, rung.description, *counts, percent(rung.detection), interval, f"{rung.not_run:,}"]
