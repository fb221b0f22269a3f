"""Large inputs for the benchmarks, grown from real ones.

A matrix is made of copies of a measured one. Each copy gets its own keys, ids, seeds, sizes, spelling and
errors, so compression finds no more repeats between two copies than between two unrelated kernels.
"""

import ast
import dataclasses
import functools
import random
import re
import string
import textwrap
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kernelmut.matrix.rows import (
    BuildRow,
    CellRow,
    GateRow,
    MarginRow,
    MutantRow,
    ProbeRow,
    ProblemRow,
    Row,
    RunRow,
)
from kernelmut.matrix.store import open_for_writing, read_table
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.targets.target import bundled_targets
from kernelmut.support import hashing

_MARGINS = MarginRow._fields[
    MarginRow._fields.index("reference_scale") : MarginRow._fields.index("non_finite")
]


def grow_matrix(real: Path, folder: Path, cells: int) -> None:
    """Write copies of the problems in `real` to `folder`, until `cells` and `margins` have so many rows."""
    matrix = Matrix(real)
    all_cells, all_margins = read_table(real, CellRow), read_table(real, MarginRow)
    problems = matrix.problems()

    # Each call scans both tables, and a small matrix needs only the first few problems.
    @functools.cache
    def results_at(position: int) -> tuple[pa.Table, pa.Table]:
        return _rows_of(problems[position], all_cells), _rows_of(problems[position], all_margins)

    rows: list[Row] = []
    cell_parts: list[pa.Table] = []
    margin_parts: list[pa.Table] = []
    while sum(map(len, cell_parts + margin_parts)) < cells:
        number, position = divmod(len(cell_parts), len(problems))
        own_cells, own_margins = results_at(position)
        copy = _Copy(problems[position], number)
        rows += copy.small_rows()
        cell_parts.append(copy.results(own_cells, ("error", "tolerance"), digits=1))
        margin_parts.append(copy.results(own_margins, _MARGINS, digits=2))

    with open_for_writing(folder, matrix.environment) as writer:
        writer.add(rows)
        writer.add_table(CellRow, pa.concat_tables(cell_parts))
        writer.add_table(MarginRow, pa.concat_tables(margin_parts))
        writer.add([RunRow("2026-01-01T00:00:00", "synthetic", 0, 0, False, 0, 0, 0, writer.rows_added + 1)])


def kernel_file(lines: int) -> str:
    """At least `lines` lines of the bundled kernels and launchers, with no declarations or references."""
    sources = sorted({target.source for target in bundled_targets()})
    references = {target.substrate.reference for target in bundled_targets()}
    parts = ["import math\n\nimport torch\nimport triton\nimport triton.language as tl"]
    while sum(part.count("\n") + 3 for part in parts) < lines:
        source = sources[len(parts) % len(sources)]
        parts.append(_definitions(source, references, suffix=f"_{len(parts)}"))
    return "\n\n\n".join(parts) + "\n"


def _definitions(source: str, left_out: set[str], suffix: str) -> str:
    """A file's functions and numeric constants, renamed so that they can share a file with others."""
    lines, kept = source.splitlines(), {}
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name=name, decorator_list=decorators) if name not in left_out:
                first = min([node.lineno, *(decorator.lineno for decorator in decorators)])
                kept[name] = "\n".join(lines[first - 1 : node.end_lineno])
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant()):
                kept[name] = ast.unparse(node)
    return re.sub(rf"(?<![\w.])({'|'.join(kept)})\b", rf"\g<1>{suffix}", "\n\n\n".join(kept.values()))


def _probe_keys(problem: ProblemMatrix) -> list[int]:
    """With the directed probes, which its row does not list."""
    return [probe.key for probe in problem.probes]


def _rows_of(problem: ProblemMatrix, table: pa.Table) -> pa.Table:
    for column, keys in (("mutant", problem.row.mutants), ("probe", _probe_keys(problem))):
        table = table.filter(pc.is_in(table[column], value_set=pa.array(keys)))
    return table


class _Copy:
    """One problem in one copy. Within a copy, problems share kernels as the real ones do."""

    def __init__(self, problem: ProblemMatrix, number: int) -> None:
        self._problem, self._number = problem, number
        self._id = f"{number}-{problem.row.id}"
        self._random = np.random.default_rng(self._key(problem.row.key))
        letters = random.Random(number).sample(string.ascii_lowercase, 26)
        self._cipher = str.maketrans(string.ascii_lowercase, "".join(letters))
        self._keys = {key: self._key(key) for key in (*problem.row.mutants, *_probe_keys(problem))}
        self._error_scales = 2 ** self._random.uniform(-1, 1, len(problem.mutants))

    def small_rows(self) -> Iterator[Row]:
        problem = self._problem
        row = self._problem_row(problem.row)
        yield row
        yield from (self._mutant(mutant, row.key) for mutant in problem.mutants)
        yield from (self._probe(probe, row.key) for probe in problem.probes)
        yield from map(self._build, problem.builds.values())
        yield from map(self._gate, problem.gates.values())

    def results(self, table: pa.Table, numbers: tuple[str, ...], digits: int) -> pa.Table:
        """Cells or margins under this copy's keys, with each mutant's `numbers` scaled alike."""
        row, own_probes = self._problem.row, _probe_keys(self._problem)
        mutants = pc.index_in(table["mutant"], value_set=pa.array(row.mutants)).to_numpy()
        probes = pc.index_in(table["probe"], value_set=pa.array(own_probes)).to_numpy()
        columns = dict(zip(table.column_names, table.columns, strict=True))
        columns["mutant"] = np.array([self._keys[key] for key in row.mutants])[mutants]
        columns["probe"] = np.array([self._keys[key] for key in own_probes])[probes]
        for name in numbers:
            # The reference's scale belongs to the case, and not to a mutant.
            scales = self._error_scales[0 if name == "reference_scale" else mutants]
            scaled = _rounded(table[name].to_numpy() * scales, digits)
            columns[name] = pa.array(scaled, mask=np.isnan(scaled))
        return pa.table(columns, schema=table.schema)

    def _key(self, key: object) -> int:
        return hashing.key(self._number, key)

    def _respelled(self, text: str | None) -> str | None:
        return text and text.translate(self._cipher)

    def _problem_row(self, row: ProblemRow) -> ProblemRow:
        return ProblemRow(
            id=self._id,
            key=self._key(row.key),
            title=row.title.translate(self._cipher),
            substrate=row.substrate.translate(self._cipher),
            file=row.file.translate(self._cipher),
            # As comments, since an audit may parse it.
            source=textwrap.indent(row.source.translate(self._cipher), "#"),
            mutants=[self._keys[key] for key in row.mutants],
            probes=[self._keys[key] for key in row.probes],
        )

    def _mutant(self, row: MutantRow, problem: int) -> MutantRow:
        edit = row.edit and hashing.digest(self._number, row.edit)[: len(row.edit)]
        return row._replace(
            key=self._keys[row.key],
            problem=problem,
            id=f"{self._id}:{edit or 'original'}" + (f"@{row.call_site}" if row.call_site else ""),
            edit=edit,
            function=self._respelled(row.function),
            before=self._respelled(row.before),
            after=self._respelled(row.after),
        )

    def _probe(self, row: ProbeRow, problem: int) -> ProbeRow:
        probe = probe_from_recipe(row.recipe)
        seed = self._key(probe.seed) % 2**31
        sizes = {name.translate(self._cipher): size + self._number for name, size in probe.sizes.items()}
        recipe = dataclasses.replace(probe, sizes=sizes, seed=seed, weight_seed=seed + 1).recipe
        return row._replace(
            key=self._keys[row.key],
            problem=problem,
            recipe=recipe,
            elements=row.elements + self._number,
            scope=self._key(row.scope),
        )

    def _build(self, row: BuildRow) -> BuildRow:
        code = row.code and self._key(row.code)
        return BuildRow(
            self._keys[row.mutant], self._key(row.scope), code, row.reached, self._respelled(row.error)
        )

    def _gate(self, row: GateRow) -> GateRow:
        scale = float(self._random.uniform(0.5, 2))
        noise, rtol, atol = (number and number * scale for number in (row.noise, row.rtol, row.atol))
        return row._replace(probe=self._keys[row.probe], noise=noise, rtol=rtol, atol=atol)


def _rounded(numbers: NDArray[np.float64], digits: int) -> NDArray[np.float64]:
    distinct, positions = np.unique(numbers, return_inverse=True)
    return np.array([float(f"{number:.{digits}g}") for number in distinct])[positions]
