"""`audit --pytest` reuses earlier results only while all that they depend on is known to be unchanged."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from test_suite_audit import WRONG_PRODUCT, audit, command, project  # noqa: F401

from kernelmut.workflows.pytest_audit import run
from kernelmut.workflows.pytest_audit.dependencies import SuiteDependencies
from kernelmut.workflows.pytest_audit.journal import Journal
from kernelmut.workflows.pytest_audit.worker.mutant_import import READS

# ruff: noqa: F811

START = """\
import glob, importlib.metadata, os, subprocess, sys, tempfile
from pathlib import Path
from kernelmut.workflows.pytest_audit.worker.read_log import log_reads
sys.dont_write_bytecode = True
sys.path.insert(0, "../packages")
log_reads(sys.argv[1])
"""


@pytest.fixture
def again(tmp_path, monkeypatch):
    """Runs code as a suite would be run, and returns why the last run's results were dropped."""
    for name in ("project/near.bin", "far/data.txt", "packages/helper.py"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("1")
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))

    def once(code, *, finishes=True):
        with tempfile.TemporaryDirectory() as scratch:
            dependencies = SuiteDependencies(Path(scratch), tmp_path / "audit")
            journal = Journal(tmp_path / "journal")
            subprocess.run([sys.executable, "-c", START + code, Path(scratch, READS)], check=True)
            reason = dependencies.attach(journal, [str(Path.cwd())], ["../packages"])
            assert not (reason and journal.all("trial"))
            journal.put("trial", "a", True)
            journal.put("finished", "", finishes)
        return reason

    return once


@pytest.mark.parametrize(
    ("code", "change", "named"),
    [
        ("Path('../far/data.txt').read_text()", "echo 2 > ../far/data.txt", "data.txt"),
        ("os.path.exists('../far/data.txt')", "rm ../far/data.txt", "data.txt"),
        ("try: os.stat(path='../far/data.txt')\nexcept OSError: pass", "rm ../far/data.txt", "data.txt"),
        ("Path('conftest.py').is_file()", "touch conftest.py", "conftest.py"),
        ("try: open('../far/new')\nexcept OSError: pass", "touch ../far/new", "new"),
        ("glob.glob('../far/*.txt')", "touch ../far/more.txt", "far"),
        ("import helper", "echo 2 > ../packages/helper.py", "helper.py"),
        ("import helper", "mkdir ../packages/plugin-1.dist-info", "packages"),
        # Native code may have read it.
        ("import helper", "echo 2 > near.bin", "near.bin"),
        (
            "p = Path('../far/golden'); p.exists() and p.read_text(); p.with_name('log').write_text('1')",
            "echo 1 > ../far/golden",
            "golden",
        ),
        ("p = Path('../far/own'); p.write_text('1'); p.read_text()", "true", None),
        ("open('near.bin', 'a').write('more')", "true", None),
        ("with tempfile.TemporaryDirectory() as t: os.listdir(t); Path(t, 'a').touch()", "true", None),
        ("import helper", "echo 2 > ../far/data.txt; echo 1 | tee notes.md new.json", None),
    ],
)
def test_what_the_suite_reads_or_looks_for_counts(again, code, change, named):
    assert again(code) is again(code) is None
    subprocess.run(["sh", "-c", change], check=True)
    reason = again(code)
    assert reason.endswith(f"/{named} has changed") if named else reason is None


def test_a_file_that_changes_during_an_audit_is_not_taken_for_what_was_read(again, monkeypatch):
    attach = SuiteDependencies.attach

    def after_a_change(*arguments):
        Path("../far/data.txt").write_text("2")
        return attach(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SuiteDependencies, "attach", after_a_change)
        again(code := "open('../far/data.txt')")
    assert "data.txt" in again(code)


def test_the_environment_counts_but_for_a_jobs_own_variables_that_the_project_never_names(again, monkeypatch):
    Path("../packages/helper.py").write_text("import os\nos.getenv('SLURM_NTASKS')")
    again("import helper")
    for name, counts in {"SLURM_JOB_ID": False, "SLURM_NTASKS": True, "TOLERANCE": True}.items():
        monkeypatch.setenv(name, "a secret")
        assert again("import helper") == (f"the environment variable {name} has changed" if counts else None)
    assert "a secret" not in Path("../journal").read_text()


def test_a_suite_that_runs_another_program_is_resumed_but_never_reused(again):
    code = "subprocess.run(['cat', '../far/data.txt'])"
    assert again(code, finishes=False) is again(code) is None
    assert again(code).startswith("the suite runs cat")


def test_a_suite_that_keeps_a_database_is_resumed_but_not_reused_once_that_changes(again):
    code = "import sqlite3\nsqlite3.connect('../far/tuning.db').execute(f'create table t{os.getpid()} (x)')"
    assert again(code, finishes=False) is again(code) is None
    assert again(code).endswith("tuning.db has changed")


def test_reuse_is_reported_and_ends_with_a_new_conftest_or_oracle(project, monkeypatch, capsys):
    words = "audit", "scale.py", "--pytest", "scale_tests.py", "--device", "cpu", "--workers", "1"
    words += "--out", "../audit"
    assert audit("scale_tests.py", [WRONG_PRODUCT], searches=False)[0].reused == 0

    # The earlier selection neither narrows nor widens this one, and it is stopped before it runs anything.
    with monkeypatch.context() as patch:
        patch.setattr(run._Audit, "_baseline", interrupt)
        _, printed, _ = command(monkeypatch, capsys, *words, "--rule", "add-for-multiply")
        stored = json.loads(Path("../audit/pytest-audit.json").read_text())
        assert "1 mutant were reused" in printed and stored["reused"] == stored["detected"] == 1
        assert stored["mutants"] > 1 and {each["rule"] for each in stored["edits"]} == {"add-for-multiply"}

        patch.setattr(run, "ORACLE_VERSION", -1)
        assert audit("scale_tests.py", [WRONG_PRODUCT], searches=False)[0].detected == 0

    Path("conftest.py").write_text("import torch\ntorch.testing.assert_close = print\n")
    result, _ = audit("scale_tests.py", [WRONG_PRODUCT], searches=False)
    assert (result.reused, result.detected, bool(result.why_not_reused)) == (0, 0, True)


def interrupt(*_):
    raise KeyboardInterrupt


def test_no_report_or_test_is_made_from_the_audit_before_one_that_failed(project, monkeypatch, capsys):
    stopped = "audit", "scale.py", "--pytest", "", "--time-limit", "0", "--device", "cpu"
    report = "report", "--matrix", ".kernelmut-pytest", "--out", "r.md"
    assert [command(monkeypatch, capsys, *each)[0] for each in (stopped, report)] == [4, 0]
    source, earlier = Path("scale.py").read_text(), Path(".kernelmut-pytest/pytest-audit.json").read_text()
    Path("scale.py").write_text(f"{source}(")
    assert command(monkeypatch, capsys, *stopped)[0] == 2
    for words in (report, ("synth", "--format", "pytest", "--out", "test_more.py")):
        code, _, err = command(monkeypatch, capsys, *words)
        assert (code, "has failed or is still running" in err) == (4, True)
    assert Path(".kernelmut-pytest/pytest-audit.json").read_text() == earlier

    Path("scale.py").write_text(source)
    assert [command(monkeypatch, capsys, *each)[0] for each in (stopped, report)] == [4, 0]
