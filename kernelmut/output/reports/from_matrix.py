"""Build a `Report` from a kill matrix. Every report format is written from a `Report`."""

import dataclasses
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelmut.analysis.scoring.scores import Score, ScoredProgram, ScoreSheet, score, verdicts_on
from kernelmut.analysis.scoring.summary import JudgedProblems, MatrixSummary
from kernelmut.matrix.rows import Outcome
from kernelmut.matrix.tables import ProblemMatrix
from kernelmut.matrix.witness import Classification, MutantClass
from kernelmut.output.reports.league_wording import upstream_notes
from kernelmut.output.reports.record import CheckerResult, Report, Survivor
from kernelmut.output.reports.sources import line_of
from kernelmut.output.reports.wording import detection_range, device_notes, unselected_in_words, withheld
from kernelmut.spec.probes.stored import probe_from_recipe
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.targets.model_files import in_checkout
from kernelmut.support.words import count, some_of


class Scored(NamedTuple):
    """A checker, with its score and its verdicts."""

    checker: Checker
    score: Score
    verdicts: list[list[ScoredProgram]]
    """The verdict on each program of each problem."""

    @classmethod
    def on(cls, judged: Sequence[JudgedProblems], checker: Checker) -> "Scored":
        return cls(checker, score(judged, checker), [verdicts_on(each, checker) for each in judged])


def report_of(
    summary: MatrixSummary,
    judged: Sequence[JudgedProblems],
    scored: Sequence[Scored],
    sources: Mapping[str, str],
    folder: Path | None,
) -> Report:
    """Build the report of a kill matrix.

    `folder` is the `--matrix` path to put in replay commands, if any.
    """
    missed = {miss.id for each in scored for miss in each.score.misses}
    lines = {file: source.split("\n") for file, source in sources.items()}
    survivors = {
        finding.mutant.id: _survivor(problem, finding, lines[problem.file_of(finding.mutant)], folder)
        for problem, findings in judged
        for finding in findings
        if finding.mutant.id in missed
    }
    device = summary.measured_on
    notes = [*device_notes(device), *_matrix_notes(summary)]
    if not scored:
        notes.append("No built-in protocol has run in this matrix. Name your own with --protocol.")
    return Report(device, notes, summary, [_tally(each, survivors, len(judged)) for each in scored])


def _survivor(
    problem: ProblemMatrix, finding: Classification, lines: Sequence[str], folder: Path | None
) -> Survivor:
    """A witnessed fault as a report's record. The caller fills in its cause, which differs by check."""
    mutant, witness = finding.mutant, finding.witness
    assert witness, "only a witnessed fault can be missed"
    probe, cell = (
        problem.probes[witness.probe],
        problem.cell(finding.index, witness.probe, witness.hostile, 0),
    )
    allowed = problem.gates[probe.key].rtol
    if cell.outcome != Outcome.FINISHED:
        effect = f"Its run ends as {cell.outcome}."
    elif not cell.wrong:
        effect = "It writes where it must not."
    elif cell.error is None or allowed is None:
        effect = "Its output is wrong."
    else:
        effect = f"Its error against fp64 is {cell.error:.2g}, where rounding explains {allowed:.2g}."
    checkout = ["--kernelbench", "DIR"] * in_checkout(problem.row.file)
    matrix = ["--matrix", str(folder)] if folder else []
    return Survivor(
        id=mutant.id,
        rule=str(mutant.rule),
        family=str(mutant.family),
        file=problem.file_of(mutant),
        line=line_of(mutant.before or "", mutant.line or 1, lines) or mutant.line or 1,
        before=mutant.before or "",
        after=mutant.after or "",
        witness=str(probe_from_recipe(probe.recipe)),
        effect=effect,
        replay=shlex.join(["kernelmut", "replay", mutant.id, *checkout, *matrix]),
        cause="",
    )


def _tally(scored: Scored, survivors: Mapping[str, Survivor], problems: int) -> CheckerResult:
    own = scored.score
    return CheckerResult(
        name=own.name,
        description=own.description,
        scored=own.scored,
        detected=own.detected,
        not_run=own.not_run,
        detection=own.detection,
        interval=own.interval,
        false_rejections=own.false_rejections,
        correct_programs=own.correct_programs,
        families=own.families,
        notes=[*_score_notes(own, problems), *upstream_notes(scored.checker)],
        misses=[dataclasses.replace(survivors[miss.id], cause=miss.cause) for miss in own.misses],
        bounds=own.bounds,
        correct_not_run=own.correct_not_run,
        falsely_rejected=own.falsely_rejected,
        languages=own.languages,
        **{field.name: getattr(own, field.name) for field in dataclasses.fields(ScoreSheet)},
    )


def _matrix_notes(summary: MatrixSummary) -> Iterator[str]:
    for problem, why in withheld(summary).items():
        yield f"{problem} is not scored, since {why}."
    if summary.unselected:
        yield f"{unselected_in_words(summary)}."
    for problem, bugs in summary.original_bugs.items():
        yield f"The unmutated {problem} has a bug, on {bugs[0]}."
    for problem, (bug, *_) in summary.suspected_bugs.items():
        doubt = "" if bug.certain else ", which it may not be meant to take"
        yield f"The unmutated {problem} fails on {bug.input}{doubt}: {bug.failure}."
    if witnessed := summary.harmless.witnessed:
        yield f"The oracle cannot be trusted here: it faults {count(witnessed, 'harmless rewrite')}."
    # Warn only above 1%. Any census has a few mutants that were not run, and the funnel shows them.
    if 100 * (missing := summary.funnel[MutantClass.NOT_RUN]) > summary.mutants:
        yield f"Cells are missing for {count(missing, 'mutant')}, which no score counts."


def _score_notes(own: Score, problems: int) -> Iterator[str]:
    absent, beyond = own.absent, own.not_run - own.unmeasured
    if own.scaled:
        yield "Some of its cases were scaled below the benchmark's sizes."
    if len(own.problems) < problems:
        met = len(own.problems) - len(absent)
        yield f"It has met {met} of the {problems} problems, and is scored on those."
    if rejected := [name for name, rate in own.problems.items() if rate.rejects_original]:
        yield f"It rejects the unmutated code of {some_of(rejected)}, so their faults are left out."
    if absent:
        yield f"It has no official inputs for {some_of(absent)}, with {count(beyond, 'fault')} not run."
    if own.bounds and own.scored:
        yield f"With all that has no verdict, its detection is in {detection_range(own.bounds)}."
    if own.unmeasured:
        yield f"It was not run on {count(own.unmeasured, 'witnessed fault')}."
    if own.unsearched:
        unsearched = count(len(own.unsearched), "mutant")
        yield f"It may miss {unsearched} that no search has settled: {some_of(own.unsearched)}."
    if own.correct_not_run:
        yield f"It has no verdict yet on {count(own.correct_not_run, 'correct program')}."
    for each in [each for each in own.falsely_rejected if each.exception][:1]:
        yield f"It rejects {each.id} with {each.exception}"
