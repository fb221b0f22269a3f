"""Render a report as one HTML page that works offline.

Tables and charts are rendered here. In the browser, page.js shows the source code.
"""

import base64
import hashlib
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

import jinja2

from kernelmut import __version__
from kernelmut.analysis.scoring.league import League
from kernelmut.mutation.rule import FAMILIES
from kernelmut.output.reports import charts
from kernelmut.output.reports.figures import Figures
from kernelmut.output.reports.league_wording import gain_in_points, ranking_in_words
from kernelmut.output.reports.record import SIGNATURE, Report, Survivor
from kernelmut.output.reports.sources import line_of
from kernelmut.output.reports.wording import (
    UNSEARCHED,
    diff,
    explained,
    headline,
    languages_shown,
    legible,
    place,
    power,
    whole_percent,
)
from kernelmut.support import words


def to_html(
    report: Report, sources: Mapping[str, str], figures: Figures | None, league: League | None
) -> str:
    """Render a report as one HTML page.

    Text from kernels and files is escaped, or is embedded as data that never runs. The page's security policy
    allows its one script, by hash, and forbids every request.
    """
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    phrases: tuple[Any, ...] = (
        words.count,
        words.percent,
        words.percent_range,
        words.wide_bounds,
        power,
        whole_percent,
    )
    phrases += headline, languages_shown, place, diff
    environment.filters |= {"gain_in_points": gain_in_points, "ranking_in_words": ranking_in_words}
    environment.filters |= {phrase.__name__: phrase for phrase in phrases} | {"number": "{:,}".format}
    script = _asset("page.js")
    data = json.dumps(_data(report, sources), ensure_ascii=False, separators=(",", ":"))
    page = environment.from_string(_asset("page.html")).render(
        report=report,
        figures=figures,
        league=league,
        charts=charts,
        families=FAMILIES,
        unsearched=UNSEARCHED,
        signature=SIGNATURE,
        version=__version__,
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return legible(page)


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _data(report: Report, sources: Mapping[str, str]) -> dict[str, Any]:
    """The JSON that the page's script reads. Each fault is held once, and misses refer to it by position."""
    faults = {each.id: each for tally in report.protocols for each in tally.misses}
    positions = {name: at for at, name in enumerate(faults)}
    files = {
        file: sources.get(file, "").rstrip("\n").split("\n")
        for file in sorted({each.file for each in faults.values()})
    }
    causes = {each.cause for tally in report.protocols for each in tally.misses}
    return {
        "files": [{"name": name, "lines": lines} for name, lines in files.items()],
        "faults": [_fault(each, files[each.file]) for each in faults.values()],
        "causes": {cause: explained(cause) for cause in sorted(causes)},
        "checks": [
            {
                "name": tally.name,
                "misses": [(positions[each.id], each.cause, each.new) for each in tally.misses],
            }
            for tally in report.protocols
        ],
    }


def _fault(survivor: Survivor, lines: list[str]) -> dict[str, Any]:
    """One survivor as JSON. Its `line` is 0 if the edit is not in the source shown."""
    fields = {name: value for name, value in vars(survivor).items() if name not in ("cause", "new")}
    line = line_of(survivor.before, survivor.line, lines) or 0
    # Users paste this command into terminals, so remove control characters here. Once they are escaped as
    # JSON, the cleaning of the whole page would miss them.
    return fields | {"line": line, "replay": legible(survivor.replay or "")}
