"""What kind of input a stored probe is, read from its recipe only where its origin does not say."""

import functools
from typing import NamedTuple

from kernelmut.matrix.rows import Origin, ProbeRow
from kernelmut.spec.probes.stored import probe_from_recipe


class ProbeTraits(NamedTuple):
    backward: bool = False
    dense: bool = True
    dtype: str = "float32"
    sampled: bool = False
    """Only some of its rows are judged."""
    plain_values: bool = False


_USUAL = ProbeTraits()


def traits_of(row: ProbeRow) -> ProbeTraits:
    """A stored probe's dtype, layout and direction.

    A protocol's case counts as dense fp32, since the oracle judges no other.
    """
    return _USUAL if row.origin == Origin.POOL or row.is_case else _read(row.recipe)


@functools.lru_cache(maxsize=2**16)
def _read(recipe: str) -> ProbeTraits:
    probe = probe_from_recipe(recipe)
    dense = probe.layout == probe.upstream_layout == "dense"
    return ProbeTraits(probe.backward, dense, probe.dtype, probe.sampled_rows > 0, probe.has_plain_values)
