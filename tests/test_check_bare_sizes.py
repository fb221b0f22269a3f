"""`check` keeps the relations among a problem file's sizes that only its reference shows."""

from types import SimpleNamespace

import pytest
import torch
from candidates import KERNEL, check, kinds, only_failure
from test_check_sizes import shapes_of

from kernelmut.spec.probes.pool import INITIAL, probe_of
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.workflows.check.plan import NORMAL
from kernelmut.workflows.check.worker.model_calls import ProblemVariant
from kernelmut.workflows.check.worker.model_task import model_task

PROBLEM = """
import torch
from torch import nn, randn
import torch.nn.functional as F
{more}

class Model(nn.Module):
    def __init__(self, *sizes):
        super().__init__()
        self.sizes = sizes

    def forward(self, {names}):
        return {formula}

def get_inputs():
    return [{draws}]

def get_init_inputs():
    return {sizes}
"""
SCALING = """
@triton.jit
def scaling(x, s, y, n, GROUP: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * GROUP + tl.arange(0, GROUP)
    scale = tl.load(s + row * tl.cdiv(n, GROUP) + tl.program_id(1))
    tl.store(y + row * n + at, tl.load(x + row * n + at, at < n) * scale, at < n)

def solve(x, s):
    x, s = x.contiguous(), s.contiguous()
    y = torch.zeros_like(x)
    scaling[{rows}, triton.cdiv(x.shape[1], 32)](x, s, y, x.shape[1], GROUP=32)
    return y
"""
SLICED = "x * s.repeat_interleave(32, 1)[:, : x.shape[1]]"
DIVIDED = "x * s.repeat_interleave(x.shape[1] // s.shape[1], 1)"
SCALES = "randn(6, 128), randn(6, 4)"


def problem(folder, names, formula, draws, sizes=(), more=""):
    path = folder / "problem.py"
    path.write_text(PROBLEM.format(names=names, formula=formula, draws=draws, sizes=list(sizes), more=more))
    return path


def counts_groups(x, s):
    return x[1] == 32 * s[1]


RELATED = {
    "spare scales are sliced off": ("x, s", SLICED, SCALES, counts_groups),
    "spare scales are not indexed": (
        "x, s",
        "x * s[:, torch.arange(x.shape[1], device=x.device) // 32]",
        SCALES,
        counts_groups,
    ),
    "the group's size is worked out": ("x, s", DIVIDED, SCALES, counts_groups),
    "a view works it out": (
        "x, s",
        "(x.view(*s.shape, -1) * s[..., None]).flatten(1)",
        SCALES,
        counts_groups,
    ),
    "a loop": (
        "x, s",
        "torch.cat([x[:, 32 * i : 32 * i + 32] * s[:, i, None] for i in range(s.shape[1])], 1)",
        SCALES,
        counts_groups,
    ),
    "a partial group": ("x, s", SLICED, "randn(6, 100), randn(6, 4)", lambda x, s: s[1] == -(-x[1] // 32)),
    "heads times their size": (
        "o, r, v",
        "o + (r.sum(-1, keepdim=True) * v).reshape(o.shape)",
        "randn(6, 128), randn(6, 4, 32), randn(6, 4, 32)",
        lambda o, r, v: r == v and o[1] == v[1] * v[2],
    ),
    "a filter's state": (
        "x, state, w",
        "F.conv1d(torch.cat([state, x], -1), w)",
        "randn(6, 1, 40), randn(6, 1, 3), randn(1, 1, 4)",
        lambda x, state, w: state[2] + 1 == w[2],
    ),
    "half of a head": (
        "x, c",
        "torch.cat([x[:, : 2 * c.shape[1]] * c.repeat(1, 2), x[:, 2 * c.shape[1] :]], 1)",
        "randn(6, 32), randn(6, 16)",
        lambda x, c: x[1] == 2 * c[1],
    ),
    "two parts": (
        "k, a, b",
        "(k[:, : a.shape[1]] * a).sum(1) + (k[:, -b.shape[1] :] * b).sum(1)",
        "randn(6, 48), randn(6, 32), randn(6, 16)",
        lambda k, a, b: k[1] == a[1] + b[1],
    ),
    "packed words and scales": (
        "x, q, s",
        "x * q.repeat_interleave(8, 1) * s.repeat_interleave(32, 1)",
        "randn(6, 128), torch.randint(-9, 9, (6, 16)), randn(6, 4)",
        lambda x, q, s: x[1] == 8 * q[1] == 32 * s[1],
    ),
}


@pytest.mark.parametrize(("names", "formula", "draws", "holds"), RELATED.values(), ids=RELATED)
def test_related_sizes_vary_together(tmp_path, device, names, formula, draws, holds):
    shapes = shapes_of(problem(tmp_path, names, formula, draws), device)
    assert [each for each in shapes if not holds(*each)] == []
    assert len({each[-1][-1] for each in shapes}) > 2
    assert {1, 3} <= {each[0][0] for each in shapes}


@pytest.mark.parametrize(
    ("formula", "sizes", "holds"),
    [
        ("x.view(-1, 4, 32).softmax(-1).view(x.shape)", (), lambda n: n == 128),
        ("x.view(len(x), self.sizes[0], -1).softmax(-1)", (4, 32), lambda n: n == 128),
        ("x[:, :64] * x[:, 64:128].sum(1, keepdim=True)", (), lambda n: n == 128),
        ("x[:, :48].softmax(1)", (), lambda n: n >= 48),
        ("x.view(-1, 32).softmax(-1).view(x.shape)", (), lambda n: n % 32 == 0),
    ],
)
def test_an_axis_is_split_as_it_is_at_the_official_size(tmp_path, device, formula, sizes, holds):
    shapes = shapes_of(problem(tmp_path, "x", formula, "randn(8, 128)", sizes), device)
    assert [n for [[_, n]] in shapes if not holds(n)] == []
    assert len({rows for [[rows, _]] in shapes}) > 3


def test_inputs_of_one_shape_keep_one_shape(tmp_path, device):
    formula = "r.sum(1, keepdim=True) * v * torch.ones(16).to(v)"
    shapes = shapes_of(problem(tmp_path, "r, v", formula, "randn(9, 16), randn(9, 16)"), device)
    assert {(r[1], v[1]) for r, v in shapes} == {(16, 16)}


@pytest.mark.parametrize(
    ("formula", "draws", "more"),
    [
        ("x @ y", "randn(16, 128), randn(128, 32)", ""),
        ("x * y[: x.shape[1]]", "randn(8, 64), randn(256)", ""),
        ("F.pad(x, (0, -x.shape[1] % 32))[:, : x.shape[1]] + y.sum()", "randn(8, 64), randn(32)", ""),
        ("x[:, : x.shape[1] // 2 * 2] + y.sum()", "randn(8, 64), randn(32)", ""),
        (
            "torch.cat([x[:, i : i + 32] for i in range(0, x.shape[1], 32)], 1) * y",
            "randn(8, 64), randn(64)",
            "",
        ),
        (SLICED.replace("s.", "y."), "randn(6, K), randn(6, (K + 31) // 32)", "K = 128"),
    ],
    ids=["a product", "a table", "padding", "a rest", "chunks", "spelt groups"],
)
def test_sizes_that_fit_by_chance_vary_freely(tmp_path, device, formula, draws, more):
    shapes = shapes_of(problem(tmp_path, "x, y", formula, draws, more=more), device)
    assert len({x[1] for x, _ in shapes if x[1] % 2}) > 2
    assert len({x[0] for x, _ in shapes if x[0] % 2}) > 1


def test_the_ratio_of_query_heads_to_key_heads_varies(tmp_path, device):
    formula = "q * k.repeat_interleave(q.shape[1] // k.shape[1], 1)"
    shapes = shapes_of(problem(tmp_path, "q, k", formula, "randn(3, 16, 20), randn(3, 4, 20)"), device)
    assert len({q[1] // k[1] for q, k in shapes}) > 2
    assert any(32 < q[1] // k[1] <= 256 for q, k in shapes)


@pytest.mark.parametrize("formula", [SLICED, DIVIDED])
def test_a_kernel_may_rely_on_its_groups_but_not_on_its_rows(checker, tmp_path, formula):
    reference, path = problem(tmp_path, "x, s", formula, SCALES), tmp_path / "candidate.py"
    path.write_text(KERNEL + SCALING.format(rows="len(x)"))
    result = check(checker, f"{path}:solve", reference, probes=12)
    assert (result.verdict, "held-fixed" in kinds(result)) == ("pass", True)
    path.write_text(KERNEL + SCALING.format(rows="len(x) // 2 * 2"))
    assert only_failure(check(checker, f"{path}:solve", reference, probes=12)).layer in ("fp64", "probes")


@pytest.mark.parametrize("formula", [SLICED, DIVIDED])
def test_groups_keep_their_size_where_a_weight_fixes_the_length(checker, tmp_path, formula):
    reference, path = (
        problem(tmp_path, "x, s", f"self.w * {formula}", SCALES, [128]),
        tmp_path / "candidate.py",
    )
    weighted = reference.read_text().replace("*sizes", "features")
    reference.write_text(weighted.replace("self.sizes = sizes", "self.w = nn.Parameter(randn(features))"))
    kernel = SCALING.format(rows="len(x)").replace("def solve", "def scaled")
    path.write_text(f"{KERNEL}{kernel}\ndef solve(x, s, w):\n    return scaled(x * w, s)\n")
    assert check(checker, f"{path}:solve", reference, probes=12).verdict == "pass"


def inputs_of(path, device):
    """The shapes of the model's inputs, at each size that is planned."""
    task = model_task(ModelFile("p", "", path, str(path)), torch.device(device), {}, None)
    adapter, more = SimpleNamespace(variant=ProblemVariant()), task.variations(task.shapes["sharp"])
    probes = (
        probe_of(task.target, sizes, NORMAL, INITIAL) for sizes in [*task.shapes.values(), *more.longer]
    )
    return [[x.shape for x in task.bind(probe, adapter).reference.inputs] for probe in probes]


def test_a_tensor_that_is_not_drawn_follows_the_names_of_its_sizes(tmp_path, device):
    draws = "randn(B, 1, 40), torch.zeros(B, 1, width - 1), randn(1, 1, width)"
    formula = "F.conv1d(torch.cat([state, x], -1), w)"
    shapes = inputs_of(problem(tmp_path, "x, state, w", formula, draws, more="B, width = 6, 5"), device)
    assert all(state == (x[0], 1, w[2] - 1) for x, state, w in shapes)
    assert min(len({x[0] for x, _, _ in shapes}), len({w[2] for _, _, w in shapes})) > 2


def test_sizes_vary_through_a_reshape_and_blocks_keep_their_size(tmp_path, device):
    more = """
rows, cols, block = 12, 128, 32
def quantised():
    w = randn(rows, cols // block, block)
    return randn(cols), w.reshape(rows, cols), w.amax(2)
"""
    formula = "x * w * s.repeat_interleave(w.shape[1] // s.shape[1], 1)"
    shapes = inputs_of(problem(tmp_path, "x, w, s", formula, "*quantised()", more=more), device)
    assert all(w == (s[0], x[0]) and w[1] == 32 * s[1] for x, w, s in shapes)
    assert all(len({w[axis] for _, w, _ in shapes}) > 2 for axis in (0, 1))


def test_a_cache_of_zeros_follows_the_heads_of_what_is_written_to_it(tmp_path, device):
    draws = "randn(T, H, D), torch.zeros(40, H, D), torch.randperm(40)[:T]"
    formula = "cache.index_copy(0, slots, k)"
    shapes = inputs_of(
        problem(tmp_path, "k, cache, slots", formula, draws, more="T, H, D = 9, 6, 16"), device
    )
    assert all(k[1:] == cache[1:] and k[:1] == slots for k, cache, slots in shapes)
    assert all(len({k[axis] for k, _, _ in shapes}) > 2 for axis in range(3))


def test_a_size_that_also_counts_the_inputs_is_kept(tmp_path, device):
    draws = "randn(n, 20), [torch.ones(3) for _ in range(n)]"
    shapes = inputs_of(problem(tmp_path, "x, ys", "x * sum(ys).sum()", draws, more="n = 4"), device)
    assert {(x[0], len(ys)) for x, *ys in shapes} == {(4, 4)}


def test_what_get_inputs_asserts_of_its_sizes_holds(tmp_path, device):
    more = "n = 64\ndef drawn():\n    assert n % 8 == 0\n    return randn(5, n)"
    widths = {x[1] for [x] in inputs_of(problem(tmp_path, "x", "x * 2", "drawn()", more=more), device)}
    assert len(widths) > 2
    assert all(n % 8 == 0 for n in widths)


@pytest.mark.parametrize(
    ("formula", "are_equal"), [("x.softmax(-1)", True), ("x.unflatten(2, (4, -1)).softmax(-1)", False)]
)
def test_equal_sizes_of_two_names_part_if_only_one_may_be_odd(tmp_path, device, formula, are_equal):
    shapes = shapes_of(problem(tmp_path, "x", formula, "randn(3, T, D)", more="T, D = 64, 64"), device)
    assert all(x[1] == x[2] for [x] in shapes) == are_equal
    assert any(x[1] % 2 for [x] in shapes)


def test_queries_and_keys_of_equal_length_stay_equal(tmp_path, device):
    formula = "q @ k.unflatten(1, (-1, 4)).sum(2).mT"
    path = problem(tmp_path, "q, k", formula, "randn(3, T, 5), randn(3, S, 5)", more="T, S = 64, 64")
    assert all(q == k for q, k in shapes_of(path, device))


@pytest.mark.parametrize(
    ("names", "draws", "more"),
    [("x, max_len", "randn(3, 40), 200", ""), ("x", "randn(3, 40)", "MAX_SEQ_LEN = 200")],
    ids=["an argument", "a constant"],
)
def test_an_axis_stays_within_a_maximum_that_the_file_names(tmp_path, device, names, draws, more):
    shapes = shapes_of(problem(tmp_path, names, "x * 2", draws, more=more), device)
    assert 40 < max(x[1] for [x] in shapes) <= 200


@pytest.mark.parametrize(
    "formula",
    [
        "torch.vmap(lambda row: row[:1].sum())(x)",
        "torch.func.grad(lambda x: x.sin().sum())(x)",
        "x.to_sparse().to_dense()",
    ],
)
def test_sizes_vary_where_the_reference_has_tensors_with_no_storage(tmp_path, device, formula):
    assert len({x[1] for [x] in shapes_of(problem(tmp_path, "x", formula, "randn(8, 32)"), device)}) > 3


def test_a_size_is_kept_if_the_constructor_is_given_its_number_of_groups(tmp_path, device):
    formula = "x.unflatten(1, (self.sizes[0], -1)).softmax(-1)"
    path = problem(tmp_path, "x", formula, "randn(rows, cols)", [4], "rows, cols = 9, 128")
    assert len({cols for [[_, cols]] in shapes_of(path, device)}) > 2
    path.write_text(path.read_text().replace("return [4]", "return [cols // 32]"))
    assert {cols for [[_, cols]] in shapes_of(path, device)} == {128}
