"""Miss rates by where a fault lies."""

from collections.abc import Callable, Collection, Sequence

from benchmarks.results_page import published
from benchmarks.results_page.markdown import Values, table
from benchmarks.results_page.shipped import LEVELS, LOOSE, OFFICIAL, Shipped, protocol
from kernelmut.analysis.scoring import depth
from kernelmut.analysis.scoring.scores import ScoredProgram, bounds, headline_verdicts, rate, verdicts_on
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.support.words import percent, percent_range, wide_bounds

_LEAGUE = "L1, the league's problems"


def depth_values(shipped: Shipped, league: Collection[str]) -> Values:
    columns = {
        f"`{OFFICIAL}`": (protocol(OFFICIAL), shipped.judged),
        "With TF32 off": (protocol(OFFICIAL, tf32="off"), shipped.judged),
        f"`{LOOSE}`": (protocol(LOOSE), shipped.judged),
        "With `--witness paper`": (protocol(LOOSE), shipped.by_paper),
    }
    said = [
        (checker, [fault for each in judged for fault in headline_verdicts(verdicts_on(each, checker))])
        for checker, judged in columns.values()
    ]

    def rows(
        names: Sequence[str], groups_of: Callable[[ScoredProgram], Sequence[str | None]]
    ) -> list[list[str]]:
        cells = {name: [name] for name in names}
        for checker, faults in said:
            grouped = [(groups_of(fault), fault) for fault in faults]
            for name in names:
                cells[name].append(_missed([fault for own, fault in grouped if name in own], checker))
        return list(cells.values())

    def levels(fault: ScoredProgram) -> list[str | None]:
        level = depth.level_of(fault.problem)
        wider = {
            _LEAGUE: fault.problem.row.id in league,
            "L1 and L2": level in ("L1", "L2"),
        }
        return [level, *(name for name, holds in wider.items() if holds)]

    def distances(fault: ScoredProgram) -> list[str]:
        call = fault.problem.call_of(fault.finding.mutant)
        return [depth.distance_group(call)] if call else []

    def followers(fault: ScoredProgram) -> list[str]:
        call = fault.problem.call_of(fault.finding.mutant)
        return depth.follower_groups(call) if call else []

    headers = [f">{name}" for name in columns]
    by_level = rows([_LEAGUE, *LEVELS[:2], "L1 and L2", *LEVELS[2:]], levels)
    return {
        "by_level": table(
            ["Level", *headers, ">Published"], ([*row, published.MISSED.get(row[0], "")] for row in by_level)
        ),
        "by_distance": table(["Operators to the output", *headers], rows(depth.DISTANCES, distances)),
        "by_follower": table(["Always followed by", *headers], rows(depth.FOLLOWED_BY, followers)),
    }


def _missed(faults: Sequence[ScoredProgram], checker: Checker) -> str:
    own = rate(faults)
    if own.detection is None or own.interval is None:
        return "-"
    problems = {fault.problem.row.id for fault in faults if fault.rejected is not None}
    lines = [
        f"{percent(1 - own.detection)} ({percent_range(_complement(own.interval))})",
        f"{own.scored:,} in {len(problems)}",
    ]
    if (limits := bounds(faults, checker)) and wide_bounds(limits):
        lines.append(f"{own.not_run:,} open: {percent_range(_complement(limits))}")
    return "<br>".join(lines)


def _complement(shares: tuple[float, float]) -> tuple[float, float]:
    return 1 - shares[1], 1 - shares[0]
