"""Make a failure easy to act on: shrink its probe, and find what it needs that the official inputs lack."""

import dataclasses
from collections.abc import Iterator

from kernelmut.check.hearing import Heard, Hearing
from kernelmut.check.messages import TIMED_OUT, Status
from kernelmut.check.results import Layer
from kernelmut.matrix.rows import Memory
from kernelmut.probe.recipe import Probe
from kernelmut.probe.shrinking import shrinking_steps

_NOT_SHRUNK = (Layer.RUNS, Layer.LAUNCH, Layer.REPEATABILITY)
"""A crash or a hang costs a worker each time, and a race shows best on a large probe."""


def shrunk(hearing: Hearing, failure: Heard) -> Heard:
    plan = hearing.plan
    if failure.layer in _NOT_SHRUNK:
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
            heard = hearing.hear(dataclasses.replace(failure.step, probe=probe))
            if heard.report.failed and heard.layer == failure.layer:
                failure = heard
            elif heard.report.spoilt:
                break
    return failure


def needs_beyond_official(hearing: Hearing, failure: Heard, *, by_trial: bool) -> list[str] | None:
    """Without `by_trial`, it is known only where the failure's own probe says so."""
    plan, step, probe = hearing.plan, failure.step, failure.step.probe
    if plan.official_sizes is None:
        return None
    reads_memory = step.guarded and step.memory != Memory.ZEROS and not step.rehearsed
    manner = {
        "dtype": probe.dtype != "float32",
        "layout": probe.layout != "dense",
        "gradients": probe.backward,
        "memory": reads_memory and failure.report.status == Status.WRONG,
        "repeated calls": step.rehearsed or probe.repeats > 1,
    }
    needs = [name for name, needed in manner.items() if needed]
    own_values = plan.plain(probe.sizes).values
    weights = plan.target.substrate.weights
    differ = [name for name, values in own_values.items() if probe.values[name] != values]
    if probe.sizes == plan.official_sizes and (not differ or step.spoiling):
        return needs
    if not by_trial or failure.report.detail == TIMED_OUT or step.spoiling:
        return None

    def fails(sizes: dict[str, int], kept: list[str]) -> bool | None:
        """With the official values in all but the `kept` tensors. None if that could not be judged."""

        def probe_at(sizes: dict[str, int]) -> Probe:
            plain = plan.plain(sizes)
            values = {**probe.values, **plain.values, **{name: probe.values[name] for name in kept}}
            base = probe if kept or sizes == probe.sizes else dataclasses.replace(probe, seed=plain.seed)
            return dataclasses.replace(base, sizes=sizes, values=values)

        tried: dict[str, int] | None = sizes
        while tried is not None:
            report = hearing.hear(dataclasses.replace(step, probe=probe_at(tried))).report
            if report.status != Status.NO_MEMORY:
                return report.failed or (False if report.status == Status.RIGHT else None)
            tried = plan.halved(tried)
        return None

    official, sizes = plan.official_sizes, dict(probe.sizes)
    # Only the arena shows a stray write.
    needs_arena = failure.layer == Layer.MEMORY and plan.is_large(official)
    on_official = None if needs_arena else fails(official, [])
    if on_official is None and plan.miniature and fails(plan.miniature, []) is False:
        # A miniature is less round than the official sizes, so it can clear them, but never convict them.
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
    return [*([] if enough else ["sizes"]), *groups, *needs]
