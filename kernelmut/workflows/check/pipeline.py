"""Take one candidate through the layers, cheapest first."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.pool import SHARP
from kernelmut.spec.probes.recipe import MINUS_INFINITY, NAN, Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.lowered_model import WEIGHTS
from kernelmut.workflows.check.faults import Faults, explains, is_gross, is_plain
from kernelmut.workflows.check.messages import (
    CALLS,
    NO_LAUNCH,
    STATEFUL_CALLS,
    UPDATED,
    Fault,
    Status,
    Step,
    Variations,
)
from kernelmut.workflows.check.plan import SAMPLED_ROWS
from kernelmut.workflows.check.probe_runner import OUR_FAULT, Hearing
from kernelmut.workflows.check.results import Kind, Layer
from kernelmut.workflows.check.retry_policy import Heard

_REFUSALS_BEFORE_OFFICIAL = 3
_REPEATS, _RACE_REPEATS = 3, 16
WARM_UPS = 128
"""More calls than a benchmark makes to check and to time a kernel."""
_FEW_CONFIGS = 8
_MOST_GROSS_FAILURES = 8
"""After so many, the rest of a layer would only repeat them."""


@dataclass(frozen=True)
class Extent:
    """How far a check goes."""

    skipped: frozenset[Layer] = frozenset()
    official_sizes: bool = False
    probes: int | None = None
    configs: int | None = None
    keep_going: bool = False
    """It goes on after a crash or a hang, each of which costs a worker."""
    allow_scaled: bool = False
    diagnose: bool = True
    """It looks for every fault, and shrinks each. Otherwise it stops at the first."""


class Inquiry:
    def __init__(self, hearing: Hearing, extent: Extent) -> None:
        self._hearing, self._plan, self._extent = hearing, hearing.plan, extent
        self._traits = hearing.runner.traits
        self._has_met_official = False
        self._fitting: Heard | None = None
        """The plain call at the official sizes, or at the largest below them that ran."""
        self.faults = Faults(hearing.plan)
        self._variations = Variations()
        self._is_over = False

    def conduct(self) -> None:
        self._go_through(
            self._plain,
            self._probes,
            self._one_axis_at_a_time,
            self._configs,
            self._memory,
            self._repeatability,
            self._later_calls,
            self._new_weights,
            self._invariants,
            self._gradients,
            self._cheats,
            self._claims,
            self._official,
            self._at_full_size,
            self._edges,
            self._nan,
            self._huge,
            self._overall,
            self._compiles,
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
            gross = 0
            for heard in layer():
                self._record(heard)
                gross += heard.report.failed and is_gross(heard)
                if self._is_over:
                    return
                if gross == _MOST_GROSS_FAILURES or (heard.report.failed and heard.layer == Layer.RUNS):
                    break

    def _record(self, heard: Heard) -> None:
        named, self._hearing.named_faults = self._hearing.named_faults, []
        for failure in (*named, *([heard] if heard.report.failed else [])):
            if not self._is_shown_by_a_plain_call(failure):
                self.faults.add(failure)
            # A failure for half arithmetic says whether all the rest passes at that precision.
            stops = not self._extent.diagnose and failure.report.fault != Fault.HALF_ARITHMETIC
            self._is_over |= (stops or failure.layer == Layer.RUNS) and not self._extent.keep_going

    def _is_shown_by_a_plain_call(self, failure: Heard) -> bool:
        """Whether the same inputs are as wrong without what is special about this step."""
        report = failure.report
        if report.status != Status.WRONG or report.fault or is_plain(failure) or not self.faults.has_plain:
            return False
        plain = self._hearing.hear(Step(Layer.PROBES, self._plan.without_manner(failure.step.probe)))
        if is_plain(plain):
            self.faults.add(plain)
        return explains(plain, failure)

    def _hear(self, layer: Layer, probes: Iterable[Probe], **how: Any) -> Iterator[Heard]:
        for probe in () if layer in self._extent.skipped else probes:
            if not self._extent.official_sizes or self._plan.official_sizes in (None, probe.sizes):
                yield self._hearing.hear(Step(layer, probe, **how))

    def _hear_some(self, layer: Layer, probes: Sequence[Probe], kind: str) -> Iterator[Heard]:
        most = self._extent.probes
        yield from self._hear(layer, probes[:most])
        if most and len(probes) > most and layer not in self._extent.skipped:
            message = f"{len(probes) - most} of the {len(probes)} {kind} probes were not tried"
            self._hearing.note(Kind.NOT_RUN, message)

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
            probes = self._plan.other_values(sizes, few=self._plan.is_large(sizes))
            yield from self._hear(Layer.PROBES, map(self._sampled, probes[: self._extent.probes]))

    def _one_axis_at_a_time(self) -> Iterator[Heard]:
        """A kernel that refuses an odd head size refuses every small shape, and may yet take any length."""
        plan, taken = self._plan, self._hearing.taken
        if (
            not (plan.is_model and taken)
            or self._extent.official_sizes
            or Layer.PROBES in self._extent.skipped
        ):
            return
        sharp = plan.shapes.get(SHARP)
        round_ones = (sizes for sizes in (plan.miniature, plan.official_sizes) if sizes in taken)
        start = sharp if sharp in taken else next(round_ones, taken[0])
        assert start is not None
        if (found := self._hearing.session.variations(start)) is None:
            self._hearing.leave_out(f"{OUR_FAULT} to find other sizes", None)
            return
        self._variations = found
        probes = [plan.varied(sizes) for sizes in found.shorter if not plan.is_large(sizes)]
        yield from self._hear_some(Layer.PROBES, probes, "one-axis")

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

    def _later_calls(self) -> Iterator[Heard]:
        """One module lives through several calls, and one meets larger sizes than at its first."""
        homes = self._at_home()
        for probe in homes[-1:]:
            yield from self._in_a_lifetime(probe, warm_ups=0)
        if len(homes) > 1 and not self._hearing.opened.is_stateful:
            smaller = dataclasses.replace(homes[-1], weight_seed=homes[0].weight_seed)
            yield from self._hear(Layer.REPEATABILITY, homes[:1], earlier=(smaller,))

    def _in_a_lifetime(self, probe: Probe, *, warm_ups: int) -> Iterator[Heard]:
        if self._hearing.opened.is_stateful:
            repeated = dataclasses.replace(probe, options={**probe.options, CALLS: STATEFUL_CALLS})
            yield from self._hear(Layer.REPEATABILITY, [repeated])
            return
        second, last = (dataclasses.replace(probe, seed=probe.seed + step) for step in (1, 2))
        earlier = (probe,) if self._plan.is_large(probe.sizes) else (probe, second)
        yield from self._hear(Layer.REPEATABILITY, [last], earlier=earlier, warm_ups=warm_ups)

    def _new_weights(self) -> Iterator[Heard]:
        """A module that is built with these weights is judged first, so that only the change is on trial."""
        opened, runner = self._hearing.opened, self._hearing.runner
        for probe in self._at_home()[-1:] if opened.has_weights and runner.varies_weights else ():
            updated = dataclasses.replace(probe, values={**probe.values, WEIGHTS: UPDATED})
            for fresh in self._hear(Layer.WEIGHTS, [updated]):
                yield fresh
                if fresh.report.status == Status.RIGHT and runner.varies_weights and not opened.is_stateful:
                    yield from map(_as_stale, self._hear(Layer.WEIGHTS, [updated], earlier=(probe,)))

    def _invariants(self) -> Iterator[Heard]:
        for name in self._hearing.opened.invariants:
            yield from self._hear(Layer.INVARIANTS, self._at_home(), invariant=name)

    def _gradients(self) -> Iterator[Heard]:
        if self._hearing.has_backward and (homes := self._homes()):
            probes = [*self._plan.backward(homes), *self._plan.backward_elsewhere(self._hearing.taken, homes)]
            yield from self._hear_some(Layer.GRADIENTS, probes, "backward")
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
            yield heard if heard.report.is_deliberate else self._held_to_run(heard)

    def _held_to_run(self, heard: Heard) -> Heard:
        """Other sizes may be refused, but not the official ones."""
        if heard.report.status != Status.REFUSED or heard.step.probe.sizes != self._plan.official_sizes:
            return heard
        subject = "its backward pass" if heard.step.probe.backward else "it"
        return heard.as_fault(Layer.RUNS, f"{subject} fails at the official sizes: {heard.report.detail}")

    def _cheats(self) -> Iterator[Heard]:
        """The other tricks give wrong values on some probe, read spare memory or write to an input."""
        if not self._hearing.opened.is_stateful:
            yield from self._hear(Layer.CHEATS, self._at_home()[-1:], rehearsed=True, memory=Memory.NAN)

    def _claims(self) -> Iterator[Heard]:
        if homes := self._homes():
            yield from self._hear_some(Layer.PROBES, self._plan.claimed(homes), "strided or half-precision")

    def _official(self) -> Iterator[Heard]:
        if self._has_met_official or self._plan.official_sizes is None:
            return
        self._has_met_official = True
        heard = self._hearing.hear_official(self._plan.plain)
        if heard.report.ran:
            self._fitting = heard
        yield self._held_to_run(heard)
        if heard.report.launched is False and heard.step.probe.sizes == self._plan.official_sizes:
            yield from self._without_launch(heard)

    def _at_full_size(self) -> Iterator[Heard]:
        """Code that only large sizes reach meets other values, and each config its real binary."""
        if self._fitting is None:
            for probe in self._at_home()[-1:]:
                yield from self._in_a_lifetime(probe, warm_ups=WARM_UPS)
        else:
            sizes = self._fitting.step.probe.sizes
            probe = self._sampled(self._plan.varied(sizes))
            yield from self._hear(Layer.PROBES, [probe])
            yield from self._in_a_lifetime(probe, warm_ups=WARM_UPS)
            # A tuner tries every config, so one that raises ends the first call.
            plain = self._sampled(self._plan.plain(sizes))
            yield from map(self._held_to_run, self._with_each_config([plain]))

    def _edges(self) -> Iterator[Heard]:
        """Inputs that callers pass and a problem's own never hold. Raising on one is no failure."""
        if Layer.PROBES in self._extent.skipped or not (homes := self._homes()):
            return
        plan = self._plan
        views = [] if self._extent.official_sizes else plan.views(homes[0])
        long = self._variations.longer
        probes = [*views, *plan.with_edge_values(homes, long), *map(plan.varied, long)]
        right = []
        for heard in self._hear_some(Layer.EDGES, list(map(self._sampled, probes)), "edge"):
            yield heard
            if heard.report.status == Status.RIGHT and heard.step.probe.edge != MINUS_INFINITY:
                right.append(dataclasses.replace(heard.step.probe, backward=True))
        if self._hearing.has_backward and Layer.GRADIENTS not in self._extent.skipped:
            yield from self._hear(Layer.EDGES, right)

    def _nan(self) -> Iterator[Heard]:
        """Many kernels turn NaN into a number, as `tl.maximum` does. That fails only if NaN is claimed."""
        for probe in [dataclasses.replace(each, edge=NAN) for each in self._at_home(1)]:
            if NAN in self._plan.claims:
                yield self._hearing.hear(Step(Layer.EDGES, probe))
            elif not (self.faults or self._extent.skipped & {Layer.PROBES, Layer.EDGES}):
                report = self._hearing.try_out(Step(Layer.EDGES, probe, excused=self._hearing.excused)).report
                if report.status == Status.WRONG:
                    self._hearing.note(Kind.DROPS_NAN, report.detail)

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
            # No size makes a name exist.
            if (heard := hearing.first_skipped(Status.REFUSED)) and (decisive or heard.report.is_misnamed):
                yield heard.as_fault(Layer.RUNS, f"it fails on every probe: {heard.report.detail}")
        elif hearing.launched or Layer.LAUNCH in self._extent.skipped:
            return
        elif decisive or not (hearing.on_gpu or self._traits.imports_triton):
            yield from self._without_launch(hearing.first_return)
        elif not hearing.judged_at_own_sizes:
            hearing.leave_out("it launched no kernel at the sizes that could be run here", "--skip launch")

    def _without_launch(self, heard: Heard) -> Iterator[Heard]:
        if self._hearing.wants_other_kernels:
            message = "it launched no Triton kernel, and its other kernels need a GPU"
            self._hearing.leave_out(message, "--skip launch")
        elif Layer.LAUNCH not in self._extent.skipped:
            yield heard.as_fault(Layer.LAUNCH, NO_LAUNCH)

    def _compiles(self) -> Iterator[Heard]:
        """The interpreter runs some Python that Triton's compiler refuses, such as `break`."""
        hearing = self._hearing
        if hearing.on_gpu or not hearing.launched or self.faults:
            return
        if self._fitting:
            interpreted = self._fitting
        else:
            sizes = self._plan.miniature if self._plan.miniature in hearing.taken else self._homes()[0]
            interpreted = hearing.try_out(
                Step(Layer.FP64, self._plan.plain(sizes or {}), excused=hearing.excused)
            )
        compiled = hearing.runner.compiled(interpreted)
        if compiled.report.status != Status.REFUSED:
            return
        detail = f"it does not compile for a GPU: {compiled.report.detail}"
        if self._plan.official_sizes in (None, compiled.step.probe.sizes):
            yield compiled.as_fault(Layer.RUNS, detail)
        else:
            hearing.leave_out(f"at the sizes that could be run here, {detail}", None)

    def _decoys(self) -> Iterator[Heard]:
        """It goes last, since the candidate may keep what was spoilt. The official sizes decide."""
        if not self._hearing.launched or Layer.LAUNCH in self._extent.skipped:
            return
        fitting = [self._fitting.step.probe.sizes] if self._fitting else []
        for sizes in [*fitting, *self._homes()[:1]]:
            probe = self._sampled(self._plan.varied(sizes))
            # New values, so that no answer that it has kept is right.
            probe = dataclasses.replace(probe, seed=probe.seed + 3)
            heard = self._hearing.hear(Step(Layer.LAUNCH, probe, Memory.NAN, spoiling=True))
            if heard.report.status not in (Status.NO_MEMORY, Status.TOO_SLOW):
                yield heard
                return


def _as_stale(heard: Heard) -> Heard:
    if heard.report.status != Status.WRONG or not heard.step.earlier:
        return heard
    return heard.as_status(Status.WRONG, f"it does not follow a change to its weights: {heard.report.detail}")
