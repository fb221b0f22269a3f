"""A damaged matrix names its file, keeps the rest, and is made good by a run."""

import contextlib
import errno
import os
import random
import re
import shutil
from unittest import mock

import pytest
from fixtures.runs import FIXTURES, all_details, kernelmut, stored
from matrices import OFFICIAL, Sketch, contents, store, typical

from kernelmut import api
from kernelmut.errors import InputError
from kernelmut.matrix import store as storage
from kernelmut.matrix.rows import TABLES, BuildRow, SearchRow
from kernelmut.runtime.executor import Executor

TABLE_NAMES = [table.name for table in TABLES.values()]


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    return path


def audit(folder, **options):
    return api.audit(OFFICIAL, matrix=folder, **options)


# With no device

TWO_RUNS = FIXTURES / "format-4/matrix"
"""Its first run measured L2/900, and its second L1/19."""


@pytest.fixture(scope="module")
def as_measured():
    return all_details(TWO_RUNS)


@pytest.mark.parametrize("table", TABLE_NAMES)
def test_a_truncated_file_is_named_and_mending_keeps_the_rest(tmp_path, table, as_measured):
    folder = shutil.copytree(TWO_RUNS, tmp_path / "m")
    path = truncate(max(folder.glob(f"{table}/*")))
    before = {file.read_bytes() for file in folder.glob("*/*.parquet")}
    with pytest.raises(InputError, match=f"{re.escape(str(path))} cannot be read.*kernelmut mend"):
        audit(folder)

    repair = api.mend(folder)
    assert repair.unreadable == [str(path)]
    assert repair.unlisted == ["L1/19"] * (table in ("mutants", "probes"))
    assert audit(folder, problems="L2/900") == audit(TWO_RUNS, problems="L2/900")
    assert before <= set(contents(folder).values())
    # What was lost is unknown, and never another verdict.
    for name, now in all_details(folder).items():
        assert now.verdict in (as_measured[name].verdict, "not-run")
        assert now.protocols[0].verdict in (as_measured[name].protocols[0].verdict, "not-run")


def test_mending_a_whole_matrix_writes_nothing(tmp_path):
    folder = shutil.copytree(TWO_RUNS, tmp_path / "m")
    before = contents(folder)
    assert not api.mend(folder).was_damaged
    assert contents(folder) == before


@pytest.mark.parametrize("damage", [truncate, os.remove])
def test_the_manifest_comes_back_from_the_tables(tmp_path, damage):
    before = audit(store(tmp_path, typical()))
    damage(tmp_path / "matrix.json")
    with pytest.raises(InputError, match=r"matrix\.json.*kernelmut mend"):
        audit(tmp_path)
    api.mend(tmp_path)
    assert audit(tmp_path) == before


def test_a_search_whose_find_was_lost_is_due_again(tmp_path):
    sketch = typical()
    finder, survivor = sketch.mutants[3:5]
    kept = SearchRow(survivor.key, 1, None)
    store(tmp_path, sketch, extra=[SearchRow(finder.key, 1, found=77), kept])
    max(store(tmp_path, Sketch("L1/2")).glob("cells/*")).unlink()
    api.mend(tmp_path)
    assert stored(tmp_path, SearchRow) == [kept]


def test_a_file_that_the_system_withholds_is_not_taken_for_damaged(tmp_path, monkeypatch):
    before = contents(store(tmp_path, typical()))
    monkeypatch.setattr(storage.pq, "read_metadata", mock.Mock(side_effect=OSError(errno.EIO, "I/O error")))
    with pytest.raises(InputError, match=r"cannot read .*I/O error"):
        api.mend(tmp_path)
    assert contents(tmp_path) == before


def test_the_command_says_what_it_did_in_documented_keys(tmp_path):
    path = truncate(min(store(tmp_path, typical()).glob("margins/*")))
    result = kernelmut("mend", tmp_path).result()
    assert result["unreadable"] == [str(path)]
    page = (FIXTURES.parents[1] / "docs/json.md").read_text(encoding="utf-8")
    assert all(f"`{key}`" in page for key in result)


# With a run


def run(folder):
    # Harmless rewrites would be most of the cells.
    with mock.patch("kernelmut.workflows.census.mutants.harmless_rewrites", return_value=()):
        source = str(FIXTURES / "scaled_relu.py")
        return api.run(source, folder, protocols=OFFICIAL, rules="drop-clamp", device="cpu")


@pytest.fixture(scope="module")
def one_executor():
    with Executor("cpu") as executor:
        yield lambda: mock.patch(
            "kernelmut.workflows.census.run.Executor", lambda *_: contextlib.nullcontext(executor)
        )


@pytest.fixture(scope="module")
def measured(one_executor, tmp_path_factory):
    """A matrix, and in `moments` beside it what a kill would have left after each file that its run wrote."""
    folder, write = tmp_path_factory.mktemp("measured") / "whole", storage.replace_atomically
    moments = []

    def write_and_copy(path, data):
        write(path, data)
        moments.append(shutil.copytree(folder, folder.parent / "moments" / str(len(moments))))

    with one_executor(), mock.patch.multiple(storage, replace_atomically=write_and_copy, _FLUSH_SECONDS=0.1):
        assert run(folder).matrix.funnel["witnessed"]
    return folder


@pytest.mark.parametrize("table", [name for name in TABLE_NAMES if name != "cheats"])
def test_a_run_mends_a_truncated_file_and_gives_the_same_results(
    one_executor, measured, tmp_path, table, caplog
):
    folder = shutil.copytree(measured, tmp_path / "m")
    truncate(max(folder.glob(f"{table}/*")))
    with one_executor():
        report = run(folder).run
    assert "was damaged, and is mended" in caplog.text
    assert (report.stopped, report.baseline_failures) == (None, {})
    assert report.cells == 0 or table in ("probes", "gates", "cells", "margins")
    assert audit(folder) == audit(measured)
    assert all_details(folder) == all_details(measured)


@pytest.mark.parametrize("seed", range(3))
def test_a_run_cut_short_at_a_random_moment_resumes_to_the_same_results(
    one_executor, measured, tmp_path, seed
):
    moments = len(list(measured.parent.glob("moments/*")))
    moment = int(random.Random(seed).random() * moments)
    folder = shutil.copytree(measured.parent / "moments" / str(moment), tmp_path / "m")
    kept = set(stored(folder))
    with one_executor():
        run(folder)
    assert kept <= set(stored(folder)) == set(stored(measured))
    assert audit(folder) == audit(measured)
    assert all_details(folder) == all_details(measured)


def test_a_compile_cache_that_cannot_be_written_is_no_verdict_on_any_program(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    with pytest.raises(InputError, match=f"cannot write {tmp_path}/file/cache"):
        run(tmp_path / "m")
    assert stored(tmp_path / "m", BuildRow) == stored(tmp_path / "m") == []


def test_a_full_disk_at_a_launch_is_no_witness():
    from kernelmut.worker.execution.batches import _failed_run
    from kernelmut.worker.failures import DiskFailure

    wrapped = RuntimeError("at 3:4")
    wrapped.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(DiskFailure, match="No space left"):
        _failed_run(wrapped)
    for own in (
        FileNotFoundError(errno.ENOENT, "No such file", name) for name in ("table.bin", "", "/", None)
    ):
        assert _failed_run(own).outcome == "raised"
