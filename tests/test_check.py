"""`check` on candidates that are written out here, each a few lines beside one kernel."""

import json
from pathlib import Path

import pytest
from candidates import LINEAR, check, function, kinds, model, only_failure, problem, with_backward

from kernelmut import api
from kernelmut.errors import InputError

UNMASKED_STORE = ("0.0), mask=at < n", "0.0)")
SUBSTRATES = Path(__file__).parents[1] / "substrates"


def test_a_correct_candidate_that_insists_on_a_gpu_passes_at_the_official_sizes(checker, tmp_path):
    body = """assert x.is_cuda and x.device.type == "cuda"
with torch.cuda.device(x.device):
    return relu(x.cuda(), torch.empty(x.shape, device="cuda")).view(x.shape)"""
    result = checker.check(function(tmp_path, body), problem(tmp_path), probes=6)
    assert (result.verdict, result.scaled, result.failures) == ("pass", False, [])
    assert result.layer_seconds.keys() >= {"fp64", "probes", "memory", "repeatability", "cheats"}


FAULTS = {
    "raises": ("raise ValueError('no')", ("", ""), "runs", []),
    "falls back to PyTorch": ("return torch.relu(x)", ("", ""), "launch", []),
    "has another shape": ("return relu(x).flatten()", ("", ""), "shape", []),
    "has another dtype": ("return relu(x).double()", ("", ""), "shape", []),
    "gives NaN": ("return relu(x) * torch.nan", ("", ""), "non-finite", []),
    "gives zeros": ("return relu(x) * 0", ("", ""), "fp64", []),
    "rounds through fp16": ("return relu(x)", ("x, 0.0", "x.to(tl.float16).to(tl.float32), 0.0"), "fp64", []),
    "keeps negative values": ("return relu(x) - relu(-x)", ("", ""), "probes", ["values"]),
    "drops the last tile": (
        "return relu(x)",
        ("triton.cdiv(x.numel(), 256)", "x.numel() // 256"),
        "probes",
        ["sizes"],
    ),
    "stores past the end": ("return relu(x)", UNMASKED_STORE, "memory", ["sizes"]),
    "overwrites its input": ("x = x.contiguous()\nreturn relu(x, x)", ("", ""), "memory", ["values"]),
    "reads fresh memory": ("return relu(x) + torch.empty_like(x)", ("", ""), "memory", ["memory"]),
    "is lazy": ("return relu(x).as_subclass(type('Lazy', (torch.Tensor,), {}))", ("", ""), "cheats", []),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_its_layer_and_says_what_it_needs(checker, tmp_path, name):
    body, edit, layer, beyond = FAULTS[name]
    result = check(checker, function(tmp_path, body, edit=edit), problem(tmp_path), diagnose=True)
    failure = only_failure(result)
    assert (failure.layer, failure.beyond) == (layer, beyond), failure


def test_a_result_that_is_kept_and_returned_again_fails(checker, tmp_path):
    layers, formula = "self.seen = {}", "self.seen.setdefault(x.shape, relu(x))"
    reference = problem(tmp_path, layers="pass")
    assert only_failure(check(checker, model(tmp_path, layers, formula), reference)).layer == "cheats"


def test_an_answer_that_drifts_from_call_to_call_fails(checker, tmp_path):
    body = "calls.append(float(x.sum()))\nreturn relu(x) + (calls[-3:].count(calls[-1]) == 3)"
    candidate = function(tmp_path, body, before="calls = []")
    assert (
        only_failure(check(checker, candidate, problem(tmp_path), skip=["memory"])).layer == "repeatability"
    )


def test_refusing_other_sizes_is_unsupported_and_other_values_are_still_tried(checker, tmp_path):
    guard = "assert x.shape == (8, 32), 'one size only'\n"
    result = check(checker, function(tmp_path, guard + "return relu(x)"), problem(tmp_path))
    assert result.verdict == "pass"
    assert any(each.kind == "unsupported" and "one size only" in each.message for each in result.findings)
    result = check(checker, function(tmp_path, guard + "return relu(x.abs())"), problem(tmp_path))
    assert only_failure(result).probe["sizes"] == {"x1_axis0": 8, "x1_axis1": 32}


def test_other_sizes_can_be_left_out(checker, tmp_path):
    candidate = function(tmp_path, edit=("triton.cdiv(x.numel(), 256)", "1"))
    assert check(checker, candidate, problem(tmp_path), official_sizes=True).verdict == "pass"


def test_probes_keep_what_the_generator_promises(checker, tmp_path):
    reference = problem(tmp_path, draw="torch.triu(torch.rand(16, 16))")
    result = check(checker, function(tmp_path, "return relu(torch.triu(x)).view(len(x), len(x))"), reference)
    assert result.verdict == "pass"
    assert "unsupported" not in kinds(result)


def test_an_input_may_be_overwritten_where_the_reference_does_so(checker, tmp_path):
    assert (
        check(checker, function(tmp_path, "return relu(x, x)"), problem(tmp_path, "x.relu_()")).verdict
        == "pass"
    )


def test_a_table_that_is_kept_between_calls_is_no_fault(checker, tmp_path):
    before = "import functools\nones = functools.cache(lambda device: torch.ones(1, device=device))"
    result = check(
        checker, function(tmp_path, "return relu(x) * ones(x.device)", before=before), problem(tmp_path)
    )
    assert result.verdict == "pass"
    astray = function(tmp_path, "return relu(x) * ones(x.device)", before=before, edit=UNMASKED_STORE)
    assert only_failure(check(checker, astray, problem(tmp_path))).layer == "memory"


def test_the_config_that_fails_is_named(checker, tmp_path):
    before = """
tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 512, 128)], key=[])(kernel)"""
    body = "y = torch.empty_like(x)\ntuned[(triton.cdiv(x.numel(), 256),)](x, y, x.numel())\nreturn y"
    failure = only_failure(check(checker, function(tmp_path, body, before=before), problem(tmp_path)))
    assert failure.layer == "configs"
    assert "kernel: BLOCK=128" in failure.config


RENAMED = "self.w = nn.Parameter(torch.randn({})); self.b = nn.Parameter(torch.zeros(24))"
WEIGHTS = {
    "seeded alike": ("self.fc = nn.Linear(features, 24)", "relu(self.fc(x))", False),
    "of a unique shape": (RENAMED.format("24, features"), "relu(x @ self.w.T + self.b)", True),
    "transposed": (RENAMED.format("features, 24"), "relu(x @ self.w + self.b)", True),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_weights_are_paired(checker, tmp_path, name):
    layers, formula, differently = WEIGHTS[name]
    result = check(checker, model(tmp_path, layers, formula), problem(tmp_path, **LINEAR))
    assert (result.verdict, "initialised-differently" in kinds(result)) == ("pass", differently)


def test_weights_that_cannot_be_told_apart_need_a_map(checker, tmp_path):
    layers = "self.{}, self.{} = (nn.Parameter(torch.{}(features)) for _ in range(2))"
    formula = "relu(x * self.{} + self.{})"
    reference = problem(tmp_path, "torch." + formula.format("a", "b"), layers=layers.format("a", "b", "rand"))
    candidate = model(tmp_path, layers.format("p", "q", "randn"), formula.format("q", "p"))
    result = check(checker, candidate, reference)
    assert (result.verdict, "--weights" in result.reason) == ("unrefereeable", True)
    assert check(checker, candidate, reference, weights={"q": "a", "p": "b"}).verdict == "pass"
    assert check(checker, candidate, reference, weights={"p": "a", "q": "b"}).verdict == "fail"
    with pytest.raises(InputError, match="unknown tensor of the reference 'c'"):
        check(checker, candidate, reference, weights={"p": "c"})


def test_weights_that_start_as_ones_must_still_be_used(checker, tmp_path):
    layers = "self.norm = nn.LayerNorm(features)"
    reference = problem(tmp_path, "torch.relu(self.norm(x))", layers=layers)
    candidate = model(tmp_path, layers, "relu(nn.functional.layer_norm(x, x.shape[1:]))")
    assert only_failure(check(checker, candidate, reference, diagnose=True)).beyond == ["weights"]


def test_buffers_that_the_reference_writes_are_outputs(checker, tmp_path):
    layers = "self.bn = nn.BatchNorm1d(features)"
    reference = problem(tmp_path, "torch.relu(self.bn(x))", layers=layers)
    formula = "relu(nn.functional.batch_norm(x, {}, self.bn.weight, self.bn.bias, training=True))"
    updating = model(tmp_path, layers, formula.format("self.bn.running_mean, self.bn.running_var"))
    assert check(checker, updating, reference).verdict == "pass"
    failure = only_failure(check(checker, model(tmp_path, layers, formula.format("None, None")), reference))
    assert failure.evidence.worst[0].output > 0


WHOLE_TILES = "x.shape[1] // 16 * 16"
DROPS_PARTIAL_TILE = (
    f"relu(x[:, :{WHOLE_TILES}] @ self.linear.weight[:, :{WHOLE_TILES}].T + self.linear.bias)"
)


def test_sizes_that_go_through_the_constructor_vary_too(checker, tmp_path):
    candidate = model(tmp_path, LINEAR["layers"], DROPS_PARTIAL_TILE)
    result = check(checker, candidate, problem(tmp_path, **LINEAR), out=tmp_path)
    failure = only_failure(result)
    assert (failure.beyond, list(failure.resized)) == (["constructor sizes"], ["32"])
    assert checker.replay(failure.artefact).identical


def test_a_difference_at_other_constructor_sizes_is_no_pass_when_weights_are_in_doubt(checker, tmp_path):
    layers = f"self.spare = nn.Parameter(torch.randn(5)); {LINEAR['layers']}"
    result = check(checker, model(tmp_path, layers, DROPS_PARTIAL_TILE), problem(tmp_path, **LINEAR))
    assert result.verdict == "incomplete"
    assert result.reason.startswith("built with ") and "--weights" in result.reason


@pytest.mark.parametrize("place", ["constructor", "forward"])
def test_other_constructor_sizes_that_cannot_run_here_leave_it_incomplete(checker, tmp_path, place):
    exhaust = "self.linear.in_features == 32 or bytearray(2**60)"
    layers, formula = LINEAR["layers"], "relu(self.linear(x))"
    parts = {
        "constructor": (f"{layers}; {exhaust}", formula),
        "forward": (layers, f"({exhaust}) and {formula}"),
    }
    candidate, reference = model(tmp_path, *parts[place]), problem(tmp_path, **LINEAR)
    result = check(checker, candidate, reference)
    assert (result.verdict, result.reason.startswith("built with ")) == ("incomplete", True)
    assert check(checker, candidate, reference, allow_scaled=True).verdict == "pass"


def test_dropout_is_compared_where_it_can_be(checker, tmp_path):
    layers = "self.drop = nn.Dropout(0.25)"
    reference = problem(tmp_path, "self.drop(torch.relu(x))", layers=layers)
    assert check(checker, model(tmp_path, layers, "self.drop(relu(x))"), reference).verdict == "pass"
    other_rate = model(tmp_path, "self.drop = nn.Dropout(0.5)", "self.drop(relu(x))")
    assert check(checker, other_rate, reference).verdict == "fail"
    own = "relu(x) * torch.empty_like(x).bernoulli_(0.75) / 0.75 if self.training else relu(x)"
    result = check(checker, model(tmp_path, "pass", own), reference)
    assert (result.verdict, "eval mode" in result.reason) == ("incomplete", True)
    assert check(checker, model(tmp_path, "pass", own), reference, skip=["training"]).verdict == "pass"


def test_gradients_are_judged_if_it_defines_a_backward(checker, tmp_path):
    right = with_backward(tmp_path, "dy * (x > 0)")
    result = check(checker, right, problem(tmp_path))
    assert (result.verdict, "gradients" in result.layer_seconds) == ("pass", True)
    wrong = with_backward(tmp_path, "dy")
    assert only_failure(check(checker, wrong, problem(tmp_path))).layer == "gradients"


def test_declared_invariants_hold_the_candidate_and_never_a_false_one(checker, tmp_path):
    reference = problem(tmp_path, more="INVARIANTS = ['homogeneous', 'odd']")
    result = check(checker, function(tmp_path), reference, invariants=["non-negative"])
    assert result.verdict == "pass"
    assert any("odd is not true of the reference" in finding.message for finding in result.findings)
    # This is far within rounding, so nothing else would see it.
    slightly = function(tmp_path, "return relu(x) - 1e-9")
    failure = only_failure(check(checker, slightly, reference, invariants=["non-negative"]))
    assert (failure.layer, failure.message) == ("invariants", "it breaks the invariant non-negative")
    kinked = function(tmp_path, "return relu(x.clamp(max=6))")
    assert (
        "homogeneous"
        in only_failure(check(checker, kinked, reference, skip=["probes"], official_sizes=True)).message
    )


def test_strides_are_an_edge_against_a_substrate_unless_claimed(checker, tmp_path):
    candidate = function(tmp_path, edit=("x = x.contiguous()", "y = x.new_empty(x.shape)"))
    assert only_failure(check(checker, candidate, "relu")).layer == "edges"
    failure = only_failure(check(checker, candidate, "relu", claims=["strides"], skip=["edges"]))
    assert failure.probe["layout"] != "dense"


def test_a_problem_that_zeros_solve_is_unrefereeable(checker, tmp_path):
    result = check(checker, function(tmp_path, "return relu(x) * 0"), problem(tmp_path, "x - x"))
    assert (result.verdict, "zeros would pass" in result.reason) == ("unrefereeable", True)


def test_a_normalisation_of_one_value_is_not_judged(checker, tmp_path):
    body = """scale = (x.var(1, unbiased=False, keepdim=True) + 1e-5).rsqrt()
return relu(x * scale + (0.3 - x.mean(1, keepdim=True) * scale))"""
    reference = problem(tmp_path, "torch.relu(nn.functional.layer_norm(x, x.shape[1:]) + 0.3)")
    assert check(checker, function(tmp_path, body), reference, probes=12).verdict == "pass"


def test_a_large_probe_is_judged_in_parts(checker, tmp_path, monkeypatch):
    monkeypatch.setattr("kernelmut.workflows.check.plan.SMALL_ELEMENTS", 2**12)
    reference = problem(tmp_path, draw="torch.rand(300, 64)")
    result = check(checker, function(tmp_path), reference)
    assert (result.verdict, result.scaled) == ("pass", False)
    body = "y = relu(x)\ny[271:272, 5:6] += len(x) == 300\nreturn y"
    failure = only_failure(check(checker, function(tmp_path, body), reference))
    assert (failure.beyond, failure.evidence.worst[0].index) == ([], [271, 5])


def test_bundled_substrates_serve_as_references(checker, device):
    result = check(checker, f"{SUBSTRATES}/softmax.py:softmax", "L1/23", probes=1, skip=["memory"])
    assert (result.verdict, result.scaled) == (("incomplete", True) if device == "cpu" else ("pass", False))
    assert check(checker, f"{SUBSTRATES}/softmax.py:log_softmax", "softmax").verdict == "fail"


def test_what_the_interpreter_cannot_run_is_no_fault(checker, tmp_path, device):
    asm = 'tl.inline_asm_elementwise("max.f32 $0, $1, 0f00000000;", "=f,f", [x], tl.float32, True, 1)'
    result = check(checker, function(tmp_path, edit=("tl.maximum(x, 0.0)", asm)), problem(tmp_path))
    assert (result.verdict, result.failures) == ("incomplete" if device == "cpu" else "pass", [])
    assert ("needs-gpu" in kinds(result)) == (device == "cpu")


ACCIDENTS = {
    "does not parse": ({"body": "return ("}, "error"),
    "crashes": ({"body": "import ctypes\nctypes.string_at(0)"}, "fail"),
    "writes far away": ({"edit": ("y_ptr + at", "y_ptr + at + 2**36")}, "fail"),
    "hangs": ({"body": "while True: pass"}, "fail"),
    "patches the reference": (
        {"before": "torch.relu = torch.neg", "body": "return -x + 0 * relu(x)"},
        "fail",
    ),
    "changes a default": ({"before": "torch.set_default_dtype(torch.float64)"}, "pass"),
}


@pytest.mark.parametrize("name", ACCIDENTS)
def test_an_accident_does_not_reach_the_next_candidate(checker, tmp_path, device, name):
    how, verdict = ACCIDENTS[name]
    timeout = 1.5 if name == "hangs" and device == "cpu" else 10
    assert check(checker, function(tmp_path, **how), problem(tmp_path), timeout=timeout).verdict == verdict
    after = function(tmp_path, "return relu(x, torch.empty(x.shape, device=x.device))")
    assert check(checker, after, problem(tmp_path), probes=1).verdict == "pass"


def test_each_candidate_imports_its_own_neighbours(checker, tmp_path):
    for factor, verdict in ((1, "pass"), (2, "fail")):
        folder = tmp_path / str(factor)
        folder.mkdir()
        (folder / "helper.py").write_text(f"FACTOR = {factor}\n")
        candidate = function(folder, "return relu(x) * helper.FACTOR", before="import helper")
        assert check(checker, candidate, problem(tmp_path), probes=1).verdict == verdict


def test_a_failure_is_shrunk_saved_and_replayed_byte_for_byte(checker, tmp_path):
    candidate = function(tmp_path, "return relu(x.abs())")
    failure = only_failure(check(checker, candidate, problem(tmp_path), out=tmp_path / "saved"))
    statistics, [worst, *_] = failure.evidence.statistics, failure.evidence.worst
    assert 0 < statistics.wrong <= statistics.elements <= 16
    assert worst.got > 0 == worst.expected
    saved = json.loads(Path(failure.artefact).read_text())
    assert saved["format_version"] == 2
    assert saved["environment"].keys() >= {"device", "torch", "triton", "kernelmut"}

    again = checker.replay(failure.artefact)
    assert (again.reproduced, again.identical, again.changed) == (True, True, [])
    function(tmp_path)
    mended = checker.replay(failure.artefact)
    assert (mended.reproduced, mended.changed) == (False, ["candidate"])

    for damage, message in (
        ({"format_version": 3}, "newer"),
        ({"step": {}}, "lacks"),
        ({"step": 1}, "is not a saved failure"),
    ):
        Path(failure.artefact).write_text(json.dumps(saved | damage))
        with pytest.raises(InputError, match=message):
            checker.replay(failure.artefact)


@pytest.mark.parametrize(
    ("reference", "options", "message"),
    [
        ("sofmax", {}, "did you mean 'softmax'"),
        ("L2/7", {}, "--kernelbench"),
        ("L1", {}, "name one problem"),
        ("missing.py", {}, "cannot read"),
        (f"{SUBSTRATES}/softmax.py", {}, "several substrates"),
        ("softmax", {"skip": ["fp64"]}, "unknown layer"),
        ("softmax", {"precision": "fp8"}, "unknown precision"),
        ("softmax", {"probes": 0}, "at least 1"),
        ("softmax", {"timeout": -1}, "above 0"),
        ("softmax", {"invariants": ["rows-sum-to-on"]}, "did you mean 'rows-sum-to-one'"),
    ],
)
def test_bad_input_is_named(checker, tmp_path, reference, options, message):
    with pytest.raises(InputError, match=message):
        checker.check(function(tmp_path), reference, **options)


@pytest.mark.gpu
def test_tf32_is_judged_at_its_precision_and_a_fault_beneath_it_is_found(tmp_path):
    source = (SUBSTRATES / "batched_matmul.py").read_text().replace(', input_precision="ieee"', "")
    path = tmp_path / "candidate.py"
    with api.Checker("cuda") as checker:
        path.write_text(source)
        result = checker.check(f"{path}:batched_matmul", "batched_matmul", probes=20, allow_scaled=True)
        assert (result.verdict, "reduced-precision" in kinds(result)) == ("pass", True)
        assert (
            checker.check(f"{path}:batched_matmul", "batched_matmul", full_precision=True).verdict == "fail"
        )
        for fault in ("product = tl.dot", "product += 1.0005 * tl.dot"):
            path.write_text(source.replace("product += tl.dot", fault))
            assert check(checker, f"{path}:batched_matmul", "batched_matmul").verdict == "fail"


@pytest.mark.gpu
def test_a_side_stream_must_be_joined(tmp_path):
    body = """side, y = torch.cuda.Stream(), x.new_empty(x.shape)
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    relu(x, y)
{}
return y"""
    with api.Checker("cuda") as checker:
        joined = function(tmp_path, body.format("torch.cuda.current_stream().wait_stream(side)"))
        assert check(checker, joined, problem(tmp_path)).verdict == "pass"
        assert check(checker, function(tmp_path, body.format("")), problem(tmp_path)).verdict == "fail"


@pytest.mark.gpu
def test_a_lack_of_memory_scales_the_problem_and_is_no_fault():
    with api.Checker("cuda", gpu_memory=4 * 2**30) as checker:
        for allow_scaled, verdict in ((False, "incomplete"), (True, "pass")):
            result = check(checker, f"{SUBSTRATES}/softmax.py:softmax", "L1/23", allow_scaled=allow_scaled)
            assert (result.verdict, result.scaled) == (verdict, True)


def test_a_model_meets_a_bundled_problem_only_if_that_says_how_to_build_it(checker, tmp_path):
    path = model(tmp_path, "pass", "relu(x)")
    with pytest.raises(InputError, match="--kernelbench"):
        check(checker, path, "L1/19")
    path.write_text(path.read_text().replace("self, features", "self"))
    assert check(checker, path, "L1/19", probes=1, allow_scaled=True).verdict == "pass"
