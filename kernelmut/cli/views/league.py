"""Comparisons of checkers, for the terminal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, next_step, table, text
from kernelmut.output.reports.league_wording import gain_in_points, problems_in_words, ranking_in_words
from kernelmut.support.words import count, number, percent, wide_bounds

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.difference import CaughtFault, Difference
    from kernelmut.analysis.scoring.league import League, LeagueRow
    from kernelmut.analysis.scoring.scores import CaseCount

_MOST_RULES = 8


def league_view(league: League) -> Iterator[RenderableType]:
    """What `league` prints."""
    measured = [each for each in league.protocols if each.correct_programs]
    yield text(f"Measured on {league.matrix.measured_on}")
    yield text(f"{problems_in_words(league)}\n")
    headers = ["Protocol", ">Detects", ">Of", ">Gain", ">On", ">Rejects", ">Cheats", ">Seconds"]
    yield table(headers, map(league_cells, measured))
    yield text(f"\n{ranking_in_words(league)}")
    yield text("Rejects: correct programs. Cheats: tricks stopped wherever they were tried.")
    if any(wide_bounds(each.bounds) for each in measured):
        yield text(
            "A range under Detects is the least and the most that it detects, where faults have no verdict."
        )
    if scaled := [each.name for each in measured if each.scaled]:
        yield text(f"Scaled below their real sizes: {', '.join(scaled)}")
    if unmeasured := [each.name for each in league.protocols if not each.correct_programs]:
        yield text(f"Not run in this matrix: {', '.join(unmeasured)}")
    if modelled := [each for each in measured if each.upstream]:
        yield heading("Upstreams")
        yield text(league.scope)
        yield table(["Protocol", "Our model of"], ((each.name, each.upstream) for each in modelled))
    yield from (text(f"{each.name}: {each.caveat}") for each in measured if each.caveat)
    yield heading("Sampling efficiency")
    headers = ["Protocol", ">Faults a second", ">Faulty cases fail", ">Correct ones fail"]
    yield table(headers, map(efficiency_cells, measured))


def league_cells(row: LeagueRow) -> list[str]:
    return [
        row.name,
        wide_bounds(row.bounds) or percent(row.detection),
        f"{row.scored:,}",
        gain_in_points(row),
        f"{row.against.common:,}",
        f"{row.false_rejections:,}/{row.correct_programs:,}",
        f"{row.tricks_stopped}/{row.tricks_tried}" if row.tricks_tried else "-",
        number(row.cost.seconds if row.cost else None),
    ]


def efficiency_cells(row: LeagueRow) -> list[str]:
    def failed(cases: CaseCount | None) -> str:
        return percent(cases.failed / cases.run if cases and cases.run else None)

    speed = row.cost.faults_per_second if row.cost else None
    found = "-" if speed is None else f"{speed:,.0f}" if speed >= 10 else number(speed)
    return [row.name, found, failed(row.faulty_cases), failed(row.correct_cases)]


def difference_view(difference: Difference) -> Iterator[RenderableType]:
    """What `compare` prints."""
    common, gain = difference.common, difference.gain
    yield text(f"Measured on {difference.device}")
    if not common:
        yield text(f"No fault in this matrix is scored by both {difference.first} and {difference.second}")
        yield next_step("kernelmut audit TARGET --protocol A --protocol B, to measure both")
        return
    yield text(f"On the {count(common, 'fault')} that both score:")
    detected = (difference.first, difference.first_detected), (difference.second, difference.second_detected)
    for name, total in detected:
        yield text(f"  {name} detects {total:,} ({percent(total / common)})")
    parts = {"from inputs": gain.inputs, "from tolerance": gain.tolerance}
    parts |= {"that stored cells cannot split": gain.unsplit} if gain.unsplit else {}
    split = ", ".join(f"{points(faults, common)} {source}" for source, faults in parts.items())
    yield text(f"Gain: {points(gain.faults, common)} points ({split})", "bold")
    yield text("")
    rows = (
        [name, *(f"{faults:+,}" for faults in vars(own).values())]
        for name, own in difference.families.items()
    )
    yield table(["Family", ">Faults gained", ">Inputs", ">Tolerance", ">Unsplit"], rows)
    yield from _only(difference.second, difference.only_second)
    yield from _only(difference.first, difference.only_first)


def points(faults: int, common: int) -> str:
    return f"{100 * faults / common:+.1f}"


def _only(name: str, caught: Sequence[CaughtFault]) -> Iterator[RenderableType]:
    yield heading(f"Only {name} catches {count(len(caught), 'fault')}")
    kinds = Counter((fault.rule, fault.by or "-") for fault in caught)
    examples = {(fault.rule, fault.by or "-"): fault.id for fault in reversed(caught)}
    if caught:
        rows = ((*kind, total, examples[kind]) for kind, total in kinds.most_common(_MOST_RULES))
        yield table(["Rule", "Decided by", ">Faults", "Such as"], rows)
    if rest := sum(total for _, total in kinds.most_common()[_MOST_RULES:]):
        yield text(f"and {rest:,} more, which --json lists")
