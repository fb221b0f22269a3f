"""The probe with over 2^31 elements, on which a 32-bit offset overflows. Only a few slices are judged."""

import dataclasses
import math
from collections.abc import Mapping

from kernelmut.spec.probes.pool import INITIAL, in_direction, probe_of
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.probes.shapes import small_sizes
from kernelmut.spec.targets.target import Target, extents_of
from kernelmut.substrate.sizes import names_in, size_of

INT32_ELEMENTS = 2**31
_HUGE_SLICE, _HUGE_SAMPLE = 2**16, 4
_MOST_HUGE_GROWTH, _MOST_HUGE_SHARE = 32, 4


def huge_probe(target: Target, *, backward: bool = False) -> Probe | None:
    """A probe whose first tensor has slices that start beyond element 2^31.

    None if the substrate does not claim `huge-tensors`, or if no such probe is practical for the problem.
    """
    substrate, batch_dim = target.substrate, target.substrate.batch_dim
    if "huge-tensors" not in substrate.supports or batch_dim is None:
        return None
    # A weight's gradient sums over the whole batch, so a few sampled slices cannot check it.
    wanted = substrate.backward.of if backward and substrate.backward else ()
    if any(substrate.tensors[name].shape[0] != batch_dim for name in wanted):
        return None
    within = next(iter(substrate.tensors.values())).shape[1:]

    def slice_of(sizes: Mapping[str, int]) -> int:
        return size_of(within, extents_of(sizes, target.options))

    # Start from the official sizes if there are any, since their proportions keep outputs and work bounded.
    if official := target.problem.official.get("current"):
        sizes = dict(official.sizes)
        too_small = slice_of(sizes) * sizes[batch_dim] * _MOST_HUGE_GROWTH < INT32_ELEMENTS
        if too_small or target.problem.output_share > _MOST_HUGE_SHARE:
            return None
    else:
        sizes = small_sizes(target)
        if grown := [name for size in within for name in names_in(size) if name in sizes]:
            sizes[grown[0]] *= math.ceil(_HUGE_SLICE / slice_of(sizes))
    sizes[batch_dim] = math.ceil(INT32_ELEMENTS / slice_of(sizes)) + substrate.dims[batch_dim].tile + 1
    probe = in_direction(probe_of(target, sizes, Values("normal"), INITIAL), substrate, backward=backward)
    return dataclasses.replace(probe, sampled_rows=_HUGE_SAMPLE)
