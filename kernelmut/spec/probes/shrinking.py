"""The steps that simplify a witness: first plain values, and then a smaller size for each dimension."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping

from kernelmut.spec.probes.pool import seed_of
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.targets.target import Target

Step = Callable[[Probe], Probe | None]
"""A function that returns a simpler probe to try, or None if it has nothing to simplify."""

_SMALL_ENOUGH = 256
"""The number of elements at which shrinking stops, since each new probe needs its own validity check."""


def shrinking_steps(target: Target) -> Iterator[Step]:
    """The steps that simplify a witness. They use few sizes, so that a problem's mutants share probes."""
    yield functools.partial(_with_plain_values, target)
    for name, dim in target.substrate.dims.items():
        least = target.minimum(name)
        for size in sorted({least, least + 1, max(least, dim.tile + 1)}):
            yield functools.partial(_with_size, target, name, size)


def _with_plain_values(target: Target, probe: Probe) -> Probe | None:
    if probe.has_plain_values:
        return None
    values = {name: own if own.is_plain else Values("normal") for name, own in probe.values.items()}
    return _changed(target, probe, probe.sizes, values)


def _with_size(target: Target, name: str, size: int, probe: Probe) -> Probe | None:
    if size >= probe.sizes[name] or target.elements(probe.sizes) <= _SMALL_ENOUGH:
        return None
    return _changed(target, probe, {**probe.sizes, name: size}, probe.values)


def _changed(target: Target, probe: Probe, sizes: Mapping[str, int], values: Mapping[str, Values]) -> Probe:
    """A probe with other sizes or values, seeded as in the pool so that it can share the pool's cells."""
    sizes = target.legal_sizes(sizes)
    seed = seed_of(sizes, values[next(iter(target.substrate.tensors))])
    return dataclasses.replace(probe, sizes=sizes, values=values, seed=seed, weight_seed=seed + 1)
