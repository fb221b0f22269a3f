"""The tables of a kill matrix. A record's fields are its table's columns."""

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
    """Whether a program is the original, a harmless rewrite or a seeded fault."""

    ORIGINAL = "original"
    HARMLESS = "harmless"
    FAULT = "fault"


class Origin(StrEnum):
    """Where a probe comes from."""

    POOL = "pool"
    PROTOCOL = "protocol"
    SAMPLED = "sampled"
    """A protocol's case at other sizes than the official ones."""
    SUITE = "suite"
    VARIANT = "variant"
    """A probe in another direction, layout or dtype than the pool's."""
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
    """A problem, and the keys of its current mutants and probes."""

    id: str
    key: int
    """A content hash, which changes when the problem's code does."""
    title: str
    substrate: str
    file: str
    """A path, `kernelmut:NAME.py` for a bundled file, or `kernelbench:level2/NAME.py`."""
    source: str
    """That file's text. It is empty for a model."""
    mutants: list[int]
    probes: list[int]
    search: int | None = None
    """The version of the search that its mutants are due, if any."""
    lowering: str | None = None
    """The facts of a lowered model, as JSON. Its source is not kept."""


class MutantRow(NamedTuple):
    """One program of a problem: the original, a harmless rewrite or a fault."""

    key: int
    problem: int
    id: str
    """`PROBLEM:EDIT`, `PROBLEM:EDIT@CALL_SITE` or `PROBLEM:original`."""
    kind: str
    edit: str | None = None
    call_site: str | None = None
    """In a lowered model, the one call that it changes, such as `relu.4`."""
    rule: str | None = None
    family: str | None = None
    function: str | None = None
    line: int | None = None
    before: str | None = None
    after: str | None = None
    race: bool = False
    """Whether its verdict may depend on timing."""


class BuildRow(NamedTuple):
    """One program, compiled for one scope: a group of probes that share binaries."""

    mutant: int
    scope: int
    code: int | None
    """A hash of the compiled code."""
    reached: bool
    """Whether the edited line is compiled or run in this scope."""
    error: str | None


class ProbeRow(NamedTuple):
    """One input of a problem."""

    key: int
    problem: int
    name: str
    origin: str
    recipe: str
    """A probe recipe, as JSON."""
    elements: int
    scaled: bool
    """Whether it was shrunk to fit the device."""
    scope: int

    @property
    def specialised(self) -> bool:
        return is_specialised(self.origin)

    @property
    def is_case(self) -> bool:
        return self.origin in (Origin.PROTOCOL, Origin.SAMPLED)


def is_specialised(origin: str) -> bool:
    """Whether probes of this origin run the binary that Triton makes for their sizes.

    All others share one binary.
    """
    return origin == Origin.PROTOCOL


class GateRow(NamedTuple):
    """Whether a probe is valid, and the oracle's allowance on it."""

    probe: int
    invalid: str | None
    """Why it can witness nothing, or None if it is valid."""
    noise: float | None = None
    rtol: float | None = None
    atol: float | None = None
    zeros_pass: bool | None = None
    original_bug: str | None = None


class CellRow(NamedTuple):
    """One program on one probe, judged against the fp64 answer."""

    mutant: int
    probe: int
    direction: str
    memory: str
    """What filled outputs and spare memory."""
    repetition: int
    """0 for the first run, and 1 for a witness's replay."""
    outcome: str
    wrong: bool = False
    """Whether some element is outside the oracle's allowance."""
    stray_write: bool = False
    error: float | None = None
    """The largest error, relative to the operator's scale."""
    tolerance: float | None = None
    """The smallest atol = rtol that passes against PyTorch."""


class MarginRow(NamedTuple):
    """One program on one case of a protocol, judged against the protocol's reference."""

    probe: int
    mutant: int
    direction: str
    memory: str
    repetition: int
    reference_tf32: str
    """The reference: PyTorch with TF32 `off`, in `cudnn`, `on` or `any`; `fp64`; or `original`."""
    relative_to: str
    outcome: str
    stray_write: bool
    accepted_by: list[str]
    rejected_by: list[str]
    reference_scale: float | None = None
    tolerance: float | None = None
    """The smallest atol = rtol that passes."""
    atol_at_rtol_0: float | None = None
    """The smallest atol that passes at this rtol. The next five are for 1e-5 to 1e-1."""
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
    """The record that a mutant's search for a witness is over."""

    mutant: int
    version: int
    found: int | None
    """The probe beyond the pool that it found, before shrinking."""


ADDED_COLUMNS = ("relative_error", "ulps", "non_finite", "all_zero", "search", "lowering", "exception")
"""The columns that files of earlier releases lack. They are then read as null."""


class CheatRow(NamedTuple):
    """One trick, or the honest control, against one protocol on one problem."""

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
    """One finished run: its command, its time and its counts."""

    started: str
    command: str
    seconds: float
    cores: int
    cold_cache: bool
    mutants: int
    cells: int
    workers_lost: int
    rows_stored: int
    """The rows of all tables when it ended. A matrix with fewer has lost files."""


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
