"""The edge inputs of a user's kernel: -inf, sentinels and strided views, as `check` tries them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelmut.spec.probes.pool import RANDOM_WEIGHTS, in_direction, probe_of
from kernelmut.spec.probes.recipe import MASKED, SENTINEL, VIEWS, Probe, Values
from kernelmut.spec.probes.shapes import broad_sizes, sharp_sizes
from kernelmut.spec.targets.target import Target, is_bundled

_VIEW_LAYOUTS = ("strided", "padded", "transposed")


class EdgeTensors(NamedTuple):
    """The tensors in which a reference gives an edge value a meaning."""

    masked: Sequence[str] = ()
    """The logits or scores, which may hold -inf."""
    sentinels: Mapping[str, int] = {}
    """The value that the reference singles out in each index tensor, such as an ignored label."""


def has_edges(target: Target) -> bool:
    """Whether a census tries edge inputs on this problem. The shipped census was measured without them."""
    return bool(target.substrate.reference) and not is_bundled(target.location)


def edge_probes(target: Target, tensors: EdgeTensors) -> list[Probe]:
    """The probes with each edge input that the schema does not exclude, forward and then backward."""
    substrate = target.substrate
    forward = [probe for probe in _forward(target, tensors) if probe.edge_kind not in substrate.excludes]
    backward = [in_direction(probe, substrate, backward=True) for probe in forward if substrate.backward]
    return list({probe.recipe: probe for probe in (*forward, *backward)}.values())


def _forward(target: Target, tensors: EdgeTensors) -> Iterator[Probe]:
    sharp, broad = (
        probe_of(target, sizes, Values("normal"), RANDOM_WEIGHTS)
        for sizes in (sharp_sizes(target), broad_sizes(target))
    )
    masks = dict.fromkeys(tensors.masked, Values(MASKED))
    sentinels = {name: Values(SENTINEL, offset=value) for name, value in tensors.sentinels.items()}
    for values in filter(None, (masks, sentinels)):
        yield from (dataclasses.replace(each, values={**each.values, **values}) for each in (sharp, broad))
    # The variants of a kernel that claims strides already have every tensor in each layout.
    if "strides" not in target.substrate.supports:
        yield from (dataclasses.replace(sharp, layout=layout, edge=VIEWS) for layout in _VIEW_LAYOUTS)
