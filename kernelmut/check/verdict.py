"""One whole check: open the session, conduct the inquiry, and give the result."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from kernelmut.check import artefact
from kernelmut.check.diagnosis import needs_beyond_official, shrunk
from kernelmut.check.hearing import Heard, Hearing
from kernelmut.check.inquiry import Extent, Inquiry
from kernelmut.check.messages import Matter, Party, Refused, Status
from kernelmut.check.plan import Plan
from kernelmut.check.results import CheckResult, Failure, Finding, Kind, Layer, Verdict
from kernelmut.check.station import Session, Station
from kernelmut.models.files import ModelFile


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
    with Session(station, matter) as session:
        opened = session.open()
        if isinstance(opened, Refused):
            result = _refusal(blank, opened)
        else:
            plan = Plan(opened, claims, is_model_candidate=matter.candidate.function is None)
            result = _inquire(blank, Hearing(session, opened, plan), extent, out, diagnose=diagnose)
    return dataclasses.replace(result, seconds=round(time.perf_counter() - started, 3))


def _refusal(blank: CheckResult, refused: Refused) -> CheckResult:
    if refused.status in (Status.NEEDS_GPU, Status.NO_MEMORY, Status.TOO_SLOW):
        kind = Kind.NOT_RUN if refused.status == Status.NO_MEMORY else Kind.NEEDS_GPU
        reason = f"it cannot be loaded here: {refused.reason}"
        return dataclasses.replace(blank, reason=reason, findings=[Finding(kind, refused.reason)])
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


def _verdict(hearing: Hearing, inquiry: Inquiry) -> tuple[Verdict, str | None]:
    if inquiry.failures:
        return Verdict.FAIL, None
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
    beyond = needs_beyond_official(hearing, heard, by_trial=diagnose)
    heard = shrunk(hearing, heard) if diagnose else heard
    step, report = heard
    failure = Failure(
        heard.layer, report.detail, step.probe.to_json(), beyond, report.config, step.memory, report.evidence
    )
    if out is None:
        return failure
    saved = artefact.save(out, hearing.session.matter, step, failure, hearing.session.station.device)
    return dataclasses.replace(failure, artefact=str(saved))
