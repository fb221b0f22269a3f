"""Nothing that was stored is lost to `kill -9`, a full disk, or a second writer."""

import ast
import contextlib
import errno
import os
import resource
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fixtures import killing
from fixtures.runs import FIXTURES, stored
from matrices import ENVIRONMENT, OFFICIAL, Sketch, contents, store, typical

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.matrix import merge
from kernelmut.matrix import store as storage
from kernelmut.matrix.rows import GateRow, SearchRow
from kernelmut.matrix.rulings import read_rulings, write_rulings
from kernelmut.matrix.store import open_for_writing
from kernelmut.matrix.tables import Matrix
from kernelmut.support.files import sole_writer_of, write_atomically
from kernelmut.workflows.ladder.answers import read_answers
from kernelmut.workflows.pytest_audit.journal import Journal

ROOT = Path(__file__).parents[1]


def audit(folder, **options):
    return api.audit(OFFICIAL, matrix=folder, **options)


def second_problem():
    sketch = Sketch("L1/2")
    sketch.add("a", "W....", official="R----")
    return sketch


# kill -9


def killed_at_every_step(job, root):
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests")))
    command = [sys.executable, "-P", FIXTURES / "killing.py", job, root]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, check=True)
    return sorted((root / "killed").iterdir(), key=lambda path: int(path.name))


def test_a_killed_run_keeps_every_row_that_it_flushed_even_while_it_joins_its_files(tmp_path):
    before = audit(store(tmp_path / "start", typical()))
    killed = killed_at_every_step("run", tmp_path)
    joined = list(tmp_path.glob("finished/gates/*"))
    assert len(joined) > 2
    assert max(len(list(folder.glob("gates/*.parquet"))) for folder in killed) > len(joined)
    assert any(list(folder.glob("gates/.*.tmp")) for folder in killed)
    for folder in killed:
        assert audit(folder) == before
        rounds = {row.probe: row.rtol for row in stored(folder, GateRow)}
        last_flushed = len(list(folder.glob("flushed/*"))) - 1
        assert all(rounds.get(key, -1) >= last_flushed for key in range(killing.GATES)), folder
        # The lock has gone with its holder, and the next run clears up.
        assert not list(store(folder).rglob("*.tmp"))


@pytest.mark.parametrize("into", ["a new folder", "a matrix"])
def test_a_killed_merge_harms_nothing_and_can_be_done_again(tmp_path, into):
    source = store(tmp_path / "source", second_problem())
    (tmp_path / "start").mkdir()
    before = audit(store(tmp_path / "start", typical())) if into == "a matrix" else None
    killed, whole = killed_at_every_step("merge", tmp_path), audit(tmp_path / "finished")
    assert len(killed) > 15
    for folder in killed:
        if before:
            assert audit(folder, problems="L1/1") == before
            assert audit(folder).protocols[0].misses == before.protocols[0].misses
        merge.merge_matrices([source], folder)
        assert audit(folder) == whole


def test_a_killed_mending_can_be_done_again(tmp_path):
    start = store(store(tmp_path / "start", typical()), second_problem())
    for path in (max(start.glob("gates/*")), start / "matrix.json"):
        path.write_bytes(path.read_bytes()[:40])
    killed = killed_at_every_step("mend", tmp_path)
    assert len(killed) > 10
    for folder in killed:
        api.mend(folder)
        assert audit(folder) == audit(tmp_path / "finished")
        assert stored(folder) == stored(tmp_path / "finished")


def test_the_journal_of_a_suite_keeps_each_whole_line_wherever_it_is_cut(tmp_path):
    path, trials = tmp_path / "journal", {name: {"tests": ["é", [name]]} for name in "abc"}
    ends = {}
    for name, trial in trials.items():
        Journal(path).put("trial", name, trial)
        ends[name] = path.stat().st_size
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        Journal(path).put("trial", "resumed", 1)
        kept = {name: trials[name] for name, end in ends.items() if end <= size}
        assert Journal(path).all("trial") == kept | {"resumed": 1}


def test_a_killed_writer_leaves_the_old_file(tmp_path):
    write_atomically(tmp_path / "start/suite.json", b"old")
    assert {(folder / "suite.json").read_bytes() for folder in killed_at_every_step("write", tmp_path)} == {
        b"old"
    }
    assert (tmp_path / "finished/suite.json").read_bytes() == b"new" * 10_000


# A full disk


@contextlib.contextmanager
def no_room_past(size):
    """The system itself then fails a write midway."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


MATRIX, FORMAT_1 = FIXTURES / "format-4/matrix", FIXTURES / "format-1"
WRITERS = {
    "suite": lambda out: api.synth(matrix=MATRIX, out=out / "suite.json"),
    "protocol": lambda out: api.calibrate(OFFICIAL, problems="L1/19", out=out / "calibrated.toml"),
    "mutants": lambda out: api.mutate(FIXTURES / "scaled_relu.py", rules="drop-clamp", out=out),
    "rulings": lambda out: write_rulings(out / "referee.json", read_rulings(FORMAT_1 / "referee.json")),
    "answers": lambda out: read_answers(FORMAT_1 / "answers.json").save(out / "answers.json"),
}


@pytest.mark.parametrize("what", WRITERS)
def test_a_writer_with_no_room_leaves_no_part_of_a_file_and_spares_the_old_one(tmp_path, what):
    for _ in ("new", "over the old"):
        before = contents(tmp_path)
        with pytest.raises(InputError, match=f"cannot write {tmp_path}"), no_room_past(50):
            WRITERS[what](tmp_path)
        assert contents(tmp_path) == before
        WRITERS[what](tmp_path)
    assert before


def test_a_merge_with_no_room_harms_nothing_and_can_be_done_again(tmp_path):
    source, start = store(tmp_path / "source", second_problem()), store(tmp_path / "start", typical())
    whole = store(store(tmp_path / "whole", typical()), second_problem())
    for size in sorted({path.stat().st_size - 1 for path in source.glob("*/*")}):
        folder = shutil.copytree(start, tmp_path / str(size))
        with pytest.raises(InputError, match="cannot write"), no_room_past(size):
            api.merge([source], folder)
        assert audit(folder, problems="L1/1") == audit(start)
        api.merge([source], folder)
        assert audit(folder) == audit(whole)


def test_no_room_to_join_its_files_is_no_failure_of_a_run(tmp_path):
    rows = [GateRow(key, None, 1 / (key + 7)) for key in range(1000)]
    with no_room_past(6000), open_for_writing(tmp_path, ENVIRONMENT) as writer:
        for start in range(0, len(rows), 100):
            writer.add(rows[start:][:100])
            writer.flush()
    assert len(list(tmp_path.glob("gates/*"))) == 10
    assert stored(tmp_path, GateRow) == rows


def test_no_room_for_the_output_is_not_taken_for_a_failed_gate(tmp_path):
    command = [sys.executable, "-B", "-m", "kernelmut", "list", "protocols", "--json"]
    with (tmp_path / "out.json").open("w") as out, no_room_past(50):
        done = subprocess.run(command, stdout=out, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    [line] = done.stderr.splitlines()
    assert os.strerror(errno.EFBIG) in line


# Two writers


def test_a_second_run_that_would_extend_one_file_is_refused_and_no_lock_is_left(tmp_path):
    out, link = tmp_path / "rulings.json", tmp_path / "link.json"
    link.symlink_to(out)
    with sole_writer_of(out), sole_writer_of(tmp_path / "other.json"):
        for name in (out, link):
            with pytest.raises(InputError, match="another run is writing"):
                api.referee(FIXTURES / "small_network.py", out=name)
    assert list(tmp_path.iterdir()) == [link]


def test_writers_of_one_file_never_mix(tmp_path):
    versions = [bytes([letter]) * 200_000 for letter in b"abcd"]

    def write_and_read(data):
        write_atomically(tmp_path / "suite.json", data)
        return (tmp_path / "suite.json").read_bytes()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(write_and_read, versions * 10)) <= set(versions)
    assert [path.name for path in tmp_path.iterdir()] == ["suite.json"]


def test_a_run_of_another_device_that_slips_in_first_is_noticed(tmp_path, monkeypatch):
    real_lock = storage.sole_writer

    def after_the_other_run(folder):
        monkeypatch.undo()
        return real_lock(store(folder, typical(), environment=ENVIRONMENT._replace(device="Other")))

    monkeypatch.setattr(storage, "sole_writer", after_the_other_run)
    with pytest.raises(InputError, match="device Other there"):
        store(tmp_path, second_problem())


def test_a_merge_takes_a_running_source_as_it_was_at_one_moment(tmp_path, monkeypatch):
    sketch = typical()
    source = store(tmp_path / "source", sketch)

    def once_the_source_has_gone_on(*arguments):
        store(source, extra=[SearchRow(sketch.mutants[4].key, 1, found=77)])
        return open_for_writing(*arguments)

    monkeypatch.setattr(merge, "open_for_writing", once_the_source_has_gone_on)
    api.merge([source], tmp_path / "merged")
    assert stored(tmp_path / "merged", SearchRow) == []


def test_a_reader_whose_files_are_joined_under_it_misses_no_row(tmp_path, monkeypatch):
    with open_for_writing(tmp_path, ENVIRONMENT) as writer:
        for key in range(3):
            writer.add([GateRow(key, None)])
            writer.flush()
        listed = storage.table_files(tmp_path, GateRow)
        monkeypatch.setattr(
            storage, "table_files", lambda *_: [monkeypatch.undo(), writer.compact(), listed][2]
        )
        assert [row.probe for row in stored(tmp_path, GateRow)] == [0, 1, 2]


# Other people's files


def test_a_matrix_may_stand_beside_other_files_and_touches_none(tmp_path):
    for name in ("run.log", ".lock", ".notes.1.tmp", "plots/a.png"):
        write_atomically(tmp_path / name, b"mine")
    before = contents(tmp_path)
    assert before.items() < contents(store(tmp_path, typical())).items()


@pytest.mark.parametrize("theirs", ["runs/events.log", "problems/1_matmul.py", "cells", "data/train.parquet"])
def test_a_folder_whose_contents_would_mix_with_a_matrix_is_refused(tmp_path, theirs):
    write_atomically(tmp_path / theirs, b"mine")
    for write in (lambda: api.run("relu", tmp_path), lambda: api.merge([MATRIX], tmp_path)):
        with pytest.raises(InputError, match="is not a kill matrix"):
            write()
    assert contents(tmp_path) == {tmp_path / theirs: b"mine"}


def test_the_hidden_files_of_a_copy_from_macos_are_ignored(tmp_path):
    before = audit(store(tmp_path, typical()))
    (tmp_path / "cells/._00000006.parquet").write_bytes(b"\0\5\26\7")
    assert audit(tmp_path) == before


def test_extending_a_matrix_of_links_leaves_what_they_lead_to(tmp_path):
    original = store(tmp_path / "original", typical())
    before = contents(original)
    shutil.copytree(original, tmp_path / "links", copy_function=os.symlink)
    assert len(Matrix(store(tmp_path / "links", second_problem())).problem_rows) == 2
    assert contents(original) == before


def test_an_output_keeps_its_link_and_its_permissions_and_may_have_the_longest_name(tmp_path):
    file, link = tmp_path / ("x" * 255), tmp_path / "link.json"
    file.touch(0o600)
    link.symlink_to(file)
    write_atomically(link, b"new")
    assert (link.is_symlink(), file.read_bytes(), file.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=write_atomically, args=(pipe, b"through"), daemon=True).start()
    assert (pipe.read_bytes(), pipe.is_fifo()) == (b"through", True)


WRITE_SCRATCH_FILES = (
    "worker/cuda_backend/",  # A build is made in a scratch folder, which is flushed and then renamed.
    "workflows/census/plan.py",
    "workflows/census/cluster/transfer.py",
    "workflows/pytest_audit/worker/",
)
"""What these write goes to a temporary folder, and does not outlive the run."""


def test_every_file_that_lasts_is_written_through_one_module():
    def writes(node):
        if not isinstance(node, ast.Call):
            return False
        name = ast.unparse(node.func).rpartition(".")[2]
        words = [*node.args, *(each.value for each in node.keywords)]
        modes = {each.value for each in words if isinstance(each, ast.Constant)} & {
            "w",
            "wb",
            "w+",
            "x",
            "xb",
        }
        return name in ("write_text", "write_bytes") or (name == "open" and modes)

    writers = {
        path.relative_to(ROOT / "kernelmut").as_posix()
        for path in (ROOT / "kernelmut").rglob("*.py")
        if any(map(writes, ast.walk(ast.parse(path.read_bytes()))))
    }
    assert {name for name in writers if not name.startswith(WRITE_SCRATCH_FILES)} == {"support/files.py"}
