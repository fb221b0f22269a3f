"""Probes for what a substrate claims beyond dense fp32: the backward pass, other layouts and dtypes.

Each dtype and the backward pass need a new compilation, so only mutants that survived the pool run these.
"""

import dataclasses
from collections.abc import Iterator

from kernelmut.spec.probes.pool import RANDOM_WEIGHTS, NamedProbe, in_direction, probe_of, probe_pool
from kernelmut.spec.probes.recipe import DTYPES, Values
from kernelmut.spec.probes.shapes import broad_sizes, sharp_sizes
from kernelmut.spec.targets.target import Target

_NORMAL = Values("normal")
_LAYOUTS = ("strided", "padded", "transposed", "broadcast")
_UPSTREAM_LAYOUTS = (*_LAYOUTS, "scalar")
_HALF_VALUES = (_NORMAL, Values("uniform"), Values("normal", scale=30), Values("normal", scale=1e-3))
_HALF_EXTREMES = (Values("normal", scale=3), Values("normal", scale=300), Values("normal", offset=4))


def variant_probes(target: Target) -> list[NamedProbe]:
    """The probes for the layouts, dtypes and backward pass that a substrate claims."""
    substrate = target.substrate
    forward = [*_other_layouts(target), *_other_dtypes(target)]
    if substrate.backward is None:
        return forward
    backward = [
        NamedProbe(f"{name}/backward", in_direction(probe, substrate, backward=True))
        for name, probe in (*probe_pool(target), *forward)
    ]
    return [*forward, *backward, *_other_upstream_layouts(target)]


def _other_layouts(target: Target) -> Iterator[NamedProbe]:
    if "strides" in target.substrate.supports:
        probe = probe_of(target, sharp_sizes(target), _NORMAL, RANDOM_WEIGHTS)
        for layout in _LAYOUTS:
            yield NamedProbe(f"sharp/normal/{layout}", dataclasses.replace(probe, layout=layout))
        probe = probe_of(target, broad_sizes(target), _NORMAL, RANDOM_WEIGHTS)
        yield NamedProbe("broad/normal/strided", dataclasses.replace(probe, layout="strided"))


def _other_upstream_layouts(target: Target) -> Iterator[NamedProbe]:
    """Probes with strided upstream gradients, which autograd may pass whatever the substrate claims."""
    probe = probe_of(target, sharp_sizes(target), _NORMAL, RANDOM_WEIGHTS)
    probe = in_direction(probe, target.substrate, backward=True)
    for layout in _UPSTREAM_LAYOUTS:
        name = f"sharp/normal/backward/{layout} upstream"
        yield NamedProbe(name, dataclasses.replace(probe, upstream_layout=layout))


def _other_dtypes(target: Target) -> Iterator[NamedProbe]:
    """Probes in the half-precision dtypes that the substrate claims.

    A step wrongly done in half precision shows in a long sum, or where a square or an exponential overflows.
    """
    combinations = [
        *(("broad", broad_sizes(target), values) for values in _HALF_VALUES),
        *(("sharp", sharp_sizes(target), values) for values in (_NORMAL, *_HALF_EXTREMES)),
        ("sharp", sharp_sizes(target), Values("ties")),
    ]
    for dtype in (dtype for dtype in DTYPES if dtype in target.substrate.supports):
        for shape, sizes, values in combinations:
            probe = dataclasses.replace(probe_of(target, sizes, values, RANDOM_WEIGHTS), dtype=dtype)
            yield NamedProbe(f"{shape}/{values}/{dtype}", probe)
