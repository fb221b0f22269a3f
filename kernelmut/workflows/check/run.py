"""One whole check: open the session, run the pipeline, confirm the failures and give the verdict."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from kernelmut.runtime.exits import Phase
from kernelmut.workflows.check import saved_failure
from kernelmut.workflows.check.diagnosis import confirmed, needs_beyond_official, shrunk
from kernelmut.workflows.check.messages import (
    ALLOW_SCALED,
    UNRUN,
    CheckRequest,
    LoadFailure,
    OpenedCheck,
    Resizing,
    StepStatus,
)
from kernelmut.workflows.check.pipeline import CheckPipeline
from kernelmut.workflows.check.plan import CheckPlan
from kernelmut.workflows.check.probe_runner import OUR_FAULT, ProbeRunner
from kernelmut.workflows.check.results import CheckResult, Failure, Finding, FindingKind, Gap, Layer, Verdict
from kernelmut.workflows.check.retry_policy import StepResult
from kernelmut.workflows.check.session import CheckSession, CheckWorkers
from kernelmut.workflows.check.steps import CheckLimits

_ALLOWED_FAULTS = (Layer.PRECISION, Layer.APPROXIMATION, Layer.UPSTREAM_GRADIENT)


def run_check(
    workers: CheckWorkers, request: CheckRequest, limits: CheckLimits, claims: Sequence[str], out: Path | None
) -> CheckResult:
    """Check one candidate, and with `out` save its failures there."""
    blank = CheckResult(
        str(request.candidate), request.reference.id, Verdict.PASS, [], [], True, 0.0, workers.device.name
    )
    blank = dataclasses.replace(blank, narrowed=_narrowing_options(limits))
    started = time.perf_counter()

    def runner_of(session: CheckSession, opened: OpenedCheck, claims: Sequence[str]) -> ProbeRunner:
        plan = CheckPlan(opened, claims, is_model_candidate=request.candidate.function is None)
        return ProbeRunner(session, opened, plan, limits.skipped)

    resizings: Sequence[Resizing] = ()
    with CheckSession(workers, request) as session:
        opened = session.open()
        if isinstance(opened, LoadFailure):
            result = _refusal(blank, opened)
        else:
            runner = runner_of(session, opened, claims)
            result = _run_pipeline(blank, runner, limits, out)
            # Try other constructor sizes only after a clean run, or a known fault would be listed twice.
            is_clean = all(failure.layer in _ALLOWED_FAULTS for failure in result.failures)
            is_wanted = not (limits.official_sizes or Layer.PROBES in limits.skipped)
            if is_clean and is_wanted and runner.judged and result.verdict != Verdict.UNREFEREEABLE:
                resizings = opened.resizings
    for resized in resizings:
        with CheckSession(workers, dataclasses.replace(request, resized=resized)) as session:
            opened = session.open()
            if not isinstance(opened, LoadFailure):
                other = runner_of(session, opened, ())
                other.excused = runner.excused
                result = _with_other_build(result, other, limits, out)
            elif (
                opened.status in (StepStatus.UNJUDGED, StepStatus.OUR_FAULT)
                and opened.phase == Phase.REFERENCE
            ):
                continue
            else:
                result = _with_unloaded_build(result, resized, opened)
        break
    return dataclasses.replace(_decided(result, limits), seconds=round(time.perf_counter() - started, 3))


def _narrowing_options(limits: CheckLimits) -> list[str]:
    caps = {"--probes": limits.probes, "--configs": limits.configs}
    flags = {"--official-sizes": limits.official_sizes, ALLOW_SCALED: limits.allow_scaled}
    return [
        *(f"--skip {layer}" for layer in Layer if layer in limits.skipped),
        *(f"{option} {most}" for option, most in caps.items() if most),
        *(option for option, is_given in flags.items() if is_given),
    ]


def _decided(result: CheckResult, limits: CheckLimits) -> CheckResult:
    """The result, with the verdict that follows from its failures and gaps. An `error` verdict is kept."""
    accepted = _narrowing_options(limits)
    gaps = [gap for gap in dict.fromkeys(result.gaps) if gap.option not in accepted]
    # Keep only the first of the gaps that share an option and the start of their message.
    gaps = list({(gap.option, gap.message.partition(":")[0]): gap for gap in reversed(gaps)}.values())[::-1]
    result = dataclasses.replace(result, gaps=gaps)
    if result.verdict == Verdict.ERROR:
        return result
    if result.failures:
        failures = [_with_outlook(each, result) for each in result.failures]
        failures.sort(key=lambda each: each.beyond != [])
        return dataclasses.replace(result, verdict=Verdict.FAIL, failures=failures, reason=None)
    if gaps and (result.verdict == Verdict.PASS or any(gap.option is None for gap in gaps)):
        option = f" ({gaps[0].option} accepts this)" if gaps[0].option else ""
        return dataclasses.replace(result, verdict=Verdict.INCOMPLETE, reason=gaps[0].message + option)
    return result


def _with_outlook(failure: Failure, result: CheckResult) -> Failure:
    """Add to a `precision` failure's message whether the candidate would pass at the lower precision."""
    if failure.layer != Layer.PRECISION:
        return failure
    outlook = "Nothing else fails at that precision, which --skip precision allows"
    if len(result.failures) > 1:
        outlook = "It would fail at that precision too"
    return dataclasses.replace(failure, message=f"{failure.message}. {outlook}")


def _load_gap(failure: LoadFailure, option: str | None) -> Gap:
    """The gap left by a candidate that did not load. `option` accepts it, unless kernelmut itself failed."""
    if failure.status == StepStatus.OUR_FAULT:
        return Gap(f"{OUR_FAULT}: {failure.reason}")
    return Gap(f"it cannot be loaded here: {failure.reason}", option)


def _refusal(blank: CheckResult, refused: LoadFailure) -> CheckResult:
    if refused.status in UNRUN:
        kind = FindingKind.NOT_RUN if refused.status == StepStatus.NO_MEMORY else FindingKind.NEEDS_GPU
        gap = _load_gap(refused, None)
        return dataclasses.replace(blank, gaps=[gap], findings=[Finding(kind, gap.message)])
    if refused.status == StepStatus.OUR_FAULT:
        return dataclasses.replace(blank, gaps=[_load_gap(refused, None)])
    if refused.phase == Phase.REFERENCE:
        reason = f"the reference fails: {refused.reason}"
        return dataclasses.replace(blank, verdict=Verdict.UNREFEREEABLE, reason=reason)
    reason = f"it does not load: {refused.reason}"
    failures = [Failure(Layer.RUNS, reason, beyond=[])]
    return dataclasses.replace(blank, verdict=Verdict.ERROR, reason=reason, failures=failures)


def _run_pipeline(
    blank: CheckResult, runner: ProbeRunner, limits: CheckLimits, out: Path | None
) -> CheckResult:
    pipeline = CheckPipeline(runner, limits)
    pipeline.run_all()
    reason = _why_unrefereeable(runner, limits)
    if not runner.judged and not (reason or runner.gaps or pipeline.faults):
        refusal = runner.first_skipped(StepStatus.REFUSED)
        runner.add_gap(f"it ran on no probe: {refusal.report.detail if refusal else 'there is none'}", None)
    result = dataclasses.replace(
        blank,
        verdict=Verdict.UNREFEREEABLE if reason else Verdict.PASS,
        reason=reason,
        findings=runner.findings,
        scaled=runner.plan.official_sizes is not None and not runner.judged_at_own_sizes,
        probes=runner.judged,
        layer_seconds={str(layer): round(spent, 3) for layer, spent in runner.seconds.items()},
        gaps=runner.gaps,
    )
    return _with_failures(result, pipeline, runner, limits, out)


def _why_unrefereeable(runner: ProbeRunner, limits: CheckLimits) -> str | None:
    if runner.policy.doubted:
        return _unpaired_weights_message(runner)
    unjudged = runner.first_skipped(StepStatus.UNJUDGED)
    if unjudged is None:
        return None
    if not runner.judged:
        unrun = runner.first_skipped(StepStatus.NEEDS_GPU, StepStatus.REFUSED)
        return (
            f"no probe can be judged: {unjudged.report.detail}" if runner.first_return or not unrun else None
        )
    is_own = unjudged.step.probe.sizes == runner.plan.official_sizes
    if is_own and not (runner.judged_at_own_sizes or limits.allow_scaled):
        return f"no probe at the problem's own sizes can be judged: {unjudged.report.detail}"
    return None


def _unpaired_weights_message(runner: ProbeRunner) -> str:
    return f"its values differ from the reference's, but {runner.opened.doubt}"


def _with_other_build(
    result: CheckResult, runner: ProbeRunner, limits: CheckLimits, out: Path | None
) -> CheckResult:
    """Check again with both models built at other constructor sizes, such as a layer's features."""
    pipeline = CheckPipeline(runner, limits)
    pipeline.run_briefly()
    resized = runner.session.request.resized
    gaps = [
        Gap(_at_constructor_sizes(resized, gap.message), gap.option)
        for gap in runner.unrun_probes(ALLOW_SCALED)
    ]
    if runner.judged:
        gaps += runner.other_gaps
    if runner.policy.doubted:
        gaps.append(Gap(_at_constructor_sizes(resized, _unpaired_weights_message(runner))))
    result = dataclasses.replace(result, probes=result.probes + runner.judged, gaps=[*result.gaps, *gaps])
    if refusal := runner.first_skipped(StepStatus.REFUSED):
        result = _with_refused_build(result, resized, refusal.report.detail)
    return _with_failures(result, pipeline, runner, limits, out)


def _with_unloaded_build(result: CheckResult, resized: Resizing, failure: LoadFailure) -> CheckResult:
    """Record that the candidate did not load at other constructor sizes. It may refuse them by raising."""
    if failure.status not in (*UNRUN, StepStatus.HUNG, StepStatus.OUR_FAULT):
        return _with_refused_build(result, resized, failure.reason)
    gap = _load_gap(failure, ALLOW_SCALED)
    return dataclasses.replace(
        result, gaps=[*result.gaps, Gap(_at_constructor_sizes(resized, gap.message), gap.option)]
    )


def _with_refused_build(result: CheckResult, resized: Resizing, reason: str) -> CheckResult:
    finding = Finding(FindingKind.UNSUPPORTED, _at_constructor_sizes(resized, reason))
    return dataclasses.replace(result, findings=[*result.findings, finding])


def _at_constructor_sizes(resized: Resizing, message: str) -> str:
    """The message, after the constructor sizes that it is about."""
    sizes = " and ".join(f"{after} instead of {before}" for before, after in resized)
    return f"built with constructor size {sizes}: {message}"


def _with_failures(
    result: CheckResult, pipeline: CheckPipeline, runner: ProbeRunner, limits: CheckLimits, out: Path | None
) -> CheckResult:
    """Add to a result each failure that a fresh worker confirms."""
    failures, gaps = list(result.failures), list(result.gaps)
    resized = {str(before): after for before, after in runner.session.request.resized}
    for found in pipeline.faults.distinct():
        small = shrunk(runner, found) if limits.diagnose else found
        shown = confirmed(runner, small) or (None if small is found else confirmed(runner, found))
        if shown is None:
            gaps.append(Gap(f"a failure did not show again in a fresh worker: {found.report.detail}"))
            continue
        needs = found if shown is small else shown
        beyond = (
            ["constructor sizes"]
            if resized
            else needs_beyond_official(runner, needs, by_trial=limits.diagnose)
        )
        failures.append(_saved(runner, shown, beyond, resized, out))
    return dataclasses.replace(result, failures=failures, gaps=gaps)


def _saved(
    runner: ProbeRunner,
    result: StepResult,
    beyond: list[str] | None,
    resized: dict[str, int],
    out: Path | None,
) -> Failure:
    step, report = result
    failure = Failure(
        result.layer,
        report.detail,
        step.probe.to_json(),
        beyond,
        report.config,
        step.memory,
        report.evidence,
        resized,
    )
    if out is None:
        return failure
    saved = saved_failure.save(out, runner.session.request, step, failure, runner.session.workers.device)
    return dataclasses.replace(failure, artefact=str(saved))
