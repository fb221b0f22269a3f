"""The results of `check`, and of a saved failure's replay, as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType

from kernelmut.cli.views.layout import heading, table, text
from kernelmut.spec.probes.stored import probe_from_json
from kernelmut.support.words import count
from kernelmut.workflows.check.results import CheckResult, Failure, FailureEvidence, Verdict

if TYPE_CHECKING:
    from kernelmut.workflows.check.saved_failure import FailureReplay

_STYLES = {Verdict.PASS: "bold green", Verdict.FAIL: "bold red"}
_SHOWN_ELEMENTS = 3


def _verdict(result: CheckResult) -> str:
    return result.verdict + (" (scaled)" if result.scaled and result.verdict == Verdict.PASS else "")


def check_view(result: CheckResult) -> Iterator[RenderableType]:
    """What `check` prints, of one candidate or of a run directory."""
    if result.candidates:
        yield from _run_view(result)
        return
    title = f"{_verdict(result)}: {Path(result.candidate).name} against {result.reference}"
    yield text(title, _STYLES.get(result.verdict, "bold yellow"))
    yield text(f"{count(result.probes, 'probe')} judged in {result.seconds:.1f} s on {result.device}")
    if result.narrowed:
        yield text(f"Narrowed by {', '.join(result.narrowed)}")
    if result.reason and result.verdict != Verdict.INCOMPLETE:
        yield text(result.reason[0].upper() + result.reason[1:])
    elif result.scaled and result.verdict == Verdict.PASS:
        yield text("None was at the problem's own sizes.")
    for failure in result.failures if result.verdict == Verdict.FAIL else ():
        yield from _failure_view(failure)
    if result.gaps:
        yield heading("Not checked")
    for gap in result.gaps:
        yield text(f"  {gap.message}" + (f". {gap.option} accepts this" if gap.option else ""))
    findings = [each for each in result.findings if all(each.message != gap.message for gap in result.gaps)]
    if findings:
        yield heading("Findings, which are no faults")
    for finding in findings:
        yield text(f"  {finding.kind}: {finding.message}")


def _needs(failure: Failure) -> str:
    if failure.beyond is None:
        return "-"
    return ", ".join(failure.beyond) or "nothing"


def _failure_view(failure: Failure) -> Iterator[RenderableType]:
    yield heading(f"Layer {failure.layer}: {failure.message}")
    if failure.probe:
        yield text(f"  Probe: {probe_from_json(failure.probe)}")
    if failure.resized:
        yield text(f"  Built with {', '.join(f'{new} for {old}' for old, new in failure.resized.items())}")
    if failure.memory not in (None, "zeros"):
        yield text(f"  Spare memory holds {failure.memory}")
    if failure.config:
        yield text(f"  Autotune config: {failure.config}")
    if failure.beyond is not None:
        needs = f"It needs {_needs(failure)} beyond the official inputs"
        yield text(f"  {needs if failure.beyond else 'The official inputs show it too'}")
    yield from _elements_view(failure.evidence)
    if failure.artefact:
        yield text(f"  Saved as {failure.artefact}")


def _elements_view(evidence: FailureEvidence) -> Iterator[RenderableType]:
    for each in evidence.worst[:_SHOWN_ELEMENTS]:
        yield text(f"  Output {each.output} at {each.index}: {each.got:.7g}, and not {each.expected:.7g}")


def _run_view(run: CheckResult) -> Iterator[RenderableType]:
    def row(each: CheckResult) -> list[str]:
        failure = each.failures[0] if each.failures else None
        notes = each.reason or ", ".join(dict.fromkeys(finding.kind for finding in each.findings))
        found = [failure.layer, _needs(failure)] if failure else ["", ""]
        return [Path(each.candidate).stem.removesuffix("_kernel"), _verdict(each), *found, notes]

    yield table(["Candidate", "Verdict", "Layer", "Needs", "Notes"], map(row, run.candidates))
    verdicts = ", ".join(
        f"{n} {verdict}" for verdict, n in Counter(map(_verdict, run.candidates)).most_common()
    )
    yield heading(
        f"{count(len(run.candidates), 'candidate')} in {run.seconds:.0f} s on {run.device}: {verdicts}"
    )


def failure_replay_view(replay: FailureReplay) -> Iterator[RenderableType]:
    """What `replay` prints of a saved failure."""
    ending = "fails again" if replay.reproduced else "did not fail this time"
    yield text(f"{Path(replay.candidate).name} {ending}", "bold")
    yield text(f"Run on {replay.device}")
    yield text(f"  {probe_from_json(replay.probe)}")
    if replay.message:
        yield text(f"  Layer {replay.layer}: {replay.message}")
    yield from _elements_view(replay.evidence)
    if replay.reproduced and replay.identical is not None:
        yield text(f"  Inputs and outputs are {'' if replay.identical else 'not '}as saved, byte for byte")
    if replay.changed:
        yield text(f"  Changed since it was saved: {', '.join(replay.changed)}")
