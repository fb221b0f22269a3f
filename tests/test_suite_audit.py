"""`audit --pytest`, on small projects with real pytest sessions."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelmut import api
from kernelmut.cli.main import main
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.support.files import sole_writer
from kernelmut.workflows.pytest_audit.run import PytestRequest, audit_suite
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "tests" / "fixtures" / "suite_project"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(PROJECT, tmp_path / "project"))
    # How far a witness is reduced must not depend on the machine's load.
    monkeypatch.setattr("kernelmut.workflows.pytest_audit.run._LEAST_REDUCING_SECONDS", 3600.0)
    return Path.cwd()


def command(monkeypatch, capsys, *words):
    monkeypatch.setattr(sys, "argv", ["kernelmut", *words])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code, *capsys.readouterr()


def edit_id(after, file="scale.py"):
    [found] = [edit.id for edit in api.mutate(file) if edit.after.strip() == after]
    return found


def audit(arguments, edits, device="cpu", file="scale.py", **choices):
    """Returns the result, and its verdicts by their mutated line."""
    selection = EditSelection(ids=[edit_id(after, file) for after in edits])
    request = PytestRequest(
        [Path(file)], arguments, Path("../audit"), selection, device=device, workers=1, **choices
    )
    result = audit_suite(request, lambda *_: None)
    return result, {each.after.strip(): each for each in result.edits}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


WRONG_PRODUCT = "y = x + weight"
WIDE_ONLY = "tl.store(y_ptr + at, row + factors, mask=cols < n_cols)"
WRONG_GRADIENT = "return scaled(torch.ones_like(dy), weight), (dy * x).sum(0)"
NO_STORE = "tl.store(y_ptr + at, y, mask=cols < n_cols - 1)"
NO_RESET = '@triton.autotune(CONFIGS, key=["n_cols"])'


def test_a_suite_is_scored_and_its_survivors_get_tests_that_kill_them(project, device, monkeypatch, capsys):
    edits = [WRONG_PRODUCT, WIDE_ONLY, WRONG_GRADIENT]
    before = contents(project)
    # As on a GPU, one worker meets every mutant.
    result, verdicts = audit("scale_tests.py", edits, device, reuse_workers=True)

    assert contents(project) == before
    assert verdicts[WRONG_PRODUCT].killed_by == "scale_tests.py::test_values"
    assert result.fast_tier.tests == ["scale_tests.py::test_values"]
    assert {
        why: [name.partition("::")[2] for name in names] for why, names in result.tests.left_out.items()
    } == {
        "elsewhere": ["test_something_else"],
        "xfail": ["test_expected_to_fail"],
        "skipped": ["test_skipped"],
    }
    # No test takes the launcher's other path, and none differentiates.
    assert not verdicts[WIDE_ONLY].reached
    assert int(re.search(r"x=float32\[\d+, (\d+)\]", verdicts[WIDE_ONLY].witness.call)[1]) > 50
    assert verdicts[WRONG_GRADIENT].witness.exposure == "gradient"
    assert verdicts[WRONG_GRADIENT].witness.evidence == "differs from the original"
    assert (result.detected, result.scored) == (1, 3)

    words = "synth", "--format", "pytest", "--matrix", "../audit", "--out", "test_added.py", "--json"
    code, out, _ = command(monkeypatch, capsys, *words)
    assert (code, json.loads(out)["expected"]) == (0, ["regression values"])
    again, verdicts = audit("test_added.py", [WIDE_ONLY, WRONG_GRADIENT], device, searches=False)
    assert (again.funnel["killed"], again.tests.left_out) == (2, {})


def test_a_fresh_tensor_holds_zeros_unless_the_suite_fills_it(project, device):
    unfilled = "y = torch.empty_like(x)"

    def verdict(arguments, **choices):
        return audit(arguments, [unfilled], device, "positives.py", **choices)[1][unfilled]

    assert verdict("filling_tests.py -k 'plain or counting'").status == "witnessed"
    api.synth_pytest("test_added.py", audit="../audit")
    assert verdict("test_added.py", searches=False).status == "killed"
    assert verdict("filling_tests.py -k sevens", searches=False).status == "killed"


def test_pytorch_still_knows_the_allocators_that_give_zeros(project):
    result, _ = audit("allocating_tests.py", [WRONG_PRODUCT], searches=False, skip_failing=True)

    assert (result.tests.left_out, result.detected) == ({}, 1)


def test_only_a_test_that_fails_for_the_mutant_kills_it(project, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNS", str(tmp_path / "runs"))
    result, verdicts = audit(
        "unsteady_tests.py -p reruns", [WRONG_PRODUCT], searches=False, skip_failing=True
    )

    assert result.tests.left_out == {
        "failing": ["unsteady_tests.py::test_passes_only_when_run_again"],
        "flaky": ["unsteady_tests.py::test_starts_to_fail"],
    }
    # The last test runs out of memory on the mutant, so nothing is known.
    assert (verdicts[WRONG_PRODUCT].status, result.detected) == ("not-run", 0)


def test_each_test_runs_as_if_it_were_the_first(project):
    Path("pytest.ini").write_text("[pytest]\nlog_file = tests.log\naddopts = -n 2 -x --junitxml=tests.xml\n")
    before = contents(project)
    edits = [NO_STORE, WIDE_ONLY, WRONG_GRADIENT]
    result, verdicts = audit("stateful_tests.py", edits, searches=False, reuse_workers=True)

    assert (result.tests.left_out, contents(project)) == ({}, before)
    assert {after: each.killed_by.partition("::")[2] for after, each in verdicts.items()} == {
        NO_STORE: "test_with_a_shared_output",
        WIDE_ONLY: "test_the_values_of_a_cached_result",
        WRONG_GRADIENT: "test_that_passes_once_in_a_process",
    }


def test_witnesses_go_beyond_the_suite_and_owe_nothing_to_what_it_leaves_behind(project):
    no_clamp, in_place = "y = x * gate * factor", "y = x"
    wrong_gradient = "return dy * gate.relu(), None"
    harmless = "x = tl.load(x_ptr + at)"
    edits = [no_clamp, in_place, wrong_gradient, harmless]
    _, verdicts = audit("gated.py", edits, file="gated.py", reuse_workers=True)

    assert (verdicts[harmless].status, verdicts[harmless].probes > 0) == ("unwitnessed", True)
    assert re.search(r"gate=float32\[\d, 64\]\)", verdicts[no_clamp].witness.call)
    assert verdicts[in_place].witness.detail == "it overwrites x"
    assert verdicts[wrong_gradient].witness.exposure == "gradient"

    api.synth_pytest("test_added.py", audit="../audit")
    again, _ = audit("test_added.py", edits[:3], file="gated.py", searches=False)
    assert (again.funnel["killed"], again.tests.left_out) == (3, {})


def test_a_reference_that_disagrees_is_reported_and_an_edit_to_it_is_noticed(project):
    Path("exact.py").write_text("def scaled(x, weight):\n    return x + weight\n")
    result, _ = audit("scale_tests.py", [WRONG_PRODUCT], reference="exact.py:scaled")
    assert result.original_differs

    Path("exact.py").write_text("def scaled(x, weight):\n    return x * weight\n")
    result, _ = audit("scale_tests.py", [WRONG_PRODUCT], reference="exact.py:scaled", searches=False)
    assert not result.original_differs


def test_a_reference_serves_only_the_functions_that_it_computes_and_not_at_kinks(project):
    # The two agree on small values, and the reference has the name of neither.
    Path("exact.py").write_text("def rectified(x):\n    return x.relu()\n")
    no_floor, no_cap = "y = tl.load(x_ptr + at, mask=at < n)", "y = y"
    result, verdicts = audit(
        "clamps.py", [no_floor, no_cap], file="clamps.py", reference="exact.py:rectified"
    )

    assert not result.original_differs
    assert verdicts[no_floor].witness.evidence == "differs from the reference"
    assert verdicts[no_cap].witness.evidence == "differs from the original"


def test_a_reference_serves_a_module_that_has_no_weights(project):
    Path("exact.py").write_text("def rectified(x):\n    return x.relu()\n")
    no_floor = "y = tl.load(x_ptr + at, mask=at < n)"
    _, verdicts = audit("clamps.py -k module", [no_floor], file="clamps.py", reference="exact.py:rectified")

    assert verdicts[no_floor].witness.evidence == "differs from the reference"


def test_survivors_that_were_never_searched_are_named_and_the_suggested_gate_holds(
    project, monkeypatch, capsys
):
    words = ["audit", "clamps.py", "--pytest", "clamps.py -k object", "--device", "cpu", "--workers", "1"]
    words += ["--rule", "drop-clamp", "--rule", "drop-store"]
    code, printed, _ = command(monkeypatch, capsys, *words)
    assert code == 0 and "2 survivors that no varied call could judge" in printed
    assert "--fail-under 33," in printed
    assert command(monkeypatch, capsys, *words, "--fail-under", "33")[0] == 0
    code, _, error = command(monkeypatch, capsys, *words[:-2])
    assert (code, "no fault was scored" in error) == (4, True)


def test_a_failing_baseline_ends_the_audit(project):
    with pytest.raises(BaselineError, match=r"unmutated code: .*test_passes_only_when_run_again"):
        audit("unsteady_tests.py -k run_again", [WRONG_PRODUCT])


def test_mutants_reach_imports_and_child_processes_and_survive_a_crash(project):
    edits = [NO_RESET, WRONG_PRODUCT, WIDE_ONLY]
    _, verdicts = audit("far_tests.py", edits, searches=False, reuse_workers=True)

    assert {after: each.killed_by.partition("::")[2] for after, each in verdicts.items()} == {
        NO_RESET: "test_the_decorator",
        WRONG_PRODUCT: "test_that_crashes",
        WIDE_ONLY: "test_in_a_child",
    }


def test_compiled_mutants_are_swapped_in_and_equal_binaries_are_not_run(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "fixtures" / "pretend_gpu"), prepend=os.pathsep)
    same = "x = tl.load(x_ptr + at, mask=cols < n_cols)"
    result, verdicts = audit(
        "compiled_tests.py", [same, WRONG_PRODUCT, WIDE_ONLY], searches=False, reuse_workers=True
    )

    assert {after: each.status for after, each in verdicts.items()} == {
        same: "equivalent",
        WRONG_PRODUCT: "killed",
        WIDE_ONLY: "unreached",
    }
    assert result.tests.used == 1


def test_a_stopped_audit_resumes_and_a_changed_test_starts_it_again(project, monkeypatch, capsys):
    words = (
        "audit",
        "scale.py",
        "--pytest",
        "scale_tests.py",
        "--rule",
        "add-for-multiply",
        "--device",
        "cpu",
        "--json",
    )
    code, out, err = command(monkeypatch, capsys, *words, "--time-limit", "0")
    assert (code, json.loads(out)["detection"]) == (4, None)
    assert "resumes" in err

    audit("scale_tests.py", [WRONG_PRODUCT], searches=False)
    [journal] = Path("../audit").glob("*.jsonl")
    journal.write_text(journal.read_text() + '\n["trial", "half a li')
    _, verdicts = audit("scale_tests.py", [WRONG_PRODUCT, WIDE_ONLY], searches=False)
    assert verdicts[WRONG_PRODUCT].status == "killed"
    assert Path("../audit/audit.log").read_text().count(edit_id(WRONG_PRODUCT)) == 1

    tests = Path("scale_tests.py")
    tests.write_text(tests.read_text().replace("torch.testing.assert_close", "print"))
    _, verdicts = audit("scale_tests.py", [WRONG_PRODUCT], searches=False)
    assert verdicts[WRONG_PRODUCT].status == "unwitnessed"


@pytest.mark.slow
def test_the_suites_interpreter_needs_none_of_our_dependencies(project, tmp_path):
    blocker = tmp_path / "blocked"
    for name in ("libcst", "pyarrow", "typer", "rich", "pulp", "highspy"):
        (blocker / name).mkdir(parents=True)
        (blocker / name / "__init__.py").write_text("raise ImportError")
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\ntouch {tmp_path}/used\nPYTHONPATH="$PYTHONPATH:{blocker}" exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    Path("other").mkdir()
    shutil.copy("scale.py", "other")

    # It gets as far as the baseline, which shows that the tests import another copy.
    with pytest.raises(InputError, match=r"no passing test runs .* the suite imports .*project/scale\.py"):
        api.audit_pytest("other/scale.py", "scale_tests.py", python=python, device="cpu", workers=1)
    assert (tmp_path / "used").exists()


def test_changed_since_keeps_the_sites_of_changed_lines(project, monkeypatch, capsys):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "start"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    words = "audit", "scale.py", "--pytest", "", "--changed-since", "HEAD", "--fail-under", "90", "--json"
    code, out, _ = command(monkeypatch, capsys, *words)
    assert (code, json.loads(out)["mutants"]) == (0, 0)

    file = Path("scale.py")
    file.write_text(file.read_text().replace("(dy * x).sum(0)", "(x * dy).sum(0)"))
    sites = choose_sites([file], EditSelection(changed_since="HEAD")).sites
    assert {site.edit.before.strip() for site in sites} == {"return scaled(dy, weight), (x * dy).sum(0)"}
    with pytest.raises(InputError, match="git knows no revision 'nowhere'"):
        choose_sites([file], EditSelection(changed_since="nowhere"))


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("audit --pytest x", "needs files or folders"),
        ("audit missing.py --pytest x", "does not exist"),
        ("audit matrix/matrix.json --pytest x", "not a Python file"),
        ("audit matrix --pytest x", "holds no Triton kernel"),
        ("audit scale.py --pytest x --protocol kernelbench-official", "--protocol does not go with --pytest"),
        ("audit --protocol kernelbench-official --changed-since HEAD", "--changed-since goes with --pytest"),
        ("audit scale.py --pytest x --out matrix", "holds a kill matrix"),
        ("audit scale.py --pytest x --python /nowhere/python", "not a Python interpreter"),
        ("audit scale.py --pytest x --reference scale.py:missing", "defines no missing"),
        ("audit scale.py --pytest x --changed-since HEAD", "in no git repository"),
        ('audit scale.py --pytest "-k \'open"', "cannot split"),
        ("audit scale.py --pytest missing_tests.py", "cannot collect the suite: .*missing_tests.py"),
    ],
)
def test_bad_input_is_refused_in_a_line(project, monkeypatch, capsys, words, complaint):
    Path("matrix").mkdir()
    Path("matrix/matrix.json").write_text("{}")
    code, _, err = command(monkeypatch, capsys, *shlex.split(words))
    assert code == 2
    assert re.search(complaint, err.splitlines()[-1])


def test_a_second_audit_in_one_folder_is_kept_out(project):
    with sole_writer(Path("busy")), pytest.raises(InputError, match="another run is writing to busy"):
        api.audit_pytest("scale.py", "scale_tests.py", out="busy", device="GPU")
    assert [path.name for path in Path("busy").iterdir()] == [".lock"]


def test_another_system_is_refused_before_any_work(project, monkeypatch):
    before = contents(project)
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(IncompleteError, match="needs Linux"):
        api.audit_pytest("scale.py", "scale_tests.py")
    assert contents(project) == before
