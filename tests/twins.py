"""Make matrices with CUDA results without a GPU, from copies of the shipped Triton problems."""

import functools

import pyarrow as pa
import pyarrow.compute as pc

from kernelmut.matrix.rows import CellRow, MarginRow, ProgramKind, RunRow
from kernelmut.matrix.store import open_for_writing, shipped_matrix
from kernelmut.matrix.tables import Matrix
from kernelmut.spec.targets.target import resolve
from kernelmut.support import hashing

SHIPPED = shipped_matrix()


@functools.cache
def _shipped():
    return Matrix(SHIPPED)


def add_problems(folder, *, triton=(), cuda=(), mixed=()):
    """Add copies of shipped problems to a matrix: as they are, as CUDA twins, or with mutants in both.

    A twin lacks every third fault, so that its figures differ from those of its Triton problem.
    """
    source = _shipped()
    copies = [
        kind(problem)
        for kind, ids in ((_Copy, triton), (_Twin, cuda), (_Mixed, mixed))
        for problem in source.problems(ids)
    ]
    with open_for_writing(folder, source.environment) as writer:
        before = Matrix(folder).rows_stored
        writer.add([row for copy in copies for row in copy.rows()])
        writer.add([row for name in triton for row in source.cheat_rows.get(name, {}).values()])
        for record in (CellRow, MarginRow):
            table = source.table(record)
            writer.add_table(record, pa.concat_tables(copy.results(table) for copy in copies))
        total = before + writer.rows_added + 1
        writer.add([RunRow("2027-01-01T00:00:00", "copied", 0, 0, False, 0, 0, 0, total)])
    return folder


class _Copy:
    def __init__(self, problem):
        self.problem = problem
        self.mutants = problem.mutants

    def key(self, key):
        return key

    def renamed(self, mutant):
        return mutant

    def problem_row(self):
        return self.problem.row

    def rows(self):
        problem, key = self.problem, self.key
        kept, own = {row.key for row in self.mutants}, key(problem.row.key)
        members = {
            "mutants": [key(row.key) for row in self.mutants],
            "probes": [*map(key, problem.row.probes)],
        }
        yield self.problem_row()._replace(key=own, **members)
        for row in [*map(self.renamed, self.mutants), *problem.probes]:
            yield row._replace(key=key(row.key), problem=own)
        yield from (row._replace(probe=key(row.probe)) for row in problem.gates.values())
        yield from (
            row._replace(mutant=key(row.mutant)) for row in problem.builds.values() if row.mutant in kept
        )
        for row in (row for row in problem.searches.values() if row.mutant in kept):
            yield row._replace(mutant=key(row.mutant), found=row.found and key(row.found))

    def results(self, table):
        for column, rows in (("mutant", self.mutants), ("probe", self.problem.probes)):
            old = pa.array([row.key for row in rows])
            table = table.filter(pc.is_in(table[column], value_set=old))
            new = pa.array([self.key(row.key) for row in rows]).take(
                pc.index_in(table[column], value_set=old)
            )
            at = table.schema.get_field_index(column)
            table = table.set_column(at, table.schema.field(at), new)
        return table


class _Twin(_Copy):
    def __init__(self, problem):
        super().__init__(problem)
        self.mutants = [row for at, row in enumerate(self.mutants) if at % 3 or row.kind != ProgramKind.FAULT]

    def key(self, key):
        return hashing.key("cuda", key)

    def renamed(self, mutant):
        edit = mutant.edit and hashing.digest("cuda", mutant.edit)[: len(mutant.edit)]
        name = f"cuda/{self.problem.row.id}:{edit or 'original'}"
        return mutant._replace(id=name, edit=edit, rule=mutant.rule and f"cuda-{mutant.rule}")

    def problem_row(self):
        [target] = resolve([f"cuda/{self.problem.row.id}"])
        return self.problem.row._replace(id=target.id, file=target.location, source=target.source)


class _Mixed(_Copy):
    def renamed(self, mutant):
        is_cuda = mutant.rule and mutant.key % 2
        return mutant._replace(rule=f"cuda-{mutant.rule}") if is_cuda else mutant
