"""`check` gives a candidate only inputs that its operator is meant for."""

import pytest
from candidates import check, function, kinds, problem

STRICT_POOL = """data, offsets = x[0], x[1].tolist()
if offsets[-1] != len(data) or offsets != sorted(offsets):
    return relu(data) * 0
return torch.stack([relu(data)[a:b].sum(0) for a, b in zip(offsets, offsets[1:])])"""
PACKED = {
    "written out": "[torch.randn(70, 3), torch.tensor([0, 9, 30, 70])]",
    "cut at random": "[torch.randn(70, 3), torch.tensor([*sorted(torch.randperm(70)[:3].tolist()), 70])]",
    "sorted draws": "[torch.randn(70, 3), torch.cat([torch.randint(70, (3,)).msort(), torch.tensor([70])])]",
    "that set the size": "(lambda o: [torch.randn(int(o[-1]), 3), o])(torch.randint(1, 30, (4,)).cumsum(0))",
}


@pytest.mark.parametrize("name", PACKED)
def test_offsets_keep_the_size_that_they_point_into(checker, tmp_path, name):
    formula = "torch.stack([x[0].relu()[a:b].sum(0) for a, b in zip(x[1].tolist(), x[1].tolist()[1:])])"
    reference = problem(tmp_path, formula, draw=PACKED[name])
    result = check(checker, function(tmp_path, STRICT_POOL), reference, probes=10)
    assert (result.verdict, "held-fixed" in kinds(result)) == ("pass", name != "written out"), result
    assert (
        check(checker, function(tmp_path, STRICT_POOL.replace("a:b", "a:b - 1")), reference).verdict == "fail"
    )


@pytest.mark.parametrize("lengths", ["torch.randint(20, 51, (6, 1))", "(torch.rand(6, 1) * 50).long()", "40"])
def test_no_axis_becomes_shorter_than_its_lengths(checker, tmp_path, lengths):
    kept = "(torch.arange(x[0].shape[1], device=x[0].device) < x[1])"
    reference = problem(tmp_path, f"x[0].relu() * {kept}", draw=f"[torch.rand(6, 60), {lengths}]")
    body = f"return relu(x[0]) * {kept} * bool(torch.as_tensor(x[1]).max() <= x[0].shape[1])"
    assert check(checker, function(tmp_path, body), reference, probes=12).verdict == "pass"


def test_query_heads_stay_a_multiple_of_key_heads(checker, tmp_path):
    heads = "torch.arange(x[0].shape[1], device=x[0].device)"
    formula = f"torch.relu(x[0] + x[1][:, {heads} * x[1].shape[1] // x[0].shape[1]])"
    reference = problem(tmp_path, formula, draw="[torch.rand(6, 16, 8), torch.rand(6, 4, 8)]")
    group = "max(1, x[0].shape[1] // x[1].shape[1])"
    body = f"return relu(x[0] + x[1][:, ({heads} // {group}).clamp(max=x[1].shape[1] - 1)])"
    assert check(checker, function(tmp_path, body), reference, probes=12).verdict == "pass"


@pytest.mark.parametrize(
    "formula", ["{}(x[:-1])", "{}(x.index_select(0, torch.arange(3, device=x.device) * 2))", "{}(x.T @ x)"]
)
def test_our_own_trials_of_other_sizes_are_never_the_candidates_fault(checker, tmp_path, formula):
    candidate = function(tmp_path, "return " + formula.format("relu"))
    assert check(checker, candidate, problem(tmp_path, formula.format("torch.relu"))).verdict == "pass"


def test_an_axis_varies_although_it_equals_a_pinned_one_by_chance(checker, tmp_path):
    formula = "{}(x[0] * torch.arange(16, device=x[0].device) + x[1][:, None])"
    reference = problem(
        tmp_path, formula.format("torch.relu"), draw="[torch.rand(4, 16, 16), torch.rand(4, 16)]"
    )
    right = formula.format("relu")
    assert check(checker, function(tmp_path, f"return {right}"), reference).verdict == "pass"
    wrong = function(tmp_path, f"return {right} * (x[0].shape[1] == 16)")
    assert check(checker, wrong, reference).verdict == "fail"
