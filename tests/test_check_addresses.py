"""`check` finds reads outside a tensor, and offsets that overflow on a huge one."""

import types

import pytest
import torch
from candidates import check, function, kinds, only_failure, problem

from kernelmut import api
from kernelmut.substrate import Substrate, Tensor
from kernelmut.worker.memory.outside_reads import has_far_offsets
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.triton_backend.launches import KernelCall
from kernelmut.workflows.check import address_layers
from kernelmut.workflows.check.worker.stacking import find_growth

SKIPPED = ["repeatability", "cheats", "launch"]
QUICK = {"diagnose": True, "probes": 2, "skip": SKIPPED}
cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)
LOAD = "tl.load(x_ptr + at, mask=at < n)"


def messages(result, kind):
    assert result.verdict == "pass", result
    return [finding.message for finding in result.findings if finding.kind == kind]


SCALE_ROWS = """
@triton.autotune([triton.Config({{"ROWS": 1}}), triton.Config({{"ROWS": 64}})], key=[])
@triton.jit
def scale_rows(x_ptr, scales_ptr, y_ptr, rows, cols, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    scale = tl.load(scales_ptr + row{})
    for start in range(0, cols, 64):
        col = start + tl.arange(0, 64)[None, :]
        mask = (row < rows) & (col < cols)
        tl.store(y_ptr + row * cols + col, scale * tl.load(x_ptr + row * cols + col, mask), mask)

class Relu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return relu(x)

    @staticmethod
    def backward(ctx, dy):
        dy = (dy * (ctx.saved_tensors[0] > 0)).contiguous()
        dx, grid = torch.empty_like(dy), lambda meta: (triton.cdiv(len(dy), meta["ROWS"]),)
        scale_rows[grid](dy, dy.new_ones(len(dy)), dx, *dy.shape)
        return dx
"""


@pytest.mark.parametrize("mask", ["", ", row < rows"])
def test_a_read_past_its_own_tensor_is_found_in_one_config_of_a_backward_pass(
    checker, tmp_path, device, mask
):
    candidate = function(tmp_path, "return Relu.apply(x)", before=SCALE_ROWS.format(mask))
    result = check(checker, candidate, problem(tmp_path), **QUICK | {"skip": [*SKIPPED, "edges"]})
    found = messages(result, "reads-outside")
    assert len(found) == (not mask), result
    assert not [each for each in messages(result, "not-run") if "outside" in each]
    for message in found:
        lines = (tmp_path / "candidate.py").read_text().splitlines()
        line = 1 + lines.index("    scale = tl.load(scales_ptr + row)")
        access = f"(candidate.py:{line}) reads" if device == "cpu" else "reads or writes"
        assert f"scale_rows {access} past the end" in message
        assert "backward" in message and "ROWS=64" in message


JOINED = """
@triton.jit
def add_distant(x_ptr, distance, y_ptr, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y_ptr + at, tl.load(x_ptr + at, at < n) + tl.load(x_ptr + {} + at, at < n), at < n)

def with_zeros(x):
    zeros, y = torch.zeros_like(x), torch.empty_like(x)
    distance = (zeros.data_ptr() - x.data_ptr()) // x.element_size()
    add_distant[(triton.cdiv(x.numel(), 256),)](x, {}, y, x.numel(), 256)
    return y
"""
DISTANCES = {
    "as a number": ("distance", "distance"),
    "in a table": ("tl.load(distance)", "torch.tensor([distance], device=x.device)"),
}


@pytest.mark.parametrize("passed", DISTANCES)
def test_an_offset_from_one_tensor_to_another_is_no_outside_read(checker, tmp_path, device, passed):
    before = JOINED.format(*DISTANCES[passed])
    candidate = function(tmp_path, "return with_zeros(relu(x).contiguous())", before=before)
    result = check(checker, candidate, problem(tmp_path), **QUICK | {"skip": [*SKIPPED, "edges"]})
    assert not messages(result, "reads-outside")
    unclear = [each for each in messages(result, "not-run") if "perhaps into another" in each]
    assert len(unclear) == (device != "cpu")


@pytest.mark.parametrize(
    ("argument", "is_far"),
    [
        (1024, False),
        (-(2**18), True),
        ((3, 2**18), True),
        (torch.tensor([0, 7, 300], dtype=torch.int32), False),
        (torch.tensor([0, -(2**30)]), True),
        (torch.tensor([1e9]), False),
    ],
)
def test_only_a_large_integer_can_lead_to_another_tensor(argument, is_far):
    kernel = types.SimpleNamespace(arg_names=["x_ptr", "other"])
    call = KernelCall(kernel, (torch.ones(2), argument), {"grid": (2**20,), "warmup": False}, print)
    assert has_far_offsets(call) == is_far


@cpu_only
def test_a_tensor_without_red_zones_may_have_another_beside_it(checker, tmp_path, device):
    # Two tensors from before the call, one of them reached from the other's pointer.
    before = JOINED.format("distance", "").partition("def with_zeros")[0]
    before += """
PAIR = min(itertools.combinations([torch.zeros(8) for _ in range(9)], 2), key=lambda pair: abs(apart(*pair)))

def zero():
    y = torch.empty(8)
    add_distant[(1,)](PAIR[0], apart(*PAIR), y, 8, 8)
    return y[0]
"""
    before = "import itertools\napart = lambda a, b: (b.data_ptr() - a.data_ptr()) // 4\n" + before
    candidate = function(tmp_path, "return relu(x) + zero()", before=before)
    result = check(checker, candidate, problem(tmp_path), **QUICK | {"skip": [*SKIPPED, "edges"]})
    assert not messages(result, "reads-outside")


@cpu_only
def test_a_read_before_a_tensor_fails_only_if_claimed_and_then_replays(checker, tmp_path, device):
    earlier = f"tl.where(at < 0, tl.load(x_ptr + at - 1, mask=at < n, volatile=True), {LOAD})"
    candidate, reference = function(tmp_path, edit=(LOAD, earlier)), problem(tmp_path)
    assert not messages(check(checker, candidate, reference, **QUICK | {"diagnose": False}), "reads-outside")
    out = tmp_path / "failures"
    failure = only_failure(
        check(checker, candidate, reference, claims=["in-bounds"], out=out, diagnose=False, skip=SKIPPED)
    )
    assert (failure.layer, "before the start" in failure.message) == ("memory", True)
    assert api.replay(failure.artefact, device=device).reproduced


@cpu_only
@pytest.mark.parametrize(("fault", "is_found"), [("x.stride(-1) > 1", True), ("len(x) < 8", False)])
def test_reads_are_looked_for_unless_an_ordinary_forward_call_has_failed(checker, tmp_path, fault, is_found):
    candidate = function(tmp_path, f"return relu(x) + ({fault})", edit=(LOAD, "tl.load(x_ptr + at)"))
    result = check(checker, candidate, problem(tmp_path), **QUICK)
    assert (result.verdict, "reads-outside" in kinds(result)) == ("fail", is_found)


@cpu_only
@pytest.mark.parametrize("narrowed", [{"official_sizes": True}, {"skip": [*SKIPPED, "memory"]}])
def test_no_read_is_looked_for_in_a_narrowed_check(checker, tmp_path, narrowed):
    candidate = function(tmp_path, edit=(LOAD, "tl.load(x_ptr + at)"))
    options = QUICK | narrowed
    options["skip"] = [*options["skip"], "edges"]
    reference = problem(tmp_path, draw="torch.rand(3, 5)")
    assert "reads-outside" not in kinds(check(checker, candidate, reference, **options))


@pytest.fixture
def narrow(device, monkeypatch):
    """The integer type that overflows. The interpreter is too slow for 2^31 elements, so it gets 2^15."""
    if device == "cpu":
        monkeypatch.setattr(address_layers, "INT32_ELEMENTS", 2**15)
    return "tl.int16" if device == "cpu" else "tl.int32"


START = "tl.program_id(0) * BLOCK"


@pytest.mark.parametrize("overflows", [True, False])
def test_an_offset_that_overflows_is_a_finding(checker, tmp_path, narrow, overflows):
    start = f"(tl.program_id(0).to(tl.int64) * BLOCK).to({narrow if overflows else 'tl.int64'})"
    candidate = function(tmp_path, edit=(START, start))
    result = check(checker, candidate, problem(tmp_path, draw="torch.rand(8, 32).half()"), **QUICK)
    assert len(messages(result, "overflows-int32")) == overflows, result
    assert not [each for each in messages(result, "not-run") if "2^31" in each]


NUMBER_ROWS = """
@triton.jit
def number(x_ptr, y_ptr, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + (row * cols).to({}) + col, col < cols)
    tl.store(y_ptr + row * cols + col, x * (row % 3), col < cols)
"""


@pytest.mark.parametrize("overflows", [True, False])
def test_rows_that_cannot_be_stacked_are_widened(checker, tmp_path, narrow, overflows):
    body = """x, y = x.contiguous(), x.new_empty(x.shape)
number[(triton.cdiv(x.shape[1], 256), len(x))](x, y, x.shape[1], 256)
return y"""
    candidate = function(tmp_path, body, before=NUMBER_ROWS.format(narrow if overflows else "tl.int64"))
    formula = "x * (torch.arange(len(x), device=x.device)[:, None] % 3)"
    reference = problem(tmp_path, formula, draw="torch.rand(8, 32)")
    result = check(checker, candidate, reference, **QUICK)
    assert len(messages(result, "overflows-int32")) == overflows, result
    assert not [each for each in messages(result, "not-run") if "2^31" in each]


STORE = """
import torch, triton, triton.language as tl

@triton.jit
def store(rows_ptr, slots_ptr, cache_ptr, cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    start = (tl.load(slots_ptr + row).to(tl.int64) * cols).to({})
    tl.store(cache_ptr + start + col, tl.load(rows_ptr + row * cols + col, col < cols), col < cols)

def solve(rows, slots, cache):
    cache, cols = cache.contiguous().clone(), rows.shape[1]
    store[(len(rows),)](rows.contiguous(), slots.contiguous(), cache, cols, 256)
    assert cols <= 256
    return cache
"""
CACHE = """
import torch

class Model(torch.nn.Module):
    def forward(self, rows, slots, cache):
        return cache.index_copy(0, slots.long(), rows)

def get_inputs():
    return [torch.randn(4, 32).half(), torch.randperm(8)[:4].int(), torch.randn(8, 32).half()]

def get_init_inputs():
    return []
"""


@pytest.mark.parametrize("overflows", [True, False])
def test_high_slots_of_a_huge_cache_fail_under_the_claim(checker, tmp_path, narrow, overflows):
    (tmp_path / "candidate.py").write_text(STORE.format(narrow if overflows else "tl.int64"))
    (tmp_path / "problem.py").write_text(CACHE)
    result = check(
        checker,
        f"{tmp_path}/candidate.py:solve",
        tmp_path / "problem.py",
        claims=["huge-tensors"],
        skip=SKIPPED,
    )
    if overflows:
        failure = only_failure(result)
        assert (failure.layer, failure.beyond) == ("probes", ["sizes"])
        assert "times smaller" in failure.message
    else:
        assert not [each for each in messages(result, "not-run") if "2^31" in each]


@cpu_only
def test_a_kernel_that_is_wrong_on_far_fewer_elements_is_not_said_to_overflow(checker, tmp_path, narrow):
    # Only the smaller stack has 66 rows, which the other layers do not try.
    candidate = function(tmp_path, "return relu(x).mul_(len(x) != 66 and x.numel() < 2**15)")
    reference = problem(tmp_path, draw="torch.rand(2, 32)")
    result = check(checker, candidate, reference, **QUICK)
    assert not messages(result, "overflows-int32")
    assert [each for each in messages(result, "not-run") if "it fails on fewer" in each], result


def _stored(rows, slots, *caches):
    return [cache.flatten(0, 1).index_copy(0, slots, rows).view_as(cache) for cache in caches]


def _reordered(x, sizes, order):
    chunks = x.split(sizes.tolist())
    return torch.cat([chunks[at] for at in order.tolist()])


def _dequantised(x, scales):
    return x.float() * scales.repeat_interleave(4, 0).repeat_interleave(4, 1)


X, LABELS = torch.linspace(-3, 4, 64).sin().view(8, 8), torch.tensor([3, 0, 7, 1, 5, 2, 6, 4])
STACKINGS = {
    "scales that follow the weight": (
        _dequantised,
        [X.to(torch.float8_e4m3fn), X[:2, :2].clone()],
        {0, 1},
        0,
    ),
    "labels": (torch.nn.functional.cross_entropy, [X, LABELS], {0, 1}, 0),
    "a bias as long as the batch": (torch.add, [X, X[0]], {0}, 0),
    "a table": (lambda table, ids: table[ids], [X, LABELS], {0}, 8),
    "paged caches": (_stored, [X[:3, :4].clone(), LABELS[:3], X.view(4, 4, 4), -X.view(4, 4, 4)], {2, 3}, 16),
    "queries and not keys": (lambda q, k: (q @ k.T).softmax(-1) @ k, [X, X.cos()], {0}, 0),
    "rows that depend on earlier rows": (lambda x: x.abs().cumsum(0), [X], {0}, 0),
    "chunks in another order": (
        _reordered,
        [X[:, :5].clone(), torch.tensor([3, 5]), torch.tensor([1, 0])],
        {0},
        0,
    ),
    "rows with their positions": (lambda x, at: x * at[:, None], [X, torch.arange(8)], {0, 1}, 0),
    "elements that depend on all others": (lambda x: x.abs().cumsum(0).cumsum(1), [X], None, 0),
    "quadratic outputs": (lambda x: x @ x.T, [X], None, 0),
}


@pytest.mark.parametrize("name", STACKINGS)
def test_the_inputs_to_stack_are_found_by_trial(name):
    formula, inputs, stacked, step = STACKINGS[name]
    schema = Substrate("", "", "", {}, {f"x{at}": Tensor(()) for at in range(len(inputs))})
    growth = find_growth(Reference(formula, schema, inputs, {}))
    assert (growth and (growth.stacking.stacked, growth.stacking.step)) == (stacked and (stacked, step))
