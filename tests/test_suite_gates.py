"""`--baseline` on the audit of a test suite, and the survivors that its reports list."""

import json
from pathlib import Path

import pytest
from test_suite_audit import command

KERNEL = """
@triton.jit
def {name}_kernel(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.maximum(tl.load(x_ptr + at, mask=at < n), {floor}), mask=at < n)


class {name}(torch.nn.Module):
    def forward(self, tensors):
        [x] = tensors  # An iterator is not varied, so survivors stay unsearched.
        y = torch.empty_like(x)
        {name}_kernel[(triton.cdiv(x.numel(), 64),)](x, y, x.numel(), BLOCK=64)
        return y
"""
SOURCE = "import torch, triton\nimport triton.language as tl\n" + KERNEL.format(name="Relu", floor=0.0)
TEST = "import torch\nfrom layers import Relu\n\ndef test_relu():\n    x = torch.randn(99)\n    assert {}\n"
AUDIT = "audit layers.py --pytest test_layers.py --rule drop-clamp --workers 1 --device cpu"
REPORT = "report --matrix .kernelmut-pytest --out"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """In a project whose test kills the one mutant, with a baseline in each form."""
    monkeypatch.chdir(tmp_path)
    Path("layers.py").write_text(SOURCE)
    Path("test_layers.py").write_text(TEST.format("torch.equal(Relu()(iter([x])), x.relu())"))

    def words(line):
        return command(monkeypatch, capsys, *line.split())

    Path("audit.json").write_text(words(f"{AUDIT} --json")[1])
    assert words(f"{REPORT} report.json --baseline audit.json")[0] == 0
    return words


def test_a_killed_mutant_that_now_survives_fails_and_every_report_lists_it(run):
    [mutant] = json.loads(Path("report.json").read_text())["protocols"][0]["caught"]
    Path("test_layers.py").write_text(TEST.format("Relu()(iter([x])).any()"))
    code, _, err = run(f"{REPORT} r.md --baseline audit.json")
    assert (code, "test_layers.py has changed" in err) == (4, True)

    code, out, err = run(f"{AUDIT} --baseline audit.json")
    assert (code, f"that it detected before: {mutant}" in err, mutant in out) == (1, True, True)
    for name in ("r.md", "r.xml", "r.sarif", "r.html", "r.json"):
        assert run(f"{REPORT} {name} --baseline report.json")[0] == 1
        assert "layers.py" in (text := Path(name).read_text()) and text.count(mutant) >= 2


def test_a_new_kernel_with_no_test_fails_until_the_baseline_has_it(run):
    Path("layers.py").write_text(SOURCE + KERNEL.format(name="Floor", floor=1.0))
    assert run(f"{REPORT} r.md --baseline audit.json")[0] == 4
    code, out, err = run(f"{AUDIT} --baseline report.json --json")
    assert (code, "no test or input runs some new code" in err) == (1, True)
    Path("audit.json").write_text(out)
    assert run(f"{REPORT} r.md --baseline audit.json")[0] == 0
    assert "| 50.0-100.0% |" in Path("r.md").read_text()

    released = json.loads(Path("report.json").read_text())
    del released["protocols"][0]["untested"]
    Path("released.json").write_text(json.dumps(released))
    code, _, err = run(f"{REPORT} r.md --baseline released.json")
    assert (code, "save the baseline again" in err) == (4, True)


def test_an_audit_and_its_report_agree_when_no_mutant_is_a_fault(run):
    clamped = "tl.maximum(tl.load(x_ptr + at, mask=at < n), 0.0)"
    unused = "x = tl.load(x_ptr + at, mask=at < n)\n    unused = tl.maximum(x, 0.0)\n    tl.store("
    source = SOURCE.replace(clamped, "x * (x > 0)").replace("tl.store(", unused)
    Path("layers.py").write_text(source + "\ndef relu(x):\n    return Relu().forward(iter([x]))\n")
    test = TEST.replace("Relu", "relu").format("torch.equal(relu(x), x.relu())")
    Path("test_layers.py").write_text(test)
    code, out, _ = run(f"{AUDIT} --baseline audit.json --json")
    assert (code, *map(json.loads(out).get, ("mutants", "scored", "not_run"))) == (4, 1, 0, 0)
    assert run(f"{REPORT} r.md --baseline audit.json")[0] == 4
