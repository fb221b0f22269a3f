"""Build a `Report` from the JSON of `audit --pytest`. Every report format is written from a `Report`."""

import dataclasses
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelmut.analysis.scoring.intervals import detection_interval
from kernelmut.analysis.scoring.scores import FalseRejection, Rate
from kernelmut.matrix.rows import ProgramKind
from kernelmut.mutation.rule import FAMILIES
from kernelmut.output.reports.record import PYTEST, CheckerResult, Report, ReportedMutant, Survivor
from kernelmut.output.reports.sources import line_of, sources_on_disk
from kernelmut.output.reports.wording import device_notes
from kernelmut.support.words import count, percent_range, some_of
from kernelmut.workflows.pytest_audit.dependencies import edited_since
from kernelmut.workflows.pytest_audit.results import EditResult, PytestAudit, bounds_of, by_line
from kernelmut.workflows.pytest_audit.saved import RESULT_FOLDER, read_audit

_PASSED_WITH_NO_WITNESS = ("unwitnessed", "unreached", "equivalent")


def read_pytest_audit(path: Path) -> tuple[Report, dict[str, str]]:
    """Read a saved `audit --pytest` as a report, with the present source of each file that it names."""
    audit = read_audit(path)
    edits = [dataclasses.replace(edit, file=_from_here(edit.file, path.parent)) for edit in audit.edits]
    audit = dataclasses.replace(audit, edits=edits)
    sources = sources_on_disk({edit.file for edit in edits})
    versions = [
        f"{name} {found}" for name in ("torch", "Triton") if (found := audit.versions.get(name.lower()))
    ]
    device = ", ".join([audit.device or "no device, since nothing ran", *versions])
    notes = [*device_notes(device), *_warnings(audit)]
    if edited := edited_since(path.parent):
        notes.append(f"{edited} has changed since this audit.")
    return Report(device, notes, None, [tally_of(audit, sources, path.parent)]), sources


def _from_here(file: str, folder: Path) -> str:
    """Make a path from a saved audit usable in the current directory.

    The path is relative to where the audit ran. If `folder` has the default name, its parent is that place.
    """
    there = folder.parent / file
    ran_elsewhere = folder.name == RESULT_FOLDER.name and folder.parent.resolve() != Path.cwd()
    return str(there) if ran_elsewhere and there.is_file() else file


def tally_of(audit: PytestAudit, sources: dict[str, str], folder: Path) -> CheckerResult:
    """Convert a pytest audit to a `CheckerResult`. `sources` are used to find lines that have moved."""
    edits = audit.edits
    lines = {file: source.split("\n") for file, source in sources.items()}
    missed = [
        edit for line in by_line(e for e in edits if e.status == "witnessed" and e.witness) for edit in line
    ]
    unsearched = [edit for edit in edits if edit.is_unsearched]
    harmless_files = {edit.id: edit.file for edit in audit.harmless.edits}
    rate = _rate(edits)
    return CheckerResult(
        name=PYTEST,
        description=f"The tests of pytest {audit.pytest}, on the mutants of {audit.file}",
        **vars(rate),
        false_rejections=len(audit.false_rejections),
        correct_programs=audit.harmless.tried,
        families={name: _rate([edit for edit in edits if edit.family == name]) for name in FAMILIES},
        notes=list(_notes(audit, missed, folder)),
        misses=[_survivor(edit, lines.get(edit.file, [])) for edit in missed],
        caught=[edit.id for edit in edits if edit.status == "killed"],
        unjudged=[edit.id for edit in edits if edit.is_unjudged],
        bounds=bounds_of(edits) if rate.not_run else None,
        falsely_rejected=[
            FalseRejection(each.id, harmless_files.get(each.id, audit.file), ProgramKind.HARMLESS, None, None)
            for each in audit.false_rejections
        ],
        unsearched=[edit.id for edit in unsearched],
        also_passed=[edit.id for edit in edits if edit.status in _PASSED_WITH_NO_WITNESS],
        unsearched_survivors=[_mutant(edit, lines.get(edit.file, [])) for edit in unsearched],
        untested=[e.id for e in edits if not e.reached and e.status != "not-run"],
    )


def _rate(edits: Sequence[EditResult]) -> Rate:
    judged = [edit for edit in edits if edit.status in ("killed", "witnessed")]
    scored = [((edit.file, edit.function), edit.status == "killed") for edit in judged]
    killed, unjudged = sum(caught for _, caught in scored), sum(edit.is_unjudged for edit in edits)
    return Rate(
        len(scored), killed, unjudged, killed / len(scored) if scored else None, detection_interval(scored)
    )


def _mutant(edit: EditResult, lines: Sequence[str]) -> ReportedMutant:
    return ReportedMutant(
        edit.id,
        edit.rule,
        edit.family,
        edit.file,
        line_of(edit.before, edit.line, lines) or edit.line,
        edit.before,
        edit.after,
    )


def _survivor(edit: EditResult, lines: Sequence[str]) -> Survivor:
    witness = edit.witness
    assert witness
    return Survivor(
        **vars(_mutant(edit, lines)),
        witness=witness.call,
        effect=f"It {witness.evidence}: {witness.detail}.",
        replay=None,
        cause="unnoticed" if edit.reached else "untested",
        new=None,
    )


def _warnings(audit: PytestAudit) -> Iterator[str]:
    if audit.stopped:
        yield f"The audit is incomplete: {audit.stopped}."
    if calls := audit.original_differs:
        yield f"The unmutated code differs from the reference on {calls[0]}."
    if witnessed := audit.harmless.witnessed:
        yield f"The witnesses cannot be trusted here: {count(witnessed, 'harmless rewrite')} had one."


def _notes(audit: PytestAudit, missed: Sequence[EditResult], folder: Path) -> Iterator[str]:
    funnel = ", ".join(f"{total:,} {name}" for name, total in audit.funnel.items() if total)
    yield f"{count(audit.mutants, 'mutant')} of {audit.file}: {funnel or 'nothing to audit'}."
    if audit.not_run and audit.bounds:
        unknown = count(audit.not_run, "mutant")
        bounds = percent_range(audit.bounds)
        yield f"With {unknown} not run or not searched, detection may be anywhere in {bounds}."
    if audit.emulates_cuda:
        yield "The suite asks for CUDA, which was emulated on the CPU."
    if audit.held_fixed:
        yield f"Held fixed, with the sizes that these integers may refer to: {some_of(audit.held_fixed)}."
    for why in ("failing", "flaky", "needs-gpu"):
        if tests := audit.tests.left_out.get(why):
            yield f"Left out as {why}: {some_of(tests)}."
    if any(edit.witness and "original" in edit.witness.evidence for edit in missed):
        yield "To differ from the original is no proof of a fault. Give --reference to judge by fp64."
    if missed:
        command = f"kernelmut synth --format pytest --matrix {shlex.quote(str(folder))} --out test_more.py"
        yield f"To write tests that kill the survivors, run: {command}"
