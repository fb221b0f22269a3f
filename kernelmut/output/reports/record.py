"""The `Report` dataclass and its parts. Every report format is written from a `Report`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kernelmut.analysis.scoring.scores import FalseRejection, LanguageRate, Rate
    from kernelmut.analysis.scoring.summary import MatrixSummary

REPORT_FORMAT_VERSION = 1
PYTEST = "pytest"
"""The check name under which a report lists a pytest suite."""
SIGNATURE = "Written by kernelmut"
"""The mark near the start of every report. A report overwrites only a file that has it."""


@dataclass(frozen=True)
class ReportedMutant:
    """A mutant's id, place and diff."""

    id: str
    rule: str
    family: str
    file: str
    line: int
    before: str
    after: str


@dataclass(frozen=True)
class Survivor(ReportedMutant):
    """A fault that a check lets through."""

    witness: str
    """The input that proves that the mutant is a fault."""
    effect: str
    """What goes wrong on that input."""
    replay: str | None
    """The command that runs the witness again, if there is one."""
    cause: str
    new: bool | None = None
    """Whether this survivor is absent from the baseline. None if no baseline was given."""


@dataclass(frozen=True)
class CheckerResult:
    """One check's result in a report. A key that is also in `audit --json` has the same meaning there."""

    name: str
    description: str
    scored: int
    detected: int
    not_run: int
    detection: float | None
    interval: tuple[float, float] | None
    false_rejections: int
    correct_programs: int
    families: dict[str, Rate]
    notes: list[str]
    misses: list[Survivor]
    caught: list[str]
    unjudged: list[str]
    """The faults that were not run."""
    bounds: tuple[float, float] | None = None
    correct_not_run: int = 0
    falsely_rejected: list[FalseRejection] = field(default_factory=list)
    unsearched: list[str] = field(default_factory=list)
    also_caught: list[str] = field(default_factory=list)
    also_passed: list[str] = field(default_factory=list)
    unsearched_survivors: list[ReportedMutant] = field(default_factory=list)
    """For a test suite, the edits whose ids are in `unsearched`."""
    untested: list[str] = field(default_factory=list)
    """For a test suite, the mutants whose line no test runs."""
    languages: dict[str, LanguageRate] = field(default_factory=dict)
    """A rate for each language. It is empty for a test suite."""

    @property
    def new_misses(self) -> list[Survivor]:
        return [survivor for survivor in self.misses if survivor.new]


@dataclass(frozen=True)
class Report:
    """The result of `report`, and the contents of a JSON report."""

    generator: str = field(default=SIGNATURE, init=False)
    format_version: int = field(default=REPORT_FORMAT_VERSION, init=False)
    device: str
    notes: list[str]
    matrix: MatrixSummary | None
    protocols: list[CheckerResult]
    baseline: str | None = None
    """The file that the survivors were compared with."""

    def survivors_by_fault(self) -> list[dict[str, Survivor]]:
        """One dict for each missed fault, which maps each check that misses the fault to its `Survivor`.

        Faults that are new since the baseline come first.
        """
        faults: dict[str, dict[str, Survivor]] = {}
        for tally in self.protocols:
            for survivor in tally.misses:
                faults.setdefault(survivor.id, {})[tally.name] = survivor
        return sorted(faults.values(), key=lambda missed: not any(each.new for each in missed.values()))
