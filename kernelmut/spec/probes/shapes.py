"""The sizes that a problem's probes use, derived from the tiles of its dimensions."""

import itertools

from kernelmut.spec.targets.lowered_model import ModelTarget
from kernelmut.spec.targets.target import Target
from kernelmut.substrate.sizes import names_in
from kernelmut.support.languages import twin_of

Sizes = dict[str, int]

_SMALL_PRIMES = (3, 5, 7, 2, 11, 13)
_MANY_TILES = 9
_REGIME_ROWS = 11
"""The batch size that gives one row to each distribution in `recipe.REGIMES`."""
_MOST_BROAD_ELEMENTS, _MOST_FOR_EXTRA_SIZES = 2**19, 2**21
_FIXED_BY_CONSTRUCTOR = {"L1/34": ["channels"], "L1/36": ["channels"]}
"""For each problem, the dimensions that its model's constructor fixes although no weight has them."""
SQUARE_PROBLEMS = {
    f"L1/{number}" for number in (1, 9, 50, 54, 57, 60, 61, 62, 63, 65, 68, 77, 80, 82, 83, 100)
}
"""The problems that promise that some sizes are equal. A correct candidate may rely on that promise."""


def least_sizes(target: Target) -> Sizes:
    """The smallest legal size of each dimension."""
    return {name: target.minimum(name) for name in target.substrate.dims}


def small_sizes(target: Target) -> Sizes:
    """Small sizes that differ between dimensions, so that a mix-up of two dimensions changes the result."""
    primes = itertools.cycle(_SMALL_PRIMES)
    return {name: target.minimum(name) - 1 + next(primes) for name in target.substrate.dims}


def ragged_sizes(target: Target) -> Sizes:
    """Two full tiles and a part of a third, in every tiled dimension at once."""
    dims = target.substrate.dims
    return {
        name: size + (2 * dims[name].tile if dims[name].tile > 1 else 0)
        for name, size in small_sizes(target).items()
    }


def resized_sizes(target: Target) -> Sizes | None:
    """Ragged sizes that a model built for the official sizes still accepts. None if no size can change."""
    official, substrate = target.problem.official.get("current"), target.substrate
    if official is None:
        return None
    in_weights = (size for name in substrate.weights for size in substrate.tensors[name].shape)
    fixed = {name for size in in_weights for name in names_in(size)}
    fixed.update(_FIXED_BY_CONSTRUCTOR.get(twin_of(target.id), ()))
    ragged = target.lowering.ragged if isinstance(target, ModelTarget) else ragged_sizes(target)
    free = {name: size for name, size in ragged.items() if name not in fixed}
    if twin_of(target.id) in SQUARE_PROBLEMS:
        free = {
            name: max(size for other, size in free.items() if official.sizes[other] == official.sizes[name])
            for name in free
        }
    sizes = {**official.sizes, **free}
    return sizes if sizes != official.sizes else None


def miniature_sizes(target: Target) -> Sizes:
    """About two tiles in each dimension, plus the same partial tile as the official size has."""
    official = target.problem.official.get("current")
    sizes = {}
    for name, dim in target.substrate.dims.items():
        size = max(2, -(-target.minimum(name) // dim.tile)) * dim.tile
        if official:
            size = min(size + official.sizes[name] % dim.tile, official.sizes[name])
        sizes[name] = size
    return sizes


def edge_sizes(target: Target, name: str) -> list[int]:
    """The sizes of one dimension at which its schema says that the code may go wrong, in rising order."""
    dim, least = target.substrate.dims[name], target.minimum(name)
    around_tile = [dim.tile - 1, dim.tile, dim.tile + 1] if dim.tile > 1 else []
    sizes = {least, *around_tile, _MANY_TILES * dim.tile + max(2, dim.tile // 3), *dim.extra_sizes}
    return sorted(size for size in sizes if size >= least)


def broad_sizes(target: Target) -> Sizes:
    """A shape that takes many code paths at once: several tiles and half of one more in each dimension.

    Each dimension has a different number of tiles, and reaches its `extra_sizes`.
    """
    dims, batch_dim = target.substrate.dims, target.substrate.batch_dim
    sizes = {name: size + 1 for name, size in least_sizes(target).items()}
    tiled = sorted((name for name in dims if dims[name].tile > 1), key=lambda name: -dims[name].tile)
    for name, full_tiles in zip(tiled, itertools.cycle((2, 3, 4)), strict=False):
        sizes[name] += full_tiles * dims[name].tile + dims[name].tile // 2 + 1
    longer = [(name, size, _MOST_FOR_EXTRA_SIZES) for name in dims for size in sorted(dims[name].extra_sizes)]
    longer += [(batch_dim, _REGIME_ROWS, _MOST_BROAD_ELEMENTS)] if batch_dim else []
    longer += [(name, size, _MOST_BROAD_ELEMENTS) for name, size in small_sizes(target).items()]
    for name, size, most in longer:
        if size > sizes[name] and target.elements({**sizes, name: size}) <= most:
            sizes[name] = size
    return sizes


def sharp_sizes(target: Target) -> Sizes:
    """A shape of a few elements per dimension, in which one wrong element changes the result a lot.

    The dimension that is largest in `broad_sizes` is smallest here, and so on. A bound taken from the wrong
    dimension is therefore too small in one of the two shapes. An untiled batch dimension gets one row for
    each distribution in `recipe.REGIMES`.
    """
    dims, broad, sizes, size = target.substrate.dims, broad_sizes(target), {}, 2
    for name in sorted(broad, key=lambda name: -broad[name]):
        if name == target.substrate.batch_dim and dims[name].tile == 1:
            sizes[name] = max(_REGIME_ROWS, target.minimum(name))
        else:
            sizes[name] = size = max(size + 1, target.minimum(name) + 1)
    return {name: sizes[name] for name in dims}
