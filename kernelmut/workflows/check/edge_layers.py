"""The layers that try edge inputs: views, special values, long axes and huge tensors."""

import dataclasses
from collections.abc import Iterator, Sequence

from kernelmut.spec.probes.recipe import HUGE_TENSORS, MINUS_INFINITY, NAN
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.support.words import count
from kernelmut.workflows.check.faults import DistinctFaults
from kernelmut.workflows.check.messages import (
    CheckStep,
    StepStatus,
    described_sizes,
)
from kernelmut.workflows.check.probe_runner import ProbeRunner
from kernelmut.workflows.check.results import FindingKind, Layer
from kernelmut.workflows.check.retry_policy import StepResult
from kernelmut.workflows.check.steps import FEW_CONFIGS, CheckLimits, LayerSteps


class EdgeLayers:
    """Each public method yields the results of one layer."""

    def __init__(self, runner: ProbeRunner, limits: CheckLimits, faults: DistinctFaults) -> None:
        self._runner, self._plan, self._limits, self._faults = runner, runner.plan, limits, faults
        self._steps = LayerSteps(runner, limits)
        self.long_shapes: Sequence[Sizes] = ()
        """The shapes with an axis past its official size. The pipeline finds them in an earlier layer."""

    def small(self) -> Iterator[StepResult]:
        """Try edge inputs, which real callers pass but the problem's inputs lack. Raising is no failure."""
        if Layer.PROBES in self._limits.skipped or not (base_sizes := self._steps.base_sizes()):
            return
        plan = self._plan
        views = [] if self._limits.official_sizes else plan.views(base_sizes[0])
        long = [sizes for sizes in self.long_shapes if not plan.is_large(sizes)]
        probes = [*views, *plan.with_edge_values(base_sizes, long), *map(plan.varied, long)]
        probes, right = [probe for probe in probes if probe.edge not in self._limits.excluded], []
        for result in self._steps.run_some(Layer.EDGES, list(map(self._steps.sampled, probes)), "edge"):
            yield result
            if result.report.status == StepStatus.RIGHT and result.step.probe.edge != MINUS_INFINITY:
                right.append(result)
        if self._tries_gradients:
            yield from self._steps.run(Layer.EDGES, (plan.as_backward(each.step.probe) for each in right))
        yield from self._steps.run(Layer.EDGES, map(self._steps.sampled, plan.near_float16_limit(base_sizes)))
        for result in (each for each in right if each.step.long_axis):
            yield from self._with_cold_tuner(result)
            yield from self._long_half_sums(result)

    @property
    def _tries_gradients(self) -> bool:
        return self._runner.has_backward and Layer.GRADIENTS not in self._limits.skipped

    def _long_half_sums(self, result: StepResult) -> Iterator[StepResult]:
        if result.report.status == StepStatus.RIGHT:
            probes = self._plan.long_half_sums(dict(result.step.probe.sizes), backward=self._tries_gradients)
            yield from self._steps.run(Layer.EDGES, map(self._steps.sampled, probes))

    def longest_axes(self) -> Iterator[StepResult]:
        """Try the long-axis shapes that make large probes.

        Stop at the first that is too slow, to save time.
        """
        large = [sizes for sizes in self.long_shapes if self._plan.is_large(sizes)]
        probes = [self._steps.sampled(self._plan.varied(sizes)) for sizes in large[: self._limits.probes]]
        for result in self._steps.run(Layer.EDGES, probes):
            yield result
            if result.report.status == StepStatus.TOO_SLOW:
                return
            yield from self._with_cold_tuner(result)
            yield from self._long_half_sums(result)

    def _with_cold_tuner(self, result: StepResult) -> Iterator[StepResult]:
        """Run a long-axis probe again with an empty autotuner cache, so that the tuner's trials run.

        A long axis may select a kernel that accumulates into its output, which must be reset between trials.
        """
        most = min(FEW_CONFIGS, self._limits.configs or FEW_CONFIGS)
        is_wanted = result.report.status == StepStatus.RIGHT and Layer.CONFIGS not in self._limits.skipped
        if is_wanted and 1 < result.report.configs <= most:
            yield from self._steps.run(Layer.EDGES, [dataclasses.replace(result.step.probe, cold_tuner=True)])

    def nan(self) -> Iterator[StepResult]:
        """Try NaN in the input.

        Many kernels turn NaN into a number, as `tl.maximum` does. That fails only if NaN is claimed.
        """
        plan, runner = self._plan, self._runner
        own = self._steps.small_official_sizes()
        probes = {each.recipe: each for each in (*self._steps.base_probes(), *map(plan.varied, own))}
        steps = [
            CheckStep(Layer.EDGES, dataclasses.replace(each, edge=NAN), excused=runner.excused)
            for each in probes.values()
        ]
        if NAN in plan.claims:
            yield from map(runner.run, steps)
        elif not (self._faults or self._limits.skipped & {Layer.PROBES, Layer.EDGES}):
            results = map(runner.run_unplanned, steps)
            if wrong := [each for each in results if each.report.status == StepStatus.WRONG]:
                shapes = "; ".join(described_sizes(each.step.probe) for each in wrong)
                where = f"at {len(wrong)} of {count(len(steps), 'shape')}: {shapes}"
                runner.note(FindingKind.DROPS_NAN, f"{wrong[0].report.detail} ({where})")

    def huge(self) -> Iterator[StepResult]:
        if HUGE_TENSORS in self._plan.claims:
            yield from self._steps.run(Layer.PROBES, filter(None, [self._plan.huge(backward=False)]))
            backward = self._runner.has_backward and self._plan.huge(backward=True)
            yield from self._steps.run(Layer.GRADIENTS, [backward] if backward else [])
