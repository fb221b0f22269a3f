"""One problem's margins in memory.

They are NumPy arrays, since a fuzzer's hundreds of cases give many rows.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kernelmut.matrix.columns import distinct_values, positions
from kernelmut.matrix.rows import MARGIN_RTOLS, MarginRow, Outcome

NOT_RUN = 0
OUTCOME_CODES = {outcome: code for code, outcome in enumerate(Outcome, start=1)}
_ATOLS = [name for name in MarginRow._fields if name.startswith("atol_at_")]
_NUMBERS = ("reference_scale", "tolerance", "relative_error", "ulps")
_FLAGS = ("non_finite", "all_zero")

# A number or a flag that was not measured is NaN.
MARGIN = np.dtype(
    [
        ("outcome", "u1"),
        ("mutant", "i4"),
        ("label", "i4"),
        ("atols", "f8", len(MARGIN_RTOLS)),
        *((name, "f8") for name in _NUMBERS),
        *((name, "f4") for name in _FLAGS),
    ]
)
_atols_of, _others_of = operator.attrgetter(*_ATOLS), operator.attrgetter(*_NUMBERS, *_FLAGS)
_UNMEASURED = np.array([(NOT_RUN, -1, -1, *[np.nan] * (1 + len(_NUMBERS) + len(_FLAGS)))], MARGIN)


class MarginLabel(NamedTuple):
    """The text columns of a `MarginRow`. Few combinations occur, so a margin stores its label as an index."""

    reference_tf32: str
    relative_to: str
    accepted_by: tuple[str, ...]
    rejected_by: tuple[str, ...]

    @classmethod
    def of(
        cls, reference: str, side: str, accepted_by: Sequence[str], rejected_by: Sequence[str]
    ) -> "MarginLabel":
        return cls(reference, side, tuple(accepted_by), tuple(rejected_by))


def to_margins(table: pa.Table) -> tuple[NDArray[np.void], list[MarginLabel]]:
    """The margins table as an array and its labels. The caller fills in each row's mutant position."""
    margins = np.zeros(len(table), MARGIN)
    margins["outcome"] = positions(table["outcome"], list(Outcome)) + 1
    for at, name in enumerate(_ATOLS):
        margins["atols"][:, at] = table[name].to_numpy()
    for name in (*_NUMBERS, *_FLAGS):
        margins[name] = table[name].cast(pa.float64()).to_numpy()
    words, places = zip(
        *(distinct_values(table[name].combine_chunks()) for name in MarginLabel._fields), strict=True
    )
    shape = [max(1, len(each)) for each in words]
    combinations, margins["label"] = np.unique(np.ravel_multi_index(places, shape), return_inverse=True)
    columns = (each[at] for each, at in zip(words, np.unravel_index(combinations, shape), strict=True))
    return margins, list(map(MarginLabel.of, *columns))


class Margins:
    """One problem's margins, as an array for each probe."""

    def __init__(self, mutants: int) -> None:
        self._mutants = mutants
        self._by_probe: dict[int, list[NDArray[np.void]]] = defaultdict(list)
        self._label_places: dict[MarginLabel, int] = {}
        self.labels: list[MarginLabel] = []

    def add(self, rows: Iterable[tuple[int, int, MarginRow]]) -> None:
        """Add newly measured rows, each given with the positions of its mutant and its probe."""
        by_probe = defaultdict(list)
        for mutant, probe, row in rows:
            label = self._place(
                MarginLabel.of(row.reference_tf32, row.relative_to, row.accepted_by, row.rejected_by)
            )
            outcome = OUTCOME_CODES[Outcome(row.outcome)]
            by_probe[probe].append((outcome, mutant, label, _atols_of(row), *_others_of(row)))
        for probe, margins in by_probe.items():
            self._by_probe[probe].append(np.array(margins, MARGIN))

    def extend(
        self, margins: NDArray[np.void], probes: NDArray[np.int32], labels: Sequence[MarginLabel]
    ) -> None:
        """Add an array of margins, in the order in which they were written.

        `probes` gives the position of each margin's probe. The margins' `label` fields index `labels`.
        """
        order = np.argsort(probes, kind="stable")
        margins, probes = margins.take(order), probes[order]
        margins["label"] = np.array(list(map(self._place, labels)), np.int32)[margins["label"]]
        starts = np.flatnonzero(np.diff(probes, prepend=-1)).tolist()
        for start, end in zip(starts, [*starts[1:], len(probes)], strict=False):
            self._by_probe[int(probes[start])].append(margins[start:end])

    def programs_that(self, outcome: Outcome) -> set[int]:
        """The programs that ended with this outcome on any probe."""
        parts = (part for own in self._by_probe.values() for part in own)
        code = OUTCOME_CODES[outcome]
        return {mutant for part in parts for mutant in part["mutant"][part["outcome"] == code].tolist()}

    def runs_of(self, programs: Sequence[int]) -> int:
        """The number of (program, probe) pairs that have a margin, counting only these programs."""
        by_probe = (np.concatenate([part["mutant"] for part in own]) for own in self._by_probe.values())
        return sum(int(np.isin(programs, mutants).sum()) for mutants in by_probe)

    def grid(
        self, probes: Sequence[int | None], references: Sequence[str], relative_to: str
    ) -> NDArray[np.void]:
        """A program-by-probe array of the latest margins against any of `references`.

        Where a run has margins against several references, the one that is listed last wins.
        """
        ranks = {(name, relative_to): rank for rank, name in enumerate(references, start=1)}
        label_ranks = np.array([ranks.get(label[:2], 0) for label in self.labels], np.int8)
        grid = np.repeat(_UNMEASURED, self._mutants * len(probes)).reshape(self._mutants, len(probes))
        for column, probe in enumerate(probes):
            if parts := self._by_probe.get(-1 if probe is None else probe):
                margins = np.concatenate(parts) if parts[1:] else parts[0]
                own_ranks = label_ranks[margins["label"]]
                own = margins.take(own_ranks.argsort(kind="stable")[np.count_nonzero(own_ranks == 0) :])
                grid.put(own["mutant"] * len(probes) + column, own)
        return grid

    def _place(self, label: MarginLabel) -> int:
        if label not in self._label_places:
            self._label_places[label] = len(self.labels)
            self.labels.append(label)
        return self._label_places[label]
