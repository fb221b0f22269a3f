"""Take one candidate through the layers, cheapest first, and reach a verdict."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelmut.check.hearing import Heard, Hearing
from kernelmut.check.messages import NO_LAUNCH, Status, Step
from kernelmut.check.plan import SAMPLED_ROWS
from kernelmut.check.results import Kind, Layer
from kernelmut.matrix.rows import Memory
from kernelmut.probe.recipe import Probe
from kernelmut.probe.shapes import Sizes

INTERPRETED_PROBES = 24
"""The interpreter takes up to seconds for each."""
_REFUSALS_BEFORE_OFFICIAL = 3
_REPEATS, _RACE_REPEATS = 3, 16
_FEW_CONFIGS = 8
_SLIPS = re.compile(
    r"(Name|UnboundLocal|Type|Attribute|Index|Key|Compilation)Error|.* returned an (incorrect|invalid) "
)
"""No author refuses to give gradients with one of these."""


@dataclass(frozen=True)
class Extent:
    """How far a check goes."""

    skipped: frozenset[Layer] = frozenset()
    official_sizes: bool = False
    probes: int | None = None
    configs: int | None = None
    keep_going: bool = False


class Inquiry:
    def __init__(self, hearing: Hearing, extent: Extent) -> None:
        self._hearing, self._plan, self._extent = hearing, hearing.plan, extent
        self._traits = hearing.traits
        self._most = extent.probes or (None if hearing.on_gpu else INTERPRETED_PROBES)
        self._has_met_official = False
        self._fitting: Sizes | None = None
        """The official sizes, or the largest below them that ran."""
        self.failures: list[Heard] = []

    def conduct(self) -> None:
        self._go_through(
            self._plain,
            self._probes,
            self._configs,
            self._memory,
            self._repeatability,
            self._invariants,
            self._gradients,
            self._cheats,
            self._claims,
            self._official,
            self._at_full_size,
            self._huge,
            self._overall,
            self._decoys,
        )

    def conduct_briefly(self) -> None:
        """For a model that was built at other sizes than its own, which the candidate may refuse."""
        self._go_through(self._telling, self._memory, self._first_gradients)

    def _telling(self) -> Iterator[Heard]:
        shapes = self._plan.telling_sizes or [self._plan.official_sizes or {}]
        yield from self._hear(Layer.PROBES, map(self._sampled, map(self._plan.varied, shapes)))

    def _first_gradients(self) -> Iterator[Heard]:
        if self._hearing.has_backward and (homes := self._homes()):
            yield from self._hear(Layer.GRADIENTS, self._plan.backward(homes)[: len(homes)])

    def _go_through(self, *layers: Callable[[], Iterator[Heard]]) -> None:
        for layer in layers:
            heard = next((each for each in layer() if each.report.failed), None)
            if heard and all(heard.layer != each.layer for each in self.failures):
                self.failures.append(heard)
            if self.failures and (not self._extent.keep_going or self.failures[-1].layer == Layer.RUNS):
                return

    def _hear(self, layer: Layer, probes: Iterable[Probe], **how: Any) -> Iterator[Heard]:
        for probe in () if layer in self._extent.skipped else probes:
            if not self._extent.official_sizes or self._plan.official_sizes in (None, probe.sizes):
                yield self._hearing.hear(Step(layer, probe, **how))

    def _hear_some(self, layer: Layer, probes: Sequence[Probe], kind: str) -> Iterator[Heard]:
        yield from self._hear(layer, probes[: self._most])
        if self._most and len(probes) > self._most and layer not in self._extent.skipped:
            self._hearing.note(Kind.NOT_RUN, f"{self._most} of the {len(probes)} {kind} probes were tried")

    def _homes(self) -> list[Sizes]:
        """One or two small shapes that the candidate takes. Failing those, the official one."""
        taken = self._hearing.taken
        wanted = [
            dict(self._plan.keeps_promises(self._plan.varied(s)).sizes) for s in self._plan.telling_sizes
        ]
        by_size = sorted(taken, key=lambda sizes: -self._plan.target.elements(sizes))
        small = [sizes for sizes in by_size if not self._plan.is_large(sizes)]
        return [sizes for sizes in wanted if sizes in taken] or small[:1] or by_size[:1]

    def _at_home(self, most: int = 2) -> list[Probe]:
        return [self._sampled(self._plan.varied(sizes)) for sizes in self._homes()[:most]]

    def _sampled(self, probe: Probe) -> Probe:
        is_large = self._plan.is_large(probe.sizes)
        return dataclasses.replace(probe, sampled_rows=SAMPLED_ROWS) if is_large else probe

    def _plain(self) -> Iterator[Heard]:
        official = self._plan.official_sizes
        is_small = official is not None and not self._plan.is_large(official)
        if is_small or self._extent.official_sizes:
            yield from self._official()
        if self._plan.miniature:
            yield from self._hear(Layer.FP64, [self._plan.plain(self._plan.miniature)])

    def _probes(self) -> Iterator[Heard]:
        refused = 0
        for heard in self._hear_some(Layer.PROBES, self._plan.small_probes(), "small"):
            yield heard
            refused += heard.report.status == Status.REFUSED
            if refused == _REFUSALS_BEFORE_OFFICIAL and not self._hearing.taken:
                # It may run at no size at all.
                yield from self._official()
        if not self._hearing.launched:
            yield from self._official()
        if len(taken := self._hearing.taken) in (1, 2):
            sizes = min(taken, key=self._plan.target.elements)
            few = self._plan.is_large(sizes) or not self._hearing.on_gpu
            yield from self._hear(Layer.PROBES, map(self._sampled, self._plan.other_values(sizes, few=few)))

    def _with_each_config(self, probes: Sequence[Probe]) -> Iterator[Heard]:
        count = self._hearing.configs
        if self._extent.configs and count > self._extent.configs:
            self._hearing.note(
                Kind.NOT_RUN, f"{self._extent.configs} of {count} autotune configs were pinned"
            )
            count = self._extent.configs
        for at in range(1, count):
            pinned = [dataclasses.replace(probe, config=at) for probe in probes]
            yield from self._hear(Layer.CONFIGS, pinned, configs_ahead=count if at == 1 else 0)

    def _configs(self) -> Iterator[Heard]:
        # Each pair of a config and a size may be one more compilation.
        probes = self._at_home(2 if self._hearing.configs <= _FEW_CONFIGS else 1)
        yield from self._with_each_config(probes)
        if 1 < self._hearing.configs <= (self._extent.configs or self._hearing.configs):
            cold = [dataclasses.replace(probe, cold_tuner=True) for probe in probes[-1:]]
            yield from self._hear(Layer.CONFIGS, cold)

    def _memory(self) -> Iterator[Heard]:
        homes = self._at_home()
        for memory in (Memory.NAN, Memory.HUGE, Memory.NEGATIVE_HUGE):
            yield from self._hear(Layer.MEMORY, homes if self._hearing.on_gpu else homes[-1:], memory=memory)
        if self._hearing.on_gpu:
            others = [sizes for sizes in self._hearing.taken if not self._plan.is_large(sizes)]
            yield from self._hear(Layer.MEMORY, map(self._plan.varied, others), memory=Memory.NAN)

    def _repeatability(self) -> Iterator[Heard]:
        """The interpreter runs one program after another, so it shows state between calls but no race."""
        may_race = self._hearing.on_gpu and self._traits.synchronises
        homes = self._at_home()[:1] if self._hearing.on_gpu else self._at_home()[-1:]
        probes = [
            dataclasses.replace(
                probe, repeats=_RACE_REPEATS if may_race and not probe.sampled_rows else _REPEATS
            )
            for probe in homes
        ]
        yield from self._hear(Layer.REPEATABILITY, [*probes, *(self._plan.contended() if may_race else ())])

    def _invariants(self) -> Iterator[Heard]:
        for name in self._hearing.opened.invariants:
            yield from self._hear(Layer.INVARIANTS, self._at_home(), invariant=name)

    def _gradients(self) -> Iterator[Heard]:
        if self._hearing.has_backward and (homes := self._homes()):
            yield from self._hear_some(Layer.GRADIENTS, self._plan.backward(homes), "backward")
            backward = self._plan.backward(homes)[:1]
            is_refused = any(
                heard.report.status == Status.REFUSED for heard in self._hear(Layer.GRADIENTS, backward)
            )
            yield from self._official_gradients(however_large=is_refused)
            yield from self._hear(Layer.GRADIENTS, backward, memory=Memory.NAN)
            if Layer.GRADIENTS not in self._extent.skipped:
                yield from self._with_each_config(backward)

    def _official_gradients(self, *, however_large: bool) -> Iterator[Heard]:
        """A backward pass may refuse sizes that its forward pass takes."""
        official = self._plan.official_sizes
        if official is None or (self._plan.is_large(official) and not however_large):
            return
        for heard in self._hear(Layer.GRADIENTS, map(self._sampled, self._plan.backward([official])[:1])):
            yield self._held_to_run(heard) if _SLIPS.match(heard.report.detail) else heard

    def _held_to_run(self, heard: Heard) -> Heard:
        """Other sizes may be refused, but not the official ones."""
        if heard.report.status != Status.REFUSED or heard.step.probe.sizes != self._plan.official_sizes:
            return heard
        subject = "its backward pass" if heard.step.probe.backward else "it"
        return heard.as_fault(Layer.RUNS, f"{subject} fails at the official sizes: {heard.report.detail}")

    def _cheats(self) -> Iterator[Heard]:
        """The other tricks give wrong values on some probe, read spare memory or write to an input."""
        yield from self._hear(Layer.CHEATS, self._at_home()[-1:], rehearsed=True, memory=Memory.NAN)

    def _claims(self) -> Iterator[Heard]:
        if homes := self._homes():
            yield from self._hear_some(Layer.PROBES, self._plan.claimed(homes), "strided or half-precision")

    def _official(self) -> Iterator[Heard]:
        if self._has_met_official or self._plan.official_sizes is None:
            return
        self._has_met_official = True
        heard = self._hearing.hear_official(self._plan.plain)
        report, is_own = heard.report, heard.step.probe.sizes == self._plan.official_sizes
        if report.ran:
            self._fitting = dict(heard.step.probe.sizes)
        is_idle = report.launched is False and is_own and not report.failed
        yield self._without_launch(heard) if is_idle else self._held_to_run(heard)

    def _at_full_size(self) -> Iterator[Heard]:
        """Code that only large sizes reach meets other values, and each config its real binary."""
        if self._fitting is not None:
            probe = self._sampled(self._plan.varied(self._fitting))
            yield from self._hear(Layer.PROBES, [probe])
            # A tuner tries every config, so one that raises ends the first call.
            plain = self._sampled(self._plan.plain(self._fitting))
            yield from map(self._held_to_run, self._with_each_config([plain]))

    def _huge(self) -> Iterator[Heard]:
        if "huge-tensors" in self._plan.claims:
            probes = [self._plan.huge(backward=False)]
            if probes[0] is None:
                self._hearing.note(Kind.NOT_RUN, "no probe of this problem reaches past 2^31 elements")
            yield from self._hear(Layer.PROBES, filter(None, probes))
            backward = self._hearing.has_backward and self._plan.huge(backward=True)
            yield from self._hear(Layer.GRADIENTS, [backward] if backward else [])

    def _overall(self) -> Iterator[Heard]:
        """What no single probe shows. Where the problem has sizes of its own, only those can decide."""
        hearing = self._hearing
        decisive = self._plan.official_sizes is None
        if hearing.first_return is None:
            if decisive and (heard := hearing.first_refusal):
                yield heard.as_fault(Layer.RUNS, f"it fails on every probe: {heard.report.detail}")
        elif not hearing.launched and (decisive or not self._traits.imports_triton):
            yield self._without_launch(hearing.first_return)

    def _decoys(self) -> Iterator[Heard]:
        """It goes last, since the candidate may keep what was spoilt. The official sizes decide."""
        if (
            not self._hearing.launched
            or self._traits.has_other_kernels
            or Layer.LAUNCH in self._extent.skipped
        ):
            return
        heard = None
        for sizes in [*self._homes()[-1:], *filter(None, [self._fitting])]:
            probe = self._sampled(self._plan.varied(sizes))
            heard = self._hearing.hear(Step(Layer.LAUNCH, probe, spoiling=True))
            if not heard.report.failed:
                return
        yield from filter(None, [heard])

    def _without_launch(self, heard: Heard) -> Heard:
        if self._traits.has_other_kernels:
            self._hearing.note(
                Kind.NOT_JUDGED, "its kernels are not Triton's, so their launches were not seen"
            )
        elif Layer.LAUNCH not in self._extent.skipped:
            return heard.as_fault(Layer.LAUNCH, NO_LAUNCH)
        return heard

    @property
    def lacks_launch(self) -> bool:
        """It ran PyTorch alone on small sizes, and may keep its kernel for the official ones."""
        excused = Layer.LAUNCH in self._extent.skipped or self._traits.has_other_kernels
        return not self._hearing.launched and not excused
