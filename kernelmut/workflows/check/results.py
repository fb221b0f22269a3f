"""What a check finds, as plain data."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Verdict(StrEnum):
    """What `check` says of a candidate. docs/check.md explains each."""

    PASS = "pass"
    FAIL = "fail"
    ERROR = "error"
    """The candidate does not import or build."""
    UNREFEREEABLE = "unrefereeable"
    """The problem cannot tell a right candidate from a wrong one, as when the reference fails."""
    INCOMPLETE = "incomplete"
    """Nothing failed, but a part of the plan did not run."""


class Layer(StrEnum):
    """The kind of test that a failure belongs to."""

    RUNS = "runs"
    LAUNCH = "launch"
    SHAPE = "shape"
    NON_FINITE = "non-finite"
    FP64 = "fp64"
    PROBES = "probes"
    CONFIGS = "configs"
    MEMORY = "memory"
    REPEATABILITY = "repeatability"
    INVARIANTS = "invariants"
    GRADIENTS = "gradients"
    CHEATS = "cheats"
    PRECISION = "precision"
    APPROXIMATION = "approximation"
    UPSTREAM_GRADIENT = "upstream-gradient"
    WEIGHTS = "weights"
    TRAINING = "training"
    EDGES = "edges"


OPTIONAL_LAYERS = (Layer.LAUNCH, *list(Layer)[list(Layer).index(Layer.PROBES) :])


class FindingKind(StrEnum):
    """The kinds of thing that `check` reports without failing the candidate."""

    REDUCED_PRECISION = "reduced-precision"
    INITIALISED_DIFFERENTLY = "initialised-differently"
    UNPAIRED_WEIGHTS = "unpaired-weights"
    UNSUPPORTED = "unsupported"
    NEEDS_GPU = "needs-gpu"
    NOT_BITWISE = "not-bitwise-repeatable"
    NOT_JUDGED = "not-judged"
    NOT_RUN = "not-run"
    HELD_FIXED = "held-fixed"
    ALLOWED = "allowed"
    DROPS_NAN = "drops-nan"
    OVERFLOWS_INT32 = "overflows-int32"
    READS_OUTSIDE = "reads-outside"
    UNGUARDED = "unguarded-memory"


@dataclass(frozen=True)
class Finding:
    """Something worth knowing about a candidate that is not a fault."""

    kind: FindingKind
    message: str


@dataclass(frozen=True)
class Gap:
    """A part of the plan that did not run."""

    message: str
    option: str | None = None
    """The command-line option that accepts a result without this part. None if no option does."""


@dataclass(frozen=True)
class WrongElement:
    """One element of an output that is outside the allowance."""

    output: int
    index: list[int]
    got: float
    expected: float


@dataclass(frozen=True)
class ErrorStatistics:
    """The errors of a failure's worst output, and the allowance that they exceeded."""

    elements: int
    wrong: int
    max_abs_error: float
    mean_abs_error: float
    error: float
    """The oracle's error measure: the largest error, relative to the size of the element and of its row."""
    rtol: float
    atol: float


@dataclass(frozen=True)
class FailureEvidence:
    """A failure's worst elements, its statistics, and hashes of its inputs and outputs."""

    worst: list[WrongElement] = field(default_factory=list)
    statistics: ErrorStatistics | None = None
    input_digest: str | None = None
    output_digest: str | None = None


@dataclass(frozen=True)
class Failure:
    """One distinct fault of a candidate, with the probe that shows it."""

    layer: Layer
    message: str
    probe: dict[str, Any] | None = None
    """The probe's recipe. None if the candidate did not load."""
    beyond: list[str] | None = None
    """What it takes to trigger the fault that the official inputs lack, such as `sizes`. None if unknown."""
    config: str | None = None
    """The autotuners' configs that were pinned."""
    memory: str | None = None
    evidence: FailureEvidence = field(default_factory=FailureEvidence)
    resized: dict[str, int] = field(default_factory=dict)
    """The constructor's sizes that were changed, each with its new value."""
    artefact: str | None = None


@dataclass(frozen=True)
class CheckResult:
    """The result of `check`."""

    candidate: str
    reference: str
    verdict: Verdict
    failures: list[Failure]
    findings: list[Finding]
    scaled: bool
    """Whether the candidate was judged only at smaller sizes than the problem's own."""
    seconds: float
    device: str
    reason: str | None = None
    """Why the verdict is `error`, `unrefereeable` or `incomplete`."""
    probes: int = 0
    """How many probes were judged."""
    layer_seconds: dict[str, float] = field(default_factory=dict)
    candidates: list["CheckResult"] = field(default_factory=list)
    """For a run directory, each file's own result."""
    gaps: list[Gap] = field(default_factory=list)
    """The parts of the plan that did not run, except those that a given option accepts.

    If nothing failed, any gap makes the verdict `incomplete`.
    """
    narrowed: list[str] = field(default_factory=list)
    """The given options that made the check run less or accept more."""
