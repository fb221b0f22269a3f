import ast
import gc
import json
import math
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matrices import LOOSE, OFFICIAL, Sketch, contents, store, typical

from kernelmut.cli.main import main
from kernelmut.matrix.rows import CellRow

ROOT = Path(__file__).parents[1]
FIXTURE = ROOT / "tests" / "fixtures" / "scaled_relu.py"
KERNEL = """\
import triton
import triton.language as tl

open("imported", "w")

@triton.jit
def add(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, mask=at < n)[at] + 1.0, mask=at < n)
"""


class Result(NamedTuple):
    code: int
    out: str
    err: str

    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out, parse_constant=pytest.fail)

    def complaint(self):
        assert (self.code, self.out) == (2, "")
        [line] = self.err.splitlines()
        return line


@pytest.fixture
def kernelmut(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds the matrix `m` and the kernel `k.py`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    store(tmp_path / "m", typical())
    (tmp_path / "k.py").write_text(KERNEL)

    def run(command):
        monkeypatch.setattr(sys, "argv", ["kernelmut", *shlex.split(command)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Result(stop.value.code, *capsys.readouterr())

    thresholds = gc.get_threshold()
    yield run
    gc.set_threshold(*thresholds)
    gc.unfreeze()


def keys_in(value):
    """The keys of every record. Those of a map from names to records or counts are data."""
    if isinstance(value, list):
        return {key for item in value for key in keys_in(item)}
    if not isinstance(value, dict):
        return set()
    maps = {"families", "problems", "other_faults", "funnel", "witnessed_by", "causes", "sizes", "values"}
    maps.add("languages")
    inner = [list(v.values()) if key in maps and isinstance(v, dict) else v for key, v in value.items()]
    return {*value, *keys_in(inner)}


@pytest.mark.parametrize("kind", ["rules", "substrates", "problems", "protocols"])
def test_list(kernelmut, kind):
    entries = kernelmut(f"list {kind} --json").json()
    assert len({entry["name"] for entry in entries}) == len(entries) >= 3
    assert all(("family" in entry) == (kind == "rules") for entry in entries)
    assert entries[0]["name"] in kernelmut(f"list {kind}").out


def test_mutate_lists_edits_without_importing_the_target(kernelmut):
    edits = kernelmut("mutate k.py --json").json()
    assert edits[0].keys() >= {"id", "rule", "family", "file", "line", "before", "after"}
    shown = kernelmut("mutate k.py").out
    for edit in edits:
        assert f"k.py:{edit['line']}\n- {edit['before']}\n+ {edit['after']}\n" in shown
    assert not Path("imported").exists()


def test_mutate_selects_by_rule_and_family(kernelmut):
    every = kernelmut("mutate softmax --json").json()
    rule = next(edit["rule"] for edit in every if edit["family"] != "boundary")
    chosen = kernelmut(f"mutate L1/23 --family boundary --rule {rule} --json").json()
    assert chosen == [edit for edit in every if edit["family"] == "boundary" or edit["rule"] == rule] != every


def test_mutate_writes_one_python_file_for_each_edit(kernelmut):
    edits = kernelmut(f"mutate {FIXTURE} --out mutants --json").json()
    sources = {path.name: path.read_text() for path in Path("mutants").iterdir()}
    assert sources.keys() == {f"scaled_relu_{edit['id']}.py" for edit in edits}
    programs = {ast.dump(ast.parse(source)) for source in (*sources.values(), FIXTURE.read_text())}
    assert len(programs) == len(edits) + 1 > 10
    assert all(edit["after"] in sources[f"scaled_relu_{edit['id']}.py"] for edit in edits)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"x = 1\ndef f(:\n", "k.py:2: syntax error"),
        (b"x = 1\n", "has no Triton or CUDA kernel"),
        (b"\xff\xfe\x00", "not Python text"),
    ],
)
def test_a_file_that_cannot_be_mutated(kernelmut, source, message):
    Path("k.py").write_bytes(source)
    assert message in kernelmut("mutate k.py --out mutants").complaint()
    assert not Path("mutants").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("list rule", "did you mean 'rules'?"),
        ("mutate sofmax", "did you mean 'softmax'?"),
        ("mutate k.py --family boundry", "did you mean 'boundary'?"),
        ("mutate k.py --rule drop-sqare", "did you mean 'drop-square'?"),
        ("mutate missing.py", "cannot read missing.py"),
        ("mutate k.py --out k.py", "cannot write"),
        ("audit --matrix m -p kernelbench-oficial", f"did you mean '{OFFICIAL}'?"),
        (f"audit --matrix m -p {OFFICIAL} --witness papr", "did you mean 'paper'?"),
        (f"audit --matrix m -p {OFFICIAL} --problem L1/11", "did you mean 'L1/1'?"),
        (f"audit --matrix m -p {OFFICIAL} --sample 3", "need a target"),
        (f"audit --matrix nowhere -p {OFFICIAL}", "not a kill matrix"),
        ("audit --matrix m -p k.py", "name the function too"),
        ("audit --matrix m", "name a protocol"),
        ("show L1/1:bb30 --matrix m", "did you mean 'L1/1:bb03'?"),
        ("show aa --matrix m", "names 2 mutants"),
        ("replay cc04 --matrix m", "no witness to replay"),
        ("run k.py --out new", "declares no Substrate"),
        ("run softmax --out new --shard 3", "written K/N"),
        ("run softmax --out k.py", "is a file"),
        ("merge m --out k.py", "is a file"),
    ],
)
def test_bad_usage_gets_one_line_and_changes_nothing(kernelmut, tmp_path, command, message):
    before = contents(tmp_path)
    assert message in kernelmut(command).complaint()
    assert contents(tmp_path) == before


def test_audit_as_json(kernelmut):
    result = kernelmut(f"audit --matrix m -p {OFFICIAL} -p {LOOSE} --json").json()
    matrix, (official, loose) = result["matrix"], result["protocols"]
    expected = {"device": "Test GPU", "format_version": 4, "problems": ["L1/1"], "edits": 4, "mutants": 4}
    assert matrix.items() >= (expected | {"harmless": {"tried": 1, "witnessed": 0}}).items()
    assert (len(matrix["funnel"]), sum(matrix["funnel"].values())) == (8, 4)
    scores = {"scored": 3, "detected": 2}
    assert official.items() >= (scores | {"name": OFFICIAL, "not_run": 0, "false_rejections": 0}).items()
    assert official["problems"]["L1/1"].items() >= (scores | {"rejects_original": False}).items()
    assert official["families"]["boundary"].items() >= {"scored": 1, "detected": 0}.items()
    assert (loose["detected"], loose["against"]["baseline"]) == (1, OFFICIAL)


def test_audit_as_text(kernelmut):
    store(Path("m"), Sketch("L1/2", official="r....", scaled=True), Sketch("L1/3", gates="B...."))
    shown = kernelmut(f"audit --matrix m -p {OFFICIAL}").out
    for expected in (
        "Measured on Test GPU",
        "3 witnessed, 1 unwitnessed",
        "The unmutated L1/3 has a bug",
        "scaled",
        "Detects 2 of 3 witnessed faults: 66.7%",
        "Wrongly rejects 1 of 4",
        "Next: kernelmut show L1/1:bb03 --matrix m",
    ):
        assert expected in shown
    assert re.search(r"L1/2 +original +1 +0.001 +1e-08", shown)


@pytest.mark.parametrize(
    ("protocol", "least", "code"), [(OFFICIAL, 66.6, 0), (OFFICIAL, 66.7, 1), ("kernelbench-v0", 0, 4)]
)
def test_fail_under(kernelmut, protocol, least, code):
    result = kernelmut(f"audit --matrix m -p {protocol} --fail-under {least} --json")
    assert (result.code, bool(result.err)) == (code, code != 0)
    assert json.loads(result.out)["protocols"][0]["name"] == protocol


def test_synth(kernelmut):
    result = kernelmut("synth --matrix m --budget 1 --out suite.json --json").json()
    assert result.keys() >= {"detection", "held_out_detection", "greedy_detection", "optimal"}
    assert (result["detection"], result["suite"]) == (2 / 3, json.loads(Path("suite.json").read_text()))
    assert "100.0% of 3 witnessed faults" in kernelmut("synth --matrix m --out suite.json").out
    assert "Detects 3 of 3" in kernelmut("audit --matrix m -p suite.json").out


def test_an_unreachable_target_fails_the_gate(kernelmut):
    sketch = typical()
    sketch.add("ee06", "....W")
    sketch.pool[4] = sketch.pool[4]._replace(origin="suite")
    store(Path("m"), sketch)
    result = kernelmut("synth --matrix m --target 100")
    assert result.code == 1
    assert "No suite from the pool reaches the target" in result.out


def test_show_prints_code_as_it_is_but_for_control_characters(kernelmut):
    sketch = typical()
    sketch.mutants[3] = sketch.mutants[3]._replace(after="x[bold] \x1b[2J" + " + y" * 50)
    store(Path("m"), sketch)
    shown = kernelmut("show bb03 --matrix m").out
    assert "\n- a + b\n+ x[bold] ?[2J" + " + y" * 50 + "\n" in shown
    assert re.search(f"{OFFICIAL} +accepts +shape", shown)


def test_an_infinite_error_is_still_json(kernelmut):
    sketch = typical()
    cells = [row._replace(error=math.inf) for row in sketch.results if isinstance(row, CellRow)]
    store(Path("m"), extra=cells)
    assert kernelmut("show aa01 --matrix m --json").json()["witness"]["error"] == sys.float_info.max


def test_every_json_key_is_documented(kernelmut):
    store(Path("m"), Sketch("L1/2", official="r...."))
    page = "".join((ROOT / "docs" / name).read_text("utf-8") for name in ("json.md", "formats.md"))
    commands = ["list rules", "list substrates", "list protocols", "mutate k.py", "merge m --out merged"]
    commands += [f"audit --matrix m -p {OFFICIAL} -p {LOOSE}", "synth --matrix m", "show bb03 --matrix m"]
    printed = keys_in([kernelmut(f"{command} --json").json() for command in commands])
    assert {key for key in printed if f"`{key}`" not in page} == set()


def only_file(table):
    [path] = Path("m", table).iterdir()
    return path


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def fill_column(table, column, value):
    rows = pq.read_table(only_file(table))
    at = rows.column_names.index(column)
    pq.write_table(rows.set_column(at, column, pa.array([value] * len(rows))), only_file(table))


def flip_last_value_byte(path):
    column = pq.read_metadata(path).row_group(0).column(0)
    at = column.dictionary_page_offset + column.total_compressed_size - 1
    rewrite(path, lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])


MANIFEST = Path("m/matrix.json")
DAMAGE = {
    "magic bytes": lambda: rewrite(only_file("cells"), lambda data: data[:-20]),
    "0 bytes": lambda: rewrite(only_file("gates"), lambda _: b""),
    "checksum": lambda: flip_last_value_byte(only_file("margins")),
    "lost files": lambda: only_file("cells").unlink(),
    "lacks the mutant": lambda: [only_file(table).unlink() for table in ("runs", "mutants")],
    "has no matrix.json": MANIFEST.unlink,
    "matrix.json cannot be read": lambda: MANIFEST.write_text("{"),
    "'device' must be a valid string": lambda: rewrite(
        MANIFEST, lambda data: data.replace(b'"Test GPU"', b"null")
    ),
    "has format 99": lambda: MANIFEST.write_text('{"format_version": 99}'),
    "unknown outcome 'melted' in its cells": lambda: fill_column("cells", "outcome", "melted"),
    "unknown outcome 'melted' in its margins": lambda: fill_column("margins", "outcome", "melted"),
    "unknown kind": lambda: fill_column("mutants", "kind", "other"),
    "lacks the original": lambda: fill_column("mutants", "kind", "fault"),
    "lacks the pool": lambda: fill_column("probes", "origin", "suite"),
    "null values": lambda: fill_column("cells", "wrong", None),
    "Failed to parse": lambda: fill_column("cells", "mutant", "text"),
    "no column 'mutant'": lambda: pq.write_table(pa.table({"a": [1]}), only_file("cells")),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_matrix_gets_one_line_and_nothing_is_written(kernelmut, tmp_path, message):
    store(Path("sound"), typical())
    DAMAGE[message]()
    before = contents(tmp_path)
    for command in (
        f"audit --matrix m -p {OFFICIAL} --json",
        "show aa01 --matrix m",
        "synth --matrix m --out suite.json",
        "merge m --out merged",
        "merge sound --out m",
    ):
        assert message in kernelmut(command).complaint()
    assert contents(tmp_path) == before


def test_commands_on_stored_data_import_neither_torch_nor_triton(kernelmut):
    commands = ["list rules", "list problems", "list suites", "mutate softmax", "merge m --out merged"]
    commands += [f"audit --matrix m -p {OFFICIAL}", "synth --matrix m", "show bb03 --matrix m"]
    script = f"""
import sys
from kernelmut.cli.main import app
for command in {commands}:
    assert not app(command.split(), standalone_mode=False)
sys.exit(", ".join({{"torch", "triton"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_mutate_overwrites_no_edited_mutant(kernelmut):
    command = "mutate k.py --rule drop-store --out mutants"
    assert kernelmut(command).code == kernelmut(command).code == 0
    [mutant] = Path("mutants").iterdir()
    mutant.write_text("# My notes.\n")
    assert "exists with other content" in kernelmut(command).complaint()
    assert mutant.read_text() == "# My notes.\n"


def test_show_finds_a_mutant_where_a_live_audit_left_it(kernelmut):
    [miss] = kernelmut(f"audit --matrix m -p {OFFICIAL} --json").json()["protocols"][0]["misses"]
    Path("m").rename(".kernelmut")
    assert kernelmut(f"show {miss['id']} --json").json()["id"] == miss["id"]


def test_a_test_file_is_for_the_kernel_of_a_live_audit(kernelmut):
    Path("m").rename(".kernelmut")
    # The sketch holds no source, and the shipped census would have given tests.
    assert "no witnessed fault of a kernel" in kernelmut("synth --format pytest").complaint()


def test_a_test_file_imports_a_bundled_kernel_from_the_package(kernelmut):
    assert kernelmut("synth --problem L1/23 --format pytest --out test_it.py").code == 0
    assert "from kernelmut.substrates.softmax import softmax," in Path("test_it.py").read_text()


def test_a_report_of_the_census_points_to_the_results_of_a_live_audit(kernelmut):
    Path("m").rename(".kernelmut")
    command = f"report --out r.md -p {OFFICIAL} --problem L1/1"
    assert kernelmut(command).err.endswith("add --matrix .kernelmut\n")
    assert kernelmut(f"{command} --matrix .kernelmut").err == ""


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_leaves_early_is_no_failure(flags):
    command = [sys.executable, "-m", "kernelmut", "mutate", "softmax", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_a_misspelt_revision_is_refused(kernelmut):
    Path("typo.py").write_text(FIXTURE.read_text().replace('"current"', '"curent"'))
    assert "'curent', not one of 'current', 'v0'" in kernelmut("run typo.py --out out").complaint()
