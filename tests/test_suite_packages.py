"""`audit --pytest` on a package: several files, time limits, ranked survivors, and hard-coded CUDA."""

import gc
import json
import runpy
import shutil
from pathlib import Path

import pytest
from test_suite_audit import command

from kernelmut import api
from kernelmut.errors import BaselineError, InputError
from kernelmut.output.tests.pytest_file import MARK
from kernelmut.workflows.pytest_audit import probes, run, selection
from kernelmut.workflows.pytest_audit.results import CallWitness, EditResult, by_line
from kernelmut.workflows.pytest_audit.saved import EXPECTED_FOLDER
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites
from kernelmut.workflows.pytest_audit.worker.mutant_swap import Swapper

KERNEL = """\
import torch
import triton
import triton.language as tl


@triton.jit
def kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.maximum(tl.load(x_ptr + at, mask=at < n), 0.0), mask=at < n)


def relu(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    kernel[(triton.cdiv(x.numel(), 2048),)](x, y, x.numel(), BLOCK=2048)
    return y
"""
TESTS = """\
import torch
from ops import strong, weak

def test_strong():
    x = torch.randn(9)
    assert strong.relu(x).equal(x.relu())

def test_weak():
    x = torch.rand(9)
    assert weak.relu(x).equal(x)
"""
CUDA_TESTS = """\
import pytest, torch
from ops import strong

@pytest.mark.skipif(not torch.cuda.is_available(), reason="not here")
def test_strong():
    x = torch.randn(9, device="cuda")
    y = strong.relu(x + torch.zeros(9).cuda())
    torch.cuda.synchronize()
    assert y.is_cuda and y.equal(x.relu())

def test_with_a_stream():
    torch.cuda.current_stream().synchronize()
"""


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops").mkdir()
    for name, text in {"__init__": "", "strong": KERNEL, "weak": KERNEL, "z_test": KERNEL}.items():
        Path(f"ops/{name}.py").write_text(text)
    Path("test_ops.py").write_text(TESTS)


def audit(arguments="test_ops.py", paths=("ops",), **choices):
    """Audit the dropped clamps alone, and return the result with the survivors that were announced."""
    paths, announced = list(map(Path, paths)), []
    sites = choose_sites(paths, EditSelection(rules=["drop-clamp"])).sites
    faults = EditSelection(ids=[site.edit.id for site in sites if not site.is_harmless])
    request = run.PytestRequest(paths, arguments, Path(".audit"), faults, device="cpu", workers=1, **choices)
    return run.audit_suite(request, lambda *_: None, announced.append), announced


def test_files_and_folders_give_each_mutant_once_with_an_id_of_its_own(package):
    def chosen(*paths):
        sites = choose_sites(list(map(Path, paths)), EditSelection()).sites
        assert len({site.edit.id for site in sites}) == len(sites)
        return {(site.edit.id, site.file) for site in sites}

    whole = chosen("ops")
    assert {Path(file).name for _, file in whole} == {"strong.py", "weak.py"}
    assert whole == chosen("ops/__init__.py", "ops/strong.py", "ops/weak.py")
    assert whole == chosen("ops", Path("ops/weak.py").resolve())


def test_a_package_is_audited_in_pieces_that_resume(package, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(selection, "_PIECE", 1)
    with monkeypatch.context() as patch:
        patch.setattr(probes, "_around", interrupt)
        stopped, _ = audit()
    assert stopped.stopped and (stopped.detected, len(stopped.unsearched)) == (1, 1)
    gated = {file: file.stat().st_mtime_ns for file in Path(".audit", EXPECTED_FOLDER).glob("*.pt")}

    def unchanged(*arguments, real=run.search):
        assert gated and gated == {file: file.stat().st_mtime_ns for file in gated}
        return real(*arguments)

    monkeypatch.setattr(run, "search", unchanged)
    result, [survivor] = audit()
    assert (result.reused, result.stopped, Path(".audit", EXPECTED_FOLDER).exists()) == (2, None, False)
    scores = {file: (each.detected, each.scored) for file, each in result.files.items()}
    assert scores == {"ops/strong.py": (1, 1), "ops/weak.py": (0, 1)}
    assert api.show(survivor.id, matrix=".audit").witness.error > 0.1 and survivor.file == "ops/weak.py"

    assert command(monkeypatch, capsys, "report", "--matrix", ".audit", "--out", ".report.json")[0] == 0
    [miss] = json.loads(Path(".report.json").read_text())["protocols"][0]["misses"]
    assert miss["id"] == survivor.id
    api.synth_pytest("test_added.py", audit=".audit")
    assert audit("test_added.py test_ops.py", searches=False)[0].detected == 2


def test_an_audit_into_the_projects_own_folder_keeps_its_files_and_notices_an_edit(package):
    def detected():
        sites = choose_sites([Path("ops/strong.py")], EditSelection(rules=["drop-clamp"])).sites
        faults = EditSelection(ids=[sites[-1].edit.id])
        request = run.PytestRequest(
            [Path("ops/strong.py")], "test_ops.py", Path(), faults, device="cpu", workers=1, searches=False
        )
        result = run.audit_suite(request, lambda *_: None)
        return result.detected, result.reused

    own = [Path("expected/golden.txt"), Path("binaries/.gitignore")]
    for file in own:
        file.parent.mkdir()
        file.write_text("mine")
    assert [detected(), detected()] == [(1, 0), (1, 1)]
    assert [file.read_text() for file in own] == ["mine", "mine"]

    Path("test_ops.py").write_text(TESTS.replace("randn", "rand"))
    assert detected() == (0, 0)


def test_synth_does_not_replace_tests_that_the_audit_ran(package):
    earlier = MARK + TESTS
    Path("test_ops.py").write_text(earlier)
    assert audit()[0].funnel["witnessed"] == 1

    with pytest.raises(InputError, match=r"the audit ran the tests in test_ops\.py"):
        api.synth_pytest("test_ops.py", audit=".audit")
    assert Path("test_ops.py").read_text() == earlier


def test_the_harmless_rewrites_of_a_sample_are_ones_that_the_tests_run(package):
    untested = (KERNEL.replace("kernel", f"kernel{at}").replace("relu", f"relu{at}") for at in range(8))
    Path("ops/strong.py").write_text("\n".join([KERNEL, *untested]))
    one = EditSelection(rules=["drop-clamp"], sample=1)
    code = choose_sites([Path("ops/strong.py")], one)
    tested = [site for site in code.rewrites if site.edit.function in ("kernel", "relu")]
    request = run.PytestRequest(
        [Path("ops/strong.py")], "test_ops.py", Path(".audit"), one, device="cpu", workers=1, searches=False
    )

    assert len(set(tested) & set(code.sites)) < min(3, len(tested))
    assert run.audit_suite(request, lambda *_: None).harmless.tried == min(3, len(tested))


def test_mutants_start_before_a_slow_baseline_ends_and_meet_each_test_once(package, monkeypatch):
    shutil.copy("test_ops.py", "test_later.py")
    with Path("test_later.py").open("a") as file:
        file.write("\ndef test_signs():\n    assert weak.relu(-torch.ones(3)).sum() == 0\n")
    real_baseline, real_attempt, attempts = run.baseline.run_baseline, run.TestRuns.attempt, []

    def two_tests_first(workers, journal, names, *rest):
        real_baseline(workers, journal, names if journal.all("test") else names[:2], *rest)

    def noted(trials, slot, site, test):
        attempts.append((Path(site.file).stem, test.id, len(trials.tests)))
        return real_attempt(trials, slot, site, test)

    monkeypatch.setattr(run.baseline, "run_baseline", two_tests_first)
    monkeypatch.setattr(run.TestRuns, "attempt", noted)
    result, _ = audit("test_ops.py test_later.py", searches=False)

    assert result.detected == 2 and ("strong", "test_ops.py::test_strong", 2) in attempts
    assert [each for each in attempts if each[1] == "test_ops.py::test_weak"] == [
        ("weak", "test_ops.py::test_weak", 2)
    ]


@pytest.mark.parametrize("conftest", ["", "import torch\nZERO = torch.zeros(1, device='cuda')\n"])
def test_a_suite_that_hard_codes_cuda_runs_on_the_interpreter(package, conftest):
    Path("test_cuda.py").write_text(CUDA_TESTS)
    Path("conftest.py").write_text(conftest)
    result, _ = audit("test_cuda.py", ["ops/strong.py"], searches=False)

    assert (result.detected, result.emulates_cuda) == (1, True)
    assert result.tests.left_out == {"needs-gpu": ["test_cuda.py::test_with_a_stream"]}


def test_with_cuda_emulated_a_test_that_fails_by_itself_ends_the_audit(package):
    Path("test_cuda.py").write_text(f"{CUDA_TESTS}\ndef test_misspelt():\n    strong.relu(undefined)\n")

    with pytest.raises(BaselineError, match=r"test_misspelt \(NameError"):
        audit("test_cuda.py", ["ops/strong.py"], searches=False)


def test_survivors_are_grouped_by_line_with_the_most_wrong_first():
    def survivor(name, line, error):
        witness = CallWitness("f()", "values", "", "", error, 0.5)
        return EditResult(name, "", "", "a.py", "f", line, "", "", "witnessed", True, witness=witness)

    survivors = [survivor("slight", 1, 0.001), survivor("small", 2, 0.01), survivor("gross", 2, 1.0)]
    assert [[each.id for each in line] for line in by_line(survivors)] == [["gross", "small"], ["slight"]]


def test_a_projects_own_cache_of_binaries_is_set_aside_for_a_mutant(package):
    wrapper = "\nclass Cached(triton.KernelInterface):\n    pass\n\nfast = Cached()\n"
    Path("cached.py").write_text(KERNEL + wrapper + "fast.kernel_cache = ({'key': 'original'}, {})\n")
    code = choose_sites([Path("cached.py")], EditSelection(rules=["drop-clamp"]))
    module, swapper = runpy.run_path(code.named[0]), Swapper(code.sources)
    swapper.notice(gc.get_objects())

    swapper.use(code.sites[-1].message)
    assert module["fast"].kernel_cache == ({}, {})
    swapper.use(None)
    assert module["fast"].kernel_cache == ({"key": "original"}, {})
