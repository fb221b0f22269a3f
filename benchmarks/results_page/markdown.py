"""Tables and phrases that several sections use."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from kernelmut.spec.targets.target import problem_order

Values = dict[str, object]
"""By placeholder of the template."""


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A header that starts with `>` marks a column of numbers."""
    lines = [[header.removeprefix(">") for header in headers], ["---" + ":" * (h[0] == ">") for h in headers]]
    return "\n".join(table_row(line) for line in (*lines, *rows))


def table_row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(' '.join(str(cell).split()).replace('|', '&#124;') for cell in cells)} |"


def of(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,}"


def counted(totals: Mapping[str, int]) -> str:
    return ", ".join(f"{total:,} {name}" for name, total in Counter(totals).most_common() if total) or "none"


def named(problems: Iterable[str]) -> str:
    """KernelBench's ids, with three or more in a row given by their ends."""

    def run_of(place: tuple[int, str]) -> tuple[str, int]:
        level, number = place[1].split("/")
        return level, int(number) - place[0]

    parts = []
    for _, places in itertools.groupby(enumerate(sorted(problems, key=problem_order)), run_of):
        run = [name for _, name in places]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts) or "none"
