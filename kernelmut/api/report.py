"""Write results as a file: a page to read, or a format that CI takes."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.api.arguments import (
    AnyPath,
    Names,
    Namings,
    checkers_named,
    judged_apart,
    judged_as_stored,
    open_matrix,
    require_current,
)
from kernelmut.errors import InputError, match_name
from kernelmut.output.reports.baseline import Baseline
from kernelmut.output.reports.record import PYTEST, SIGNATURE, Report
from kernelmut.output.reports.wording import withheld
from kernelmut.spec.protocols.lookup import Checker
from kernelmut.spec.protocols.protocol_file import built_in_files, named_files
from kernelmut.spec.protocols.suite import shipped_suites
from kernelmut.support.as_json import to_json
from kernelmut.support.files import write_atomically
from kernelmut.support.languages import Language, language_named
from kernelmut.workflows.pytest_audit.saved import RESULT_FILE

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.league import League
    from kernelmut.output.reports.figures import Figures

SUFFIXES = {"html": ".html", "json": ".json", "markdown": ".md", "junit": ".xml", "sarif": ".sarif"}
_SIGNED_WITHIN = 512


def report(
    out: AnyPath,
    *,
    format: str | None = None,
    matrix: AnyPath | None = None,
    protocols: Namings = (),
    problems: Names = (),
    language: str | None = None,
    baseline: AnyPath | None = None,
) -> Report:
    """Write the scores and survivors of a stored matrix to `out`, by default in the format of its suffix.

    `matrix` may also be the folder of `audit_pytest`. `baseline` is an earlier JSON report or audit: each
    survivor that it lacks is marked `new`. `protocols` defaults to the baseline's protocols, or with no
    baseline to the built-in ones that have run in the matrix.
    """
    path = Path(out)
    chosen = _format_of(path) if format is None else match_name("format", str(format), SUFFIXES)
    known = None if baseline is None else Baseline.read(Path(baseline))
    _require_replaceable(path, known)
    if matrix is not None and (audit := Path(matrix, RESULT_FILE)).is_file():
        from kernelmut.output.reports.from_pytest import read_pytest_audit

        if protocols or problems:
            raise InputError(f"{matrix} holds the audit of a test suite, which has no protocols or problems")
        if language_named(language) is Language.CUDA:
            raise InputError(f"{matrix} holds the audit of a test suite, which mutates only Triton")
        (result, sources), figures, league = read_pytest_audit(audit), None, None
    else:
        checkers = checkers_named(protocols or (_protocols_of(known) if known else ()))
        if known:
            known.require(checker.name for checker in checkers)
        result, sources, figures, league = _from_matrix(matrix, checkers, problems, language, chosen)
    result = known.applied_to(result) if known else result
    write_atomically(path, _written(chosen, result, sources, figures, league).encode())
    return result


def _from_matrix(
    matrix: AnyPath | None, named: list[Checker], problems: Names, language: str | None, format: str
) -> tuple[Report, dict[str, str], Figures | None, League | None]:
    """Gather a matrix's report, sources, figures and league, as `audit` and `league` compute them."""
    from kernelmut.analysis.scoring.league import league_of
    from kernelmut.analysis.scoring.problem_selection import problems_run_by_all, with_rates_apart
    from kernelmut.analysis.scoring.summary import summarise
    from kernelmut.matrix.witness import WitnessDefinition
    from kernelmut.output.reports.figures import figures_of
    from kernelmut.output.reports.from_matrix import Scored, report_of
    from kernelmut.output.reports.sources import sources_of

    checkers, stored = named or checkers_named(list(built_in_files())), open_matrix(matrix)
    judged = judged_as_stored(checkers, stored, problems, WitnessDefinition.ORACLE, language)
    summary = summarise(stored, judged, WitnessDefinition.ORACLE)
    if stale := withheld(summary):
        judged = [each for each in judged if each.problem.row.id not in stale]
        if not judged:
            require_current(summary.failures, summary.outdated)
        summary = dataclasses.replace(
            summarise(stored, judged, WitnessDefinition.ORACLE),
            failures=summary.failures,
            outdated=summary.outdated,
        )
    whole_census = matrix is None and not problems
    scored = [
        Scored.on(problems_run_by_all(judged, [each]) if whole_census else judged, each) for each in checkers
    ]
    scored = [each for each in scored if named or each.score.correct_programs > each.score.correct_not_run]
    apart = judged_apart(stored, problems, WitnessDefinition.ORACLE, language)
    scored = [each._replace(score=with_rates_apart(each.score, each.checker, apart)) for each in scored]
    sources = sources_of([each.problem for each in judged])
    common = [each for each in judged if all(each.problem.row.id in own.score.problems for own in scored)]
    figures = figures_of(judged, common, scored) if format == "html" else None
    has_league = scored and format in ("html", "markdown")
    league = league_of(stored, summary, common, [each.checker for each in scored]) if has_league else None
    return (
        report_of(summary, judged, scored, sources, None if matrix is None else Path(matrix)),
        sources,
        figures,
        league,
    )


def _written(
    format: str, result: Report, sources: dict[str, str], figures: Figures | None, league: League | None
) -> str:
    if format == "html":
        from kernelmut.output.reports.html import to_html

        return to_html(result, sources, figures, league)
    if format == "json":
        return to_json(result, indent=1) + "\n"
    from kernelmut.output.reports import junit, markdown, sarif

    if format == "markdown":
        return markdown.to_markdown(result, league)
    return sarif.to_sarif(result, sources) if format == "sarif" else junit.to_junit(result)


def _format_of(path: Path) -> str:
    for name, suffix in SUFFIXES.items():
        if path.suffix.casefold() == suffix:
            return name
    raise InputError(f"the name {path} tells no format: give --format {'|'.join(SUFFIXES)}")


def _protocols_of(baseline: Baseline) -> list[str]:
    """The built-in protocols that a baseline names.

    A baseline never causes a protocol's file to be opened.
    """
    if PYTEST in baseline.survivors:
        raise InputError("the baseline is of a test suite: name the folder of `audit --pytest` with --matrix")
    if own := baseline.survivors.keys() - named_files().keys() - shipped_suites().keys():
        raise InputError(
            f"the baseline scores {min(own)}, which is not built in: give its file with --protocol"
        )
    return list(baseline.survivors)


def _require_replaceable(path: Path, baseline: Baseline | None) -> None:
    try:
        if not path.exists():
            return
        if baseline and path.samefile(baseline.path):
            raise InputError(f"{path} is the baseline, and to replace it would accept every new survivor")
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_SIGNED_WITHIN)
            if not start or SIGNATURE.encode() in start:
                return
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    raise InputError(f"{path} exists and is not a report, so it is left as it is")
