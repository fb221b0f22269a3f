"""What `audit --pytest` does to save time must change no verdict, and neither may a time limit."""

import inspect
import itertools
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from test_suite_packages import KERNEL

from kernelmut.output.tests import pytest_file
from kernelmut.output.tests.helper_source import definitions_in
from kernelmut.output.tests.pytest_cases import Drawn, GeneratedTest, ImportedFunction
from kernelmut.spec.probes.recipe import Values
from kernelmut.workflows.pytest_audit import interpreter, probes, run, scoring, search
from kernelmut.workflows.pytest_audit.request import PytestRequest
from kernelmut.workflows.pytest_audit.results import EditResult, FairSample
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites
from kernelmut.workflows.pytest_audit.worker.start_up import LibraryImports, SourceBlocks
from kernelmut.workflows.pytest_audit.workers import PytestWorkers

# The last test ends its baseline only once a mutant has been judged beside it.
TESTS = """\
import time, torch
from pathlib import Path
from ops import relu

def test_values():
    x = torch.rand(9)
    assert relu(x).equal(x)

def test_slow():
    for _ in range(15_000):
        if "during the baseline" in Path(".audit/audit.log").read_text():
            break
        time.sleep(0.1)
    assert relu(-torch.ones(3)).sum() == 0
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ops.py").write_text(KERNEL)


def audit(rules, arguments, **choices):
    sites = choose_sites([Path("ops.py")], EditSelection(rules=rules)).sites
    faults = EditSelection(ids=[site.edit.id for site in sites if not site.is_harmless])
    request = PytestRequest([Path("ops.py")], arguments, Path(".audit"), faults, device="cpu", **choices)
    return run.audit_suite(request, lambda *_: None)


def test_a_mutant_that_survives_beside_the_baseline_meets_the_later_tests():
    Path("test_ops.py").write_text(TESTS)
    [edit] = audit(["drop-clamp"], "test_ops.py", workers=4, reuse_workers=True).edits

    assert "drop-clamp during the baseline: passed" in Path(".audit/audit.log").read_text()
    assert edit.killed_by == "test_ops.py::test_slow"


@pytest.mark.parametrize("said", ["preloaded", "no module is preloaded"])
def test_crashes_are_confirmed_whether_or_not_preloading_works(said, monkeypatch):
    test = "def test_signs():\n    if relu(-torch.ones(3)).any():\n        os.abort()\n"
    Path("test_ops.py").write_text(f"import os, torch.utils.bundled_inputs\nfrom ops import relu\n\n{test}")
    monkeypatch.setattr(PytestWorkers, "in_background", lambda _, work: work())
    if said != "preloaded":
        monkeypatch.setattr(interpreter, "_preload", lambda server, _: server.call("os:_exit", 1))
    [edit] = audit(["drop-clamp"], "test_ops.py", workers=1, reuse_workers=True, searches=False).edits

    assert edit.status == "killed" and f" {said}" in Path(".audit/audit.log").read_text()
    assert ("no module" in Path(".audit/audit.log").read_text()) == (said != "preloaded")


def test_a_resumed_audit_searches_again_where_time_had_cut_the_pool(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    # Only a tall call reaches the clamp, and the first setting is not one.
    clamp = "    if n > 60:\n        x = tl.maximum(x, 0.0)\n    tl.store(y_ptr + at, x, mask=at < n)\n"
    store = next(line for line in KERNEL.splitlines(keepends=True) if "tl.store" in line)
    Path("ops.py").write_text(KERNEL.replace(store, "    x = tl.load(x_ptr + at, mask=at < n)\n" + clamp))
    Path("test_ops.py").write_text(TESTS)
    with monkeypatch.context() as patch:
        patch.setattr(probes, "_FIRST_SETTINGS", 0)
        patch.setattr(run, "_LEAST_VARYING_SECONDS", 0.0)
        patch.setattr(run, "_SHARE_FOR_VARYING", 0.0)
        patch.setattr(run, "reduce_witnesses", interrupt)
        first = audit(["drop-clamp"], "test_ops.py -k values", workers=1, time_limit=600)
    second = audit(["drop-clamp"], "test_ops.py -k values", workers=1)

    assert (first.edits[0].status, second.edits[0].status) == ("not-run", "witnessed")
    assert (first.fair_sample, second.fair_sample) == (FairSample(1, 0, 0, 1, (0.0, 1.0)), None)


def test_the_lower_end_of_a_stopped_audits_sample_is_unbiased_though_only_kills_have_finished():
    def result(at, status):
        return EditResult(str(at), "", "", "", "", 0, "", "", status, reached=True)

    # Three of five mutants were started. The kills have finished, and no survivor has been searched.
    samples = []
    for order in itertools.permutations(["killed"] * 3 + ["witnessed"] * 2):
        so_far = [each.replace("witnessed", "unwitnessed") for each in order[:3]] + ["not-run"] * 2
        samples.append(scoring.fair_sample([list(itertools.starmap(result, enumerate(so_far)))], "012"))

    assert {each.mutants for each in samples} == {3}
    assert statistics.fmean(each.bounds[0] for each in samples) == pytest.approx(3 / 5)


def test_a_mutant_that_was_running_when_the_audit_stopped_is_in_its_sample(monkeypatch):
    def stop_at_the_second(trials, slot, site, first=None):
        if judged:
            raise KeyboardInterrupt
        judged.append(site)
        return {"outcome": "killed", "tests": ["test_ops.py::test_values"], "detail": ""}

    judged = []
    monkeypatch.setattr(run.TestRuns, "judge", stop_at_the_second)
    Path("test_ops.py").write_text(TESTS)
    stopped = audit([], "test_ops.py -k values", workers=1)

    assert stopped.mutants > 2 and stopped.fair_sample == FairSample(2, 1, 1, 1, (0.5, 1.0))


def test_a_mutant_that_is_three_times_slower_on_a_slow_call_does_not_hang():
    def ask(_, mutant, limit):
        seconds = 45.0 if mutant else 15.0
        return (
            {"outcome": "passed", "seconds": seconds}
            if seconds < limit
            else {"outcome": "hung", "detail": ""}
        )

    [*_, site] = choose_sites([Path("ops.py")], EditSelection(rules=["drop-clamp"])).sites
    probe = probes.CallProbe({}, {"parts": {}, "written": [], "intact": []}, None)

    assert search._attempt(SimpleNamespace(ask=ask, replace=lambda: None), site, probe)["outcome"] == "passed"


def test_a_later_worker_gets_a_functions_source_without_parsing_it(monkeypatch):
    real, source = inspect.getblock, inspect.getsource(audit)
    monkeypatch.setattr(inspect, "getblock", real)
    first = SourceBlocks(Path("blocks.json"))
    assert inspect.getsource(audit) == source
    first.save()

    monkeypatch.setattr(inspect, "getblock", None)
    SourceBlocks(Path("blocks.json")).load()
    assert inspect.getsource(audit) == source


def test_nothing_is_preloaded_for_a_suite_that_sets_a_variable_of_pytorch(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    imports = LibraryImports()
    imports.find_spec("torch.nn")
    imports.find_spec("json.decoder")
    __import__("torch.nn")
    assert imports.names()[0] == "torch.nn" and "json.decoder" not in imports.names()

    monkeypatch.setenv("TORCHDYNAMO_VERBOSE", "1")
    assert imports.names() == []


def test_two_writers_in_one_folder_keep_each_others_helpers(monkeypatch):
    real, both = pytest_file.helper_text, threading.Barrier(2)

    def read_together(*arguments):
        text = real(*arguments)
        # Without a lock, both have now read the folder and neither has written.
        with pytest.raises(threading.BrokenBarrierError):
            both.wait(0.5)
        return text

    def write(draw):
        relu = ImportedFunction("ops", "relu", Path.cwd())
        case = GeneratedTest(draw, relu, [Drawn((3,), Values(draw))], relu)
        return pytest_file.write_tests(Path(f"test_{draw}.py"), [case])

    monkeypatch.setattr(pytest_file, "helper_text", read_together)
    with ThreadPoolExecutor(2) as threads:
        [helpers] = set(threads.map(write, ["ties", "spikes"]))

    assert {"ties", "spikes"} <= definitions_in(helpers.read_text()).keys()
