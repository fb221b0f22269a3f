"""Each fault is listed once, an allowance comes from the problem alone, and a pass needs the whole plan."""

import pytest
from candidates import RELU_FUNCTION, check, function, kinds, only_failure, problem, with_backward


def layers(result):
    return [failure.layer for failure in result.failures]


def test_a_slip_does_not_hide_a_gross_fault(checker, tmp_path):
    candidate = function(
        tmp_path, "return relu(x[:, : x.shape[1] // 16 * 16 or 1].contiguous()).sum(1) * 1.0005"
    )
    result = checker.check(candidate, problem(tmp_path, "x.relu().sum(1)"), probes=8)
    errors = [failure.evidence.statistics.error for failure in result.failures]
    assert [failure.beyond for failure in result.failures] == [[], ["sizes"]]
    assert errors[0] < 1e-3 < 0.1 < errors[1]


def test_one_fault_is_listed_once(checker, tmp_path):
    candidate = function(
        tmp_path, "return Relu.apply(x) * 2", before=RELU_FUNCTION.format("dy.contiguous().mul(x > 0)")
    )
    result = checker.check(candidate, problem(tmp_path), keep_going=True, invariants=["non-negative"])
    assert layers(result) == ["fp64"]


def test_overwriting_the_upstream_gradient_can_be_allowed_alone(checker, tmp_path):
    right = with_backward(tmp_path, "dy.contiguous().mul_(x > 0)")
    assert layers(check(checker, right, problem(tmp_path), diagnose=True)) == ["upstream-gradient"]
    assert check(checker, right, problem(tmp_path), skip=["upstream-gradient"]).verdict == "pass"
    wrong = with_backward(tmp_path, "dy.contiguous().mul_(x > 0.5)")
    assert layers(check(checker, wrong, problem(tmp_path), diagnose=True)) == [
        "gradients",
        "upstream-gradient",
    ]


def test_a_known_approximation_can_be_allowed_alone(checker, tmp_path):
    reference = problem(tmp_path, "nn.functional.gelu(torch.relu(x) - 2)")
    body = "return nn.functional.gelu(relu(x) - 2, approximate='tanh')"
    assert layers(check(checker, function(tmp_path, body), reference, diagnose=True)) == ["approximation"]
    result = check(checker, function(tmp_path, body), reference, skip=["approximation"])
    assert (result.verdict, result.narrowed) == ("pass", ["--skip approximation", "--probes 3"])
    slipped = function(tmp_path, body + " * 1.001")
    assert check(checker, slipped, reference, skip=["approximation"]).verdict == "fail"


def test_half_arithmetic_needs_the_problem_or_the_user_to_allow_it(checker, tmp_path):
    reference, half = problem(tmp_path), "return relu(x.half()).float()"
    failure = only_failure(check(checker, function(tmp_path, half), reference))
    assert (failure.layer, "Nothing else fails at that precision" in failure.message) == ("precision", True)
    result = check(checker, function(tmp_path, half), reference, skip=["precision"], probes=12)
    assert (result.verdict, "reduced-precision" in kinds(result)) == ("pass", True)
    failure = only_failure(check(checker, function(tmp_path, half + " * 1.05"), reference))
    assert (failure.layer, "wrong for that too" in failure.message) == ("fp64", True)
    in_half = problem(tmp_path, "torch.relu(x.half()).float()")
    assert check(checker, function(tmp_path, half), in_half).verdict == "pass"


def test_a_dead_half_tensor_buys_no_allowance(checker, tmp_path):
    candidate = function(tmp_path, "x.half() + 1\nreturn relu(x) * 1.002")
    assert check(checker, candidate, problem(tmp_path)).verdict == "fail"


def test_precision_casts_inputs_and_weights(checker, tmp_path):
    reference = problem(
        tmp_path, "torch.relu(x * self.w)", layers="self.w = nn.Parameter(torch.randn(features))"
    )
    candidate = function(
        tmp_path,
        before="def scaled(x, w):\n    assert x.dtype == w.dtype == torch.half\n    return relu(x * w)",
    )
    candidate = candidate.replace(":solve", ":scaled")
    assert check(checker, candidate, reference, precision="fp16").verdict == "pass"
    assert only_failure(check(checker, candidate, reference)).layer == "runs"


def test_sizes_that_cannot_run_here_leave_it_incomplete(checker, tmp_path, device):
    reference = problem(tmp_path, draw="torch.rand(4096, 1000)")
    result = check(checker, function(tmp_path), reference)
    assert result.verdict == ("incomplete" if device == "cpu" else "pass")
    assert [gap.option for gap in result.gaps] == ["--allow-scaled"] * (device == "cpu")
    assert check(checker, function(tmp_path), reference, allow_scaled=True).verdict == "pass"


MISTAKES = {
    "a name that mentions CUDA": {"body": "return relu_cuda(x)"},
    "a message that mentions a GPU": {"body": "raise RuntimeError('CUDA out of memory on this GPU')"},
    "a function that Triton lacks": {"edit": ("tl.maximum(x, 0.0)", "tl.math.relu(x)")},
    "Python that Triton does not compile": {"edit": ("    tl.store", "    while True: break\n    tl.store")},
    "a refusal of other values": {"body": "assert x.min() >= 0\nreturn relu(x)"},
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_no_need_for_a_gpu(checker, tmp_path, name):
    result = check(checker, function(tmp_path, **MISTAKES[name]), problem(tmp_path), official_sizes=True)
    assert only_failure(result).layer == "runs"


def test_a_missing_name_fails_even_where_the_official_sizes_cannot_run(checker, tmp_path):
    candidate = function(tmp_path, **MISTAKES["a function that Triton lacks"])
    reference = problem(tmp_path, draw="torch.rand(4096, 1000)")
    assert only_failure(check(checker, candidate, reference)).layer == "runs"


def test_a_worker_that_is_killed_from_outside_is_not_the_candidates_fault(checker, tmp_path):
    body = f"""mark = pathlib.Path({str(tmp_path / "mark")!r})
if not mark.exists():
    mark.touch()
    os.kill(os.getpid(), signal.SIGKILL)
return relu(x)"""
    candidate = function(tmp_path, body, before="import os, pathlib, signal")
    assert check(checker, candidate, problem(tmp_path)).verdict == "pass"


IN_CUDA = '''
relu_in_cuda = torch.cuda._compile_kernel("""
__global__ void relu(const float* x, float* y, int n) {
    int at = blockIdx.x * blockDim.x + threadIdx.x;
    if (at < n) y[at] = fmaxf(x[at], 0.0f);
}""", "relu")

def launched(x):
    x = x.contiguous()
    y = torch.empty_like(x)
    relu_in_cuda((triton.cdiv(x.numel(), 256), 1, 1), (256, 1, 1), [x, y, x.numel()])
    return y
'''


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("body", "failed"),
    [
        ("return launched(x)", []),
        ("launched(x)\nreturn x.relu()", ["launch"]),
        ("return x.relu()", ["launch"]),
    ],
)
def test_launches_are_seen_in_any_language(checker, tmp_path, body, failed):
    result = check(checker, function(tmp_path, body, before=IN_CUDA), problem(tmp_path))
    assert (result.verdict, layers(result)) == ("fail" if failed else "pass", failed), result
