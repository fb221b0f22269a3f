"""Shrink a benchmark's sizes to fit a device."""

import math
from collections.abc import Mapping

from kernelmut.spec.targets.target import Target

_SPECIALISED_MULTIPLE = 16
"""Triton compiles a separate binary when an integer argument is a multiple of this."""


def shrink_to_fit(target: Target, sizes: Mapping[str, int], elements: int) -> dict[str, int]:
    """Halve independent dimensions until the inputs hold at most `elements`, or none can shrink further.

    Each dimension keeps at least two tiles, and its remainder modulo its tile. It also keeps its remainder
    modulo 16 for as long as possible, so that Triton picks the same binary.
    """
    fitted = dict(sizes)
    independent = {name: dim for name, dim in target.substrate.dims.items() if dim.independent}
    for multiple in (_SPECIALISED_MULTIPLE, 1):
        while target.elements(fitted) > elements:
            halved = {}
            for name, dim in independent.items():
                step = math.lcm(dim.tile, multiple)
                size = dim.nearest_legal(fitted[name] // step // 2 * step + fitted[name] % step)
                if max(2 * dim.tile, step, target.minimum(name)) <= size < fitted[name]:
                    halved[name] = size
            if not halved:
                break
            widest = max(halved, key=lambda name: fitted[name] // independent[name].tile)
            fitted[widest] = halved[widest]
    return fitted
