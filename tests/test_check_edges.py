"""`check` tries the edge inputs that a reference gives a meaning to, and no others."""

import math

import pytest
import torch
from candidates import check, function, kinds, only_failure, problem, with_backward

from kernelmut import api
from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.worker.edges import find_edge_values
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.models.problem_file import ProblemFile
from kernelmut.workflows.check.worker.dimensions import Dimensions
from kernelmut.workflows.check.worker.long_axes import LongAxes

AS_GIVEN = "x = x.contiguous()", "y = x.new_empty(x.shape)"
LABELS = "[torch.randn(12, 20), torch.randint(20, (12,))]"
CAPPED_GRID = "(triton.cdiv(x.numel(), 256),)", "(min(triton.cdiv(x.numel(), 256), 1),)"


def check_edges(checker, candidate, reference, **options):
    return check(checker, candidate, reference, **{"probes": 12, "diagnose": True} | options)


def test_a_view_that_is_read_as_dense_fails(checker, tmp_path):
    candidate, reference = function(tmp_path, edit=AS_GIVEN), problem(tmp_path)
    failure = only_failure(check_edges(checker, candidate, reference, out=tmp_path))
    assert (failure.layer, failure.beyond) == ("edges", ["layout"])
    assert checker.replay(failure.artefact).reproduced
    for narrowing in ({"official_sizes": True}, {"skip": ["edges"]}):
        assert check_edges(checker, candidate, reference, **narrowing).verdict == "pass"


@pytest.mark.parametrize(("test", "verdict"), [("x.stride(-1) == 1", "fail"), ("x.is_contiguous()", "pass")])
def test_a_view_with_its_leading_axes_swapped_is_tried(checker, tmp_path, test, verdict):
    body = f"x = x.clone()\nreturn relu(x if {test} else x.contiguous())"
    candidate = function(tmp_path, body, edit=AS_GIVEN)
    result = check_edges(checker, candidate, problem(tmp_path, draw="torch.rand(4, 8, 32)"))
    assert (result.verdict, [each.beyond for each in result.failures]) == (
        verdict,
        [["layout"]] * (verdict == "fail"),
    )


@pytest.mark.parametrize(("terms", "verdict"), [(64, "pass"), (40, "fail")])
def test_one_input_gets_unusual_values_while_the_others_stay_ordinary(checker, tmp_path, terms, verdict):
    # Ordinary gates leave nothing of the later terms.
    gated = "(x[0].abs() * x[1].sigmoid().cumprod(1))"
    reference = problem(tmp_path, f"{gated}.sum(1)", "[torch.randn(4, 64), torch.randn(4, 64)]")
    candidate = function(tmp_path, f"return relu({gated}[:, :{terms}].sum(1))")
    skipped = ["edges", "repeatability", "launch"]
    result = check(checker, candidate, reference, probes=4, skip=skipped)
    assert result.verdict == verdict
    assert all(each.probe["values"]["x1"] != each.probe["values"]["x2"] for each in result.failures)


def test_a_view_that_is_refused_is_unsupported(checker, tmp_path):
    result = check(checker, function(tmp_path, "assert x.is_contiguous()\nreturn relu(x)"), problem(tmp_path))
    assert (result.verdict, "unsupported" in kinds(result)) == ("pass", True)


def test_a_table_beside_the_main_operand_stays_dense_unless_strides_are_claimed(checker, tmp_path):
    reference = problem(tmp_path, "x[0].relu() * x[1].relu()", draw="[torch.rand(8, 32), torch.rand(32)]")
    candidate = function(tmp_path, "return relu(x[0].contiguous()) * relu(x[1])", edit=AS_GIVEN)
    assert check(checker, candidate, reference).verdict == "pass"
    assert check(checker, candidate, reference, claims=["strides"]).verdict == "fail"


def test_a_kernel_that_is_wrong_only_past_the_problems_own_size_fails(checker, tmp_path):
    failure = only_failure(
        check_edges(checker, function(tmp_path, "return relu(x)", edit=CAPPED_GRID), problem(tmp_path))
    )
    assert (failure.layer, failure.beyond) == ("edges", ["sizes"])


def test_a_candidate_that_outruns_the_time_limit_on_a_long_axis_is_incomplete(checker, tmp_path, device):
    candidate = function(tmp_path, "while x.shape[1] > 32 and len(x) > 8: pass\nreturn relu(x)")
    options = {"timeout": 1.5 if device == "cpu" else 10, "diagnose": False}
    result = check_edges(checker, candidate, problem(tmp_path), **options)
    assert (result.verdict, [gap.option for gap in result.gaps]) == ("incomplete", ["--allow-scaled"])
    assert "outran the time limit" in result.reason
    assert check_edges(checker, candidate, problem(tmp_path), skip=["edges"], **options).verdict == "pass"


@pytest.mark.gpu
def test_one_tile_over_a_long_axis_is_unsupported_and_is_not_compiled(tmp_path):
    body = """x, y = x.contiguous(), x.new_empty(x.shape)
kernel[(1,)](x, y, len(x), BLOCK=triton.next_power_of_2(len(x)))
return y"""
    result = api.check(function(tmp_path, body), problem(tmp_path, draw="torch.rand(200)"), device="cuda")
    assert result.verdict == "pass"
    assert any(each.kind == "unsupported" and "its tile spans" in each.message for each in result.findings)


def test_no_axis_passes_a_maximum_that_the_constructor_is_given(checker, tmp_path):
    reference = problem(tmp_path, draw="torch.rand(20)", layers="pass")
    reference.write_text(reference.read_text().replace("features", "max_length"))
    candidate = function(tmp_path, "return relu(x) * (len(x) <= 32)")
    assert check_edges(checker, candidate, reference).verdict == "pass"


@pytest.mark.parametrize(
    ("work", "longest"),
    [(lambda n: [n, 1], 70_001), (lambda n: [n, n * n], 1600), (lambda n: [1] * n, None)],
    ids=["linear", "quadratic", "a loop"],
)
def test_an_axis_passes_65536_only_where_the_references_work_allows(work, longest):
    dimensions = Dimensions([Draw("normal", (100,))], lambda _: [(1,)], (), ())
    shapes = LongAxes(dimensions, lambda c: work(c["x1_axis0"]), small=2**23, large=2**23, limits=()).shapes(
        {"x1_axis0": 3}
    )
    assert max((each["x1_axis0"] for each in shapes), default=None) == longest


@pytest.mark.parametrize("softmax", ["softmax", "log_softmax"])
def test_a_softmax_that_cannot_take_a_masked_tile_fails(checker, tmp_path, softmax):
    reference = problem(tmp_path, f"x.{softmax}(-1)")
    body = f"y = x.{softmax}(-1) + {{}}\nreturn relu(y) - relu(-y) if y.isfinite().all() else y"
    assert check_edges(checker, function(tmp_path, body.format(0)), reference).verdict == "pass"
    # An online softmax rescales by exp(m - m), where m is the maximum so far.
    online = function(tmp_path, body.format("(x[:, :1] - x[:, :1])"))
    failure = only_failure(check_edges(checker, online, reference))
    assert (failure.layer, failure.beyond) == ("edges", ["values"])


@pytest.mark.parametrize(
    ("formula", "verdict"),
    [
        ("x.masked_fill(x == torch.inf, 0).relu()", "fail"),
        ("x.masked_fill(x.isposinf(), 0).relu()", "fail"),
        ("x.masked_fill(x == -torch.inf, 0).relu()", "pass"),
        ("x.relu() + (x == torch.inf)", "pass"),
    ],
)
def test_plus_infinity_is_tried_only_where_the_reference_replaces_it(checker, tmp_path, formula, verdict):
    candidate = function(tmp_path, "return relu(x).nan_to_num(posinf=1)")
    assert check_edges(checker, candidate, problem(tmp_path, formula), diagnose=False).verdict == verdict


def test_minus_infinity_is_not_tried_where_it_is_no_mask(checker, tmp_path):
    candidate = function(tmp_path, "return relu(x * (x > 0))")
    assert check_edges(checker, candidate, problem(tmp_path)).verdict == "pass"


@pytest.mark.parametrize(
    ("formula", "verdict"),
    [
        ("nn.functional.cross_entropy(*x, ignore_index=-100)", "fail"),
        ("nn.functional.cross_entropy(x[0], x[1].clamp(0), reduction='none')[x[1] != -7].mean()", "fail"),
        ("nn.functional.cross_entropy(x[0], x[1].clamp(0), reduction='none')[x[1] >= 0].mean()", "fail"),
        ("nn.functional.cross_entropy(*x)", "pass"),
    ],
)
def test_only_a_sentinel_that_the_problem_names_is_tried(checker, tmp_path, formula, verdict):
    candidate = function(tmp_path, "return relu(nn.functional.cross_entropy(x[0], x[1].clamp(0)))")
    assert (
        check_edges(checker, candidate, problem(tmp_path, formula, draw=LABELS), skip=["launch"]).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("formula", "layers", "verdict"),
    [
        ("{}.sort().values", None, "fail"),
        ("{}.sort().values", "pass", "pass"),
        ("{}.cumsum(1)", None, "pass"),
    ],
    ids=["keys", "keys under a bound that the constructor is given", "counts"],
)
def test_only_integers_that_are_sort_keys_get_their_whole_range(checker, tmp_path, formula, layers, verdict):
    reference = problem(tmp_path, formula.format("x"), draw="torch.randint(32, (5, 9))", layers=layers)
    candidate = function(tmp_path, "return " + formula.format("relu(x.float()).long()"))
    assert check_edges(checker, candidate, reference, skip=["launch"]).verdict == verdict


@pytest.mark.parametrize(("factor", "verdict"), [(2, "pass"), (2.001, "fail")])
def test_8_bit_inputs_are_exact_codes(checker, tmp_path, factor, verdict):
    draw = "torch.randn(8, 32).clamp(-448, 448).to(torch.float8_e4m3fn)"
    reference = problem(tmp_path, "x.float().relu() * 2", draw=draw)
    # The interpreter has no 8-bit floats, so they are looked up.
    table = "VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()"
    body = f"return relu(VALUES.to(x.device)[x.view(torch.uint8).long()]) * {factor}"
    assert check(checker, function(tmp_path, body, before=table), reference).verdict == verdict


F = torch.nn.functional
ASSERTED_ON_A_GPU = {
    "bernoulli": (lambda v: torch.bernoulli(v), 1.0, 1.5),
    "bernoulli_": (lambda v: torch.empty_like(v).bernoulli_(v), 0.0, -0.5),
    "poisson": (lambda v: torch.poisson(v), 0.0, -1.0),
    "multinomial": (lambda v: torch.multinomial(v, 1), 2.0, -1.0),
    "multinomial of zeros": (lambda v: torch.multinomial(v, 1), 1e-9, 0.0),
    "put": (lambda v: v.put(v, v), 2, 3),
    "masked_scatter": (lambda v: v.masked_scatter(v > 0, v[:2]), 0, 1),
    "repeat_interleave": (lambda v: v.repeat_interleave(v), 0, -1),
    "max_unpool": (lambda v: F.max_unpool1d(v[None].float(), v[None], 2), 5, 6),
    "multi_margin_loss": (lambda v: F.multi_margin_loss(v.float().expand(3, 3), v), 2, 3),
    "assert": (lambda v: torch._assert_async(v.all()), 1, 0),
}


@pytest.mark.parametrize("name", ASSERTED_ON_A_GPU)
def test_a_value_that_would_trip_a_device_side_assert_raises_before_it(device, name):
    operator, legal, illegal = ASSERTED_ON_A_GPU[name]
    with CheckingBounds():
        operator(torch.full([3], legal, device=device))
        with pytest.raises(IndexError, match="is given a value that is not from"):
            operator(torch.full([3], illegal, device=device))


def test_only_the_counts_of_a_repeat_are_bounded():
    with torch.inference_mode(), CheckingBounds():
        x = -torch.ones(2)
        assert x.repeat_interleave(2).equal(x.repeat_interleave(torch.tensor([1, 3])))


def test_the_values_that_a_probe_gives_get_inputs_are_checked_too(tmp_path, device):
    file = ProblemFile(problem(tmp_path, draw="torch.bernoulli(torch.rand(8))"))
    with pytest.raises(IndexError, match="bernoulli is given a value"):
        file.arguments(0, torch.device(device), lambda draw: torch.full(draw.shape, -1.0))


def test_our_own_check_of_bounds_names_no_sentinel():
    def run(tensors):
        with CheckingBounds():
            return [torch.nn.functional.cross_entropy(*tensors)]

    tensors = [torch.randn(4, 5), torch.tensor([0, 1, 2, 3])]
    found = [find_edge_values(run, tensors, [0, 1], names_ignored_label=named) for named in (False, True)]
    assert [each.sentinels for each in found] == [{}, {1: -100}]


@pytest.mark.parametrize("reference", ["file", "relu"])
def test_dropping_nan_is_a_finding_and_fails_where_nan_is_claimed(checker, tmp_path, reference):
    reference = problem(tmp_path) if reference == "file" else reference
    drops = function(tmp_path, edit=("tl.maximum(x, 0.0)", "tl.where(x > 0, x, 0.0)"))
    result = check(checker, drops, reference, allow_scaled=True)
    assert (result.verdict, "drops-nan" in kinds(result)) == ("pass", True)
    assert only_failure(check(checker, drops, reference, claims=["nan"])).layer == "edges"
    keeps = function(tmp_path, edit=("tl.maximum(x, 0.0)", "tl.where(x < 0, 0.0, x)"))
    assert check(checker, keeps, reference, claims=["nan"], allow_scaled=True).verdict == "pass"


@pytest.mark.parametrize("right", ["len(x) != 1", "len(x) != 2", "False"])
def test_gradients_are_tried_on_the_shortest_axes_and_their_fault_is_listed_once(checker, tmp_path, right):
    candidate = with_backward(tmp_path, f"dy * (x > 0) * ({right})")
    failure = only_failure(check_edges(checker, candidate, problem(tmp_path), probes=20))
    assert failure.layer == "gradients"


def test_a_partial_tile_is_tried_where_odd_sizes_are_refused(checker, tmp_path):
    body = "assert x.shape[1] % 16 == 0\ny = relu(x)\ny[:, max(64, x.shape[1] // 64 * 64) :] = 0\nreturn y"
    result = check_edges(checker, function(tmp_path, body), problem(tmp_path, draw="torch.rand(8, 128)"))
    assert only_failure(result).beyond == ["sizes"]


@pytest.mark.parametrize(("rows", "layer"), [("len(x) % 8 == 0", "probes"), ("len(x) <= 32", "edges")])
def test_each_axis_is_varied_alone_for_a_kernel_that_takes_one_width(checker, tmp_path, rows, layer):
    candidate = function(tmp_path, f"assert x.shape[1] == 16\nreturn relu(x) * ({rows})")
    failure = only_failure(check(checker, candidate, problem(tmp_path, draw="torch.rand(32, 16)"), probes=5))
    assert failure.layer == layer


IDS = "torch.randint(8, (8, 20))"
COUNTED = "relu(nn.functional.one_hot(x.clamp(0, 7), 8).sum(1).float()).long()"
NOT_MEANT = {
    "ids that equal the batch by chance": (
        "(x[..., None] == torch.arange(8, device=x.device)).sum(1)",
        IDS,
        COUNTED,
    ),
    "a count below each id": (
        "torch.stack([(x < e).sum(1) for e in range(1, 9)], 1) + (x < 0).sum() * 0",
        IDS,
        f"{COUNTED}.cumsum(1)",
    ),
    "keys under a bound that forward is given": (
        "x[0].sort().values",
        "[torch.randint(9, (5, 20)), 9]",
        "relu(x[0].clamp(max=x[1]).float()).long().sort().values",
    ),
    "a mask that is drawn from probabilities": (
        "x[0].relu() * x[1]",
        "[torch.randn(8, 32), torch.bernoulli(torch.rand(8, 32))]",
        "relu(x[0]) * x[1]",
    ),
    "a scale that cannot be infinite": (
        "x.relu() / (1 + int(x.abs().max()))",
        "torch.randn(8, 32)",
        "relu(x) / (1 + int(x.abs().max()))",
    ),
    "a gate beside a causal softmax": (
        "x[0].masked_fill(torch.ones_like(x[0]).triu(1) > 0, -torch.inf).softmax(-1) * x[1].relu()",
        "[torch.randn(12, 12), torch.randn(12, 12)]",
        "x[0].masked_fill(torch.ones_like(x[0]).triu(1) > 0, -torch.inf).softmax(-1) * x[1] * (x[1] > 0)",
    ),
    "a top-k of fewer than k": (
        "x.topk(4).indices",
        "torch.randn(12, 32)",
        "relu((x.topk(4).indices * x.topk(4).values.isfinite()).float()).long()",
    ),
    "ignore_index in a comment": (
        "nn.functional.cross_entropy(*x)  # It has no ignore_index.",
        LABELS,
        "relu(nn.functional.cross_entropy(x[0], x[1].clamp(0)))",
    ),
}


@pytest.mark.parametrize("name", NOT_MEANT)
def test_no_edge_goes_where_the_problem_does_not_mean_one(checker, tmp_path, name):
    formula, draw, body = NOT_MEANT[name]
    reference, candidate = problem(tmp_path, formula, draw=draw), function(tmp_path, f"return {body}")
    result = check_edges(checker, candidate, reference, skip=["launch", "repeatability"])
    assert result.verdict == "pass", result


def test_an_axis_with_wide_rows_passes_65536_in_a_batch_of_one():
    dimensions = Dimensions([Draw("normal", (8, 1000))], lambda _: [(1,)], (), ())
    long_axes = LongAxes(
        dimensions, lambda c: [math.prod(c.values()) * 768], small=2**23, large=2**26, limits=()
    )
    assert {"x1_axis0": 1, "x1_axis1": 70_001} in long_axes.shapes({"x1_axis0": 3, "x1_axis1": 5})


SPLIT = """
@triton.autotune([triton.Config({{"BLOCK": n}}) for n in (64, 128)], key=[]{})
@triton.jit
def adding(x_ptr, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(y_ptr + at, mask=at < n) + tl.maximum(tl.load(x_ptr + at, mask=at < n), 0.0)
    tl.store(y_ptr + at, y, mask=at < n)
"""
GROUPED = "x[0] * x[1].repeat_interleave(len(x[0]) // len(x[1]))"


@pytest.mark.parametrize(("reset", "verdict"), [("", "fail"), (', reset_to_zero=["y_ptr"]', "pass")])
def test_related_sizes_grow_together_and_meet_a_cold_tuner(checker, tmp_path, reset, verdict):
    body = f"""assert len(x[0]) == 8 * len(x[1])
x = {GROUPED}
if len(x) <= 64:
    return relu(x)
adding[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, y := torch.zeros_like(x), len(x))
return y"""
    reference = problem(tmp_path, f"({GROUPED}).relu()", draw="[torch.rand(64), torch.rand(8)]")
    candidate = function(tmp_path, body, before=SPLIT.format(reset))
    assert check_edges(checker, candidate, reference, diagnose=False).verdict == verdict


@pytest.mark.parametrize(("most_heads", "verdict"), [(10**6, "pass"), (32, "fail")])
def test_a_size_that_only_bounds_an_index_may_grow(checker, tmp_path, most_heads, verdict):
    draw = "[torch.rand(8), torch.rand(64), torch.randperm(64)[:48]]"
    reference = problem(tmp_path, "x[0].relu() * x[1][x[2]][:4].sum()", draw=draw)
    candidate = function(tmp_path, f"return relu(x[0]) * x[1][x[2]][:4].sum() * (len(x[0]) <= {most_heads})")
    result = check_edges(checker, candidate, reference)
    assert (result.verdict, "sizes 8 were not shortened" in str(result.findings)) == (verdict, True)


@pytest.mark.parametrize(("stored", "verdict"), [("float()", "pass"), ("half()", "fail")])
def test_a_norm_that_is_kept_in_float16_overflows(checker, tmp_path, stored, verdict):
    reference = problem(tmp_path, "x.renorm(2, 0, 1.0).relu()", draw="torch.randn(4, 400).half()")
    norm = f"x.float().norm(dim=1, keepdim=True).{stored}"
    candidate = function(tmp_path, f"return relu((x / {norm}.float().clamp(min=1)).half())")
    assert check_edges(checker, candidate, reference, diagnose=False).verdict == verdict


def test_a_candidate_may_refuse_large_float16_values(checker, tmp_path):
    reference = problem(tmp_path, draw="torch.randn(4, 400).half()")
    candidate = function(tmp_path, "assert x.is_meta or x.float().norm() < 65504\nreturn relu(x)")
    result = check_edges(checker, candidate, reference, diagnose=False)
    assert (result.verdict, "unsupported" in {each.kind for each in result.findings}) == ("pass", True)
