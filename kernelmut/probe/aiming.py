"""Probes aimed at one edit that the pool left standing. They depend on that edit and its problem alone."""

import ast
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from kernelmut import syntax
from kernelmut.probe.pool import INITIAL, RANDOM_WEIGHTS, probe_of
from kernelmut.probe.recipe import Probe, Values
from kernelmut.probe.shapes import Sizes, least_sizes, ragged_sizes, sharp_sizes, small_sizes
from kernelmut.substrate.schema import factors_of, size_of
from kernelmut.substrate.targets import Target, extents_of

SEARCH_VERSION = 1
"""Raised whenever the search would try other probes, so that survivors meet them."""

_NORMAL = Values("normal")
_MOST_CONSTANTS = 3
_SMALLEST_CONSTANT, _LARGEST_CONSTANT = 1e-12, 1e4
_OTHER_SCALES = (
    Values("normal", scale=10),
    Values("normal", scale=0.2),
    Values("normal", scale=1e-5),
    Values("normal", offset=10),
    Values("normal", offset=-10),
    Values("ties", scale=0.5),
    Values("uniform", scale=1e3, offset=1e3),
    Values("uniform", scale=-5e4, offset=-5e4),
)
_ONE_TENSOR_APART = (Values("normal", scale=100), Values("uniform", scale=-1, offset=-0.5), Values("ties"))
_RACE_REPEATS = 8
_RACE_ELEMENTS, _RACE_TILES, _RACE_SLICES = 2**22, 64, 4096
_INT32_ELEMENTS = 2**31
_HUGE_SLICE, _HUGE_SAMPLE = 2**16, 4
_MOST_HUGE_GROWTH, _MOST_HUGE_SHARE = 8, 4


class Aim(NamedTuple):
    """Sorted, these give the order of a search, which all the searches of one problem can then share."""

    rank: int
    elements: int
    recipe: str
    probe: Probe
    at_sizes: bool
    """It tests a bound, where what lies in spare memory matters."""


def aimed_probes(target: Target, line: int, *, race: bool) -> list[Aim]:
    """For an edit on this line of the target's source."""
    sharp = sharp_sizes(target)
    by_rank = [
        [probe_of(target, sharp, values, RANDOM_WEIGHTS) for values in _values_at_site(target, line)],
        [probe_of(target, sizes, _NORMAL, RANDOM_WEIGHTS) for sizes in _straddling_sizes(target)],
        [probe_of(target, sharp, values, RANDOM_WEIGHTS) for values in _OTHER_SCALES],
        list(_with_one_tensor_apart(target, sharp)),
        list(_contended(target)) if race else [],
    ]
    aims = {
        probe.recipe: Aim(rank, target.elements(probe.sizes), probe.recipe, probe, at_sizes=rank == 1)
        for rank, probes in enumerate(by_rank)
        for probe in probes
    }
    return sorted(aims.values(), key=lambda aim: aim[:3])


def huge_probe(target: Target) -> Probe | None:
    """One whose first tensor's last slices start past 2^31 elements, if the substrate claims such sizes."""
    substrate, batch_dim = target.substrate, target.substrate.batch_dim
    if "huge-tensors" not in substrate.supports or batch_dim is None:
        return None
    within = next(iter(substrate.tensors.values())).shape[1:]

    def slice_of(sizes: Mapping[str, int]) -> int:
        return size_of(within, extents_of(sizes, target.options))

    # A benchmark's own proportions keep the outputs and the work in bounds.
    if official := target.problem.official.get("current"):
        sizes = dict(official.sizes)
        too_small = slice_of(sizes) * sizes[batch_dim] * _MOST_HUGE_GROWTH < _INT32_ELEMENTS
        if too_small or target.problem.output_share > _MOST_HUGE_SHARE:
            return None
    else:
        sizes = small_sizes(target)
        if grown := [name for size in within for name in factors_of(size) if name in sizes]:
            sizes[grown[0]] *= math.ceil(_HUGE_SLICE / slice_of(sizes))
    sizes[batch_dim] = math.ceil(_INT32_ELEMENTS / slice_of(sizes)) + substrate.dims[batch_dim].tile + 1
    return dataclasses.replace(probe_of(target, sizes, _NORMAL, INITIAL), sampled_rows=_HUGE_SAMPLE)


def _values_at_site(target: Target, line: int) -> Iterator[Values]:
    """A constant near the site is a threshold to straddle and to hit, or a small term to be outweighed."""
    for constant in _constants_near(target, line):
        if constant < 1e-2:
            yield from (Values("normal", scale=scale) for scale in (constant, math.sqrt(constant)))
        else:
            yield Values("ties", scale=constant)
            yield from (Values("normal", scale=constant / 8, offset=side * constant) for side in (1, -1))


def _constants_near(target: Target, line: int) -> list[float]:
    """The floats that the edited function names, literal or as an option, the nearest first."""
    found: list[tuple[int, float]] = []
    for function in _functions_in(target.source, str(target.path)):
        if function.lineno <= line <= (function.end_lineno or 0):
            for node in ast.walk(function):
                if isinstance(node, ast.Constant | ast.Name):
                    value = node.value if isinstance(node, ast.Constant) else target.options.get(node.id)
                    if isinstance(value, float) and _SMALLEST_CONSTANT <= abs(value) <= _LARGEST_CONSTANT:
                        found.append((abs(node.lineno - line), abs(value)))
    return list(dict.fromkeys(value for _, value in sorted(found)))[:_MOST_CONSTANTS]


@functools.lru_cache(maxsize=64)
def _functions_in(source: str, file: str) -> list[ast.FunctionDef]:
    return [node for node in ast.walk(syntax.parse(source, file)) if isinstance(node, ast.FunctionDef)]


def _straddling_sizes(target: Target) -> Iterator[Sizes]:
    """The pool takes one dimension at a time to an edge. These take several, and shift every remainder."""
    dims, least, sharp = target.substrate.dims, least_sizes(target), sharp_sizes(target)
    for step in (-1, 0, 1):
        yield {name: max(dim.tile + step if dim.tile > 1 else 2, least[name]) for name, dim in dims.items()}
    for step in (1, 2, 3):
        yield {name: size + step for name, size in sharp.items()}
    yield dict.fromkeys(dims, max(4, *least.values()))
    ragged = ragged_sizes(target)
    for name in dims:
        yield {**ragged, name: least[name]}
        yield {**least, name: ragged[name] + 1}


def _with_one_tensor_apart(target: Target, sizes: Sizes) -> Iterator[Probe]:
    """A dropped term matters where its tensor outweighs the others."""
    plain = probe_of(target, sizes, _NORMAL, RANDOM_WEIGHTS)
    real = [name for name, tensor in target.substrate.tensors.items() if tensor.is_real]
    for name in real if len(real) > 1 else []:
        for values in _ONE_TENSOR_APART:
            yield dataclasses.replace(plain, values={**plain.values, name: values})


def _contended(target: Target) -> Iterator[Probe]:
    """Enough programs to fill a GPU, called again and again: along every dimension, and along each."""
    dims = target.substrate.dims
    most = {name: _RACE_TILES * dim.tile if dim.tile > 1 else _RACE_SLICES for name, dim in dims.items()}
    for growing in (list(dims), *([name] for name in dims)):
        sizes = ragged_sizes(target)
        for name in growing * _RACE_SLICES.bit_length():
            doubled = {**sizes, name: 2 * sizes[name]}
            if doubled[name] <= most[name] and target.elements(doubled) <= _RACE_ELEMENTS:
                sizes = doubled
        yield dataclasses.replace(probe_of(target, sizes, _NORMAL, RANDOM_WEIGHTS), repeats=_RACE_REPEATS)
