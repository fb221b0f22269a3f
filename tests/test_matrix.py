import math
import random
import re
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from matrices import CELLS, ENVIRONMENT, OFFICIAL, Sketch, contents, store, typical

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.matrix import store as storage
from kernelmut.matrix import tables
from kernelmut.matrix.columns import to_rows
from kernelmut.matrix.rows import (
    FORWARD,
    TABLES,
    CellRow,
    CheatRow,
    GateRow,
    MarginRow,
    RunRow,
    SearchRow,
    round_up,
)
from kernelmut.matrix.store import open_for_writing, read_table, to_arrow
from kernelmut.matrix.tables import Matrix, ProblemMatrix
from kernelmut.matrix.verdicts import case_verdicts
from kernelmut.spec.protocols.protocol_file import built_in

DOCS = Path(__file__).parents[1] / "docs"


def first_cell(sketch, edit=1):
    """The row of a program's first probe, on zeros."""
    key = (sketch.mutants[edit].key, sketch.pool[0].key, FORWARD, "zeros", 0)
    return next(row for row in sketch.results if row[:5] == key)


def documented(language):
    [example] = re.findall(
        rf"```{language}\n(.*?)```", (DOCS / "formats.md").read_text(encoding="utf-8"), re.DOTALL
    )
    return example


@pytest.mark.parametrize("record", [record for record in TABLES if record not in (CheatRow, RunRow)])
def test_rows_come_back_as_written(tmp_path, record):
    sketch = typical()
    sketch.add("ee06", "CHX.S", official="H----", error="no such name: é")
    sketch.results += [SearchRow(sketch.mutants[at].key, 1, found) for at, found in ((1, None), (2, 77))]
    written = [row for row in sketch.rows() if type(row) is record]
    read = to_rows(record, read_table(store(tmp_path, sketch), record))
    assert len(read) == len(written) > 0
    assert all(row in read for row in written)


def test_each_cell_reaches_its_place(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BATCH_ROWS", 7)
    rng, sketches = random.Random(0), [Sketch("L1/2"), Sketch("L1/1")]
    for sketch in sketches:
        for edit in "abc":
            cells, hostile = ("".join(rng.choices(list(CELLS), k=5)) for _ in range(2))
            sketch.add(edit, cells, hostile=hostile)
    problems = Matrix(store(tmp_path, *sketches)).problems()
    for sketch, problem in zip(reversed(sketches), problems, strict=True):
        placed = {problem.cell(*map(int, at)) for at in zip(*problem.cells["outcome"].nonzero(), strict=True)}
        assert placed == {row for row in sketch.results if isinstance(row, CellRow)}


def test_rows_added_in_memory_land_where_stored_ones_do(tmp_path):
    sketch = typical()
    [stored] = Matrix(store(tmp_path, sketch)).problems()
    live = ProblemMatrix(stored.row, stored.mutants, stored.probes)
    live.add(sketch.results)
    assert live == stored
    assert live.cells.tobytes() == stored.cells.tobytes()
    assert case_verdicts(live, built_in(OFFICIAL)) == case_verdicts(stored, built_in(OFFICIAL))


@pytest.mark.parametrize("when", ["same file", "same run", "later run"])
def test_the_last_row_wins(tmp_path, when):
    sketch = typical()
    margin = next(row for row in sketch.results if isinstance(row, MarginRow))._replace(tolerance=7.0)
    newer = [first_cell(sketch)._replace(error=0.5), GateRow(sketch.pool[0].key, "newer"), margin]
    with open_for_writing(tmp_path, ENVIRONMENT) as writer:
        writer.add(sketch.rows() + (newer if when == "same file" else []))
        writer.flush()
        writer.add(newer if when == "same run" else [])
    [problem] = Matrix(store(tmp_path, extra=newer if when == "later run" else [])).problems()
    assert problem.cell(1, 0, 0, 0).error == 0.5
    assert problem.gates[sketch.pool[0].key].invalid == "newer"
    case = problem.row.probes.index(margin.probe)
    assert problem.margins.grid([case], ["cudnn"], "candidate")["tolerance"][problem.original] == [7.0]


def test_rows_for_other_passes_and_repetitions_change_no_score(tmp_path):
    sketch = typical()
    cell = first_cell(sketch, edit=0)._replace(wrong=True)
    margin = next(row for row in sketch.results if isinstance(row, MarginRow))
    margin = margin._replace(accepted_by=[], rejected_by=margin.accepted_by)
    changes = [{"direction": "backward"}, {"repetition": 2}, {"repetition": -1}]
    extra = [row._replace(**change) for row in (cell, margin) for change in changes]
    extra += [margin._replace(memory="nan"), cell._replace(probe=Sketch("L1/2").pool[4].key)]
    plain = store(tmp_path / "plain", sketch, Sketch("L1/2"))
    wider = store(tmp_path / "wider", sketch, Sketch("L1/2"), extra=extra)
    assert api.audit(OFFICIAL, matrix=wider) == api.audit(OFFICIAL, matrix=plain)


def test_a_column_added_later_is_ignored(tmp_path):
    before = api.audit(OFFICIAL, matrix=store(tmp_path, typical()))
    path = next(tmp_path.glob("cells/*"))
    table = pq.read_table(path)
    pq.write_table(table.add_column(0, "seconds", table["error"]), path)
    assert api.audit(OFFICIAL, matrix=tmp_path) == before


def test_a_run_joins_its_own_files_and_leaves_the_earlier_ones(tmp_path):
    before = contents(store(tmp_path, typical()))
    with open_for_writing(tmp_path, ENVIRONMENT) as writer:
        for probe in range(3):
            writer.add([GateRow(probe, None)])
            writer.flush()
    after = contents(tmp_path)
    assert before.items() < after.items()
    assert [pq.read_metadata(path).num_rows for path in after.keys() - before] == [3]


def test_a_large_table_is_split_over_files(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_FILE_BYTES", 5000)
    rng = random.Random(0)
    rows = [GateRow(probe, None, rng.random()) for probe in range(2000)]
    store(tmp_path, extra=rows)
    assert max(path.stat().st_size for path in tmp_path.glob("gates/*")) <= 5000
    assert to_rows(GateRow, read_table(tmp_path, GateRow)) == rows


def test_two_runs_cannot_write_at_once(tmp_path):
    with open_for_writing(tmp_path, ENVIRONMENT), pytest.raises(InputError, match="another run"):
        store(tmp_path, typical())


def test_a_run_cannot_extend_the_matrix_of_another_device(tmp_path):
    store(tmp_path, typical())
    with pytest.raises(InputError, match="device Test GPU there, Other here"):
        store(tmp_path, typical(), environment=ENVIRONMENT._replace(device="Other"))


def test_no_flipped_byte_changes_a_row_unnoticed(tmp_path):
    expected = read_table(store(tmp_path, typical()), CellRow)
    path = next(tmp_path.glob("cells/*"))
    sound, refused = path.read_bytes(), 0
    for at in range(0, len(sound), 5):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 0x55]) + sound[at + 1 :])
        try:
            assert read_table(tmp_path, CellRow) == expected, at
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("value", "digits", "expected"),
    [
        (0.0, 1, 0.0),
        (1e-4, 1, 1e-4),
        (math.nextafter(1e-4, 1), 1, 2e-4),
        (0.3, 1, 0.3),
        (0.0951, 1, 0.1),
        (0.0951, 2, 0.096),
        (1e-30, 2, 1e-12),
        (2e12, 2, math.inf),
        (math.nan, 2, math.inf),
    ],
)
def test_round_up(value, digits, expected):
    assert round_up(value, digits) == expected


def test_the_documented_columns_are_those_of_the_files():
    page = (DOCS / "json.md").read_text(encoding="utf-8") + "#"
    sections = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^#)", page, re.DOTALL | re.MULTILINE))
    for record, (name, _) in TABLES.items():
        assert set(to_arrow(record, []).schema.names) <= set(re.findall(r"`(\w+)`", sections[name]))


def test_the_documented_query_reads_a_matrix_without_kernelmut(tmp_path, monkeypatch):
    sketch = typical()
    sketch.results.append(GateRow(sketch.pool[4].key, "ill-conditioned"))
    store(tmp_path / "kill_matrix", Sketch(version=0), sketch)
    store(tmp_path / "kill_matrix", extra=[first_cell(sketch)._replace(wrong=False)])
    monkeypatch.chdir(tmp_path)
    assert duckdb.sql(documented("sql")).fetchall() == [("L1/1:aa01", 3), ("L1/1:aa02", 2), ("L1/1:bb03", 1)]
