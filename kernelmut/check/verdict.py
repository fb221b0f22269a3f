"""One whole check: open the session, conduct the inquiry, and give the result."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from kernelmut.check import artefact
from kernelmut.check.diagnosis import needs_beyond_official, shrunk
from kernelmut.check.hearing import Heard, Hearing
from kernelmut.check.inquiry import Extent, Inquiry
from kernelmut.check.messages import Matter, Party, Refused, Resizing, Status
from kernelmut.check.plan import Plan
from kernelmut.check.results import CheckResult, Failure, Finding, Kind, Layer, Verdict
from kernelmut.check.station import Session, Station
from kernelmut.models.files import ModelFile

_OUR_FAULT = "kernelmut itself failed"


def check_matter(
    station: Station,
    matter: Matter,
    extent: Extent,
    claims: Sequence[str],
    out: Path | None,
    *,
    diagnose: bool,
) -> CheckResult:
    if isinstance(matter.reference, ModelFile):
        station.prepare_for_models()
    blank = CheckResult(
        str(matter.candidate), matter.reference.id, Verdict.ERROR, [], [], True, 0.0, station.device.name
    )
    started = time.perf_counter()
    is_model = matter.candidate.function is None
    resizings: Sequence[Resizing] = ()
    with Session(station, matter) as session:
        opened = session.open()
        if isinstance(opened, Refused):
            result = _refusal(blank, opened)
        else:
            hearing = Hearing(session, opened, Plan(opened, claims, is_model_candidate=is_model))
            result = _inquire(blank, hearing, extent, out, diagnose=diagnose)
            if result.verdict == Verdict.PASS and not (
                extent.official_sizes or Layer.PROBES in extent.skipped
            ):
                resizings = opened.resizings
    for resized in resizings:
        with Session(station, dataclasses.replace(matter, resized=resized)) as session:
            opened = session.open()
            if not isinstance(opened, Refused):
                hearing = Hearing(session, opened, Plan(opened, (), is_model_candidate=is_model))
                result = _with_other_build(result, hearing, extent, out, diagnose=diagnose)
            elif opened.party != Party.CANDIDATE:
                continue
            else:
                result = _with_refused_build(result, resized, opened.reason)
        break
    return dataclasses.replace(result, seconds=round(time.perf_counter() - started, 3))


def _refusal(blank: CheckResult, refused: Refused) -> CheckResult:
    if refused.status in (Status.NEEDS_GPU, Status.NO_MEMORY, Status.TOO_SLOW):
        kind = Kind.NOT_RUN if refused.status == Status.NO_MEMORY else Kind.NEEDS_GPU
        reason = f"it cannot be loaded here: {refused.reason}"
        return dataclasses.replace(blank, reason=reason, findings=[Finding(kind, refused.reason)])
    if refused.status == Status.OUR_FAULT:
        return dataclasses.replace(blank, reason=f"{_OUR_FAULT}: {refused.reason}")
    if refused.party == Party.REFERENCE:
        reason = f"the reference fails: {refused.reason}"
        return dataclasses.replace(blank, verdict=Verdict.UNREFEREEABLE, reason=reason)
    reason = f"it does not load: {refused.reason}"
    return dataclasses.replace(blank, reason=reason, failures=[Failure(Layer.RUNS, reason, beyond=[])])


def _inquire(
    blank: CheckResult, hearing: Hearing, extent: Extent, out: Path | None, *, diagnose: bool
) -> CheckResult:
    inquiry = Inquiry(hearing, extent)
    inquiry.conduct()
    verdict, reason = _verdict(hearing, inquiry)
    # What the diagnosis tries besides is no part of the check.
    findings, probes = hearing.findings, hearing.judged
    seconds = {str(layer): round(spent, 3) for layer, spent in hearing.seconds.items()}
    failures = [_failure(hearing, each, out, diagnose=diagnose) for each in inquiry.failures]
    return dataclasses.replace(
        blank,
        verdict=verdict,
        reason=reason,
        failures=failures,
        findings=findings,
        scaled=hearing.plan.official_sizes is not None and not hearing.judged_at_own_sizes,
        probes=probes,
        layer_seconds=seconds,
    )


def _with_other_build(
    result: CheckResult, hearing: Hearing, extent: Extent, out: Path | None, *, diagnose: bool
) -> CheckResult:
    """Sizes such as a layer's features go through the constructor, so both models are built again."""
    inquiry = Inquiry(hearing, extent)
    inquiry.conduct_briefly()
    result = dataclasses.replace(result, probes=result.probes + hearing.judged)
    if failures := [_failure(hearing, each, out, diagnose=diagnose) for each in inquiry.failures]:
        return dataclasses.replace(result, verdict=Verdict.FAIL, failures=failures)
    refusal = hearing.first_refusal
    return (
        _with_refused_build(result, hearing.session.matter.resized, refusal.report.detail)
        if refusal
        else result
    )


def _with_refused_build(result: CheckResult, resized: Resizing, reason: str) -> CheckResult:
    sizes = ", ".join(f"{after} for {before}" for before, after in resized)
    finding = Finding(Kind.UNSUPPORTED, f"built with {sizes}: {reason}")
    return dataclasses.replace(result, findings=[*result.findings, finding])


def _verdict(hearing: Hearing, inquiry: Inquiry) -> tuple[Verdict, str | None]:
    if inquiry.failures:
        return Verdict.FAIL, None
    if broken := hearing.first_skipped(Status.OUR_FAULT):
        return Verdict.ERROR, f"{_OUR_FAULT}: {broken.report.detail}"
    if hearing.doubted:
        return Verdict.UNREFEREEABLE, f"its values differ from the reference's, but {hearing.doubted}"
    if not hearing.judged:
        unjudged = hearing.first_skipped(Status.UNJUDGED)
        unrun = hearing.first_skipped(Status.NEEDS_GPU, Status.NO_MEMORY, Status.REFUSED, Status.TOO_SLOW)
        if unjudged and (hearing.first_return or not unrun):
            return Verdict.UNREFEREEABLE, f"no probe can be judged: {unjudged.report.detail}"
        return Verdict.ERROR, f"it ran on no probe here: {unrun.report.detail if unrun else 'there is none'}"
    if inquiry.lacks_launch:
        return Verdict.ERROR, "it launched no kernel at the sizes that could be run here"
    return Verdict.PASS, None


def _failure(hearing: Hearing, heard: Heard, out: Path | None, *, diagnose: bool) -> Failure:
    resized = {str(before): after for before, after in hearing.session.matter.resized}
    beyond = ["constructor sizes"] if resized else needs_beyond_official(hearing, heard, by_trial=diagnose)
    heard = shrunk(hearing, heard) if diagnose else heard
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
    saved = artefact.save(out, hearing.session.matter, step, failure, hearing.session.station.device)
    return dataclasses.replace(failure, artefact=str(saved))
