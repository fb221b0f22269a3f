"""Confirm a failure, shrink its probe, and find what triggers it that the official inputs lack."""

import dataclasses
from collections.abc import Iterator

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.recipe import ARGUMENT_EDGES, HUGE_TENSORS, IN_BOUNDS, VIEWS, Probe
from kernelmut.spec.probes.shrinking import shrinking_steps
from kernelmut.workflows.check.faults import explains
from kernelmut.workflows.check.messages import CALLS, TIMED_OUT, CheckStep, Guards, StepStatus
from kernelmut.workflows.check.pipeline import WARM_UPS
from kernelmut.workflows.check.probe_runner import ProbeRunner
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.retry_policy import StepResult

_NOT_SHRUNK = (Layer.RUNS, Layer.LAUNCH, Layer.REPEATABILITY, Layer.WEIGHTS)
"""The layers whose failures are not shrunk.

Each crash or hang costs a worker, and a race shows best on a large probe.
"""


_RETRIES, _HISTORY = 8, 8


def confirmed(runner: ProbeRunner, failure: StepResult) -> StepResult | None:
    """Reproduce a failure in a fresh worker. Returns the failure to report, or None if it does not recur."""
    step, session = failure.step, runner.session
    if failure.report.detail == TIMED_OUT:
        # The retry policy has already reproduced the hang in a fresh worker.
        return failure
    if session.run_afresh(step).shows(failure.layer):
        return failure
    if later := _after_earlier_calls(runner, step):
        return later
    # A race shows on some calls only.
    retries = range(_RETRIES if runner.on_gpu else 0)
    return failure if any(session.run(step).shows(failure.layer) for _ in retries) else None


def _after_earlier_calls(runner: ProbeRunner, step: CheckStep) -> StepResult | None:
    """Rerun a step in a fresh worker, after some of the earlier calls. Returns its failure, or None.

    A candidate that keeps state between calls may fail only after those calls.
    """
    if runner.opened.is_stateful or step.poisons_outputs or step.probe.backward or step.compiles_only:
        return None
    earlier = (*runner.history[: _HISTORY // 2], *runner.history[_HISTORY // 2 :][-_HISTORY // 2 :])
    guards = Guards.RED_ZONES if step.guards == Guards.ARENA else step.guards
    step = dataclasses.replace(step, earlier=(*earlier, *step.earlier), warm_ups=WARM_UPS, guards=guards)
    report = runner.session.run_afresh(step)
    if not report.failed:
        return None
    detail = f"after earlier calls, {report.detail}"
    return StepResult(
        step, dataclasses.replace(report, symptom=Layer.REPEATABILITY, detail=detail)
    ).at_its_call()


def _again(runner: ProbeRunner, failure: StepResult, probe: Probe) -> StepResult:
    """Rerun a failure's step on another probe, excusing the faults found so far except this one."""
    step: CheckStep = dataclasses.replace(failure.step, excused=runner.excused - {failure.report.fault})
    earlier = tuple(dataclasses.replace(probe, seed=each.seed) for each in step.earlier)
    return runner.run_unplanned(dataclasses.replace(step, probe=probe, earlier=earlier))


def shrunk(runner: ProbeRunner, failure: StepResult) -> StepResult:
    """The same failure on the simplest probe that still shows it."""
    plan, found = runner.plan, failure
    if failure.layer in _NOT_SHRUNK or failure.step.probe.edge in (HUGE_TENSORS, IN_BOUNDS):
        return failure

    def simpler() -> Iterator[Probe | None]:
        if not plan.is_model:
            yield from (step(failure.step.probe) for step in shrinking_steps(plan.target))
            return
        if not (probe := failure.step.probe).has_plain_values:
            yield dataclasses.replace(probe, values=plan.varied(probe.sizes).values)
        for sizes in sorted(plan.shapes.values(), key=plan.target.elements):
            if plan.target.elements(sizes) < plan.target.elements(failure.step.probe.sizes):
                yield dataclasses.replace(failure.step.probe, sizes=sizes)

    for probe in simpler():
        if probe:
            result = _again(runner, failure, probe)
            if explains(result, found) and result.layer == failure.layer:
                failure = result
            elif result.report.worker_tainted:
                break
    return failure


def needs_beyond_official(runner: ProbeRunner, failure: StepResult, *, by_trial: bool) -> list[str] | None:
    """What it takes to trigger a failure that the official inputs lack, such as `sizes`.

    Returns None if that is unknown. Extra probes are run to find out only if `by_trial` is set.
    """
    plan, step, probe = runner.plan, failure.step, failure.step.probe
    if plan.official_sizes is None:
        return None
    if probe.edge in (HUGE_TENSORS, IN_BOUNDS):
        return ["sizes" if probe.edge == HUGE_TENSORS else "memory", *["gradients"] * probe.backward]
    reads_memory = not step.large and step.memory != Memory.ZEROS and not step.rehearsed
    manner = {
        "values": probe.edge not in ("", VIEWS, *ARGUMENT_EDGES),
        probe.edge.replace("-", " "): probe.edge in ARGUMENT_EDGES,
        probe.alternative_in_words: bool(probe.alternative),
        "dtype": probe.dtype != "float32",
        "layout": probe.layout != "dense",
        "gradients": probe.backward,
        "memory": reads_memory and failure.report.status == StepStatus.WRONG,
        "repeated calls": step.rehearsed or probe.repeats > 1 or bool(step.earlier) or CALLS in probe.options,
    }
    needs = [name for name, needed in manner.items() if needed]
    own_values = plan.plain(probe.sizes).values
    weights = plan.target.substrate.weights
    differ = [name for name, values in own_values.items() if probe.values[name] != values]
    if probe.sizes == plan.official_sizes and (not differ or step.poisons_outputs):
        return needs
    if failure.layer == Layer.WEIGHTS:
        return ["weights", *needs]
    if not by_trial or step.compiles_only or failure.report.detail == TIMED_OUT or step.poisons_outputs:
        return None

    def fails(sizes: dict[str, int], kept: list[str]) -> bool | None:
        """Whether the failure recurs at `sizes`, with official values in all but the `kept` tensors.

        Returns None if the run could not be judged.
        """

        def probe_at(sizes: dict[str, int]) -> Probe:
            plain = plan.plain(sizes)
            values = {**probe.values, **plain.values, **{name: probe.values[name] for name in kept}}
            base = probe if kept or sizes == probe.sizes else dataclasses.replace(probe, seed=plain.seed)
            return dataclasses.replace(base, sizes=sizes, values=values)

        tried: dict[str, int] | None = sizes
        while tried is not None:
            result = _again(runner, failure, probe_at(tried))
            if result.report.status != StepStatus.NO_MEMORY:
                is_judged = result.report.status in (StepStatus.RIGHT, StepStatus.WRONG)
                return explains(result, failure) or (False if is_judged else None)
            tried = plan.halved(tried)
        return None

    official, sizes = plan.official_sizes, dict(probe.sizes)
    # A large probe's inputs have no red zones, so it may not show a memory fault.
    needs_arena = failure.layer == Layer.MEMORY and plan.is_large(official)
    on_official = None if needs_arena else fails(official, [])
    if on_official is None and plan.miniature and fails(plan.miniature, []) is False:
        # Trust only a pass: the miniature may fail on a partial tile that the official sizes lack.
        official, on_official = plan.miniature, False
    if on_official is not False:
        return needs if on_official else None
    if sizes != official and (not differ or fails(sizes, [])):
        return ["sizes", *needs]
    groups = {
        "values": [name for name in differ if name not in weights],
        "weights": [name for name in differ if name in weights],
    }
    groups = {name: kept for name, kept in groups.items() if kept}
    if len(groups) > 1:
        groups = next(({name: kept} for name, kept in groups.items() if fails(sizes, kept)), groups)
    enough = sizes == official or fails(official, [name for kept in groups.values() for name in kept])
    return list(dict.fromkeys([*([] if enough else ["sizes"]), *groups, *needs]))
