"""`audit --pytest` on the forms that kernel libraries take: launchers elsewhere, own tuners, CPU tensors."""

from pathlib import Path

import pytest
from test_suite_packages import package  # noqa: F401

from kernelmut import api
from kernelmut.errors import BaselineError
from kernelmut.workflows.pytest_audit import interpreter, run, variation
from kernelmut.workflows.pytest_audit.messages import RunTest
from kernelmut.workflows.pytest_audit.selection import EditSelection, choose_sites

# ruff: noqa: F811

KERNELS = """\
import triton
import triton.language as tl
from .tuner import OwnTuner

@OwnTuner
@triton.jit
def kernel(x_ptr, y_ptr, n, MODE: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, mask=at < n)
    if MODE == "relu":
        x = tl.maximum(x, 0.0)
    if MODE == "capped":
        x = tl.minimum(x, 0.5)
    tl.store(y_ptr + at, x, mask=at < n)
"""
TUNER = """\
import triton

class OwnTuner(triton.runtime.Autotuner):
    def __init__(self, fn):
        configs = [triton.Config({"BLOCK": size}) for size in (1024, 2048)]
        super().__init__(fn, fn.arg_names, configs, ["n"], None, None)
        self.cache = "a database"

    def run(self, *args, **kwargs):
        assert len(self.configs) == 1, "it would time every config, and store the result"
        return self.fn.run(*args, **kwargs, **self.configs[0].kwargs)
"""
LAYERS = """\
import torch
from .kernels import kernel

def activate(x, mode):
    x = x.contiguous()
    y = torch.empty_like(x)
    kernel[lambda meta: (-(-x.numel() // meta["BLOCK"]),)](x, y, x.numel(), mode)
    return y
"""
TESTS = """\
import pytest, torch
from ops.layers import activate

@pytest.mark.parametrize("mode", ["copy", "relu"])
def test_positives(mode):
    x = torch.rand(9, device="{device}")
    assert activate(x, mode).equal(x)
"""


def audit(file, tests, **choices):
    sites = choose_sites([Path(file)], EditSelection(rules=["drop-clamp"])).sites
    faults = EditSelection(ids=[site.edit.id for site in sites if not site.is_harmless])
    request = run.PytestRequest([Path(file)], tests, Path(".audit"), faults, workers=1, **choices)
    return run.audit_suite(request, lambda *_: None)


def test_a_kernel_is_searched_through_its_launcher_with_the_option_that_reaches_it(
    package, device, monkeypatch
):
    for name, text in {"kernels": KERNELS, "tuner": TUNER, "layers": LAYERS}.items():
        Path(f"ops/{name}.py").write_text(text)
    Path("test_layers.py").write_text(TESTS.format(device=device))
    for name in ("ON_GPU", "ON_INTERPRETER"):
        monkeypatch.setattr(variation, name, variation.ON_INTERPRETER._replace(options=1, elements=40))
    tested, untested = audit("ops/kernels.py", "test_layers.py", device=device).edits

    assert "mode='relu'" in tested.witness.call and "mode='capped'" in untested.witness.call
    added = api.synth_pytest("test_added.py", audit=".audit")
    assert (len(added.tests), added.not_killed, added.why_not_run) == (2, [], None)


def test_only_an_audit_with_no_named_device_leaves_the_gpu_for_cpu_tensors(package, monkeypatch):
    real_start, real_ask, devices = run.Interpreter, interpreter.PytestWorker.ask, []

    def start(python, device, *rest):
        devices.append(device)
        return real_start(python, "cpu", *rest)

    def ask(worker, request, *rest):
        if isinstance(request, RunTest) and len(devices) != 2:
            return {"outcome": "failed", "detail": "refused", "needs_interpreter": True}
        return real_ask(worker, request, *rest)

    monkeypatch.setattr(run, "Interpreter", start)
    monkeypatch.setattr(interpreter.PytestWorker, "ask", ask)
    result = audit("ops/strong.py", "test_ops.py", searches=False)
    assert (devices, result.detected, result.passes_cpu_tensors) == (["auto", "cpu"], 1, True)

    with pytest.raises(BaselineError, match="refused"):
        audit("ops/weak.py", "test_ops.py", device="cpu", searches=False)


@pytest.mark.gpu
def test_a_suite_of_cpu_tensors_is_audited_on_a_machine_with_a_gpu(package):
    result = audit("ops/weak.py", "test_ops.py")

    assert result.passes_cpu_tensors and "interpreter" in result.device
    assert (result.funnel["witnessed"], audit("ops/weak.py", "test_ops.py").reused) == (1, 1)
    added = api.synth_pytest("test_added.py", audit=".audit")
    assert (added.not_killed, added.why_not_run) == ([], None)
    assert audit("ops/weak.py", "test_added.py", device="cuda", searches=False).detected == 1
