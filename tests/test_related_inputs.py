import itertools
import random

import pytest
import torch

from kernelmut.errors import InputError
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.targets.target import targets_of
from kernelmut.substrate import Dim, Substrate, Tensor
from kernelmut.substrate.sizes import names_in, size_of
from kernelmut.worker.inputs import draw_inputs, keyword_options
from kernelmut.worker.related.drawing import PATTERNS, Relation, draw_related


def drawn(shape, relation, pattern, seed=0):
    return draw_related(shape, relation, pattern, torch.Generator().manual_seed(seed))


def substrate(tensors, **fields):
    names = {
        name
        for each in tensors.values()
        for size in (*each.shape, each.bound or "")
        for name in names_in(size)
    }
    return Substrate("s", "f", "g", {name: Dim() for name in sorted(names)}, tensors, **fields)


def test_a_size_may_follow_from_others():
    extents = {"in": 7, "group": 4}
    sizes = ["in+1", "in//2", "cdiv(in, group)", "in*group-3", "(in+1)*2", 5]
    assert [size_of([size], extents) for size in sizes] == [8, 3, 2, 25, 16, 5]
    with pytest.raises(ValueError, match="may use only"):
        size_of(["in/2"], extents)


def test_every_draw_satisfies_its_relation():
    rng = random.Random(0)
    for seed, pattern in itertools.product(range(60), PATTERNS):
        count, least = rng.randint(1, 9), rng.randint(0, 2)
        total = count * least + rng.choice([0, 1, 5, 300])
        offsets = drawn([count + 1], Relation("offsets", total, least), pattern, seed)
        assert (offsets[0], offsets[-1]) == (0, total) and offsets.diff().min() >= least
        lengths = drawn([count], Relation("lengths", total, least), pattern, seed)
        assert least <= lengths.min() <= lengths.max() <= total
        bound = 2 * count + rng.randint(0, 3)
        table = drawn([count, 2], Relation("index", bound, distinct="all", sentinel=-1), pattern, seed)
        used = table[table != -1]
        assert 0 < len(used) == len(used.unique()) and 0 <= used.min() <= used.max() < bound
        routes = drawn([count, 2], Relation("index", bound, distinct="row"), pattern, seed)
        assert (routes[:, 0] != routes[:, 1]).all() and routes.max() < bound


def test_the_patterns_give_empty_single_and_equal_segments():
    counts = {pattern: drawn([5], Relation("counts", 100), pattern).tolist() for pattern in PATTERNS}
    assert min(counts["ordinary"]) > 0
    assert counts["empty"][0] == counts["empty"][-1] == 0
    assert sorted(counts["uneven"]) == [1, 1, 1, 1, 96]
    assert counts["equal"] == [20] * 5


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (Tensor(["n"], "index", "slots", distinct="all"), "slots is 1, and must be at least 1048576"),
        (Tensor(["n+1"], "offsets", upto="tokens", least=1), "tokens is 1, and must be at least"),
        (Tensor(["n"], "offsets", upto="tokens"), "at least two entries"),
        (Tensor(["n"], "lengths"), "needs `upto`"),
        (Tensor(["n"], "code"), "dtype of the codes"),
        (Tensor(["n"], sentinel=-1), "must be 'index'"),
    ],
)
def test_a_schema_that_allows_impossible_inputs_is_refused(tensor, reason):
    with pytest.raises(ValueError, match=reason):
        substrate({"t": tensor})


def test_a_probe_draws_codes_float8_and_an_option_that_is_a_dimension():
    tensors = {
        "packed": Tensor(["n//2"], "code", dtype="int32"),
        "small": Tensor(["cdiv(n, group)"], dtype="float8_e4m3fn"),
        "labels": Tensor(["n"], "index", "group", sentinel=-100),
    }
    schema = substrate(tensors, options={"group": 64})
    values = dict.fromkeys(tensors, Values("normal", scale=1e5))
    probe = Probe({"n": 600, "group": 32}, values, 0, 1, schema.options)
    packed, small, labels = draw_inputs(schema, probe, "cpu")

    assert keyword_options(schema, probe) == {"group": 32}
    assert all(len(((packed >> shift) & 15).unique()) == 16 for shift in range(0, 32, 4))
    assert (small.shape, small.float().abs().max()) == ((19,), 448)
    assert (labels.min(), labels.max()) == (-100, 31)


GENERATED = """
import torch
from kernelmut.substrate import Dim, Substrate, Tensor

def best(sizes, tensors, rng):
    return tensors["x"].argmax(1){}

S = Substrate("s", "best", "best", {{"n": Dim()}}, {{
    "x": Tensor(["n", "3"]), "top": Tensor(["n"], dtype="int32", generator="{}"),
}})
"""


def test_a_generator_makes_a_tensor_from_the_earlier_ones_and_is_part_of_the_key(tmp_path):
    def target(rest="", name="best"):
        return targets_of(GENERATED.format(rest, name), tmp_path / "s.py")[0]

    probe = Probe({"n": 9}, dict.fromkeys(["x", "top"], Values("normal")), 0, 1)
    x, top = draw_inputs(target().substrate, probe, "cpu")
    assert top.dtype == torch.int32 and top.tolist() == x.argmax(1).tolist()
    assert target().substrate.tensors["top"] != target("[1:]").substrate.tensors["top"]
    with pytest.raises(InputError, match=r"best gave the shape \[8\], not the declared \[9\]"):
        draw_inputs(target("[1:]").substrate, probe, "cpu")
    with pytest.raises(InputError, match="does not define 'absent'"):
        target(name="absent")
