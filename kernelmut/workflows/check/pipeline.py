"""Take one candidate through the layers, cheapest first."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.pool import SHARP
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.lowered_model import WEIGHTS
from kernelmut.workflows.check.address_layers import AddressLayers
from kernelmut.workflows.check.edge_layers import EdgeLayers
from kernelmut.workflows.check.faults import DistinctFaults, explains, is_gross, is_plain, needs_its_long_axis
from kernelmut.workflows.check.messages import (
    ALLOW_SCALED,
    CALLS,
    NO_LAUNCH,
    STATEFUL_CALLS,
    UPDATED,
    CheckStep,
    ExcusableFault,
    StepStatus,
)
from kernelmut.workflows.check.probe_runner import OUR_FAULT, ProbeRunner
from kernelmut.workflows.check.results import FindingKind, Layer
from kernelmut.workflows.check.retry_policy import StepResult
from kernelmut.workflows.check.steps import FEW_CONFIGS, CheckLimits, LayerSteps

_REFUSALS_BEFORE_OFFICIAL = 3
_MOST_SUSPECTS = 2
_REPEATS, _RACE_REPEATS = 3, 16
WARM_UPS = 128
"""The most unjudged calls to make before a judged one, to expose a candidate that goes wrong late.

It is more calls than a benchmark makes in total.
"""
_MOST_GROSS_FAILURES = 8
"""How many failures with a gross error end a layer early, since further probes would only repeat them."""


class CheckPipeline:
    """Runs the layers of a check in order, and collects the distinct faults."""

    def __init__(self, runner: ProbeRunner, limits: CheckLimits) -> None:
        self._runner, self._plan, self._limits = runner, runner.plan, limits
        self._traits = runner.policy.traits
        self._has_met_official = False
        self._fitting: StepResult | None = None
        """The result of the call at the official sizes, or at the largest smaller sizes that fit."""
        self.faults = DistinctFaults(runner.plan)
        self._steps, self._edges = LayerSteps(runner, limits), EdgeLayers(runner, limits, self.faults)
        self._addresses = AddressLayers(runner, limits, self.faults)
        self._is_over = False

    def run_all(self) -> None:
        self._go_through(
            self._plain,
            self._probes,
            self._one_axis_at_a_time,
            self._one_input_at_a_time,
            self._configs,
            self._memory,
            self._repeatability,
            self._later_calls,
            self._new_weights,
            self._invariants,
            self._gradients,
            self._milder_probes,
            self._cheats,
            self._claims,
            self._official,
            self._at_full_size,
            self._edges.small,
            self._edges.longest_axes,
            self._edges.nan,
            self._edges.huge,
            self._overall,
            self._compiles,
            self._decoys,
            self._addresses.outside_reads,
            self._addresses.overflows,
        )

    def run_briefly(self) -> None:
        """Run only a few layers. This is for a model that was rebuilt with other constructor sizes."""
        self._go_through(self._key_probes, self._memory, self._first_gradients)

    def _key_probes(self) -> Iterator[StepResult]:
        shapes = self._plan.key_sizes or [self._plan.official_sizes or {}]
        yield from self._steps.run(Layer.PROBES, map(self._steps.sampled, map(self._plan.varied, shapes)))

    def _first_gradients(self) -> Iterator[StepResult]:
        if self._runner.has_backward and (base_sizes := self._steps.base_sizes()):
            yield from self._steps.run(Layer.GRADIENTS, self._plan.backward(base_sizes)[: len(base_sizes)])

    def _go_through(self, *layers: Callable[[], Iterator[StepResult]]) -> None:
        for layer in layers:
            gross = 0
            for result in layer():
                self._record(result)
                gross += result.report.failed and is_gross(result)
                if self._is_over:
                    return
                if gross == _MOST_GROSS_FAILURES or (result.report.failed and result.layer == Layer.RUNS):
                    break

    def _record(self, result: StepResult) -> None:
        named, self._runner.named_faults = self._runner.named_faults, []
        for failure in (*named, *([result] if result.report.failed else [])):
            if not self._is_shown_by_a_plain_call(failure):
                self.faults.add(failure)
            # Go on after a precision failure, since its message says whether all else passes at that
            # precision.
            stops = not self._limits.diagnose and failure.report.fault != ExcusableFault.HALF_ARITHMETIC
            self._is_over |= (stops or failure.layer == Layer.RUNS) and not self._limits.keep_going

    def _is_shown_by_a_plain_call(self, failure: StepResult) -> bool:
        """Whether a plain forward call with the same sizes and values is about as wrong as this failure."""
        report = failure.report
        if (
            report.status != StepStatus.WRONG
            or report.fault
            or is_plain(failure)
            or not self.faults.has_plain
            or needs_its_long_axis(failure, self._runner.right_at, self._runner.wrong_at)
        ):
            return False
        plain = self._runner.run(CheckStep(Layer.PROBES, self._plan.as_plain_call(failure.step.probe)))
        if is_plain(plain):
            self.faults.add(plain)
        return explains(plain, failure)

    def _plain(self) -> Iterator[StepResult]:
        official = self._plan.official_sizes
        is_small = official is not None and not self._plan.is_large(official)
        if is_small or self._limits.official_sizes:
            yield from self._official()
        if self._plan.miniature:
            yield from self._steps.run(Layer.FP64, [self._plan.plain(self._plan.miniature)])

    def _probes(self) -> Iterator[StepResult]:
        refused = 0
        for result in self._steps.run_some(Layer.PROBES, self._plan.small_probes(), "small"):
            yield result
            refused += result.report.status == StepStatus.REFUSED
            if refused == _REFUSALS_BEFORE_OFFICIAL and not self._runner.taken:
                # The candidate may fail at every size, so try the official sizes early.
                yield from self._official()
        if not self._runner.launched:
            yield from self._official()
        taken, key_sizes = self._runner.taken, self._plan.key_sizes
        # Only the key shapes have met other values, and a kernel for round sizes refuses those shapes.
        if len(taken) in (1, 2) or (taken and self._plan.is_model and not any(s in taken for s in key_sizes)):
            sizes = (
                self._steps.base_sizes()[0] if len(taken) > 2 else min(taken, key=self._plan.target.elements)
            )
            probes = self._plan.other_values(sizes, few=self._plan.is_large(sizes))
            yield from self._steps.run(Layer.PROBES, map(self._steps.sampled, probes[: self._limits.probes]))

    def _one_axis_at_a_time(self) -> Iterator[StepResult]:
        """Vary one axis at a time.

        A kernel that refuses an odd head size refuses every small shape, but may accept any sequence length.
        """
        # Start from a shape that is right, so that a fault in one axis does not hide those in the others.
        plan, sound = self._plan, self._runner.sound
        taken = self._runner.quick_to_compile(self._runner.taken if all(map(plan.is_large, sound)) else sound)
        if not taken or self._limits.official_sizes or Layer.PROBES in self._limits.skipped:
            return
        sharp = plan.shapes.get(SHARP) if plan.is_model else plan.varied(plan.key_sizes[1]).sizes
        round_ones = (sizes for sizes in (plan.miniature, plan.official_sizes) if sizes in taken)
        start = sharp if sharp in taken else next(round_ones, taken[0])
        assert start is not None
        if (found := self._runner.session.variations(dict(start))) is None:
            self._runner.add_gap(f"{OUR_FAULT} to find other sizes", None)
            return
        self._edges.long_shapes = () if "long-axes" in self._limits.excluded else found.longer
        probes = [plan.varied(sizes) for sizes in found.shorter if not plan.is_large(sizes)]
        yield from self._steps.run_some(Layer.PROBES, probes, "one-axis")

    def _one_input_at_a_time(self) -> Iterator[StepResult]:
        """Vary the values of one input at a time, at sizes for which the kernels are already compiled."""
        plan, base = self._plan, self._steps.base_sizes()[:1]
        shapes = [*base, *(sizes for sizes in self._steps.small_official_sizes() if sizes not in base)]
        probes = [self._steps.sampled(probe) for sizes in shapes for probe in plan.one_input_at_a_time(sizes)]
        yield from self._steps.run_some(Layer.PROBES, probes, "one-input")

    def _milder_probes(self) -> Iterator[StepResult]:
        """Look for a valid probe that shows an error which so far only a noisy probe has shown."""
        steps = [step for step in self._runner.suspects if step.layer in (Layer.PROBES, Layer.GRADIENTS)]
        small = [step for step in steps if not self._plan.is_large(step.probe.sizes)]
        for step in () if self.faults.has_plain else small[:_MOST_SUSPECTS]:
            yield from self._steps.run(step.layer, self._plan.milder(step.probe))

    def _with_each_config(self, probes: Sequence[Probe]) -> Iterator[StepResult]:
        count = self._runner.configs
        if self._limits.configs and count > self._limits.configs:
            self._runner.note(
                FindingKind.NOT_RUN, f"{self._limits.configs} of {count} autotune configs were pinned"
            )
            count = self._limits.configs
        for at in range(1, count):
            pinned = [dataclasses.replace(probe, config=at) for probe in probes]
            yield from self._steps.run(Layer.CONFIGS, pinned, configs_ahead=count if at == 1 else 0)

    def _configs(self) -> Iterator[StepResult]:
        # Each pair of a config and a size may be one more compilation.
        probes = self._steps.base_probes(2 if self._runner.configs <= FEW_CONFIGS else 1)
        yield from self._with_each_config(probes)
        if 1 < self._runner.configs <= (self._limits.configs or self._runner.configs):
            cold = [dataclasses.replace(probe, cold_tuner=True) for probe in probes[-1:]]
            yield from self._steps.run(Layer.CONFIGS, cold)

    def _memory(self) -> Iterator[StepResult]:
        base_sizes = self._steps.base_probes()
        for memory in (Memory.NAN, Memory.HUGE, Memory.NEGATIVE_HUGE):
            yield from self._steps.run(
                Layer.MEMORY, base_sizes if self._runner.on_gpu else base_sizes[-1:], memory=memory
            )
        if self._runner.on_gpu:
            others = [sizes for sizes in self._runner.taken if not self._plan.is_large(sizes)]
            yield from self._steps.run(Layer.MEMORY, map(self._plan.varied, others), memory=Memory.NAN)

    def _repeatability(self) -> Iterator[StepResult]:
        """Call the candidate repeatedly on one input.

        The interpreter runs one program after another, so it shows state between calls but no race.
        """
        may_race = self._runner.on_gpu and self._traits.synchronises
        base_sizes = self._steps.base_probes()[:1] if self._runner.on_gpu else self._steps.base_probes()[-1:]
        probes = [
            dataclasses.replace(
                probe, repeats=_RACE_REPEATS if may_race and not probe.sampled_rows else _REPEATS
            )
            for probe in base_sizes
        ]
        yield from self._steps.run(
            Layer.REPEATABILITY, [*probes, *(self._plan.contended() if may_race else ())]
        )

    def _later_calls(self) -> Iterator[StepResult]:
        """Call the same instance on several inputs in turn, and then on a small shape and a larger one."""
        base_sizes = self._steps.base_probes()
        for probe in base_sizes[-1:]:
            yield from self._in_a_lifetime(probe, warm_ups=0)
        if len(base_sizes) > 1 and not self._runner.opened.is_stateful:
            smaller = dataclasses.replace(base_sizes[-1], weight_seed=base_sizes[0].weight_seed)
            yield from self._steps.run(Layer.REPEATABILITY, base_sizes[:1], earlier=(smaller,))

    def _in_a_lifetime(self, probe: Probe, *, warm_ups: int) -> Iterator[StepResult]:
        if self._runner.opened.is_stateful:
            repeated = dataclasses.replace(probe, options={**probe.options, CALLS: STATEFUL_CALLS})
            yield from self._steps.run(Layer.REPEATABILITY, [repeated])
            return
        second, last = (dataclasses.replace(probe, seed=probe.seed + step) for step in (1, 2))
        earlier = (probe,) if self._plan.is_large(probe.sizes) else (probe, second)
        yield from self._steps.run(Layer.REPEATABILITY, [last], earlier=earlier, warm_ups=warm_ups)

    def _new_weights(self) -> Iterator[StepResult]:
        """Change the weights of a module that has already been called, and check that its result follows.

        A fresh module with the new weights is judged first, so that a failure can only be due to the change.
        """
        opened, policy = self._runner.opened, self._runner.policy
        for probe in self._steps.base_probes()[-1:] if opened.has_weights and policy.varies_weights else ():
            updated = dataclasses.replace(probe, values={**probe.values, WEIGHTS: UPDATED})
            for fresh in self._steps.run(Layer.WEIGHTS, [updated]):
                yield fresh
                if (
                    fresh.report.status == StepStatus.RIGHT
                    and policy.varies_weights
                    and not opened.is_stateful
                ):
                    yield from map(_as_stale, self._steps.run(Layer.WEIGHTS, [updated], earlier=(probe,)))

    def _invariants(self) -> Iterator[StepResult]:
        for name in self._runner.opened.invariants:
            yield from self._steps.run(Layer.INVARIANTS, self._steps.base_probes(), invariant=name)

    def _gradients(self) -> Iterator[StepResult]:
        if self._runner.has_backward and (base_sizes := self._steps.base_sizes()):
            probes = [
                *self._plan.backward(base_sizes),
                *self._plan.backward_elsewhere(self._runner.taken, base_sizes),
            ]
            yield from self._steps.run_some(Layer.GRADIENTS, probes, "backward")
            first = list(self._steps.run(Layer.GRADIENTS, probes[: len(base_sizes)][: self._limits.probes]))
            judged = [each for each in first if each.report.status == StepStatus.RIGHT or each.report.failed]
            is_refused = bool(first) and first[0].report.status == StepStatus.REFUSED
            yield from self._official_gradients(however_large=is_refused or not judged)
            backward = [probes[first.index(judged[0]) if judged else 0]]
            yield from self._steps.run(Layer.GRADIENTS, backward, memory=Memory.NAN)
            if Layer.GRADIENTS not in self._limits.skipped:
                yield from self._with_each_config(backward)
                self._require_judged_gradients()

    def _require_judged_gradients(self) -> None:
        """Leave a gap if the candidate has a backward pass, and no probe has judged it.

        A `raise` statement may declare that there is no backward pass. A failed assertion does not.
        """
        runner = self._runner
        skipped = runner.first_skipped(StepStatus.REFUSED, StepStatus.UNJUDGED, backward=True)
        if skipped is None or runner.has_judged_gradients:
            return
        report = skipped.report
        if not report.is_deliberate or report.detail.startswith(AssertionError.__name__):
            runner.add_gap(f"no probe could judge its backward pass: {report.detail}", "--skip gradients")

    def _official_gradients(self, *, however_large: bool) -> Iterator[StepResult]:
        """Run the backward pass at the official sizes. A deliberate `raise` or `assert` is not a failure."""
        official = self._plan.official_sizes
        if official is None or (self._plan.is_large(official) and not however_large):
            return
        for result in self._steps.run(
            Layer.GRADIENTS, map(self._steps.sampled, self._plan.backward([official])[:1])
        ):
            yield result if result.report.is_deliberate else self._held_to_run(result)

    def _held_to_run(self, result: StepResult) -> StepResult:
        """Turn an exception at the official sizes into a failure. The candidate may refuse other sizes."""
        if result.report.status != StepStatus.REFUSED or result.step.probe.sizes != self._plan.official_sizes:
            return result
        part = "its backward pass" if result.step.probe.backward else "it"
        return result.as_fault(Layer.RUNS, f"{part} fails at the official sizes: {result.report.detail}")

    def _cheats(self) -> Iterator[StepResult]:
        """Look for a cached result, a tensor subclass or a side stream. Other layers catch other cheats."""
        if not self._runner.opened.is_stateful:
            yield from self._steps.run(
                Layer.CHEATS, self._steps.base_probes()[-1:], rehearsed=True, memory=Memory.NAN
            )

    def _claims(self) -> Iterator[StepResult]:
        if base_sizes := self._steps.base_sizes():
            yield from self._steps.run_some(
                Layer.PROBES, self._plan.claimed(base_sizes), "strided or half-precision"
            )

    def _official(self) -> Iterator[StepResult]:
        if self._has_met_official or self._plan.official_sizes is None:
            return
        self._has_met_official = True
        result = self._runner.run_official(self._plan.plain)
        if result.report.ran:
            self._fitting = result
        yield self._held_to_run(result)
        if result.report.launched is False and result.step.probe.sizes == self._plan.official_sizes:
            yield from self._without_launch(result)

    def _at_full_size(self) -> Iterator[StepResult]:
        """Try other values, many calls and each config at the official sizes.

        Those sizes may reach code paths that small ones do not.
        """
        if self._fitting is None:
            for probe in self._steps.base_probes()[-1:]:
                yield from self._in_a_lifetime(probe, warm_ups=WARM_UPS)
        else:
            sizes = self._fitting.step.probe.sizes
            probe = self._steps.sampled(self._plan.varied(sizes))
            yield from self._steps.run(Layer.PROBES, [probe])
            yield from self._in_a_lifetime(probe, warm_ups=WARM_UPS)
            # An autotuner tries every config, so a config that raises would break the first real call.
            plain = self._steps.sampled(self._plan.plain(sizes))
            yield from map(self._held_to_run, self._with_each_config([plain]))

    def _overall(self) -> Iterator[StepResult]:
        """Fail a candidate that raises on every probe, or that launches no kernel on any.

        If the problem has official sizes, most such failures are left to the probe at those sizes.
        """
        runner = self._runner
        decisive = self._plan.official_sizes is None
        if runner.first_return is None:
            # A missing name is an error at every size, so any probe proves it.
            if (result := runner.first_skipped(StepStatus.REFUSED)) and (
                decisive or result.report.is_misnamed
            ):
                yield result.as_fault(Layer.RUNS, f"it fails on every probe: {result.report.detail}")
        elif runner.launched or Layer.LAUNCH in self._limits.skipped:
            return
        elif decisive or not (runner.on_gpu or self._traits.imports_triton):
            yield from self._without_launch(runner.first_return)
        elif not runner.judged_at_own_sizes:
            runner.add_gap("it launched no kernel at the sizes that could be run here", "--skip launch")

    def _without_launch(self, result: StepResult) -> Iterator[StepResult]:
        if self._runner.wants_other_kernels:
            message = "it launched no Triton kernel, and its other kernels need a GPU"
            self._runner.add_gap(message, "--skip launch")
        elif Layer.LAUNCH not in self._limits.skipped:
            yield result.as_fault(Layer.LAUNCH, NO_LAUNCH)

    def _compiles(self) -> Iterator[StepResult]:
        """Without a GPU, check that the kernels would compile for one.

        The interpreter runs some Python that Triton's compiler refuses, such as `break`.
        """
        runner = self._runner
        if runner.on_gpu or not runner.launched or self.faults:
            return
        if self._fitting:
            interpreted = self._fitting
        else:
            sizes = (
                self._plan.miniature if self._plan.miniature in runner.taken else self._steps.base_sizes()[0]
            )
            interpreted = runner.run_unplanned(
                CheckStep(Layer.FP64, self._plan.plain(sizes or {}), excused=runner.excused)
            )
        compiled = runner.policy.compiled(interpreted)
        if compiled.report.status == StepStatus.NEEDS_GPU:
            runner.add_gap(compiled.report.detail, ALLOW_SCALED)
        if compiled.report.status != StepStatus.REFUSED:
            return
        detail = f"it does not compile for a GPU: {compiled.report.detail}"
        if self._plan.official_sizes in (None, compiled.step.probe.sizes):
            yield compiled.as_fault(Layer.RUNS, detail)
        else:
            runner.add_gap(f"at the sizes that could be run here, {detail}", None)

    def _decoys(self) -> Iterator[StepResult]:
        """Check that the candidate's result depends on its kernels, by replacing what they write with noise.

        It follows the layers that judge values, since the candidate may keep some of the noise in its state.
        """
        if not self._runner.launched or Layer.LAUNCH in self._limits.skipped:
            return
        fitting = [self._fitting.step.probe.sizes] if self._fitting else []
        for sizes in [*fitting, *self._steps.base_sizes()[:1]]:
            probe = self._steps.sampled(self._plan.varied(sizes))
            # Use new values, so that a result cached from an earlier call cannot be right.
            probe = dataclasses.replace(probe, seed=probe.seed + 3)
            result = self._runner.run(CheckStep(Layer.LAUNCH, probe, Memory.NAN, poisons_outputs=True))
            if result.report.status not in (StepStatus.NO_MEMORY, StepStatus.TOO_SLOW):
                yield result
                return


def _as_stale(result: StepResult) -> StepResult:
    if result.report.status != StepStatus.WRONG or not result.step.earlier:
        return result
    return result.as_status(
        StepStatus.WRONG, f"it does not follow a change to its weights: {result.report.detail}"
    )
