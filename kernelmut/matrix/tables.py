"""A matrix in memory, problem by problem, with only the rows that are still current."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kernelmut.errors import InputError
from kernelmut.matrix.rows import (
    FORWARD,
    BuildRow,
    CellRow,
    Environment,
    GateRow,
    Kind,
    MarginRow,
    Memory,
    MutantRow,
    Origin,
    Outcome,
    ProbeRow,
    ProblemRow,
    RunRow,
)
from kernelmut.matrix.store import read_environment, read_table, to_arrow
from kernelmut.substrate.targets import problem_order

OUTCOME_CODES = {outcome: code for code, outcome in enumerate(Outcome, start=1)}
NOT_RUN = 0
CELL = np.dtype(
    [
        ("outcome", "u1"),
        ("memory", "u1"),
        ("wrong", "?"),
        ("stray_write", "?"),
        ("error", "f4"),
        ("tolerance", "f4"),
    ]
)
_MEMORIES = list(Memory)
_RowT = TypeVar("_RowT", ProblemRow, MutantRow, BuildRow, ProbeRow, GateRow, MarginRow, RunRow)


@dataclass
class ProblemMatrix:
    """One problem's results. Mutants and probes are addressed by their positions in these lists."""

    row: ProblemRow
    mutants: list[MutantRow]
    probes: list[ProbeRow]
    builds: dict[tuple[int, int], BuildRow] = field(default_factory=dict)
    """By mutant key and scope."""
    gates: dict[int, GateRow] = field(default_factory=dict)
    margins: dict[tuple[int, int, str, str], MarginRow] = field(default_factory=dict)
    """By mutant key, probe key, the reference's TF32 setting, and what the tolerance is relative to."""

    def __post_init__(self) -> None:
        self.cells: NDArray[np.void] = np.zeros((len(self.mutants), len(self.probes), 2, 2), CELL)
        """Forward cells, by mutant, probe, whether memory was hostile, and whether it was the replay."""

    @property
    def original(self) -> int:
        return next(index for index, row in enumerate(self.mutants) if row.kind == Kind.ORIGINAL)

    @property
    def valid(self) -> NDArray[np.bool_]:
        gates = (self.gates.get(probe.key) for probe in self.probes)
        return np.array([gate is not None and gate.invalid is None for gate in gates], dtype=bool)

    @property
    def in_pool(self) -> NDArray[np.bool_]:
        return np.array([probe.origin == Origin.POOL for probe in self.probes], dtype=bool)

    def cell(self, mutant: int, probe: int, hostile: int, repetition: int) -> CellRow:
        """A cell that ran, as a row again."""
        outcome, memory, wrong, stray_write, *numbers = self.cells[mutant, probe, hostile, repetition].item()
        error, tolerance = (None if np.isnan(number) else float(f"{number:.1g}") for number in numbers)
        key = (self.mutants[mutant].key, self.probes[probe].key, FORWARD, _MEMORIES[memory], repetition)
        return CellRow(*key, list(Outcome)[outcome - 1], wrong, stray_write, error, tolerance)

    def add(self, rows: Iterable[BuildRow | GateRow | CellRow | MarginRow]) -> None:
        cells = []
        for row in rows:
            if isinstance(row, BuildRow):
                self.builds[row.mutant, row.scope] = row
            elif isinstance(row, GateRow):
                self.gates[row.probe] = row
            elif isinstance(row, MarginRow):
                self.margins[row.mutant, row.probe, row.reference_tf32, row.relative_to] = row
            else:
                cells.append(row)
        if cells:
            _place_cells([self], to_arrow(CellRow, cells))


class Matrix:
    """Everything in a matrix folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.environment: Environment = read_environment(folder)
        self.rows_stored = 0
        # Runs come first: one that ends while the rest is read must not count rows that were missed.
        self.runs = self._rows(RunRow)
        self.problem_rows = {row.id: row for row in self._rows(ProblemRow)}
        self.mutant_rows = {row.key: row for row in self._rows(MutantRow)}
        self.probe_rows = {row.key: row for row in self._rows(ProbeRow)}
        self._results: list[BuildRow | GateRow | MarginRow] = [
            *self._rows(BuildRow),
            *self._rows(GateRow),
            *self._rows(MarginRow),
        ]
        self._cells = read_table(folder, CellRow)
        self.rows_stored += len(self._cells)

    def require_whole(self) -> None:
        """Refuse a matrix that has lost files. Another run would measure their rows again."""
        if self.runs and self.rows_stored < self.runs[-1].rows_stored:
            missing = self.runs[-1].rows_stored - self.rows_stored
            raise InputError(f"damaged matrix: {self.folder} has lost files that held {missing} rows")

    def problems(self, ids: Iterable[str] | None = None) -> list[ProblemMatrix]:
        ordered = sorted(self.problem_rows if ids is None else ids, key=problem_order)
        try:
            problems = [
                ProblemMatrix(
                    row,
                    [self.mutant_rows[key] for key in row.mutants],
                    [self.probe_rows[key] for key in row.probes],
                )
                for row in (self.problem_rows[problem_id] for problem_id in ordered)
            ]
        except KeyError as error:
            raise InputError(f"damaged matrix: {self.folder} lacks the row with key {error}") from error
        self.fill(problems)
        return problems

    def fill(self, problems: list[ProblemMatrix]) -> None:
        """Give each problem the stored results for its mutants and probes."""
        owners = {key: problem for problem in problems for key in (*problem.row.mutants, *problem.row.probes)}
        for result in self._results:
            if owner := owners.get(result.probe if isinstance(result, GateRow) else result.mutant):
                owner.add([result])
        try:
            _place_cells(problems, self._cells)
        except ValueError as error:
            raise InputError(f"damaged matrix: {self.folder} has {error}") from error

    def _rows(self, record: type[_RowT]) -> list[_RowT]:
        table = read_table(self.folder, record)
        self.rows_stored += len(table)
        return list(map(record._make, zip(*(column.to_pylist() for column in table.columns), strict=True)))


def _place_cells(problems: list[ProblemMatrix], table: pa.Table) -> None:
    """Scatter rows into the problems' grids. Rows of mutants or probes that are not current are dropped."""

    def positions(column: str, known: list[Any]) -> NDArray[np.int64]:
        found = pc.index_in(table[column], value_set=pa.array(known, table[column].type))
        return np.asarray(found.fill_null(-1).to_numpy())

    mutants = positions("mutant", [row.key for problem in problems for row in problem.mutants])
    probes = positions("probe", [row.key for problem in problems for row in problem.probes])
    memories = positions("memory", [memory.value for memory in Memory])
    outcomes = positions("outcome", [outcome.value for outcome in Outcome])
    if (memories < 0).any() or (outcomes < 0).any():
        raise ValueError("a cell with an unknown outcome or memory mode")
    repetitions = table["repetition"].to_numpy()
    cells = np.zeros(len(table), CELL)
    cells["outcome"], cells["memory"] = outcomes + 1, memories
    for name in ("wrong", "stray_write", "error", "tolerance"):
        cells[name] = table[name].to_numpy()

    forward = positions("direction", [FORWARD]) == 0
    current = np.flatnonzero(forward & (mutants >= 0) & (probes >= 0) & (repetitions <= 1))
    mutant_starts = np.cumsum([0, *(len(problem.mutants) for problem in problems)])
    probe_starts = np.cumsum([0, *(len(problem.probes) for problem in problems)])
    current = current[np.argsort(mutants[current], kind="stable")]
    bounds = np.searchsorted(mutants[current], mutant_starts)
    for index, problem in enumerate(problems):
        rows = current[bounds[index] : bounds[index + 1]]
        hostile = (memories[rows] > 0).astype(np.intp)
        where = mutants[rows] - mutant_starts[index], probes[rows] - probe_starts[index]
        problem.cells[*where, hostile, repetitions[rows]] = cells[rows]
