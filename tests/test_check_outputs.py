"""`check` compares every part of a result, and only what the problem defines."""

import pytest
from candidates import check, function, only_failure, problem, with_backward

RESULTS = {
    "imaginary parts": ("torch.complex({r}, x)", "torch.complex({r}, -x)", "fp64"),
    "a plain number": ("{r}, float(x.sum())", "{r}, -1.0", "fp64"),
    "a count": ("{r}, x.numel()", "{r}, x.numel() + 1", "fp64"),
    "a dictionary's keys": ("dict(y={r})", "dict(z={r})", "shape"),
    "a text": ("{r}, 'rows'", "{r}, 'columns'", "shape"),
    "the low bits of an int64": ("{r}, (x > 2).long() + 2**60", "{r}, (x > 2).long() + 2**60 + 1", "fp64"),
    "an infinity": ("{r}.tril().log()", "{r}.tril().log().clamp(min=-1e30)", "non-finite"),
    "a value beside an infinity": ("{r}.tril().log()", "{r}.tril().log() + 0.1", "fp64"),
    "a value beside a NaN": ("({r} - 0.5).sqrt()", "({r} - 0.5).sqrt() * 1.1", "fp64"),
    "rounded values": ("({r} * 50).round()", "({r} * 50).floor()", "fp64"),
    "rounded integers": ("({r} * 50).round().int()", "({r} * 50).int()", "fp64"),
}


@pytest.mark.parametrize("name", RESULTS)
def test_each_part_of_a_result_is_compared(checker, tmp_path, name):
    right, wrong, layer = RESULTS[name]
    reference = problem(tmp_path, right.format(r="torch.relu(x)"))
    result = check(checker, function(tmp_path, "return " + right.format(r="relu(x)")), reference)
    assert result.verdict == "pass", result
    failure = only_failure(
        check(checker, function(tmp_path, "return " + wrong.format(r="relu(x)")), reference)
    )
    assert failure.layer == layer


def test_complex_inputs_have_imaginary_parts(checker, tmp_path):
    reference = problem(
        tmp_path, "torch.relu(x.real + x.imag)", draw="torch.randn(8, 32, dtype=torch.cfloat)"
    )
    assert check(checker, function(tmp_path, "return relu(x.real + x.imag)"), reference).verdict == "pass"
    assert check(checker, function(tmp_path, "return relu(x.real + 0)"), reference).verdict == "fail"


def test_an_input_that_the_reference_fills_is_a_result(checker, tmp_path):
    reference = problem(
        tmp_path, "x[1].copy_(x[0].relu()).sum()", draw="[torch.rand(8, 32), torch.rand(8, 32)]"
    )
    assert check(checker, function(tmp_path, "return relu(*x).sum()"), reference).verdict == "pass"
    assert check(checker, function(tmp_path, "return relu(x[0]).sum()"), reference).verdict == "fail"


def test_an_object_that_cannot_be_compared_is_unrefereeable(checker, tmp_path):
    result = check(
        checker, function(tmp_path, "return relu(x), object()"), problem(tmp_path, "x.relu(), object()")
    )
    assert (result.verdict, "cannot be compared" in result.reason) == ("unrefereeable", True)


def test_what_lies_outside_the_domain_is_not_judged(checker, tmp_path):
    candidate = function(tmp_path, "return relu(x).sqrt()")
    assert check(checker, candidate, problem(tmp_path, "x.sqrt()"), probes=8).verdict == "pass"


@pytest.mark.parametrize("large", [False, True])
def test_a_write_to_an_integer_input_is_seen(checker, tmp_path, monkeypatch, large):
    monkeypatch.setattr("kernelmut.workflows.check.plan.SMALL_ELEMENTS", 2**10 if large else 2**23)
    draw = "[torch.rand(64, 32), torch.randint(0, 2, (64, 32))]"
    reference = problem(tmp_path, "torch.relu(x[0]) * x[1]", draw=draw)
    body = "y = relu(x[0]) * x[1]\nif len(y) == 64: x[1][40, 7] += 2\nreturn y"
    failure = only_failure(check(checker, function(tmp_path, body), reference))
    assert (failure.layer, "input 2" in failure.message) == ("memory", True)


def test_ties_may_go_either_way_even_where_saturation_makes_them(checker, tmp_path):
    reference = problem(tmp_path, "tuple((x.relu() * 40).sigmoid().topk(2))", draw="torch.randn(8, 32)")
    body = "top = (relu(x) * 40).sigmoid().flip(1).topk(2)\nreturn top.values, x.shape[1] - 1 - top.indices{}"
    assert check(checker, function(tmp_path, body.format("")), reference, probes=12).verdict == "pass"
    assert check(checker, function(tmp_path, body.format(" + 1")), reference, probes=12).verdict == "fail"


def test_a_tie_does_not_excuse_an_index_that_is_given_twice(checker, tmp_path):
    reference = problem(tmp_path, "x.relu().sign().topk(2).indices", draw="torch.rand(8, 32)")
    body = "return relu(x).sign().topk(2).indices[:, :1].repeat(1, 2)"
    assert only_failure(check(checker, function(tmp_path, body), reference)).layer == "fp64"


def test_large_logits_may_round_in_another_order(checker, tmp_path):
    formula = "(x.relu() @ x.T * 0.3).softmax(-1) @ x"
    body = "return ((relu(x) * 0.3).flip(1) @ x.flip(1).T).softmax(-1) @ x"
    result = check(checker, function(tmp_path, body), problem(tmp_path, formula), probes=None)
    assert result.verdict == "pass", result


def test_a_wrong_gradient_names_its_tensor(checker, tmp_path):
    failure = only_failure(check(checker, with_backward(tmp_path, "dy"), problem(tmp_path)))
    assert "of the gradient of input 1 (x) are wrong" in failure.message


@pytest.mark.parametrize(
    "edit", [("y = torch.empty_like", "y = torch.no_such"), ("tl.maximum(x, 0.0)", "tl.no_such(x)")]
)
def test_an_error_names_its_file_and_line(checker, tmp_path, edit):
    failure = only_failure(check(checker, function(tmp_path, edit=edit), problem(tmp_path)))
    lines = (tmp_path / "candidate.py").read_text().splitlines()
    [line] = (number for number, text in enumerate(lines, 1) if "no_such" in text)
    assert failure.message.endswith(f"(candidate.py:{line})")


@pytest.mark.parametrize(("most", "verdict"), [(1e30, "pass"), (20, "fail")])
def test_an_output_that_rounding_swamps_hides_no_fault_in_another(checker, tmp_path, most, verdict):
    "The second output is ill-conditioned wherever the first is clamped."
    reference = problem(tmp_path, "torch.relu(x), (x**5 * (x > 10)).sin()")
    candidate = function(tmp_path, f"return relu(x).clamp(max={most}), (x**2 * x**3 * (x > 10)).sin()")
    result = checker.check(candidate, reference, skip=["edges"], diagnose=False)
    assert result.verdict == verdict, (result.reason, result.failures)
