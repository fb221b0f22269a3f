"""The fixed pool of small probes that every mutant of a problem runs on.

Small probes are the most sensitive, since the oracle's allowances grow with size. The pool has each kind of
value at two shapes, and each edge size of each dimension with three kinds of value.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelmut.spec.probes.recipe import REGIMES, Probe, Values
from kernelmut.spec.probes.shapes import (
    broad_sizes,
    edge_sizes,
    least_sizes,
    miniature_sizes,
    ragged_sizes,
    sharp_sizes,
    small_sizes,
)
from kernelmut.spec.targets.lowered_model import ModelTarget
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Official, Substrate
from kernelmut.support import hashing

MINIATURE = "miniature"
"""The name of the shape that has few tiles, and the same partial last tile as the official sizes."""
BROAD, SHARP = "broad", "sharp"
"""The names of two shapes that together expose nearly every fault, for suites with few inputs."""

INITIAL = Values("initial")
RANDOM_WEIGHTS = Values("normal")
_PLAIN_VALUES = (Values("uniform"), Values("normal"))
_OTHER_VALUES = (
    Values("uniform", scale=-1, offset=-0.5),
    Values("normal", scale=30),
    Values("normal", scale=1e-3),
    Values("ties"),
    Values("normal", offset=100),
    Values("normal", offset=-200),
    Values("spikes"),
    Values("ramp", scale=16, offset=-8),
    Values("log-uniform"),
    Values("sparse"),
    Values("normal", scale=3),
    Values("row-scales"),
    Values("normal", scale=0.03),
    Values("normal", scale=1e5),
    Values("ramp", scale=-16, offset=8),
    Values("constant"),
    Values("constant", scale=0),
)
_BROAD_VALUES = (*_PLAIN_VALUES, Values("ramp", scale=16, offset=-8), Values("ramp", scale=-2e5, offset=1e5))
_SHARP_VALUES = (
    *_PLAIN_VALUES,
    *(Values("normal", scale=scale) for scale in (1e-3, 3, 30, 1e5)),
    Values("normal", offset=100),
    Values("uniform", scale=-1, offset=-0.5),
)
_REGIMES = tuple(map(Values, REGIMES))
_VARIED = Values("varied")
_MODEL_WEIGHT_SEED = 42
"""The seed of every model probe's weights. Protocols use it too, so a model is built once."""
_MODEL_POOL = (
    # The first is like a benchmark's input, and each of the next three differs from it in one respect.
    (MINIATURE, Values("uniform"), INITIAL),
    (MINIATURE, Values("uniform"), _VARIED),
    (MINIATURE, Values("normal"), INITIAL),
    ("ragged", Values("uniform"), INITIAL),
    ("ragged", Values("normal"), _VARIED),
    ("ragged", Values("normal", scale=30), _VARIED),
    ("ragged", Values("normal", scale=1e-3), _VARIED),
    ("ragged", Values("regimes"), _VARIED),
)
_CAPS, _MOST_FOR_AN_ALTERNATIVE = (1024, 256, 64, 32, 16, 8, 4, 2), 2**15


class NamedProbe(NamedTuple):
    """A probe, with a readable name such as `ragged/normal`."""

    name: str
    probe: Probe


def probe_pool(target: Target) -> list[NamedProbe]:
    """The small probes that every mutant of this problem runs on."""
    if isinstance(target, ModelTarget):
        return list(_model_pool(target))
    pool: dict[str, NamedProbe] = {}
    for shape, sizes, values, weights in _combinations(target):
        probe = probe_of(target, sizes, values, weights)
        varies_weights = weights != INITIAL and target.substrate.weights
        name = f"{shape}/{values}" + ("/weights" if varies_weights else "")
        pool.setdefault(probe.recipe, NamedProbe(name, probe))
    pool |= {named.probe.recipe: named for named in (*_alternative_probes(target), *_tuner_probes(target))}
    # Interleave the shapes, so that a mutant that stops early has still run on several of them.
    turns: Counter[str] = Counter()

    def turn(named: NamedProbe) -> int:
        shape = named.name.partition("/")[0]
        turns[shape] += 1
        return turns[shape]

    return sorted(pool.values(), key=turn)


def scale_probe(target: Target) -> Probe:
    """The fixed N(0, 1) probe on which the oracle measures an operator's own scale."""
    if isinstance(target, ModelTarget):
        return _model_probe(target, MINIATURE, Values("normal"), INITIAL)
    *leading, last = target.substrate.dims or [""]
    wanted = {**dict.fromkeys(leading, 4), last: 127}
    sizes = {name: max(wanted[name], target.minimum(name)) for name in target.substrate.dims}
    return probe_of(target, sizes, Values("normal"), INITIAL)


def in_direction(probe: Probe, substrate: Substrate, *, backward: bool) -> Probe:
    """The probe unchanged, or if `backward`, its backward version with N(0, 1) upstream gradients."""
    if not (backward and substrate.backward):
        return probe
    upstream = dict.fromkeys(substrate.backward.upstream, Values("normal"))
    return dataclasses.replace(probe, values={**probe.values, **upstream}, backward=True)


def _combinations(target: Target) -> Iterator[tuple[str, Mapping[str, int], Values, Values]]:
    miniature, ragged, small = miniature_sizes(target), ragged_sizes(target), small_sizes(target)
    for values in _PLAIN_VALUES + _OTHER_VALUES:
        yield "ragged", ragged, values, RANDOM_WEIGHTS
        yield MINIATURE, miniature, values, INITIAL
    # Each of these differs from a benchmark's inputs in only one respect, which isolates the cause of a miss.
    for values in _PLAIN_VALUES:
        yield MINIATURE, miniature, values, RANDOM_WEIGHTS
        yield "ragged", ragged, values, INITIAL
    for values in _REGIMES + _BROAD_VALUES:
        yield BROAD, broad_sizes(target), values, RANDOM_WEIGHTS
    for values in _REGIMES + _SHARP_VALUES:
        yield SHARP, sharp_sizes(target), values, RANDOM_WEIGHTS
    # A strided window reaches the last row and column at only some sizes.
    for step, values in itertools.product((1, 2), _REGIMES):
        sizes = {name: size + step for name, size in sharp_sizes(target).items()}
        yield f"{SHARP}+{step}", sizes, values, RANDOM_WEIGHTS
    other_values = itertools.cycle(_OTHER_VALUES)
    least = least_sizes(target)
    edges = {"least": least, "small": small} | {
        f"{name}={size}": {**small, name: size} for name in small for size in edge_sizes(target, name)
    }
    for shape, sizes in edges.items():
        for values in _PLAIN_VALUES:
            yield shape, sizes, values, INITIAL
        yield shape, sizes, next(other_values), RANDOM_WEIGHTS
    for name, dim in target.substrate.dims.items():
        # With the other dimensions at their minimum, the last tile's one element has the most effect on the
        # result, and the allowance is smallest.
        if dim.tile > 1:
            sizes = {**least, name: max(dim.tile + 1, least[name])}
            yield f"only {name}={sizes[name]}", sizes, Values("normal"), RANDOM_WEIGHTS
        # The code path at an extra size may go wrong only when the other dimensions have several tiles too.
        for size in dim.extra_sizes:
            yield (
                f"ragged {name}={size}",
                {**ragged, name: max(size, least[name])},
                Values("normal"),
                RANDOM_WEIGHTS,
            )


def _model_pool(model: ModelTarget) -> Iterator[NamedProbe]:
    """A lowered model's pool. It is small, since each cell runs the rest of the model."""
    seen = set()
    for shape, values, weights in _MODEL_POOL:
        weights = weights if model.lowering.footprint.weights else INITIAL
        if (probe := _model_probe(model, shape, values, weights)).recipe not in seen:
            seen.add(probe.recipe)
            yield NamedProbe(f"{shape}/{values}" + "/weights" * (weights != INITIAL), probe)


def _model_probe(model: ModelTarget, shape: str, values: Values, weights: Values) -> Probe:
    sizes = model.lowering.miniature if shape == MINIATURE else model.lowering.ragged
    return dataclasses.replace(probe_of(model, sizes, values, weights), weight_seed=_MODEL_WEIGHT_SEED)


def _alternative_probes(target: Target) -> Iterator[NamedProbe]:
    """Probes for each other value of an option, at two shapes.

    That value may ask more of the inputs, as a causal mask does of two lengths. So the probes have the
    official values, and their sizes keep the order and the equalities of the official ones.
    """
    if not target.substrate.alternatives:
        return
    official = target.problem.official.get("current") or Official(broad_sizes(target), "normal")
    for shape, grow in (("capped", 0), ("odd", 1)):
        for cap in _CAPS:
            sizes = {name: min(size, cap) * (1 + grow) + grow for name, size in official.sizes.items()}
            sizes = target.legal_sizes({name: max(n, target.minimum(name)) for name, n in sizes.items()})
            if target.elements(sizes) <= _MOST_FOR_AN_ALTERNATIVE:
                break
        plain = probe_of(target, sizes, Values(official.values), RANDOM_WEIGHTS)
        values = {**plain.values, **{name: Values(kind) for name, kind in official.exceptions.items()}}
        for name, others in target.substrate.alternatives.items():
            for other in others:
                options = {**plain.options, name: other}
                probe = dataclasses.replace(plain, values=values, options=options, alternative=name)
                yield NamedProbe(f"{shape} {probe.alternative_in_words}/{official.values}", probe)


def _tuner_probes(target: Target) -> Iterator[NamedProbe]:
    """Probes for each further autotune config, and for a first call, in which the tuner tries them all.

    Every other probe uses the first config.
    """
    for shape, sizes in ((BROAD, broad_sizes(target)), (SHARP, sharp_sizes(target))):
        probe = probe_of(target, sizes, Values("normal"), RANDOM_WEIGHTS)
        for config in range(1, target.substrate.tuner_configs):
            yield NamedProbe(f"{shape}/normal/config {config}", dataclasses.replace(probe, config=config))
        if target.substrate.tuner_configs:
            last = target.substrate.tuner_configs - 1
            cold = dataclasses.replace(probe, config=last, cold_tuner=True)
            yield NamedProbe(f"{shape}/normal/cold tuner", cold)


def probe_of(target: Target, sizes: Mapping[str, int], values: Values, weights: Values) -> Probe:
    """A probe with these sizes, input values and weights, and a seed derived from them."""
    by_tensor = {
        name: weights if tensor.initialiser else values for name, tensor in target.substrate.tensors.items()
    }
    sizes = target.legal_sizes(sizes)
    seed = seed_of(sizes, values)
    return Probe(
        dict(sizes),
        by_tensor,
        seed,
        weight_seed=seed + 1,
        options=target.options,
        generator=target.generator_at(sizes),
    )


def seed_of(sizes: Mapping[str, int], values: Values) -> int:
    """A seed that depends only on a probe's sizes and values."""
    return hashing.key(sizes, str(values)) % 2**31
