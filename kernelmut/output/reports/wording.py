"""Text that the report formats share. It is plain text, which each format escapes in its own way."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from kernelmut.output.reports.record import CheckerResult, ReportedMutant, Survivor
from kernelmut.support.languages import Language
from kernelmut.support.words import count, percent, percent_range

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import LanguageRate
    from kernelmut.analysis.scoring.summary import MatrixSummary

# Characters that XML forbids, terminal control codes, and bidirectional overrides that reorder text.
_ILLEGIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_CAUSES = {
    "tolerance": "The check's inputs trigger it, and the tolerance hides it.",
    "dtype": "The check's half-precision cases never trigger it.",
    "untested": "No test runs its line.",
    "unnoticed": "Tests run its line, and none fails.",
    "unexplained": "The check leaves no margins that would tell why.",
}
UNSEARCHED = "The tests pass, and no varied call could tell whether the edit is a fault."
_ASPECTS = {"shape": "another shape", "values": "other input values", "weights": "other weights"}


def legible(content: str, stand_in: str = "\N{REPLACEMENT CHARACTER}") -> str:
    """Replace each character that XML forbids, or that a terminal treats as a control code, by `stand_in`."""
    return _ILLEGIBLE.sub(stand_in, content)


def power(tolerance: float) -> str:
    """A tolerance as a power of ten, such as `1e-4`."""
    return f"{tolerance:.0e}".replace("e-0", "e-")


def whole_percent(share: float) -> str:
    """A share as a whole percentage. It rounds to 100% or 0% only if it is exactly that."""
    return f"{min(max(share, 0.01), 0.99) if 0 < share < 1 else share:.0%}"


def explained(cause: str) -> str:
    """The cause of a miss, as a sentence."""
    aspects = cause.split("+")
    if all(aspect in _ASPECTS for aspect in aspects):
        needs = " and ".join(_ASPECTS[aspect] for aspect in aspects)
        return f"The check's inputs never trigger it. That takes {needs}."
    return _CAUSES.get(cause, cause)


def score_in_words(tally: CheckerResult) -> str:
    """One sentence with a check's detection."""
    if not tally.scored:
        return f"{tally.name} scores no fault"
    found = f"{tally.detected:,} of {count(tally.scored, 'witnessed fault')}"
    return (
        f"{tally.name} detects {found}: {detection_in_words(tally.detection, tally.interval, tally.bounds)}"
    )


def detection_in_words(
    detection: float | None, interval: tuple[float, float] | None, bounds: tuple[float, float] | None
) -> str:
    """A detection with its interval, or a range if some faults have no verdict."""
    if bounds is None:
        return f"{percent(detection)} (95% interval {percent_range(interval)})"
    return f"{detection_range(bounds)}, counting those with no verdict either way"


def languages_shown(rates: Mapping[str, LanguageRate]) -> dict[str, LanguageRate]:
    """The rates that say more than the headline does, by the label to show each with."""
    is_split = sum(each.in_headline for each in rates.values()) > 1
    return {
        Language(name).label + (" alone" if own.in_headline else ", scored apart"): own
        for name, own in rates.items()
        if is_split or not own.in_headline
    }


def languages_in_words(rates: Mapping[str, LanguageRate]) -> list[str]:
    """One line for each of `languages_shown`."""

    def found(own: LanguageRate) -> str:
        detection = detection_in_words(own.detection, own.interval, own.bounds)
        return f"{own.detected:,} of {own.scored:,}, {detection}" if own.scored else "no fault is scored"

    return [f"{label}: {found(own)}" for label, own in languages_shown(rates).items()]


def headline(tally: CheckerResult | LanguageRate) -> str:
    """A check's detection as one percentage, or as a range if some faults have no verdict."""
    return detection_range(tally.bounds) if tally.bounds and tally.scored else percent(tally.detection)


def detection_range(bounds: tuple[float, float]) -> str:
    """Format a range of detection. The lower end is rounded down, so that 99.99% never shows as 100%."""
    return f"{math.floor(1000 * bounds[0] + 1e-9) / 10:.1f}-{percent(bounds[1])}"


def withheld(summary: MatrixSummary) -> dict[str, str]:
    """Map each problem that must not be scored to the reason: changed code, or a failed last run."""
    outdated = {name: f"{what} has changed since it was measured" for name, what in summary.outdated.items()}
    return outdated | {name: f"its last run failed: {why}" for name, why in summary.failures.items()}


def unselected_in_words(summary: MatrixSummary) -> str:
    """The sentence that counts stored mutants which the last audit did not select."""
    return f"The matrix holds {count(summary.unselected, 'more mutant')}, which the last audit did not select"


def place(survivor: ReportedMutant) -> str:
    """A survivor's `file:line`. The path is relative if the file is under the current directory."""
    file, here = Path(survivor.file), Path.cwd()
    return f"{file.relative_to(here) if file.is_relative_to(here) else survivor.file}:{survivor.line}"


def diff(survivor: ReportedMutant) -> str:
    """A survivor's old and new lines, marked with `-` and `+`."""
    sides = ("-", survivor.before), ("+", survivor.after)
    return "\n".join(f"{sign} {line}" for sign, code in sides for line in code.split("\n"))


def details(missed: Mapping[str, Survivor]) -> str:
    """Describe one fault in plain text. `missed` holds its record for each check that misses it."""
    fault = next(iter(missed.values()))
    causes = [f"Missed by {name}. {explained(each.cause)}" for name, each in missed.items()]
    witness = f"Witness: {fault.witness}. {fault.effect}"
    replay = [f"Replay: {fault.replay}"] if fault.replay else []
    return "\n".join([diff(fault), "", *causes, witness, *replay])


def device_notes(device: str) -> list[str]:
    """The warning that goes with results from the interpreter, or nothing for a GPU."""
    warning = (
        "These are results of Triton's interpreter, and not of a GPU. It cannot show races, TF32 or bf16."
    )
    return [warning] * ("interpreter" in device)
