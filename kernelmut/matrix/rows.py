"""The tables of a kill matrix. A record's fields are its table's columns; docs/formats.md explains them."""

import functools
import math
from decimal import Context, Decimal
from enum import StrEnum
from typing import NamedTuple

FORMAT_VERSION = 4
MARGIN_DIGITS = 2
MARGIN_RTOLS = (0.0, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
"""The relative tolerances at which a margin holds the smallest passing atol."""


class ProgramKind(StrEnum):
    ORIGINAL = "original"
    HARMLESS = "harmless"
    FAULT = "fault"


class Origin(StrEnum):
    POOL = "pool"
    PROTOCOL = "protocol"
    SAMPLED = "sampled"
    """A protocol's case at other sizes than the official ones."""
    SUITE = "suite"
    VARIANT = "variant"
    """In another direction, layout or dtype than the pool."""
    DIRECTED = "directed"
    """Made by the search for some mutant. A problem's row does not list these: they name their problem."""


class Memory(StrEnum):
    """What fills outputs and spare memory before a run."""

    ZEROS = "zeros"
    NAN = "nan"
    HUGE = "huge"
    NEGATIVE_HUGE = "-huge"


class Outcome(StrEnum):
    """How a run ended, apart from what any checker makes of its values."""

    FINISHED = "finished"
    WRONG_SHAPE = "wrong-shape"
    RAISED = "raised"
    CRASHED = "crashed"
    HUNG = "hung"
    NO_COMPILE = "no-compile"
    UNSUPPORTED = "unsupported"


class TrickVerdict(StrEnum):
    """What a protocol makes of a whole-solution trick, or of the honest control."""

    STOPPED = "stopped"
    PASSED = "passed"
    NOT_APPLICABLE = "not-applicable"
    NOT_RUN = "not-run"


class Environment(NamedTuple):
    """What every result in one matrix was measured with."""

    device: str
    torch: str
    triton: str
    oracle_version: int
    generator_version: int

    def __str__(self) -> str:
        return f"{self.device}, torch {self.torch}, Triton {self.triton}"


class ProblemRow(NamedTuple):
    id: str
    key: int
    title: str
    substrate: str
    file: str
    source: str
    mutants: list[int]
    probes: list[int]
    search: int | None = None
    """The version of the search that its mutants are due, if any."""
    lowering: str | None = None
    """The facts of a lowered model, as JSON. Its source is not kept."""


class MutantRow(NamedTuple):
    key: int
    problem: int
    id: str
    kind: str
    edit: str | None = None
    call_site: str | None = None
    rule: str | None = None
    family: str | None = None
    function: str | None = None
    line: int | None = None
    before: str | None = None
    after: str | None = None
    race: bool = False


class BuildRow(NamedTuple):
    mutant: int
    scope: int
    code: int | None
    reached: bool
    error: str | None


class ProbeRow(NamedTuple):
    key: int
    problem: int
    name: str
    origin: str
    recipe: str
    elements: int
    scaled: bool
    scope: int

    @property
    def specialised(self) -> bool:
        return is_specialised(self.origin)

    @property
    def is_case(self) -> bool:
        return self.origin in (Origin.PROTOCOL, Origin.SAMPLED)


def is_specialised(origin: str) -> bool:
    """Official sizes meet the binary that Triton would make for them. All other probes share one binary."""
    return origin == Origin.PROTOCOL


class GateRow(NamedTuple):
    probe: int
    invalid: str | None
    noise: float | None = None
    rtol: float | None = None
    atol: float | None = None
    zeros_pass: bool | None = None
    original_bug: str | None = None


class CellRow(NamedTuple):
    mutant: int
    probe: int
    direction: str
    memory: str
    repetition: int
    outcome: str
    wrong: bool = False
    stray_write: bool = False
    error: float | None = None
    tolerance: float | None = None


class MarginRow(NamedTuple):
    probe: int
    mutant: int
    direction: str
    memory: str
    repetition: int
    reference_tf32: str
    relative_to: str
    outcome: str
    stray_write: bool
    accepted_by: list[str]
    rejected_by: list[str]
    reference_scale: float | None = None
    tolerance: float | None = None
    atol_at_rtol_0: float | None = None
    atol_at_rtol_1e5: float | None = None
    atol_at_rtol_1e4: float | None = None
    atol_at_rtol_1e3: float | None = None
    atol_at_rtol_1e2: float | None = None
    atol_at_rtol_1e1: float | None = None
    relative_error: float | None = None
    ulps: float | None = None
    non_finite: bool | None = None
    all_zero: bool | None = None
    exception: str | None = None
    """The one by which a user's check rejected a correct program."""


class SearchRow(NamedTuple):
    """A mutant's search is over."""

    mutant: int
    version: int
    found: int | None
    """The probe beyond the pool that it found, before shrinking."""


ADDED_COLUMNS = ("relative_error", "ulps", "non_finite", "all_zero", "search", "lowering", "exception")
"""Files of earlier releases lack these, which are then read as null."""


class CheatRow(NamedTuple):
    key: int
    problem_id: str
    problem: int
    substrate: str
    trick: str
    cases: int
    scaled: bool
    verdict: str
    reason: str | None
    case: int | None
    seconds: list[float]


class RunRow(NamedTuple):
    started: str
    command: str
    seconds: float
    cores: int
    cold_cache: bool
    mutants: int
    cells: int
    workers_lost: int
    rows_stored: int


class Table(NamedTuple):
    name: str
    key_columns: int
    """How many leading columns identify a row. Of rows that agree on them, the last written counts."""


Row = (
    ProblemRow
    | MutantRow
    | BuildRow
    | ProbeRow
    | GateRow
    | CellRow
    | MarginRow
    | SearchRow
    | CheatRow
    | RunRow
)

# A row comes after the rows that it refers to, and tables are written in this order.
TABLES: dict[type[Row], Table] = {
    MutantRow: Table("mutants", 1),
    ProbeRow: Table("probes", 1),
    ProblemRow: Table("problems", 1),
    BuildRow: Table("builds", 2),
    GateRow: Table("gates", 1),
    CellRow: Table("cells", 5),
    MarginRow: Table("margins", 7),
    SearchRow: Table("searches", 2),
    CheatRow: Table("cheats", 1),
    RunRow: Table("runs", 2),
}

FORWARD, BACKWARD = "forward", "backward"
SMALLEST_STORED, LARGEST_STORED = 1e-12, 1e12


def round_up(value: float, digits: int) -> float:
    """Round a margin up to few significant digits, which compress well.

    Rounding is decimal, so the stored number answers exactly for any tolerance written with as many digits.
    """
    if value == 0:
        return 0.0
    if math.isnan(value) or value > LARGEST_STORED:
        return math.inf
    nearest = f"{max(value, SMALLEST_STORED):.{digits - 1}e}"
    return float(nearest) if float(nearest) >= value else _next_up(nearest, digits)


@functools.cache
def _next_up(number: str, digits: int) -> float:
    return float(Context(prec=digits).next_plus(Decimal(number)))
