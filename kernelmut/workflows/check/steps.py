"""Run the probes of a layer as steps, within the limits that the user set."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.workflows.check.messages import (
    CheckStep,
)
from kernelmut.workflows.check.plan import SAMPLED_ROWS
from kernelmut.workflows.check.probe_runner import ProbeRunner
from kernelmut.workflows.check.results import FindingKind, Layer
from kernelmut.workflows.check.retry_policy import StepResult

FEW_CONFIGS = 8


@dataclass(frozen=True)
class CheckLimits:
    """The options that limit what a check runs, or make it go on after a failure."""

    skipped: frozenset[Layer] = frozenset()
    official_sizes: bool = False
    probes: int | None = None
    configs: int | None = None
    keep_going: bool = False
    """Whether to go on after a crash or a hang, each of which costs a worker."""
    allow_scaled: bool = False
    diagnose: bool = True
    """Whether to look for every fault and shrink each, or to stop at the first."""
    excluded: Sequence[str] = ()
    """The edge inputs that the candidate's schema excludes."""


class LayerSteps:
    """What all layers share: running probes, and the shapes that the candidate is known to accept."""

    def __init__(self, runner: ProbeRunner, limits: CheckLimits) -> None:
        self._runner, self._plan, self._limits = runner, runner.plan, limits

    def run(self, layer: Layer, probes: Iterable[Probe], **how: Any) -> Iterator[StepResult]:
        for probe in () if layer in self._limits.skipped else probes:
            is_left_out = self._limits.official_sizes and self._plan.official_sizes not in (None, probe.sizes)
            if not is_left_out and (self._runner.has_backward or not probe.backward):
                yield self._runner.run(CheckStep(layer, probe, **how))

    def run_some(self, layer: Layer, probes: Sequence[Probe], kind: str) -> Iterator[StepResult]:
        most = self._limits.probes
        yield from self.run(layer, probes[:most])
        if most and len(probes) > most and layer not in self._limits.skipped:
            message = f"{len(probes) - most} of the {len(probes)} {kind} probes were not tried"
            self._runner.note(FindingKind.NOT_RUN, message)

    def base_sizes(self) -> list[Sizes]:
        """One or two shapes that the candidate accepts, for later layers to use.

        They are small and quick to compile for, if possible.
        """
        taken = self._runner.quick_to_compile(self._runner.taken)
        wanted = [dict(self._plan.within_domain(self._plan.varied(s)).sizes) for s in self._plan.key_sizes]
        by_size = sorted(taken, key=lambda sizes: -self._plan.target.elements(sizes))
        small = [sizes for sizes in by_size if not self._plan.is_large(sizes)]
        chosen = [sizes for sizes in wanted if sizes in taken] or small[:1] or by_size[:1]
        sound = [sizes for sizes in small if sizes in self._runner.sound]
        # A shape that is wrong already, or that cannot be judged, shows little of the later layers.
        return chosen if not sound or any(sizes in sound for sizes in chosen) else [sound[0], chosen[-1]]

    def small_official_sizes(self) -> list[Sizes]:
        """The official sizes, if they are small and the candidate accepts them. Otherwise empty."""
        official = self._plan.official_sizes
        return [sizes for sizes in self._runner.taken if sizes == official and not self._plan.is_large(sizes)]

    def base_probes(self, most: int = 2) -> list[Probe]:
        return [self.sampled(self._plan.varied(sizes)) for sizes in self.base_sizes()[:most]]

    def sampled(self, probe: Probe) -> Probe:
        is_large = self._plan.is_large(probe.sizes)
        return dataclasses.replace(probe, sampled_rows=SAMPLED_ROWS) if is_large else probe
