import dataclasses
import json

import pytest
import torch

from kernelmut.errors import InputError
from kernelmut.spec.probes.directed import EditSite, aimed_probes
from kernelmut.spec.probes.huge import huge_probe
from kernelmut.spec.probes.pool import INITIAL, MINIATURE, probe_pool
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.probes.scaling import shrink_to_fit
from kernelmut.spec.probes.shapes import broad_sizes, sharp_sizes
from kernelmut.spec.probes.shrinking import shrinking_steps
from kernelmut.spec.probes.stored import probe_from_json, probe_from_recipe
from kernelmut.spec.probes.variants import variant_probes
from kernelmut.spec.protocols.protocol_file import built_in_protocols
from kernelmut.spec.targets.target import bundled_targets, resolve
from kernelmut.substrate import Dim, Substrate, Tensor
from kernelmut.worker.inputs import draw_inputs
from kernelmut.workflows.census.plan import require_legal

every_problem = pytest.mark.parametrize("target", bundled_targets(), ids=lambda target: target.id)
every_benchmark_problem = pytest.mark.parametrize(
    "target", [each for each in bundled_targets() if each.problem.official], ids=lambda target: target.id
)
PROBE = Probe({"n": 3, "m": 5}, {"x": Values("normal", scale=2)}, seed=1, weight_seed=2)


def is_prime(number):
    return number > 1 and all(number % divisor for divisor in range(2, number))


@every_problem
def test_the_pool_reaches_every_edge_of_every_dimension(target):
    pool = [probe for _, probe in probe_pool(target)]
    for name, dim in target.substrate.dims.items():
        sizes, least = {probe.sizes[name] for probe in pool}, target.minimum(name)
        assert min(sizes) == least
        assert least > 1 or any(map(is_prime, sizes))
        assert max(sizes) > 8 * dim.tile or max(sizes) == dim.maximum
        around_tile = [dim.tile - 1, dim.tile, dim.tile + 1] if dim.tile > 1 else []
        assert sizes >= {
            dim.nearest_legal(size) for size in (*around_tile, *dim.extra_sizes) if size >= least
        }


@every_problem
def test_the_pool_varies_values_and_weights_and_never_options(target):
    pool = probe_pool(target)
    assert len({name for name, _ in pool}) == len({probe.recipe for _, probe in pool}) == len(pool)
    assert all(probe.options == target.options for _, probe in pool)
    for name in target.substrate.tensors:
        drawn = {probe.values[name] for _, probe in pool}
        if name in target.substrate.weights:
            assert drawn > {INITIAL}
        else:
            assert {"uniform", "normal", "ties", "sparse"} <= {values.distribution for values in drawn}
            assert min(values.offset for values in drawn) < 0 < max(values.offset for values in drawn)


@every_benchmark_problem
def test_the_miniature_ends_its_tiles_as_the_official_sizes_do(target):
    sizes = next(probe.sizes for name, probe in probe_pool(target) if name.startswith(MINIATURE))
    for name, size in target.problem.official["current"].sizes.items():
        assert (size - sizes[name]) % target.substrate.dims[name].tile == 0


@every_benchmark_problem
def test_scaling_shrinks_only_independent_dimensions_and_keeps_their_remainders(target):
    official = target.problem.official["current"].sizes
    elements = target.elements(official)
    assert shrink_to_fit(target, official, elements) == official
    for room in (elements // 3, elements // 100, 1):
        for name, size in shrink_to_fit(target, official, room).items():
            dim = target.substrate.dims[name]
            assert size == official[name] or (dim.independent and size >= 2 * dim.tile)
            assert (official[name] - size) % dim.tile == 0
            assert target.minimum(name) <= size <= official[name]


@pytest.mark.parametrize(("rows", "room", "expected"), [(4096, 1000, 512), (4101, 1000, 517), (4096, 5, 4)])
def test_scaling_keeps_the_remainder_by_16_while_it_can(rows, room, expected):
    [softmax] = resolve(["softmax"])
    assert shrink_to_fit(softmax, {"rows": rows, "cols": 7}, room * 7) == {"rows": expected, "cols": 7}


def test_a_protocol_draws_the_official_sizes_of_its_revision():
    [softmax] = resolve(["softmax"])
    drawn = {}
    for name, protocol in built_in_protocols().items():
        probes = [case.probe(softmax) for case in protocol.procedure("softmax").cases]
        drawn[name] = (
            len({probe.seed for probe in probes}),
            probes[0].sizes["rows"],
            str(probes[0].values["x"]),
        )
    assert drawn["kernelbench-official"] == drawn["kernelbench-v0.1"] == (5, 4096, "uniform")
    assert drawn["kernelbench-v0"] == (5, 16, "normal")


def test_a_recipe_is_equal_exactly_when_the_probe_is():
    reordered = Probe({"m": 5, "n": 3}, {"x": Values("normal", scale=2.0)}, seed=1, weight_seed=2)
    assert reordered.recipe == PROBE.recipe != dataclasses.replace(PROBE, seed=3).recipe
    assert probe_from_recipe(PROBE.recipe) == PROBE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": {"n": -1}}, "a whole number"),
        ({"seed": 1.5}, "a whole number"),
        ({"values": {"x": {"distribution": "cauchy"}}}, "unknown distribution"),
        ({"dtype": "float8"}, "unknown dtype"),
        ({"upstream_layout": "ragged"}, "unknown layout"),
        ({"repeats": 0}, "'repeats' must be greater than or equal to 1"),
        ({"backward": "yes"}, "'backward' must be a valid boolean"),
        ({"generator": 99}, "needs generator 99"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_a_bad_recipe_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        probe_from_json(json.loads(PROBE.recipe) | change)


def drawn(substrate, **changes):
    sizes = dict.fromkeys(substrate.dims, 5)
    probe = Probe(sizes, dict.fromkeys(substrate.tensors, Values("normal")), 1, 2, substrate.options)
    return draw_inputs(substrate, dataclasses.replace(probe, **changes), "cpu")


def substrate_of(**tensors):
    return Substrate("demo", "launch", "reference", {"n": Dim()}, tensors, options={"groups": 3})


@pytest.mark.parametrize(
    ("layout", "strides"),
    [
        ("padded", [(6, 1), (7, 1)]),
        ("strided", [(12, 2), (21, 3)]),
        ("transposed", [(1, 5), (1, 5)]),
    ],
)
def test_a_layout_changes_the_strides_and_no_value(layout, strides):
    substrate = substrate_of(a=Tensor(("n", "n")), b=Tensor(("n", "n")))
    laid_out = drawn(substrate, layout=layout)
    assert [each.stride() for each in laid_out] == strides
    assert all(map(torch.equal, laid_out, drawn(substrate)))


@pytest.mark.parametrize(("layout", "strides", "distinct"), [("broadcast", (0, 1), 5), ("scalar", (0, 0), 1)])
def test_a_broadcast_layout_repeats_its_values(layout, strides, distinct):
    [x] = drawn(substrate_of(x=Tensor(("n", "n"))), layout=layout)
    assert (x.shape, x.stride(), len(x.unique())) == ((5, 5), strides, distinct)


def test_shapes_structures_and_masks_are_as_declared():
    square = ("n", "n")
    upper, lower, symmetric, shares, mask = drawn(
        substrate_of(
            upper=Tensor(square, structure="upper"),
            lower=Tensor(square, structure="lower"),
            symmetric=Tensor(square, structure="symmetric"),
            shares=Tensor(square, structure="softmax"),
            mask=Tensor(("1", "2*groups*n"), domain="mask"),
        )
    )
    assert torch.equal(upper != 0, torch.ones(5, 5).triu().bool())
    assert torch.equal(lower != 0, torch.ones(5, 5).tril().bool())
    assert torch.equal(symmetric, symmetric.T)
    torch.testing.assert_close(shares.sum(1), torch.ones(5))
    assert (mask.dtype, mask.shape, len(mask.unique())) == (torch.bool, (1, 30), 2)


def test_regimes_give_rows_of_different_kinds():
    substrate = substrate_of(x=Tensor(("n", "64")))
    [x] = drawn(substrate, sizes={"n": 11}, values={"x": Values("harsh-regimes")})
    means, spreads = x.mean(1), x.std(1)
    assert means.min() < -150 < 50 < means.max()
    assert spreads.min() < 1e-2 < 10 < spreads.max()


@every_problem
def test_the_sharp_shape_reverses_the_order_of_the_broad_one(target):
    broad, sharp = broad_sizes(target), sharp_sizes(target)
    ranked = [name for name in broad if name != target.substrate.batch_dim]
    assert all(sharp[a] > sharp[b] for a in ranked for b in ranked if broad[a] < broad[b])


@every_problem
def test_every_probe_of_a_search_is_legal(target):
    start = probe_pool(target)[0].probe
    probes = [
        *(probe for _, probe in variant_probes(target)),
        *(aim.probe for aim in aimed_probes(target, EditSite(30, race=True, precision=True))),
        *(step(start) for step in shrinking_steps(target)),
        huge_probe(target),
        huge_probe(target, backward=True),
    ]
    for probe in filter(None, probes):
        require_legal(target, probe)
        assert probe_from_recipe(probe.recipe) == probe


def test_the_huge_probe_starts_its_last_row_past_32_bits():
    [softmax], [matmul] = resolve(["softmax"]), resolve(["L1/1"])
    sizes = huge_probe(softmax).sizes
    assert 2**31 <= (sizes["rows"] - 1) * sizes["cols"] < 1.01 * 2**31
    assert huge_probe(matmul) is None
