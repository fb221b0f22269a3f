"""`audit --pytest` beside a suite's hooks, processes, signals, allocations and unusual kernels."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from test_suite_audit import ROOT, WIDE_ONLY, WRONG_PRODUCT, audit, edit_id, project  # noqa: F401

from kernelmut.workflows.pytest_audit.run import PytestRequest, audit_suite
from kernelmut.workflows.pytest_audit.selection import EditSelection
from kernelmut.workflows.pytest_audit.workers import PytestWorkers

# ruff: noqa: F811

PRETEND_GPU = str(ROOT / "tests" / "fixtures" / "pretend_gpu")


@pytest.fixture
def notes(tmp_path, monkeypatch):
    (folder := tmp_path / "notes").mkdir()
    monkeypatch.setenv("NOTES", str(folder))
    return folder


@pytest.mark.parametrize("own_loop", ["", "1"])
def test_the_suites_hooks_run_and_one_that_raises_fails_its_test(project, monkeypatch, own_loop):
    monkeypatch.setenv("OWN_LOOP", own_loop)
    result, _ = audit("scale_tests.py -p hooks", [WRONG_PRODUCT], searches=False, skip_failing=True)

    assert (result.detected, result.tests.left_out["failing"]) == (1, ["scale_tests.py::test_something_else"])
    assert "a hook of the suite raised LookupError" in Path("../audit/audit.log").read_text()


def test_a_signal_from_outside_kills_no_mutant(project, notes, monkeypatch):
    monkeypatch.setattr(PytestWorkers, "pause", lambda *_: None)
    _, verdicts = audit("process_tests.py -k signalled", [WRONG_PRODUCT], searches=False)

    assert (verdicts[WRONG_PRODUCT].status, len(list(notes.iterdir())) >= 4) == ("not-run", True)


def test_survivors_are_searched_while_a_slow_mutant_still_runs(project, notes, monkeypatch):
    monkeypatch.setattr("kernelmut.workflows.pytest_audit.workers._STRAGGLER_SECONDS", 2.0)
    monkeypatch.setattr("kernelmut.workflows.pytest_audit.trials._LEAST_SECONDS", 120.0)
    selection = EditSelection(ids=[edit_id(WRONG_PRODUCT), edit_id(WIDE_ONLY)])
    request = PytestRequest(
        [Path("scale.py")],
        "process_tests.py -k released",
        Path("../audit"),
        selection,
        device="cpu",
        workers=2,
    )
    result = audit_suite(request, lambda *_: None, lambda _: (notes / "released").touch())

    verdicts = {each.after.strip(): each for each in result.edits}
    assert (verdicts[WIDE_ONLY].status, verdicts[WRONG_PRODUCT].status) == ("witnessed", "killed")
    assert "assert" in verdicts[WRONG_PRODUCT].detail.lower()


def test_the_text_of_an_error_does_not_classify_it(project, notes):
    assert audit("process_tests.py -k message", [WRONG_PRODUCT], searches=False)[0].detected == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_temporary_folder_outlives_an_audit(project, notes, tmp_path, number):
    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    (temporary := tmp_path / "temporary").mkdir()
    words = [
        "audit",
        "scale.py",
        "--pytest",
        "process_tests.py -k daemon",
        "--device",
        "cpu",
        "--workers",
        "1",
    ]
    environment = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen([sys.executable, "-m", "kernelmut", *words], env=environment) as process:
        try:
            wait_for(lambda: (notes / "waiting").exists() or process.poll() is not None)
            daemon = Path("/proc", (notes / "daemon").read_text().strip())
            assert daemon.exists() and list(temporary.glob("kernelmut-*"))
        finally:
            process.send_signal(number)

    def is_clean():
        return not daemon.exists() and not list(temporary.glob("kernelmut-*"))

    if number == signal.SIGKILL:
        wait_for(is_clean)
    assert is_clean()


def test_every_way_to_uninitialised_memory_gives_zeros(device):
    script = ROOT / "tests" / "fixtures" / "fresh_memory.py"
    done = subprocess.run([sys.executable, script, device], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "[]\n"), done.stderr


def test_a_survivor_is_unsearched_unless_all_that_its_call_gives_was_compared(project):
    unseen = [f"tl.store(z_ptr + tl.arange(0, 8), x + {factor})" for factor in (2, 3, 4, 5)]
    harmless = "tl.store(y_ptr + tl.arange(0, 8), x)"
    result, verdicts = audit("results.py", [*unseen, harmless], file="results.py")

    assert set(result.unsearched) == {verdicts[after].id for after in unseen}
    assert (verdicts[harmless].status, result.not_run) == ("unwitnessed", 4)


def test_tensor_descriptors_are_audited_and_an_original_that_overflows_is_seen(project, device):
    wrong = "target.store(corner, e / (e - 1))"
    one_tile = "corner = [tl.program_id(1) * 8, tl.program_id(1) * 32]"
    result, verdicts = audit(
        "described.py", [wrong, one_tile], device, "described.py", reference="described.py:exact"
    )

    assert (verdicts[wrong].status, verdicts[one_tile].status) == ("killed", "witnessed")
    assert result.original_differs and all("* 300" in call for call in result.original_differs)


def test_a_mutant_is_compiled_with_the_unit_stride_that_a_descriptor_needs(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PRETEND_GPU, prepend=os.pathsep)
    wrong = "target.store(corner, e / (e - 1))"
    assert audit("described.py", [wrong], file="described.py", searches=False)[0].detected == 1


@pytest.mark.gpu
def test_a_kernel_that_inductor_copies_is_mutated_there(project):
    wrong = "tl.store(y_ptr + at, x)"
    result, _ = audit("inductor_tests.py", [wrong], "cuda", "positives.py", searches=False)
    assert (result.detected, result.tests.left_out) == (1, {})
