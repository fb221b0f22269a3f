"""Work out which failed steps show distinct faults, and how severe each fault is."""

import itertools
from collections.abc import Hashable, Iterator, Sequence

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.workflows.check.messages import ExcusableFault, StepStatus
from kernelmut.workflows.check.plan import CheckPlan
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.retry_policy import StepResult

_APART = 100
"""The factor by which two errors must differ to count as two faults."""
_PLAIN, _NON_FINITE = "plain", "non-finite"


def size_of(failure: StepResult) -> float:
    """A failure's relative error, capped at 1. A failure with no measured error counts as 1."""
    statistics = failure.report.evidence.statistics
    return statistics.error if statistics and statistics.error < 1 else 1.0


def is_gross(failure: StepResult) -> bool:
    """Whether a failure's error is at least 1%, so that no larger error could count as a separate fault."""
    return size_of(failure) * _APART >= 1


def severity(failure: StepResult) -> float:
    if failure.report.fault == ExcusableFault.GRADIENT_WRITE:
        return 0.0
    is_whole = failure.report.status == StepStatus.FAULTY and not failure.report.fault
    return 2.0 if is_whole else size_of(failure)


def explains(known: StepResult, other: StepResult) -> bool:
    """Whether the fault that `known` shows could be all that is wrong in `other`."""
    a, b = known.report, other.report
    if not (a.failed and (a.status, a.fault) == (b.status, b.fault)):
        return False
    return size_of(known) * _APART > size_of(other) and (
        a.status == StepStatus.WRONG or known.layer == other.layer
    )


def is_plain(failure: StepResult) -> bool:
    """Whether a failure is just wrong values from one forward call on dense fp32 inputs."""
    step, report = failure
    is_ordinary = step.probe.dtype == "float32" and step.probe.layout == "dense" and not step.probe.backward
    is_wrong = report.status == StepStatus.WRONG and report.fault is None
    return is_wrong and is_ordinary and step.layer in (Layer.FP64, Layer.PROBES)


def needs_its_long_axis(failure: StepResult, right: Sequence[Sizes], wrong: Sequence[Sizes]) -> bool:
    """Whether a failure is on a long axis whose shorter lengths were all right, and so is a new fault."""
    sizes = failure.step.probe.sizes

    def is_shorter(other: Sizes) -> bool:
        differ = [name for name in sizes if sizes[name] != other[name]]
        return len(differ) == 1 and sizes[differ[0]] == failure.step.long_axis

    return any(map(is_shorter, right)) and not any(map(is_shorter, wrong))


class DistinctFaults:
    """The failures of one check, reduced to one for each fault."""

    def __init__(self, plan: CheckPlan) -> None:
        self._plan = plan
        self._groups: dict[Hashable, list[StepResult]] = {}

    def __bool__(self) -> bool:
        return bool(self._groups)

    @property
    def has_plain(self) -> bool:
        return _PLAIN in self._groups or _NON_FINITE in self._groups

    @property
    def has_ordinary_forward_fault(self) -> bool:
        """Whether some fault may give wrong values or stray accesses in a forward call on ordinary inputs."""
        return any(
            report.fault in (None, ExcusableFault.STRAY_WRITE)
            and not (step.layer == Layer.EDGES or step.probe.backward)
            for group in self._groups.values()
            for step, report in group
        )

    def add(self, failure: StepResult) -> None:
        step, report = failure
        key: Hashable = report.fault or failure.layer
        if is_plain(failure):
            # In NaN-filled memory an unwritten element is NaN, so NaN there counts as a plain wrong value.
            key = _NON_FINITE if failure.layer == Layer.NON_FINITE and step.memory == Memory.ZEROS else _PLAIN
        elif report.status == StepStatus.WRONG and not report.fault:
            kinds = {Layer.PROBES: step.probe.dtype, Layer.EDGES: step.probe.edge}
            key = step.layer, kinds.get(step.layer)
        if report.status == StepStatus.WRONG and not report.fault and self._is_known(key, failure):
            return
        self._groups.setdefault(key, []).append(failure)

    def _is_known(self, key: Hashable, failure: StepResult) -> bool:
        """Whether `failure` is explained by a known fault from a special step, such as a pinned config's."""
        special = (each for other, group in self._groups.items() if other != key for each in group)
        for known in (each for each in special if not is_plain(each) and explains(each, failure)):
            reads_memory = known.step.layer == Layer.MEMORY and failure.step.memory != Memory.ZEROS
            earlier, probe = known.step.probe, failure.step.probe
            is_alike = (
                earlier.sizes == probe.sizes and earlier.edge in ("", probe.edge) and not is_plain(failure)
            )
            # Gradients that are wrong on ordinary inputs are wrong on edge inputs too.
            is_edge_gradient = failure.step.layer == Layer.EDGES and probe.backward
            if reads_memory or is_alike or (is_edge_gradient and known.step.layer == Layer.GRADIENTS):
                return True
        return False

    def is_official(self, failure: StepResult) -> bool:
        """Whether a failure occurred on the problem's official inputs."""
        sizes, probe = self._plan.official_sizes, failure.step.probe
        return probe.sizes == sizes and probe.values == self._plan.plain(sizes).values and not probe.manner

    def distinct(self) -> list[StepResult]:
        """One failure for each fault, the worst first."""
        found: list[StepResult] = []
        for key, group in self._groups.items():
            if key == _NON_FINITE:
                group = [each for each in group if not self._is_gross_at(each)]
            for cluster in _clusters(group) if key == _PLAIN else filter(None, [group]):
                found += self._representatives(cluster)
        return sorted(found, key=lambda each: -severity(each))

    def _is_gross_at(self, failure: StepResult) -> bool:
        """Whether ordinary inputs at a failure's sizes give grossly wrong values, which may become NaN."""
        alike = (
            each for each in self._groups.get(_PLAIN, ()) if each.step.probe.sizes == failure.step.probe.sizes
        )
        return any(is_gross(each) and self._plan.is_ordinary(each.step.probe) for each in alike)

    def _representatives(self, cluster: Sequence[StepResult]) -> list[StepResult]:
        """The one or two failures to report for a cluster.

        A failure on the official inputs is preferred. If another is far worse, both are reported.
        """
        worst = max(cluster, key=size_of)
        official = next(filter(self.is_official, cluster), None)
        if official is None:
            return [next(each for each in cluster if 10 * size_of(each) >= size_of(worst))]
        return [official] if explains(official, worst) or not is_plain(worst) else [worst, official]


def _clusters(failures: Sequence[StepResult]) -> Iterator[list[StepResult]]:
    """Group failures whose errors are of like size. Each group keeps the order in which they were found."""
    sizes = sorted(map(size_of, failures))
    starts = [0.0, *(high for low, high in itertools.pairwise(sizes) if high >= _APART * low), 2.0]
    for low, high in itertools.pairwise(starts):
        if cluster := [each for each in failures if low <= size_of(each) < high]:
            yield cluster
