"""What a device has room for: which workers take a probe, and how far a protocol's case must shrink."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from kernelmut.runtime.probe_jobs import MemoryTier
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.scaling import shrink_to_fit
from kernelmut.spec.targets.lowered_model import ModelTarget
from kernelmut.spec.targets.target import Target

_DEVICE_BYTES_PER_ELEMENT = 24
"""Six fp32 tensors: an input, its output, the reference's answer with TF32 on and off, two temporaries."""
_INTERPRETED_ELEMENTS = 2**16
_MOST_INTERPRETED_ELEMENTS = 2**22
_MOST_INTERPRETED_MODEL = 2**24
"""The largest model that the interpreter takes, in weights and computed elements together."""
_SMALL_BYTES, _MEDIUM_BYTES = 5 * 2**29, 5 * 2**30
"""The most memory that a model's probe may need on a small worker, and on a medium one."""


@dataclass(frozen=True)
class Capacity:
    """A device's room, in input elements.

    A protocol's case is shrunk towards `aim`, and is not run if it still exceeds `limit`.
    """

    aim: int
    limit: int

    @classmethod
    def of(cls, gpu_bytes: int | None) -> "Capacity":
        if gpu_bytes is None:
            return cls(_INTERPRETED_ELEMENTS, _MOST_INTERPRETED_ELEMENTS)
        # A case that cannot be shrunk is still tried if its fp32 inputs alone fit.
        return cls(gpu_bytes // _DEVICE_BYTES_PER_ELEMENT, gpu_bytes // 4)

    @property
    def _interprets(self) -> bool:
        return self == Capacity.of(None)

    def fitted(self, target: Target, probe: Probe) -> Probe:
        if isinstance(target, ModelTarget):
            fitting = (sizes for sizes in _smaller(target, probe.sizes) if self._suits(target, sizes))
            return dataclasses.replace(probe, sizes=next(fitting, target.lowering.miniature))
        # Four of the six tensors that `aim` allows for are the size of the output.
        aim = int(self.aim * 6 / (2 + 4 * target.problem.output_share))
        return dataclasses.replace(probe, sizes=shrink_to_fit(target, probe.sizes, aim))

    def why_too_large(self, model: ModelTarget) -> str | None:
        """Why a model's pool does not fit the device, or None if it does."""
        pool = model.lowering.miniature, model.lowering.ragged
        if self._interprets:
            work = max(own.weights + own.computed for own in map(model.footprint, pool))
            if work > _MOST_INTERPRETED_MODEL:
                return f"it needs a GPU: even its small probes have {work:,} weights and activations"
        elif (needed := max(_model_bytes(model, sizes, oracle=True) for sizes in pool)) > 4 * self.limit:
            return (
                f"it does not fit this device: judging it in fp64 takes about {needed / 2**30:,.1f} GB,"
                f" and {4 * self.limit / 2**30:.1f} GB are free"
            )
        return None

    def _suits(self, model: ModelTarget, sizes: Mapping[str, int]) -> bool:
        if self._interprets:
            return model.footprint(sizes).computed <= 4 * self.aim
        return _model_bytes(model, sizes, oracle=False) <= 4 * self.limit


def tier_of(target: Target, probe: Probe, *, official: bool, oracle: bool) -> MemoryTier:
    """The kind of worker that has the memory for a probe. `oracle` says whether it is also run in fp64."""
    if isinstance(target, ModelTarget):
        needed = _model_bytes(target, probe.sizes, oracle=oracle)
        return MemoryTier((needed > _SMALL_BYTES) + (needed > _MEDIUM_BYTES))
    share = target.problem.output_share if official else 1
    return MemoryTier.of(int(target.elements(probe.sizes) * max(1, share)))


def _model_bytes(model: ModelTarget, sizes: Mapping[str, int], *, oracle: bool) -> int:
    """Estimate the memory that a model's probe needs.

    Activations are held three times: before, in and after the mutated call.
    """
    weights, peak, _, output = model.footprint(sizes)
    if oracle:
        # Each weight has a copy in fp64, and most have one in the arena.
        return 18 * weights + 16 * peak + 32 * output
    return 9 * weights + 12 * peak + 12 * output


def _smaller(model: ModelTarget, sizes: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
    """Yield these sizes, and then the same with the first dimension halved again and again."""
    yield sizes
    for name in list(model.lowering.official)[:1]:
        while sizes[name] // 2 >= model.lowering.miniature[name]:
            sizes = {**sizes, name: sizes[name] // 2}
            yield sizes
