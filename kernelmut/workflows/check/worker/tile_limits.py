"""Limit the compilations of tiles that overflow the registers, each of which may take a minute or more.

The limits go by a tile's size and not by the clock, so a slow machine runs no fewer probes. A binary that is
in Triton's disk cache costs nothing, and is never refused.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelmut.worker.triton_backend.compilation import kernel_name, tile_shapes

_REGISTERS_PER_THREAD = 255
_MOST_ELEMENTS_PER_THREAD = 512
"""The largest tile to compile over a long axis, per thread. It takes up to a minute, and larger is slower."""


class OversizedTile(BaseException):
    """A kernel's tile is not worth compiling at these sizes. `except Exception` does not catch this."""


class _Tile(NamedTuple):
    """The largest tensor in a kernel's IR."""

    kernel: str
    shape: tuple[int, ...]
    per_thread: int

    @classmethod
    def of(cls, ir: str, threads: int) -> "_Tile":
        shape = max(sorted(tile_shapes(ir)), key=math.prod, default=())
        return cls(kernel_name(ir), shape, math.prod(shape) // threads)


@dataclass
class CompiledTiles:
    """The tiles that a candidate has had compiled."""

    least: dict[str, int] = field(default_factory=dict)
    """For each kernel, by its name, the fewest elements per thread that its tile has had."""
    first_sizes: dict[_Tile, Mapping[str, int]] = field(default_factory=dict)
    """For each tile that spills, the unofficial sizes that first needed it."""


@dataclass(frozen=True)
class TileLimits:
    """Decides which tiles one step may compile."""

    compiled: CompiledTiles = field(default_factory=CompiledTiles)
    sizes: Mapping[str, int] | None = None
    """The step's sizes. None if it may compile a spilling tile again, as at the official sizes."""
    long_axis: int = 0

    def check(self, ir: str, threads: int) -> None:
        """Raise `OversizedTile` for a huge tile over the long axis, or one that spilled at other sizes."""
        for shape in tile_shapes(ir) if self.long_axis else ():
            if max(shape) >= self.long_axis and math.prod(shape) > _MOST_ELEMENTS_PER_THREAD * threads:
                raise OversizedTile(f"its tile spans the whole axis, which is too long for {threads} threads")
        tile = _Tile.of(ir, threads)
        if (
            self.sizes is not None
            and (first := self.compiled.first_sizes.get(tile, self.sizes)) != self.sizes
        ):
            where = " ".join(f"{axis}={size}" for axis, size in first.items())
            raise OversizedTile(
                f"{tile.kernel} would be compiled again with a tile of {tile.per_thread} elements a thread,"
                f" which is slow, so that tile was tried only at {where}"
            )

    def note(self, ir: str, threads: int) -> bool:
        """Record a compiled binary, and return whether the step's sizes have made its tile spill.

        A tile that is as large at all sizes does not count, since that is how the kernel is meant to run.
        """
        name, _, elements = tile = _Tile.of(ir, threads)
        least = self.compiled.least[name] = min(elements, self.compiled.least.get(name, elements))
        if self.sizes is None or elements <= max(least, _REGISTERS_PER_THREAD):
            return False
        self.compiled.first_sizes.setdefault(tile, self.sizes)
        return True
