"""A matrix in memory, problem by problem, with only the rows that are still current."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kernelmut.errors import InputError
from kernelmut.matrix.columns import group_rows, positions, to_rows
from kernelmut.matrix.damage import DamagedMatrix
from kernelmut.matrix.last_runs import LastRun, read_last_runs
from kernelmut.matrix.margins import OUTCOME_CODES, Margins, to_margins
from kernelmut.matrix.probe_traits import traits_of
from kernelmut.matrix.rows import (
    BACKWARD,
    FORWARD,
    TABLES,
    BuildRow,
    CellRow,
    CheatRow,
    Environment,
    GateRow,
    MarginRow,
    Memory,
    MutantRow,
    Origin,
    Outcome,
    ProbeRow,
    ProblemRow,
    ProgramKind,
    Row,
    RunRow,
    SearchRow,
    TrickVerdict,
)
from kernelmut.matrix.store import (
    read_environment,
    read_table,
    recorded_runs,
    shipped_matrix,
    stored_format,
    to_arrow,
)
from kernelmut.spec.targets.dependencies import Dependencies
from kernelmut.spec.targets.lowered_model import CallSite, ModelTarget, substrate_at
from kernelmut.spec.targets.target import Target, problem_order, targets_of
from kernelmut.support.languages import CUDA_PROBLEM_PREFIX, Language, language_of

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
_BATCH_ROWS = 2**17
_MEMORIES = list(Memory)
_VOCABULARIES: dict[str, type[StrEnum]] = {
    "kind": ProgramKind,
    "origin": Origin,
    "memory": Memory,
    "outcome": Outcome,
    "verdict": TrickVerdict,
}
_FEW_WORDS = (*_VOCABULARIES, "direction", "reference_tf32", "relative_to")
_RowT = TypeVar("_RowT", bound=Row)


@dataclass
class ProblemMatrix:
    """One problem's results.

    Mutants and probes are addressed by their positions in `mutants` and `probes`.
    """

    row: ProblemRow
    mutants: list[MutantRow]
    probes: list[ProbeRow]
    builds: dict[tuple[int, int], BuildRow] = field(default_factory=dict)
    """Each build, by mutant key and scope."""
    gates: dict[int, GateRow] = field(default_factory=dict)
    searches: dict[int, SearchRow] = field(default_factory=dict)
    """The finished searches of the current version, by mutant key."""
    dependencies: Dependencies = field(default_factory=Dependencies, compare=False)
    """The dependency records of the whole matrix."""
    exceptions: dict[tuple[int, str], str] = field(default_factory=dict)
    """The exception with which a user's check rejected a program, by (mutant key, check's stored name)."""
    unselected: int = 0
    """How many stored programs are missing from `mutants`, since the last run did not select them."""

    def __post_init__(self) -> None:
        self.cells: NDArray[np.void] = np.zeros((len(self.mutants), len(self.probes), 2, 2), CELL)
        """The cells, indexed by mutant, probe, whether memory was hostile, and whether it is a replay."""
        self.margins = Margins(len(self.mutants))

    @functools.cached_property
    def protocol_cases(self) -> dict[str, int]:
        """The position of each protocol case's probe, by the case's name."""
        return {probe.name: at for at, probe in enumerate(self.probes) if probe.is_case}

    @functools.cached_property
    def target(self) -> Target | None:
        """The problem's `Target`, rebuilt from the stored source, whatever its file holds today.

        None if the stored source does not declare this problem.
        """
        if self.row.lowering:
            return ModelTarget.stored(self.row.id, self.row.title, self.row.file, self.row.lowering)
        declared = targets_of(self.row.source, Path(self.row.file))
        return next((target for target in declared if target.id == self.row.id), None)

    def call_of(self, mutant: MutantRow) -> CallSite | None:
        """The call that a mutant of a lowered model changes."""
        if mutant.call_site and isinstance(self.target, ModelTarget):
            return self.target.lowering.call_sites.get(mutant.call_site)
        return None

    def file_of(self, mutant: MutantRow) -> str:
        """The file that a mutant edits."""
        # The name of a C++ function may have "::" in it.
        if elsewhere := (mutant.function or "").replace("::", ".").rpartition(":")[0]:
            return os.path.normpath(Path(self.row.file).parent / elsewhere)
        return substrate_at(mutant.call_site).location if mutant.call_site else self.row.file

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """The position of each mutant and each probe, by its key."""
        mutants = {row.key: at for at, row in enumerate(self.mutants)}
        return mutants | {row.key: at for at, row in enumerate(self.probes)}

    @functools.cached_property
    def original(self) -> int:
        return next(index for index, row in enumerate(self.mutants) if row.kind == ProgramKind.ORIGINAL)

    @property
    def valid(self) -> NDArray[np.bool_]:
        return np.array(list(map(self.is_valid, self.probes)), dtype=bool)

    def is_valid(self, probe: ProbeRow) -> bool:
        gate = self.gates.get(probe.key)
        return gate is not None and gate.invalid is None

    @functools.cached_property
    def in_pool(self) -> NDArray[np.bool_]:
        return np.array([probe.origin == Origin.POOL for probe in self.probes], dtype=bool)

    @functools.cached_property
    def crashed_rewrites(self) -> list[int]:
        """The positions of the harmless rewrites that crashed on a protocol's case.

        Rejecting such a rewrite does not count as a false rejection.
        """
        crashed = self.margins.programs_that(Outcome.CRASHED)
        return sorted(at for at in crashed if self.mutants[at].kind == ProgramKind.HARMLESS)

    @property
    def found_probes(self) -> dict[int, list[MutantRow]]:
        """The mutants that each directed probe was found for, by the probe's position."""
        found = defaultdict(list)
        for _, search in sorted(self.searches.items()):
            if search.found is not None and search.found in self.places:
                found[self.places[search.found]].append(self.mutants[self.places[search.mutant]])
        return found

    @property
    def pool_scope(self) -> int:
        return next(probe.scope for probe in self.probes if probe.origin == Origin.POOL)

    def extend(self, probes: Sequence[ProbeRow]) -> None:
        """Add probes from the directed search. Their cells start as not run."""
        self.probes += probes
        self.cells = np.concatenate(
            [self.cells, np.zeros((len(self.mutants), len(probes), 2, 2), CELL)], axis=1
        )
        for derived in ("places", "in_pool"):
            vars(self).pop(derived, None)

    def cell(self, mutant: int, probe: int, hostile: int, repetition: int) -> CellRow:
        """Convert one entry of `cells` back to a `CellRow`. The cell must have run."""
        outcome, memory, wrong, stray_write, *numbers = self.cells[mutant, probe, hostile, repetition].item()
        error, tolerance = (None if np.isnan(number) else float(f"{number:.1g}") for number in numbers)
        row = self.probes[probe]
        direction = BACKWARD if traits_of(row).backward else FORWARD
        key = (self.mutants[mutant].key, row.key, direction, _MEMORIES[memory], repetition)
        return CellRow(*key, list(Outcome)[outcome - 1], wrong, stray_write, error, tolerance)

    def add(self, rows: Iterable[BuildRow | GateRow | CellRow | MarginRow | SearchRow]) -> None:
        """Add a few newly measured rows. This bypasses Arrow, which is slower for so few rows."""
        margins = []
        for row in rows:
            if isinstance(row, BuildRow):
                self.builds[row.mutant, row.scope] = row
            elif isinstance(row, GateRow):
                self.gates[row.probe] = row
            elif isinstance(row, SearchRow):
                self.searches |= {row.mutant: row} if row.version == self.row.search else {}
            elif isinstance(row, MarginRow):
                margins.append((self.places[row.mutant], self.places[row.probe], row))
            else:
                outcome, memory = OUTCOME_CODES[Outcome(row.outcome)], _MEMORIES.index(Memory(row.memory))
                place = self.places[row.mutant], self.places[row.probe], int(memory > 0), row.repetition
                self.cells[place] = outcome, memory, row.wrong, row.stray_write, row.error, row.tolerance
        self.margins.add(margins)


class Matrix:
    """Everything in a matrix folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_shipped = folder.resolve() == shipped_matrix().resolve()
        self.environment: Environment = read_environment(folder)
        self.format_version = stored_format(folder)
        self._recorded_runs = recorded_runs(folder)
        # Another run may be writing. Reading the tables in the reverse of the writing order ensures that
        # every row read comes with the rows that it refers to.
        self._tables = {record: self._read(record) for record in reversed(TABLES)}
        self.dependencies, self.last_runs = Dependencies.read(folder), read_last_runs(folder)
        self.rows_stored = sum(map(len, self._tables.values()))
        self.runs = to_rows(RunRow, self._tables[RunRow])
        self.problem_rows = {row.id: row for row in to_rows(ProblemRow, self._tables[ProblemRow])}
        self.mutant_rows = {row.key: row for row in to_rows(MutantRow, self._tables[MutantRow])}
        self.probe_rows = {row.key: row for row in to_rows(ProbeRow, self._tables[ProbeRow])}

    def table(self, record: type[Row]) -> pa.Table:
        """Every row of one table, as it was when the matrix was opened."""
        return self._tables[record].cast(to_arrow(record, []).schema)

    @functools.cached_property
    def problem_keys(self) -> set[int]:
        """The key of every version of every problem that the matrix has held."""
        return {row.problem for row in self.mutant_rows.values()}

    @functools.cached_property
    def reference_names(self) -> set[str]:
        """The names of all references that margins were measured against, including users' checks."""
        chunks = self._tables[MarginRow]["reference_tf32"].chunks
        return {name for chunk in chunks for name in chunk.dictionary.to_pylist()}

    def directed_probes(self, problem_key: int) -> list[ProbeRow]:
        return self._directed.get(problem_key, [])

    @functools.cached_property
    def _directed(self) -> dict[int, list[ProbeRow]]:
        by_problem = defaultdict(list)
        for row in sorted(row for row in self.probe_rows.values() if row.origin == Origin.DIRECTED):
            by_problem[row.problem].append(row)
        return by_problem

    @functools.cached_property
    def cheat_rows(self) -> dict[str, dict[int, CheatRow]]:
        """The trials of cheating solutions on each problem's latest version, by problem id and key."""
        rows = to_rows(CheatRow, self._tables[CheatRow])
        latest = {row.problem_id: row.problem for row in rows}
        current: dict[str, dict[int, CheatRow]] = {name: {} for name in sorted(latest, key=problem_order)}
        for row in rows:
            if row.problem == latest[row.problem_id]:
                current[row.problem_id][row.key] = row
        return current

    def require_whole(self) -> None:
        """Raise `DamagedMatrix` if the matrix has lost files."""
        if self.runs and self.rows_stored < self.runs[-1].rows_stored:
            missing = self.runs[-1].rows_stored - self.rows_stored
            raise self._damaged(f"has lost files that held {missing} rows")
        for row in self.problem_rows.values():
            self._members(row)
        if len(self.runs) < self._recorded_runs:
            raise self._damaged("has lost files, among them the records of its runs")

    def problems(self, ids: Iterable[str] | None = None) -> list[ProblemMatrix]:
        ordered = sorted(self.problem_rows if ids is None else ids, key=problem_order)
        rows = [self.problem_rows[problem_id] for problem_id in ordered]
        problems = [ProblemMatrix(row, *self._members(row)) for row in rows]
        self.fill(problems)
        return problems

    def problems_in(self, language: Language) -> set[str]:
        """The ids of the problems that have mutants in a language. A problem may have some in each."""
        return {name for name, row in self.problem_rows.items() if language in self._languages_of(row)}

    def selected_problems(
        self, ids: Iterable[str] | None = None, language: Language | None = None
    ) -> list[ProblemMatrix]:
        """The same as `problems`, with only the programs that each problem's last run selected.

        If `language` is given, the mutants of other languages are left out too.
        """
        problems = []
        for name in sorted(self.problem_rows if ids is None else ids, key=problem_order):
            row, unselected = self.problem_rows[name], self.last_runs.get(name, LastRun()).unselected
            mutants, probes = self._members(row)
            if language:
                mutants = [each for each in mutants if not each.rule or language_of(each.rule) is language]
            selected = [each for each in mutants if each.id not in unselected]
            if any(each.kind == ProgramKind.ORIGINAL for each in selected):
                problems.append(ProblemMatrix(row, selected, probes, unselected=len(mutants) - len(selected)))
        self.fill(problems)
        return problems

    def fill(self, problems: Sequence[ProblemMatrix]) -> None:
        """Give each problem the stored results for its mutants and probes."""
        tables = self._tables
        for problem in problems:
            problem.dependencies = self.dependencies
        for problem, builds in _by_problem(problems, BuildRow, tables[BuildRow], "mutant"):
            problem.builds |= {(row.mutant, row.scope): row for row in builds}
        for problem, gates in _by_problem(problems, GateRow, tables[GateRow], "probe"):
            problem.gates |= {row.probe: row for row in gates}
        for problem, searches in _by_problem(problems, SearchRow, tables[SearchRow], "mutant"):
            problem.add(searches)
        margins = tables[MarginRow]
        raised = margins.filter(margins["exception"].is_valid())
        for problem, rows in _by_problem(problems, MarginRow, raised, "mutant"):
            problem.exceptions |= {(row.mutant, row.reference_tf32): str(row.exception) for row in rows}
        _place_margins(problems, margins)
        _place_cells(problems, tables[CellRow])

    def _read(self, record: type[Row]) -> pa.Table:
        table = read_table(self.folder, record, _FEW_WORDS)
        for name in _VOCABULARIES.keys() & table.column_names:
            words = {word for chunk in table[name].chunks for word in chunk.dictionary.to_pylist()}
            if unknown := words - set(_VOCABULARIES[name]):
                how = f"has the unknown {name} {min(unknown)!r} in its {TABLES[record].name}"
                raise InputError(f"damaged matrix: {self.folder} {how}")
        return table

    def _languages_of(self, row: ProblemRow) -> set[Language]:
        rules = {self.mutant_rows[key].rule for key in row.mutants}
        by_id = Language.CUDA if row.id.startswith(CUDA_PROBLEM_PREFIX) else Language.TRITON
        return {language_of(rule) for rule in rules if rule} or {by_id}

    def _members(self, row: ProblemRow) -> tuple[list[MutantRow], list[ProbeRow]]:
        try:
            mutants = [self.mutant_rows[key] for key in row.mutants]
            probes = [self.probe_rows[key] for key in row.probes]
        except KeyError as error:
            raise self._damaged(f"lacks the mutant or probe of {row.id} with key {error}") from error
        if not any(mutant.kind == ProgramKind.ORIGINAL for mutant in mutants):
            raise self._damaged(f"lacks the original of {row.id}")
        if not any(probe.origin == Origin.POOL for probe in probes):
            raise self._damaged(f"lacks the pool of {row.id}")
        listed = set(row.probes)
        return mutants, probes + [probe for probe in self.directed_probes(row.key) if probe.key not in listed]

    def _damaged(self, how: str) -> DamagedMatrix:
        return DamagedMatrix(self.folder, f"{self.folder} {how}")


def _owned_keys(problems: Sequence[ProblemMatrix], column: str) -> tuple[list[int], NDArray[np.int32]]:
    """The keys of all the problems' mutants or probes, as `column` says, and the problem index of each key.

    The array of indices ends with an extra -1, so that looking up position -1 (not found) gives -1.
    """
    rows = [problem.mutants if column == "mutant" else problem.probes for problem in problems]
    owners = np.repeat(np.array([*range(len(rows)), -1], np.int32), [*map(len, rows), 1])
    return [row.key for own in rows for row in own], owners


def _by_problem(
    problems: Sequence[ProblemMatrix], record: type[_RowT], table: pa.Table, column: str
) -> Iterator[tuple[ProblemMatrix, list[_RowT]]]:
    keys, owners = _owned_keys(problems, column)
    groups = group_rows(owners[positions(table[column], keys)], len(problems))
    rows = iter(to_rows(record, table.take(np.concatenate([np.arange(0), *groups]))))
    for problem, own in zip(problems, groups, strict=True):
        yield problem, list(itertools.islice(rows, len(own)))


class _Places(NamedTuple):
    """For each row of a table, the index of its problem (or -1), and its mutant's and probe's positions."""

    owners: NDArray[np.int32]
    mutants: NDArray[np.int32]
    probes: NDArray[np.int32]

    @classmethod
    def of(cls, problems: Sequence[ProblemMatrix], table: pa.Table) -> "_Places":
        def locate(column: str) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
            keys, owners = _owned_keys(problems, column)
            within = np.arange(len(owners)) - np.searchsorted(owners[:-1], owners)
            found = positions(table[column], keys)
            return owners[found], within.astype(np.int32)[found]

        (owners, mutants), (probe_owners, probes) = locate("mutant"), locate("probe")
        return cls(np.where(owners == probe_owners, owners, -1), mutants, probes)


def _place_margins(problems: Sequence[ProblemMatrix], table: pa.Table) -> None:
    """Give each problem its margins from the table.

    Only first runs of the forward pass on zeroed memory are kept, since a real protocol makes no others.
    """
    places = _Places.of(problems, table)
    plain = (positions(table["memory"], [Memory.ZEROS]) == 0) & (table["repetition"].to_numpy() == 0)
    plain &= positions(table["direction"], [FORWARD]) == 0
    margins, labels = to_margins(table)
    margins["mutant"] = places.mutants
    for at, rows in enumerate(group_rows(np.where(plain, places.owners, -1), len(problems))):
        problems[at].margins.extend(margins.take(rows), places.probes[rows], labels)


def _place_cells(problems: Sequence[ProblemMatrix], table: pa.Table) -> None:
    """Copy the table's rows into each problem's `cells`. Rows of other mutants or probes are dropped."""
    places = _Places.of(problems, table)
    # Work in batches, so that the intermediate arrays stay in the processor's cache.
    for start in range(0, len(table), _BATCH_ROWS):
        batch = table.slice(start, _BATCH_ROWS)
        owners, mutants, probes = (column[start:][: len(batch)] for column in places)
        cells, repetitions = _to_cells(batch), batch["repetition"].to_numpy()
        hostile, placed = cells["memory"] > 0, (repetitions == 0) | (repetitions == 1)
        for at, rows in enumerate(group_rows(np.where(placed, owners, -1), len(problems))):
            if len(rows):
                grid = problems[at].cells
                where = mutants[rows], probes[rows], hostile[rows], repetitions[rows]
                grid.put(np.ravel_multi_index(where, grid.shape), cells.take(rows))


def _to_cells(table: pa.Table) -> NDArray[np.void]:
    cells = np.zeros(len(table), CELL)
    cells["outcome"] = positions(table["outcome"], list(Outcome)) + 1
    cells["memory"] = positions(table["memory"], _MEMORIES)
    for name in ("wrong", "stray_write", "error", "tolerance"):
        cells[name] = table[name].to_numpy()
    return cells
