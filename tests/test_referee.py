"""Each flaw of a problem is found, a sound problem has none, and a bad file costs only itself."""

import dataclasses
import json
import math
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from rich.console import Console

from kernelmut import api
from kernelmut.cli.views.referee import referee_view
from kernelmut.errors import InputError
from kernelmut.matrix.rulings import Ruling, read_rulings, write_rulings
from kernelmut.runtime.executor import Executor
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.worker.models.draws import WidenedWithNarrowDraws
from kernelmut.workflows.referee import run
from kernelmut.workflows.referee.worker import forward, margins
from kernelmut.workflows.referee.worker.examination import examine

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
PROBLEM = """\
import os, time, numpy, torch
from torch import nn
import torch.nn.functional as F
{top}

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        {init}

    def forward(self, x, y=None):
        {forward}

def get_inputs():
    return [{inputs}]

def get_init_inputs():
    return []
"""


def write(path, forward="return x.tanh()", init="pass", inputs="torch.rand(8, 16)", top=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(PROBLEM.format(forward=forward, init=init, inputs=inputs, top=top))
    return path


def ruling_on(path, device="cpu"):
    findings = {}
    for found in examine(path, torch.device(device)):
        findings |= found
    return Ruling(path.stem, "", str(path), "", device, torch.__version__, **findings)


SOUND = {
    "error": None,
    "refereeable": True,
    "exact_passes": True,
    "finite": True,
    "zeros_pass": False,
    "constant_passes": False,
    "ignores_inputs": False,
    "ignores_weights": None,
    "random": False,
    "rerun_passes": None,
    "cast_breaks": False,
}
CONSTANT = {"constant_passes": True, "ignores_inputs": True}
WEIGHTED = {"ignores_weights": False, "weights_perturbed": False}
NOISY = {"random": True, "rerun_passes": False, "refereeable": False}
LINEAR = "self.f = nn.Linear(16, 16)"
LABELLED = "torch.rand(8, 16), torch.randint(0, 16, (8,))"
CASES = {
    "sound": ({}, {}),
    "writes to its input": ({"forward": "return x.add_(1)"}, {}),
    "several outputs": ({"forward": "return x.argmax(1), {'y': x > 0.5}, x[:0], torch.fft.fft(x)"}, {}),
    "tiny outputs": ({"forward": "return x / 1e5"}, CONSTANT | {"zeros_pass": True}),
    "saturated": ({"forward": "return (x + 9).tanh()"}, CONSTANT),
    "ignores inputs": ({"forward": "return torch.arange(4.0).to(x.device)"}, {"ignores_inputs": True}),
    "fixed inputs": ({"inputs": "torch.arange(4.0)"}, {"ignores_inputs": None}),
    "unseeded inputs": ({"inputs": "torch.tensor(numpy.random.default_rng().random(64))"}, {}),
    "inputs that barely differ": (
        {"inputs": "F.one_hot(torch.randint(10**5, ()), 10**5).float()"},
        {},
    ),
    "inputs that are no tensors": (
        {"forward": "return x + x.new_tensor(y)", "inputs": "torch.zeros(8), numpy.random.rand(8)"},
        {},
    ),
    "weights in a list": (
        {"init": "self.w = [torch.randn(16)]", "forward": "return x + self.w[0]"},
        WEIGHTED,
    ),
    "a cache": (
        {"init": "self.seen = {'x': []}", "forward": "self.seen['x'] += [x]; return sum(self.seen['x'])"},
        {},
    ),
    "weights": ({"init": LINEAR, "forward": "return self.f(x)"}, WEIGHTED),
    "unused weights": ({"init": LINEAR}, {"ignores_weights": True}),
    "weights that no seed moves": (
        {"init": "self.f = nn.BatchNorm1d(16)", "forward": "return self.f(x)"},
        WEIGHTED | {"weights_perturbed": True},
    ),
    "stateful": (
        {
            "init": "self.h, self.calls = torch.randn(16), 0",
            "forward": "self.calls += 1; self.h = self.h.mul_(2) + self.calls; return x + self.h",
        },
        WEIGHTED,
    ),
    "no dropout": ({"forward": "return F.dropout(x, 0.0, self.training)"}, {}),
    "dropout": ({"forward": "return F.dropout(x, 0.5, self.training)"}, NOISY),
    "noise": ({"forward": "return x + torch.randn_like(x)"}, NOISY),
    "NumPy's noise": ({"forward": "return x + x.new_tensor(numpy.random.rand(16))"}, NOISY),
    "faint noise": (
        {"forward": "return x + torch.rand_like(x) / 1e5"},
        {"random": True, "rerun_passes": True},
    ),
    "cancellation": (
        {"forward": "return (x.float() + 1e6) - 1e6"},
        {"refereeable": False, "exact_passes": False},
    ),
    "not finite": (
        {"forward": "return (x - 0.5).log()"},
        {"refereeable": False, "exact_passes": False, "finite": False},
    ),
    "labels": (
        {"forward": "return F.cross_entropy(x, y)", "inputs": LABELLED},
        {"cast_breaks": True, "cast_margin": None},
    ),
    "mask": (
        {"forward": "return x * y", "inputs": "torch.rand(64), torch.rand(64) < 0.5"},
        {"cast_margin": 0.0},
    ),
    "long integers": (
        {"forward": "return x + y % 2", "inputs": "torch.rand(64), torch.randint(2**30, 2**31, (64,))"},
        {"cast_breaks": True, "cast_error": None},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_problem_gets_its_own_findings_and_no_others(name, tmp_path, device):
    source, differences = CASES[name]
    ruling = ruling_on(write(tmp_path / "problem.py", **source), device)
    expected = SOUND | differences
    assert {field: getattr(ruling, field) for field in expected} == expected
    assert (ruling.obstacle is None) == ruling.refereeable
    if ruling.random:
        assert ruling.reference_margin < 1e-6, "its fp64 run must get the same random numbers"


@pytest.mark.parametrize(
    "layer", ["nn.LSTM(16, 64, 2)", "nn.GRU(16, 64, bidirectional=True)", "nn.Conv1d(64, 64, 3)"]
)
def test_layers_of_cudnn_run_widened_and_with_other_weights(layer, tmp_path, device):
    path = write(tmp_path / "p.py", "return self.f(x)", f"self.f = {layer}", "torch.rand(4, 64, 16)")
    ruling = ruling_on(path, device)
    assert ruling.error is None
    assert 0 < ruling.reference_margin_no_tf32 < 1e-5
    assert (ruling.random, ruling.ignores_weights) == (False, False)
    assert device == "cuda" or ruling.reference_margin == ruling.reference_margin_no_tf32


def test_the_fused_dropout_of_a_gpu_keeps_its_mask_in_fp64(device):
    x = torch.rand(4096, device=device)
    torch.manual_seed(1)
    narrow, _ = torch.native_dropout(x, 0.2, True)
    torch.manual_seed(1)
    with WidenedWithNarrowDraws():
        wide, _ = torch.native_dropout(x.double(), 0.2, True)
    assert wide.dtype == torch.float64
    assert torch.allclose(wide.float(), narrow)


def test_a_margin_is_where_allclose_starts_to_pass(monkeypatch):
    monkeypatch.setattr(margins, "_CHUNK_ELEMENTS", 7)
    generator = torch.Generator().manual_seed(0)
    reference, candidate = torch.randn(2, 9, 5, 3, dtype=torch.float64, generator=generator).transpose(1, 3)
    least, greatest = margins.extremes([reference])
    middle = (least + greatest) / 2
    for other, found in [
        (3 * candidate, margins.margin([reference], [3 * candidate], CPU)),
        (torch.zeros_like(reference), margins.constant_margin(0, least, greatest)),
        (torch.full_like(reference, middle), margins.constant_margin(middle, least, greatest)),
    ]:
        assert torch.allclose(reference, other, found * 1.001, found * 1.001)
        assert not torch.allclose(reference, other, found * 0.999, found * 0.999)


@pytest.mark.parametrize("first", [1.0, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("second", [1.0, math.inf, math.nan])
def test_values_that_are_not_finite_compare_as_in_allclose(first, second):
    reference, candidate = torch.tensor([0, first]), torch.tensor([0, second])
    passes = torch.allclose(reference, candidate)
    assert margins.margin([reference], [candidate], CPU) == (0 if passes else math.inf)


def test_large_inputs_are_drawn_again_and_a_step_out_of_memory_is_tried_again(tmp_path, monkeypatch):
    expected = ruling_on(write(tmp_path / "p.py", "return x.add_(1).tanh()"))
    monkeypatch.setattr(forward, "_LARGEST_KEPT_BYTES", 0)
    once = "x.dtype == torch.float64 and failures and failures.pop().fail()"
    top = "class Full:\n    def fail(self): raise torch.OutOfMemoryError\nfailures = [Full()] * {}"
    assert (
        ruling_on(write(tmp_path / "p.py", f"{once}; return x.add_(1).tanh()", top=top.format(1))) == expected
    )

    too_large = ruling_on(write(tmp_path / "p.py", f"{once}; return x", top=top.format(2)))
    assert too_large.error == "it does not fit the device: its run against fp64 ran out of memory"
    assert (too_large.refereeable, too_large.ignores_inputs) == (None, False)
    unseeded = ruling_on(write(tmp_path / "p.py", **CASES["unseeded inputs"][0]))
    assert "do not repeat" in unseeded.error


def test_a_random_model_whose_second_run_fails_gets_no_verdict(tmp_path):
    body = f"assert torch.initial_seed() == {forward.FIRST_TRIAL}; return x + torch.rand_like(x)"
    ruling = ruling_on(write(tmp_path / "p.py", body))
    assert ruling.error.startswith("its second run raised") and ruling.refereeable is None


def test_a_record_with_no_findings_is_an_obstacle():
    assert "not compared" in Ruling("p", "", "p.py", "", "cpu", "").obstacle


@pytest.fixture(scope="module")
def executor():
    with Executor("cpu") as executor:
        yield executor


def complete(executor, paths, out=None, deadline=math.inf):
    queue = run.RefereeQueue([ModelFile.at(path) for path in paths], out)
    queue.complete(executor, deadline, lambda *_: None)
    return queue


def test_a_bad_file_gets_one_line_and_the_run_goes_on(executor, tmp_path):
    bad = {
        "importing it raised ModuleNotFoundError": {"top": "import no_such_module"},
        "importing it raised SyntaxError": {"top": "def"},
        "importing it raised SystemExit": {"top": "raise SystemExit(1)"},
        "building its model and inputs raised ZeroDivisionError": {"init": "1 / 0"},
        "its reference raised ValueError: one": {"forward": "raise ValueError('one\\ntwo')"},
        "returns no tensor": {"forward": "return None"},
        "it ended its worker: Aborted": {"forward": "os.abort()"},
        "it does not fit the device: it needs at least": {
            "inputs": "torch.empty(2**45)",
            "forward": "return x",
        },
        "it does not fit the device: its reference": {"forward": "return torch.empty(2**45)"},
    }
    paths = [write(tmp_path / f"{n}.py", **source) for n, source in enumerate(bad.values())]
    *failed, last = complete(executor, [*paths, write(tmp_path / "sound.py")]).rulings
    for reason, ruling in zip(bad, failed, strict=True):
        assert reason in ruling.error and "\n" not in ruling.error
        assert ruling.refereeable is None
    assert last.refereeable


def test_a_hang_is_a_result_but_the_time_limit_is_none(executor, tmp_path, monkeypatch):
    hangs, out = write(tmp_path / "hangs.py", "time.sleep(600)"), tmp_path / "out.json"
    stopped = complete(executor, [hangs], out, deadline=time.monotonic() + 0.2)
    assert (stopped.stopped, read_rulings(out)) == ("the time limit was reached", [])
    monkeypatch.setattr(run, "_SILENT_SECONDS", 0.2)
    assert complete(executor, [hangs], out).rulings[0].error.startswith("it hung")


def test_a_file_leaves_nothing_to_the_next(executor, tmp_path):
    paths = [write(tmp_path / "a" / "sets.py", top="torch.set_default_dtype(torch.float64)")]
    for folder, scale in ("a", 1), ("b", 0):
        top = "from neighbour import SCALE\nassert torch.get_default_dtype() == torch.float32"
        paths.append(write(tmp_path / folder / "uses.py", "return x * SCALE", top=top))
        (tmp_path / folder / "neighbour.py").write_text(f"SCALE = {scale}")
    assert [ruling.zeros_pass for ruling in complete(executor, paths).rulings] == [False, False, True]


def test_a_change_to_a_module_that_it_imports_is_measured_again(executor, tmp_path):
    path = write(tmp_path / "p.py", "return x * SCALE", top="from its_scale import SCALE")
    for scale, zeros_pass in ("1", False), ("0.0", True):
        (tmp_path / "its_scale.py").write_text(f"SCALE = {scale}")
        assert complete(executor, [path], tmp_path / "out.json").rulings[0].zeros_pass is zeros_pass


def test_so_is_a_change_to_a_file_or_a_variable_that_it_reads(executor, tmp_path, monkeypatch):
    data, out = tmp_path / "scale.txt", tmp_path / "out.json"
    top = f"import os\nSCALE = float(open({str(tmp_path)!r} + '/scale.txt').read())\nos.environ.get('UNSET')"
    path = write(tmp_path / "p.py", "return x * SCALE", top=top)
    for scale, zeros_pass in ("1", False), ("0", True):
        data.write_text(scale)
        assert complete(executor, [path], out).rulings[0].zeros_pass is zeros_pass
    assert complete(executor, [path], out).measured == 0
    monkeypatch.setenv("UNSET", "1")
    assert complete(executor, [path], out).measured == 1


def test_two_runs_with_one_file_keep_each_other_s_rulings(executor, tmp_path):
    out = tmp_path / "out.json"
    slower = run.RefereeQueue([ModelFile.at(write(tmp_path / "a.py"))], out)
    complete(executor, [write(tmp_path / "b.py")], out)
    slower.complete(executor, math.inf, lambda *_: None)
    assert [ruling.problem for ruling in read_rulings(out)] == ["a", "b"]


def test_a_rerun_measures_only_what_is_lacking_or_changed(executor, tmp_path):
    out = tmp_path / "out.json"
    kept, changed = write(tmp_path / "kept.py", "return x.log().log()"), write(tmp_path / "changed.py")
    first = complete(executor, [changed, kept], out)
    assert read_rulings(out) == first.rulings
    assert first.rulings[1].reference_margin == math.inf
    assert complete(executor, [changed, kept], out).measured == 0

    write(changed, "return x * 0")
    assert complete(executor, [changed], out).measured == 1
    assert [ruling.zeros_pass for ruling in read_rulings(out)] == [True, False]

    write_rulings(out, [dataclasses.replace(first.rulings[0], device="another card")])
    with pytest.raises(InputError, match="measured on another card"):
        complete(executor, [kept], out)


@pytest.mark.parametrize(
    "content",
    [
        "notes",
        "[]",
        '{"format": "kernelmut-referee", "format_version": 99, "problems": []}',
        '{"format": "kernelmut-referee", "format_version": 1, "problems": [{"problem": 3}]}',
        json.dumps({"format": "kernelmut-referee", "format_version": 1, "problems": [{"constant": 10**400}]}),
    ],
)
def test_a_file_that_is_not_ours_is_not_overwritten(content, tmp_path):
    out = tmp_path / "out.json"
    out.write_text(content)
    with pytest.raises(InputError, match=r"out\.json"):
        api.referee(write(tmp_path / "p.py"), out=out)
    assert out.read_text() == content


def test_bad_arguments_name_their_cause(tmp_path):
    for cause, arguments in {
        "no file or folder": {"targets": tmp_path / "missing.py"},
        "no file that defines Model": {"targets": tmp_path},
        "no KernelBench checkout": {"kernelbench": tmp_path},
        "needs a problem file": {"out": tmp_path / "out.json"},
    }.items():
        with pytest.raises(InputError, match=cause):
            api.referee(**arguments)


def kernelmut(*arguments):
    """Fails if the command's own process imports torch."""
    program = "import sys; sys.modules['torch._C'] = None; from kernelmut.cli.main import main; main()"
    command = [sys.executable, "-c", program, "referee", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_command_measures_a_checkout(tmp_path):
    write(tmp_path / "level1" / "2_Sound.py")
    write(tmp_path / "level1" / "10_Faint.py", "return x / 1e5")
    write(tmp_path / "level3" / "1_Cancels.py", **CASES["cancellation"][0])
    write(tmp_path / "level4" / "1_Left_out.py")
    ran = kernelmut("--kernelbench", tmp_path, "--device", "cpu", "--out", tmp_path / "out.json", "--json")
    found = [(each["problem"], each["zeros_pass"], each["refereeable"]) for each in json.loads(ran.stdout)]
    assert found == [("L1/2", False, True), ("L1/10", True, True), ("L3/1", False, False)]
    assert ran.returncode == 3
    assert "L3/1: with TF32 off, its reference is" in ran.stderr

    rulings, console = read_rulings(tmp_path / "out.json"), Console(record=True, width=100)
    assert str(tmp_path) not in repr(rulings)
    console.print(*referee_view(rulings * 2), sep="\n")
    shown = console.export_text()
    assert "no TF32" in shown and "L1/10" in shown and "L3/1" in shown and "L1/2" not in shown


def test_the_shipped_results_cover_the_benchmark_on_a_gpu():
    ran = kernelmut("--json")
    assert ran.returncode == 0, ran.stderr
    rulings = json.loads(ran.stdout)
    sizes = {"L1": 100, "L2": 100, "L3": 50}
    ids = [f"{level}/{n + 1}" for level, size in sizes.items() for n in range(size)]
    assert [ruling["problem"] for ruling in rulings] == ids
    [device] = {ruling["device"] for ruling in rulings}
    assert device != "cpu"
    for ruling in rulings:
        measured = [ruling[key] for key in ("reference_margin", "reference_margin_no_tf32", "zeros_pass")]
        assert ruling["error"] or None not in measured


def test_the_shipped_results_are_filtered_by_level_and_id():
    softmax, cross_entropy, *level_3 = api.referee(["l3", "L1/95", "L1/23"]).problems
    assert softmax.zeros_pass and cross_entropy.cast_error and len(level_3) == 50
    with pytest.raises(InputError, match="unknown KernelBench problem"):
        api.referee("L1/101")
