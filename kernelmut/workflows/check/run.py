"""One whole check: open the session, conduct the inquiry, and give the result."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from kernelmut.workflows.check import saved_failure
from kernelmut.workflows.check.diagnosis import confirmed, needs_beyond_official, shrunk
from kernelmut.workflows.check.messages import ALLOW_SCALED, Matter, Opened, Party, Refused, Resizing, Status
from kernelmut.workflows.check.pipeline import Extent, Inquiry
from kernelmut.workflows.check.plan import Plan
from kernelmut.workflows.check.probe_runner import OUR_FAULT, Hearing
from kernelmut.workflows.check.results import CheckResult, Failure, Finding, Gap, Kind, Layer, Verdict
from kernelmut.workflows.check.retry_policy import Heard
from kernelmut.workflows.check.session import Session, Station

_ALLOWED_FAULTS = (Layer.PRECISION, Layer.APPROXIMATION, Layer.UPSTREAM_GRADIENT)


def check_matter(
    station: Station, matter: Matter, extent: Extent, claims: Sequence[str], out: Path | None
) -> CheckResult:
    blank = CheckResult(
        str(matter.candidate), matter.reference.id, Verdict.PASS, [], [], True, 0.0, station.device.name
    )
    blank = dataclasses.replace(blank, narrowed=_narrowing_options(extent))
    started = time.perf_counter()

    def hearing_of(session: Session, opened: Opened, claims: Sequence[str]) -> Hearing:
        plan = Plan(opened, claims, is_model_candidate=matter.candidate.function is None)
        return Hearing(session, opened, plan, extent.skipped)

    resizings: Sequence[Resizing] = ()
    with Session(station, matter) as session:
        opened = session.open()
        if isinstance(opened, Refused):
            result = _refusal(blank, opened)
        else:
            hearing = hearing_of(session, opened, claims)
            result = _inquire(blank, hearing, extent, out)
            # A fault that has been found would show again, and be listed twice.
            is_clean = all(failure.layer in _ALLOWED_FAULTS for failure in result.failures)
            is_wanted = not (extent.official_sizes or Layer.PROBES in extent.skipped)
            if is_clean and is_wanted and hearing.judged and result.verdict != Verdict.UNREFEREEABLE:
                resizings = opened.resizings
    for resized in resizings:
        with Session(station, dataclasses.replace(matter, resized=resized)) as session:
            opened = session.open()
            if not isinstance(opened, Refused):
                other = hearing_of(session, opened, ())
                other.excused = hearing.excused
                result = _with_other_build(result, other, extent, out)
            elif opened.status in (Status.UNJUDGED, Status.OUR_FAULT) and opened.party == Party.REFERENCE:
                continue
            else:
                result = _with_refused_build(result, resized, opened.reason)
        break
    return dataclasses.replace(_decided(result, extent), seconds=round(time.perf_counter() - started, 3))


def _narrowing_options(extent: Extent) -> list[str]:
    caps = {"--probes": extent.probes, "--configs": extent.configs}
    flags = {"--official-sizes": extent.official_sizes, ALLOW_SCALED: extent.allow_scaled}
    return [
        *(f"--skip {layer}" for layer in Layer if layer in extent.skipped),
        *(f"{option} {most}" for option, most in caps.items() if most),
        *(option for option, is_given in flags.items() if is_given),
    ]


def _decided(result: CheckResult, extent: Extent) -> CheckResult:
    """The verdict that its failures and gaps give, unless it is `error`."""
    accepted = _narrowing_options(extent)
    gaps = [gap for gap in dict.fromkeys(result.gaps) if gap.option not in accepted]
    # Of the gaps that one option would accept, one of each kind says enough.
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
    """A failure for half arithmetic says whether the candidate would pass at that precision."""
    if failure.layer != Layer.PRECISION:
        return failure
    outlook = "Nothing else fails at that precision, which --skip precision allows"
    if len(result.failures) > 1:
        outlook = "It would fail at that precision too"
    return dataclasses.replace(failure, message=f"{failure.message}. {outlook}")


def _refusal(blank: CheckResult, refused: Refused) -> CheckResult:
    if refused.status in (Status.NEEDS_GPU, Status.NO_MEMORY, Status.TOO_SLOW):
        kind = Kind.NOT_RUN if refused.status == Status.NO_MEMORY else Kind.NEEDS_GPU
        message = f"it cannot be loaded here: {refused.reason}"
        return dataclasses.replace(blank, gaps=[Gap(message)], findings=[Finding(kind, message)])
    if refused.status == Status.OUR_FAULT:
        return dataclasses.replace(blank, gaps=[Gap(f"{OUR_FAULT}: {refused.reason}")])
    if refused.party == Party.REFERENCE:
        reason = f"the reference fails: {refused.reason}"
        return dataclasses.replace(blank, verdict=Verdict.UNREFEREEABLE, reason=reason)
    reason = f"it does not load: {refused.reason}"
    failures = [Failure(Layer.RUNS, reason, beyond=[])]
    return dataclasses.replace(blank, verdict=Verdict.ERROR, reason=reason, failures=failures)


def _inquire(blank: CheckResult, hearing: Hearing, extent: Extent, out: Path | None) -> CheckResult:
    inquiry = Inquiry(hearing, extent)
    inquiry.conduct()
    reason = _why_unrefereeable(hearing, extent)
    if not hearing.judged and not (reason or hearing.gaps or inquiry.faults):
        refusal = hearing.first_skipped(Status.REFUSED)
        hearing.leave_out(
            f"it ran on no probe: {refusal.report.detail if refusal else 'there is none'}", None
        )
    result = dataclasses.replace(
        blank,
        verdict=Verdict.UNREFEREEABLE if reason else Verdict.PASS,
        reason=reason,
        findings=hearing.findings,
        scaled=hearing.plan.official_sizes is not None and not hearing.judged_at_own_sizes,
        probes=hearing.judged,
        layer_seconds={str(layer): round(spent, 3) for layer, spent in hearing.seconds.items()},
        gaps=hearing.gaps,
    )
    return _with_failures(result, inquiry, hearing, extent, out)


def _why_unrefereeable(hearing: Hearing, extent: Extent) -> str | None:
    if hearing.runner.doubted:
        return f"its values differ from the reference's, but {hearing.opened.doubt}"
    unjudged = hearing.first_skipped(Status.UNJUDGED)
    if unjudged is None:
        return None
    if not hearing.judged:
        unrun = hearing.first_skipped(Status.NEEDS_GPU, Status.REFUSED)
        return (
            f"no probe can be judged: {unjudged.report.detail}" if hearing.first_return or not unrun else None
        )
    is_own = unjudged.step.probe.sizes == hearing.plan.official_sizes
    if is_own and not (hearing.judged_at_own_sizes or extent.allow_scaled):
        return f"no probe at the problem's own sizes can be judged: {unjudged.report.detail}"
    return None


def _with_other_build(result: CheckResult, hearing: Hearing, extent: Extent, out: Path | None) -> CheckResult:
    """Sizes such as a layer's features go through the constructor, so both models are built again."""
    inquiry = Inquiry(hearing, extent)
    inquiry.conduct_briefly()
    # These probes are extra, so some may not fit a device that took all of the problem's own.
    gaps = [
        gap
        for gap in hearing.gaps
        if gap.option != ALLOW_SCALED and (hearing.judged or OUR_FAULT in gap.message)
    ]
    result = dataclasses.replace(result, probes=result.probes + hearing.judged, gaps=[*result.gaps, *gaps])
    if refusal := hearing.first_skipped(Status.REFUSED):
        result = _with_refused_build(result, hearing.session.matter.resized, refusal.report.detail)
    return _with_failures(result, inquiry, hearing, extent, out)


def _with_refused_build(result: CheckResult, resized: Resizing, reason: str) -> CheckResult:
    sizes = ", ".join(f"{after} for {before}" for before, after in resized)
    finding = Finding(Kind.UNSUPPORTED, f"built with {sizes}: {reason}")
    return dataclasses.replace(result, findings=[*result.findings, finding])


def _with_failures(
    result: CheckResult, inquiry: Inquiry, hearing: Hearing, extent: Extent, out: Path | None
) -> CheckResult:
    """Only what a fresh worker shows again is a failure."""
    failures, gaps = list(result.failures), list(result.gaps)
    resized = {str(before): after for before, after in hearing.session.matter.resized}
    for found in inquiry.faults.distinct():
        small = shrunk(hearing, found) if extent.diagnose else found
        shown = confirmed(hearing, small) or (None if small is found else confirmed(hearing, found))
        if shown is None:
            gaps.append(Gap(f"a failure did not show again in a fresh worker: {found.report.detail}"))
            continue
        needs = found if shown is small else shown
        beyond = (
            ["constructor sizes"]
            if resized
            else needs_beyond_official(hearing, needs, by_trial=extent.diagnose)
        )
        failures.append(_saved(hearing, shown, beyond, resized, out))
    return dataclasses.replace(result, failures=failures, gaps=gaps)


def _saved(
    hearing: Hearing, heard: Heard, beyond: list[str] | None, resized: dict[str, int], out: Path | None
) -> Failure:
    step, report = heard
    failure = Failure(
        heard.layer,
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
    saved = saved_failure.save(out, hearing.session.matter, step, failure, hearing.session.station.device)
    return dataclasses.replace(failure, artefact=str(saved))
