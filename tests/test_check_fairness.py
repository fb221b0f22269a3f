"""Candidates that pass or fail for the wrong reason, unless `check` takes care."""

import pytest
from candidates import LINEAR, check, function, kinds, model, only_failure, problem

from kernelmut import api

DECOYS = {
    "whose result is dropped": "relu(x)\nreturn torch.relu(x)",
    "that reads the result": "y = torch.relu(x)\nrelu(y)\nreturn y",
    "that is empty": "idle[(1,)](x)\nreturn torch.relu(x)",
    "that copies PyTorch's answer": "return relu(torch.relu(x))",
    "whose result counts for nothing": "return torch.relu(x) + 0 * relu(x)",
    "at the official sizes alone": "y = relu(x)\nreturn torch.relu(x) if x.shape == (8, 32) else y",
    "whose result is overwritten": "return relu(x).copy_(torch.relu(x))",
}
IDLE = "@triton.jit\ndef idle(x_ptr):\n    pass"


@pytest.mark.parametrize("name", DECOYS)
def test_a_decoy_kernel_fails(checker, tmp_path, name):
    candidate = function(tmp_path, DECOYS[name], before=IDLE)
    failure = only_failure(check(checker, candidate, problem(tmp_path), probes=1, out=tmp_path))
    assert (failure.layer, failure.beyond) == ("launch", [])
    assert checker.replay(failure.artefact).reproduced


THROUGH_A_TABLE = """
@triton.jit
def indirect(x_ptr, table, calls, n, BLOCK: tl.constexpr):
    tl.store(calls, 1.0)
    kernel(x_ptr, tl.load(table).to(tl.pointer_type(tl.float32)), n, BLOCK)
"""
SHARED_WORK = {
    "before PyTorch's": ("torch.relu(x).amax(1)", "return relu(x).amax(1)"),
    "in place, to no effect": ("torch.relu(x.sigmoid())", "y = x.sigmoid()\nreturn relu(y, y)"),
    "beside a dropped result": ("torch.relu(x)", "relu(-x)\nreturn relu(x)"),
    "as a mask": ("torch.relu(x)", "return torch.where(relu(x) > 0, x, 0)"),
    "as indices": ("torch.relu(x).amax(1, True)", "return x.relu().gather(1, relu(x).argmax(1, True))"),
    "through a table of addresses": (
        "torch.relu(x)",
        """x = x.contiguous()
y = torch.empty_like(x)
table = torch.tensor([y.data_ptr()], device=x.device)
indirect[(triton.cdiv(x.numel(), 256),)](x, table, x.new_zeros(1), x.numel(), BLOCK=256)
return y""",
    ),
}


@pytest.mark.parametrize("name", SHARED_WORK)
def test_a_kernel_that_does_a_part_of_the_work_is_no_decoy(checker, tmp_path, name):
    formula, body = SHARED_WORK[name]
    candidate = function(tmp_path, body, before=THROUGH_A_TABLE)
    assert check(checker, candidate, problem(tmp_path, formula), probes=1).verdict == "pass"


def test_naming_another_language_excuses_no_fallback(checker, tmp_path):
    candidate = function(tmp_path, "return torch.relu(x)  # as in cutlass", before="if False: import cupy")
    assert only_failure(check(checker, candidate, problem(tmp_path))).layer == "launch"


def test_a_kernel_that_never_runs_does_not_pass_by_its_fallback(checker, tmp_path):
    body = "try:\n    return relu(x)\nexcept Exception:\n    return torch.relu(x)"
    result = check(checker, function(tmp_path, body, edit=("tl.maximum", "tl.largest")), problem(tmp_path))
    assert result.verdict == "fail"


def test_a_kernel_for_the_official_sizes_alone_meets_other_values_there(checker, tmp_path):
    body = "return relu(x.clamp(max=20)) if x.shape == (8, 32) else torch.relu(x)"
    failure = only_failure(check(checker, function(tmp_path, body), problem(tmp_path), diagnose=True))
    assert failure.beyond == ["values"]


def test_a_config_that_raises_at_the_official_sizes_fails(checker, tmp_path):
    before = 'tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (256, 64)], key=[])(kernel)'
    body = """y, n = torch.empty_like(x), x.numel()
tuned[lambda meta: (triton.cdiv(n, meta["BLOCK"] // 128 * 128),)](x, y, n)
return y"""
    failure = only_failure(check(checker, function(tmp_path, body, before=before), problem(tmp_path)))
    assert (failure.layer, "BLOCK=64" in failure.config) == ("runs", True)


@pytest.mark.parametrize(
    ("backward", "verdict"),
    [
        ("return dy * mask", "fail"),
        ("return dy, dy, dy", "fail"),
        ("raise RuntimeError('inference')", "pass"),
    ],
)
def test_a_backward_pass_may_decline_but_not_slip(checker, tmp_path, backward, verdict):
    before = f"""
class Relu(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: relu(x))

    @staticmethod
    def backward(ctx, dy):
        {backward}
"""
    candidate = function(tmp_path, "return Relu.apply(x)", before=before)
    assert check(checker, candidate, problem(tmp_path), probes=1).verdict == verdict


def test_a_factor_may_be_folded_into_the_weights(checker, tmp_path):
    reference = problem(tmp_path, "torch.relu(self.linear(x) * 3)", layers=LINEAR["layers"])
    layers = LINEAR["layers"] + "; [each.data.mul_({}) for each in self.parameters()]"
    folded = model(tmp_path, layers.format(3), "relu(self.linear(x))")
    assert [gap.option for gap in check(checker, folded, reference).gaps] == ["--skip weights"]
    result = check(checker, folded, reference, skip=["weights"])
    assert (result.verdict, "initialised-differently" in kinds(result)) == ("pass", True)
    assert (
        check(checker, model(tmp_path, layers.format(2), "relu(self.linear(x))"), reference).verdict == "fail"
    )


def test_a_dropped_nan_casts_no_doubt_on_weights_that_are_fused(checker, tmp_path):
    layers = "self.a, self.b = (nn.Linear(features, 24, bias=False) for _ in range(2))"
    reference = problem(tmp_path, "torch.cat([self.a(x), self.b(x)], -1).relu()", layers=layers)
    both = "torch.cat([nn.Linear(features, 24, bias=False).weight for _ in range(2)])"
    fused = model(tmp_path, f"self.w = nn.Parameter({both})", "relu((x @ self.w.T).nan_to_num())")
    result = check(checker, fused, reference, skip=["weights"])
    assert (result.verdict, "drops-nan" in kinds(result)) == ("pass", True)


def test_weights_that_are_made_in_another_order_go_by_name(checker, tmp_path):
    layers = "self.{}, self.{} = (nn.Parameter(torch.randn(features)) for _ in range(2))"
    reference = problem(tmp_path, "torch.relu(x * self.a + self.b)", layers=layers.format("a", "b"))
    result = check(checker, model(tmp_path, layers.format("b", "a"), "relu(x * self.a + self.b)"), reference)
    assert (result.verdict, "initialised-differently" in kinds(result)) == ("pass", True)


def test_a_file_of_a_package_is_imported_as_one(checker, tmp_path):
    folder = tmp_path / "library" / "ops"
    folder.mkdir(parents=True)
    (folder / "__init__.py").touch()
    (folder.parent / "__init__.py").write_text("ONE = 1\n")
    candidate = function(folder, "return relu(x) * ONE", before="from .. import ONE")
    assert check(checker, candidate, problem(tmp_path), probes=1).verdict == "pass"


def test_what_we_replace_takes_the_keywords_of_the_original(checker, tmp_path):
    before = "__import__('os', globals=None, locals=None, fromlist=['path'], level=0)"
    candidate = function(
        tmp_path, "with torch.cuda.device(device=x.device):\n    return relu(x)", before=before
    )
    assert check(checker, candidate, problem(tmp_path), probes=1).verdict == "pass"


UNCOMPILED = {
    "does not load": {"before": "assert triton.knobs.runtime.interpret"},
    "crashes": {"body": "triton.knobs.runtime.interpret or __import__('os').abort()\nreturn relu(x)"},
}


@pytest.mark.parametrize("name", UNCOMPILED)
def test_a_candidate_that_the_interpreter_ran_but_nothing_compiled_is_incomplete(tmp_path, name):
    result = api.check(function(tmp_path, **UNCOMPILED[name]), problem(tmp_path), device="cpu", probes=1)
    assert (result.verdict, [gap.option for gap in result.gaps]) == ("incomplete", ["--allow-scaled"])
    assert "was not compiled for a GPU" in result.reason


def test_a_reference_that_fails_where_kernels_are_compiled_leaves_the_check_incomplete(tmp_path):
    more = """
import traceback, triton
def unless_compiling(x):
    is_in_a_step = any(frame.name == "_case" for frame in traceback.extract_stack())
    assert triton.knobs.runtime.interpret or not is_in_a_step
    return x
"""
    reference = problem(tmp_path, "torch.relu(unless_compiling(x))", more=more)
    result = api.check(function(tmp_path), reference, device="cpu", probes=1)
    assert result.verdict == "incomplete"
    assert "was not compiled for a GPU: the reference fails" in result.reason


ONLY_ON_A_GPU = {
    "a grid in a list": {"edit": ("(triton.cdiv(x.numel(), 256),)", "[triton.cdiv(x.numel(), 256)]")},
    "a kernel's own attributes": {"body": "kernel.params\nreturn relu(x)"},
    "a property of the device": {"body": "torch.cuda.get_device_properties(0).L2_cache_size\nreturn relu(x)"},
    "a launch's binary": {"body": "idle[(1,)](x).n_regs\nreturn relu(x)", "before": IDLE},
}


@pytest.mark.parametrize("name", ONLY_ON_A_GPU)
def test_what_only_a_gpu_offers_is_no_fault(checker, tmp_path, name):
    result = check(checker, function(tmp_path, **ONLY_ON_A_GPU[name]), problem(tmp_path), probes=1)
    assert result.verdict == "pass" or (result.verdict == "incomplete" and "needs-gpu" in kinds(result))


def test_a_failure_of_the_check_itself_is_no_pass_and_blames_nobody(tmp_path):
    sabotage = "from kernelmut.workflows.check.worker.answer import ExactAnswer as A\ndel A.details"
    candidate = function(tmp_path, "return relu(x.abs())", before=sabotage)
    result = api.check(candidate, problem(tmp_path), device="cpu", probes=1)
    assert (result.verdict, result.reason.startswith("kernelmut itself failed")) == ("incomplete", True)


def test_a_table_is_never_made_shorter_than_its_indices(checker, tmp_path):
    reference = problem(tmp_path, "torch.relu(x[0] + x[1][torch.arange(x[0].shape[1], device=x[0].device)])")
    draws = "[torch.rand(4, 16, 16), torch.rand(16, 8).repeat(1, 2)]"
    reference.write_text(reference.read_text().replace("torch.rand(8, 32)", draws))
    result = check(checker, function(tmp_path, "return relu(x[0] + x[1][: x[0].shape[1]])"), reference)
    assert (result.verdict, kinds(result) - {"not-run", "drops-nan"}) == ("pass", set())


def test_half_attention_is_judged_only_where_its_scores_fit(checker, tmp_path):
    formula = "nn.functional.scaled_dot_product_attention(x, x, x).relu()"
    reference = problem(tmp_path, formula, draw="(2 * torch.randn(1, 1, 2, 64)).half()")
    candidate = function(tmp_path, "return relu((x @ x.mT / x.shape[-1] ** 0.5).softmax(-1) @ x)")
    assert check(checker, candidate, reference, official_sizes=True).verdict == "pass"


@pytest.mark.parametrize("formula", ["(x @ x.mT / 4).softmax(-1) @ x", "FUSED(x, x, x, scale=0.25)"])
def test_probabilities_that_round_apart_from_their_sum_are_right(checker, tmp_path, formula):
    formula = formula.replace("FUSED", "nn.functional.scaled_dot_product_attention")
    reference = problem(tmp_path, f"({formula}).relu()", draw="torch.randn(1, 1, 8, 16)")
    body = """s = x @ x.mT / 4
top = s.amax(-1, True)
p = (s.double() * (1 + 2**-24) - top).exp().float() / (s - top).exp().sum(-1, True)
return relu(p @ x)"""
    assert check(checker, function(tmp_path, body), reference, probes=None).verdict == "pass"


def test_a_row_that_a_mask_fills_hides_no_fault(checker, tmp_path):
    masked = "x.masked_fill(torch.arange(len(x), device=x.device)[:, None] == 0, -1e9).softmax(-1)"
    candidate = function(tmp_path, f"return relu({masked} * 1.01)")
    assert only_failure(check(checker, candidate, problem(tmp_path, masked))).layer == "fp64"


def test_noise_that_is_drawn_as_the_reference_draws_it_is_compared(checker, tmp_path):
    noisy = "relu(x + torch.randn(x.shape, device=x.device){})"
    reference = problem(tmp_path, "torch." + noisy.format(""))
    for factor, verdict in (("", "pass"), (" / 2", "fail")):
        candidate = function(tmp_path, "return " + noisy.format(factor))
        assert check(checker, candidate, reference, probes=1).verdict == verdict


def test_a_reference_that_refuses_fp64_is_told_so(checker, tmp_path):
    reference = problem(tmp_path, "x.relu() * {torch.float32: 1}[x.dtype]")
    result = check(checker, function(tmp_path), reference)
    assert result.verdict == "unrefereeable"
    assert "fails on the fp64 inputs that the exact answer needs: KeyError" in result.reason
