"""An audit tries a user's kernel on the edge inputs that its reference gives a meaning to."""

import pytest

from kernelmut import api
from kernelmut.spec.probes.edges import EdgeTensors, edge_probes, has_edges
from kernelmut.spec.targets.target import bundled_substrate, targets_of

SOURCE = """
import torch, triton
import triton.language as tl
from kernelmut.substrate import Dim, Substrate, Tensor

@triton.jit
def kernel(x_ptr, labels, y_ptr, cols, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * cols + at, at < cols, float("-inf"))
    p = tl.exp(x - tl.max(x))
    y = {body}
    tl.store(y_ptr + row * cols + at, y, at < cols)

def launch(x, labels):
    y = x.new_empty(x.shape)
    kernel[(len(x),)]({x}, labels, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y

def reference(x, labels):
    return {formula}

S = Substrate(
    "s", "launch", "reference", {{"cols": Dim()}},
    {{"x": Tensor(["3", "cols"]), "labels": Tensor(["3"], "index", "cols")}},
    reduces=["cols"], excludes={excludes},
)
"""
SOFTMAX, MASKED_ROWS = "x.softmax(-1)", "x.softmax(-1) * (labels != -100)[:, None]"


def source(body="p / tl.sum(p)", formula=SOFTMAX, x="x.contiguous()", excludes=()):
    return SOURCE.format(body=body, formula=formula, x=x, excludes=list(excludes))


@pytest.fixture
def run(tmp_path, device):
    def result(rules, **parts):
        (tmp_path / "ops.py").write_text(source(**parts))
        return api.run(tmp_path / "ops.py", tmp_path / "matrix", rules=rules, device=device)

    return result


def test_faults_that_only_edge_inputs_expose_are_witnessed_and_get_tests(run, tmp_path):
    body = 'tl.where(x == float("-inf"), 0.0, p / tl.sum(p) + 0 * x)'
    body = f"tl.where(tl.load(labels + row) == -100, 0.0, {body})"
    ran = run(["drop-piecewise-case", "drop-contiguous"], body=body, formula=MASKED_ROWS)
    assert not ran.matrix.suspected_bugs and not ran.matrix.funnel["unwitnessed"]
    suite = api.synth(matrix=tmp_path / "matrix", format="pytest", out=tmp_path / "test_ops.py")
    names = " ".join(test.name for test in suite.tests)
    assert suite.detection == 1 and all(word in names for word in ("masked", "sentinel-100", "views"))


def test_an_original_that_is_wrong_on_edge_inputs_is_reported_unless_they_are_excluded(run):
    wrong = {"body": "p / tl.sum(p) + 0 * x", "formula": MASKED_ROWS, "x": "x"}
    ran = run("drop-store", **wrong)
    assert not ran.run.baseline_failures and ran.matrix.funnel["witnessed"] == 1
    bugs = {bug.edge: (bug.fails_gates, bug.certain) for bug in ran.matrix.suspected_bugs["s"]}
    assert bugs == {"minus-infinity": (True, False), "sentinels": (True, False), "views": (False, False)}
    [left] = run("drop-store", **wrong, excludes=["minus-infinity", "views"]).matrix.suspected_bugs["s"]
    assert left.input.endswith("-100 in labels")


def test_only_a_user_s_kernel_gets_edge_probes(tmp_path):
    [target] = targets_of(source(excludes=["views"]), tmp_path / "ops.py")
    assert has_edges(target) and not has_edges(bundled_substrate("log_softmax"))
    assert {probe.edge_kind for probe in edge_probes(target, EdgeTensors(["x"]))} == {"minus-infinity"}
