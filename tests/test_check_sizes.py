"""`check` varies a problem file's sizes as the file relates them, and finds each way that it draws values."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from candidates import check, function, kinds, only_failure, problem, with_backward

from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.substrate.sizes import size_of
from kernelmut.workflows.check.worker.model_calls import ProblemVariant
from kernelmut.workflows.check.worker.model_task import model_task


def shapes_of(path, device, resized=None):
    """The shapes of the draws, at each size that is planned."""
    task = model_task(ModelFile("p", "", path, str(path)), torch.device(device), resized or {}, None)
    more = task.variations(task.shapes.get("miniature") or task.shapes["sharp"])
    tensors = list(task.target.substrate.tensors.values())[:-1]
    planned = [*task.shapes.values(), *more.shorter, *more.longer]
    return [[[size_of([n], sizes) for n in x.shape] for x in tensors] for sizes in planned]


@pytest.mark.parametrize(
    ("more", "flat"),
    [("H, D = 4, 8", "H * D"), ("H = 2 * 2\nD: int = 8\nwidth = D * H", "width")],
    ids=["in get_inputs", "in a constant"],
)
def test_a_product_of_sizes_follows_its_factors(tmp_path, device, more, flat):
    draw = f"[torch.rand(6, H, D), torch.rand((6, H, D)), torch.rand(6, {flat})]"
    path = problem(tmp_path, "(x[0].sum(-1, keepdim=True) * x[1]).flatten(1) + x[2]", draw, more=more)
    shapes = shapes_of(path, device)
    assert all(a == b and c == [a[0], a[1] * a[2]] for a, b, c in shapes)
    assert all(len({a[axis] for a, _, _ in shapes}) > 3 for axis in range(3))


def test_a_state_stays_one_shorter_than_its_filter_which_never_grows(tmp_path, device):
    formula = "nn.functional.conv1d(torch.cat(x[:2], -1), x[2])"
    draw = "[torch.rand(3, 1, width - 1), torch.rand(3, 1, 20), torch.rand(1, 1, width)]"
    shapes = shapes_of(problem(tmp_path, formula, draw, more="width = 5"), device)
    assert all(state[2] + 1 == weight[2] <= 5 for state, _, weight in shapes)
    assert len({weight[2] for *_, weight in shapes}) > 1


@pytest.mark.parametrize(("sides", "is_square"), [("rows, cols", False), ("rows, rows", True)])
def test_a_filters_sides_part_if_they_have_two_names(tmp_path, device, sides, is_square):
    draw = f"[torch.rand(2, channels, 9, 9), torch.rand(4, channels, {sides})]"
    path = problem(tmp_path, "nn.functional.conv2d(*x)", draw, more="channels, rows, cols = 3, 3, 3")
    assert all(weight[2] == weight[3] for _, weight in shapes_of(path, device)) == is_square


@pytest.mark.parametrize("length", ["4", "length"])
def test_a_state_as_long_as_its_filter_stays_so_while_they_vary(tmp_path, device, length):
    draw = f"[torch.rand(3, 1, {length}), torch.rand(3, 1, 9), torch.rand(1, 1, width)]"
    formula = "nn.functional.conv1d(torch.cat(x[:2], -1), x[2])"
    shapes = shapes_of(problem(tmp_path, formula, draw, more="length, width = 4, 4"), device)
    assert all(state[2] == weight[2] for state, _, weight in shapes)
    assert len({weight[2] for *_, weight in shapes}) > 1


def test_a_finding_names_the_sizes_that_stayed_equal(checker, tmp_path):
    reference = problem(tmp_path, draw="torch.rand(2, height, width)", more="height, width = 12, 12")
    findings = check(checker, function(tmp_path), reference).findings
    assert ("held-fixed", "the sizes that are 12 in the problem stayed equal to each other") in [
        (each.kind, each.message) for each in findings
    ]


def test_groups_keep_their_size_and_their_number_varies(tmp_path, device):
    formula = "x[0] * x[1].repeat_interleave(len(x[0]) // len(x[1]))"
    path = problem(tmp_path, formula, "[torch.rand(K), torch.rand(K // group)]", more="K, group = 1024, 32")
    shapes = shapes_of(path, device)
    assert all(x == 32 * scales for [x], [scales] in shapes)
    assert {96 * 2, 4096} <= {x for [x], _ in shapes}


def test_axes_of_one_name_never_part(tmp_path, device):
    draw = "[torch.rand(9, D), torch.rand(9, D)]"
    path = problem(
        tmp_path, "x[0].sum(1, keepdim=True) * x[1] * torch.ones(16).to(x[0])", draw, more="D = 16"
    )
    assert {(a[1], b[1]) for a, b in shapes_of(path, device)} == {(16, 16)}


@pytest.mark.parametrize(
    "draw",
    [
        "torch.empty(8, 32).normal_(mean=0.1, std=0.2)",
        "torch.zeros((8, 32), dtype=torch.float32).uniform_(-1, 1)",
        "torch.normal(0.1, 0.2, (8, 32))",
    ],
)
def test_sizes_and_values_vary_however_they_are_drawn(checker, tmp_path, draw):
    reference = problem(tmp_path, draw=draw)
    for body in ("relu(x) * (len(x) > 7)", "relu(x).clamp(max=8)"):
        result = check(checker, function(tmp_path, f"return {body}"), reference, probes=None)
        assert only_failure(result).layer == "probes"


def test_a_fill_of_a_view_is_left_alone(checker, tmp_path):
    more = "def drawn():\n    x = torch.zeros(8, 32)\n    x.view(-1).normal_()\n    return x"
    candidate = function(tmp_path, "return relu(x) * (x.shape == (8, 32) and bool(x.all()))")
    assert check(checker, candidate, problem(tmp_path, draw="drawn()", more=more)).verdict == "pass"


def test_a_saved_probe_that_lacks_a_size_replays_at_the_official_one(checker, tmp_path):
    candidate = function(tmp_path, "return relu(x) * 2")
    saved = Path(only_failure(check(checker, candidate, problem(tmp_path), out=tmp_path)).artefact)
    data = json.loads(saved.read_text())
    data["step"]["probe"]["sizes"] = {}
    del data["step"]["probe"]["values"]["x1"]
    saved.write_text(json.dumps(data))
    assert checker.replay(saved).reproduced


def test_a_named_size_of_one_grows_but_only_a_stray_write_fails_there(checker, tmp_path):
    reference = problem(tmp_path, draw="torch.rand(8, steps)", more="steps = 1")
    result = check(checker, function(tmp_path, "return relu(x[:, :1])"), reference, probes=12)
    assert (result.verdict, "unsupported" in kinds(result)) == ("pass", True)
    candidate = function(tmp_path, "return relu(x, x.new_empty(len(x), 1))")
    assert only_failure(check(checker, candidate, reference, probes=12)).layer == "memory"


def test_a_fault_in_one_axis_does_not_hide_one_in_a_long_axis(checker, tmp_path):
    candidate = function(tmp_path, "return relu(x) * (x.shape[1] % 2 == 0 and len(x) <= 8)")
    result = check(checker, candidate, problem(tmp_path), probes=12, diagnose=True)
    assert sorted(failure.layer for failure in result.failures) == ["edges", "probes"]


def test_other_values_reach_a_kernel_that_takes_only_powers_of_two(checker, tmp_path):
    candidate = function(tmp_path, "assert x.shape[1].bit_count() == 1\nreturn relu(x).clamp(max=8)")
    assert only_failure(check(checker, candidate, problem(tmp_path), probes=None)).layer == "probes"


def test_a_backward_pass_that_always_fails_an_assertion_is_not_passed(checker, tmp_path):
    candidate = with_backward(tmp_path, "checked(dy)")
    with Path(candidate.rpartition(":")[0]).open("a") as file:
        file.write("def checked(dy):\n    assert dy.dim() == 1\n")
    result = check(checker, candidate, problem(tmp_path))
    assert (result.verdict, [gap.option for gap in result.gaps]) == ("incomplete", ["--skip gradients"])
    assert check(checker, candidate, problem(tmp_path), skip=["gradients"]).verdict == "pass"


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-(2**31), 2**31 - 1, "int32"),
        (0, 2**30, "int32"),
        (-(2**63), 2**63 - 1, "int64"),
        (-5, 2**63 - 1, "int64"),
    ],
)
def test_wide_integers_keep_their_low_bits_and_their_range(tmp_path, device, low, high, dtype):
    path = problem(tmp_path, "x & 15", f"torch.randint({low}, {high}, (8, 32), dtype=torch.{dtype})")
    task = model_task(ModelFile("p", "", path, str(path)), torch.device(device), {}, None)
    [x] = task.bind(task.own_probe(), SimpleNamespace(variant=ProblemVariant())).reference.inputs
    assert (x & 15).flatten().bincount(minlength=16).min() > 4
    assert low <= int(x.min()) < low + (high - low) // 8
    assert high > int(x.max()) > high - (high - low) // 8


def test_a_kernel_that_drops_the_low_bits_of_packed_integers_fails(checker, tmp_path):
    reference = problem(
        tmp_path, "torch.relu((x & 0xFF).float() - 99)", "torch.randint(2**40, 2**60, (8, 32))"
    )
    for mask, verdict in ((0xFF, "pass"), (0xF0, "fail")):
        candidate = function(tmp_path, f"return relu((x & {mask}).float() - 99)")
        assert check(checker, candidate, reference).verdict == verdict


def test_a_problem_file_may_hold_a_container_that_holds_itself(checker, tmp_path):
    reference = problem(tmp_path, more="CONFIG = {}\nCONFIG['root'] = CONFIG")
    assert check(checker, function(tmp_path), reference).verdict == "pass"
