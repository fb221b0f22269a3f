"""Render a report as Markdown for a CI job's summary page, short enough for a pull request comment."""

import re
from collections.abc import Iterable, Iterator, Mapping

from kernelmut.analysis.scoring.league import League, LeagueRow
from kernelmut.output.reports.league_wording import gain_in_points, problems_in_words, ranking_in_words
from kernelmut.output.reports.record import SIGNATURE, CheckerResult, Report, Survivor
from kernelmut.output.reports.wording import (
    UNSEARCHED,
    diff,
    explained,
    headline,
    languages_shown,
    legible,
    place,
)
from kernelmut.support.words import count, percent, percent_range, wide_bounds

_MOST_FAULTS = 20
_MOST_CHECKS_OF_A_FAULT = 3
# What must be escaped: markup, HTML, entities, mathematics, and the start of a link, mention or emoji.
_SPECIAL = re.compile(r"[\\`*_\[\]<>&|~$#!]|:(?=\S)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]")


def to_markdown(report: Report, league: League | None) -> str:
    """Render a report as Markdown."""
    return legible("\n\n".join(_blocks(report, league)) + "\n")


def fault_in_markdown(missed: Mapping[str, Survivor]) -> str:
    """Describe one fault in Markdown. `missed` holds its record for each check that misses it."""
    fault = next(iter(missed.values()))
    causes = [
        f"Missed by {inline_code(name)}. {_plain(explained(each.cause))}" for name, each in missed.items()
    ]
    if others := causes[_MOST_CHECKS_OF_A_FAULT:]:
        causes[_MOST_CHECKS_OF_A_FAULT:] = [f"Missed by {count(len(others), 'other check')} too."]
    witness = f"Witness: {inline_code(fault.witness)}. {_plain(fault.effect)}"
    replay = [f"Replay: {inline_code(fault.replay)}"] if fault.replay else []
    return f"{_fenced(diff(fault), 'diff')}\n\n{_list([*causes, witness, *replay])}"


def _blocks(report: Report, league: League | None) -> Iterator[str]:
    faults = report.survivors_by_fault()
    new = [missed for missed in faults if any(each.new for each in missed.values())]
    yield f"<!-- {SIGNATURE} -->\n## kernelmut report"
    if report.baseline:
        yield f"**{count(len(new), 'new survivor')}** since {inline_code(report.baseline)}."
    yield f"Measured on {_plain(report.device)}."
    yield from (f"> {_plain(note)}" for note in report.notes)
    if league and league.protocols[1:]:
        yield from _league(league)
        yield "### Each check on all the problems that it has met"
    if report.protocols:
        header = "| Check | Detects | 95% interval | Faults | Survivors | Not run | Wrongly rejects |"
        yield "\n".join([header, "|---|" + "--:|" * 6, *map(_row, report.protocols)])
    if by_language := [row for tally in report.protocols for row in _language_rows(tally)]:
        header = "| Check | Language | Detects | 95% interval | Faults | Not run |"
        yield "\n".join([header, "|---|---|" + "--:|" * 4, *by_language])
    if notes := [
        f"{inline_code(each.name)}: {_plain(' '.join(each.notes))}" for each in report.protocols if each.notes
    ]:
        yield _list(notes)
    if matrix := report.matrix:
        funnel = ", ".join(f"{total:,} {name}" for name, total in matrix.funnel.items() if total)
        origin = f"{count(matrix.edits, 'edit')} in {count(len(matrix.problems), 'problem')}"
        yield f"{count(matrix.mutants, 'mutant')} from {origin}: {funnel}."
    shown = new if report.baseline else faults
    if shown:
        yield "### New survivors" if report.baseline else "### Survivors"
    for missed in shown[:_MOST_FAULTS]:
        fault = next(iter(missed.values()))
        yield f"#### {inline_code(fault.id)}: {_plain(fault.rule)} at {inline_code(place(fault))}"
        yield fault_in_markdown(missed)
    if rest := shown[_MOST_FAULTS:]:
        yield f"And {len(rest):,} more, which the other formats list."
    unsearched = [each for tally in report.protocols for each in tally.unsearched_survivors]
    if unsearched:
        yield f"### Survivors that were not searched\n\n{UNSEARCHED}"
    for edit in unsearched[:_MOST_FAULTS]:
        yield f"#### {inline_code(edit.id)}: {_plain(edit.rule)} at {inline_code(place(edit))}"
        yield _fenced(diff(edit), "diff")
    if others := unsearched[_MOST_FAULTS:]:
        yield f"And {len(others):,} more, which the other formats list."


def _league(league: League) -> Iterator[str]:
    yield "### League table"
    yield _plain(f"{problems_in_words(league)} {league.scope} {ranking_in_words(league)}")
    header = "| Check | Our model of | Gain | Faults shared | Detects | Wrongly rejects |"
    yield "\n".join([header, "|---|---|" + "--:|" * 4, *map(_league_row, league.protocols)])


def _league_row(row: LeagueRow) -> str:
    cells = [
        _code_cell(row.name),
        _code_cell(row.upstream) if row.upstream else "-",
        gain_in_points(row),
        f"{row.against.common:,}",
        wide_bounds(row.bounds) or percent(row.detection),
        f"{row.false_rejections:,} of {row.correct_programs:,}",
    ]
    return f"| {' | '.join(cells)} |"


def _code_cell(content: str) -> str:
    return inline_code(content).replace("|", "\\|")


def _row(tally: CheckerResult) -> str:
    new = f" ({len(tally.new_misses):,} new)" if tally.new_misses else ""
    cells = [
        _code_cell(tally.name),
        headline(tally),
        percent_range(tally.interval),
        f"{tally.scored:,}",
        f"{len(tally.misses):,}{new}",
        f"{tally.not_run:,}",
        f"{tally.false_rejections:,} of {tally.correct_programs:,}" if tally.correct_programs else "-",
    ]
    return f"| {' | '.join(cells)} |"


def _language_rows(tally: CheckerResult) -> Iterator[str]:
    for label, own in languages_shown(tally.languages).items():
        figures = headline(own), percent_range(own.interval), f"{own.scored:,}", f"{own.not_run:,}"
        yield f"| {' | '.join([_code_cell(tally.name), label, *figures])} |"


def _list(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _plain(content: str) -> str:
    # A backslash does not stop GitHub from linking an @mention or an email address, but a word joiner does.
    return _SPECIAL.sub(r"\\\g<0>", " ".join(content.split())).replace("@", "@\N{WORD JOINER}")


def inline_code(content: str) -> str:
    """Format text as a Markdown code span, even if the text contains backticks."""
    ticks, line = _longer_than_any_in(content, least=1), content.replace("\n", " ")
    return f"{ticks} {line} {ticks}" if "`" in line or not line else f"{ticks}{line}{ticks}"


def _fenced(content: str, language: str) -> str:
    fence = _longer_than_any_in(content, least=3)
    return f"{fence}{language}\n{content}\n{fence}"


def _longer_than_any_in(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])
