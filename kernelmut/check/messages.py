"""What passes between a check and its worker. Nothing here needs torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from kernelmut.check.results import Evidence, Finding, Layer
from kernelmut.errors import InputError
from kernelmut.execution.messages import Duty, Errand
from kernelmut.matrix.rows import Memory
from kernelmut.models.files import ModelFile
from kernelmut.probe.recipe import Probe
from kernelmut.probe.shapes import Sizes
from kernelmut.substrate.schema import Option
from kernelmut.substrate.targets import Target

SMALL_ELEMENTS = 2**23
TIMED_OUT = "it did not finish in time"
NO_LAUNCH = "it launches no Triton kernel"
TRAINING, TRANSPOSED, OWN_WEIGHTS = "training", "transposed", "own_weights"
"""The options of a model's probe, which say how the candidate is read."""


Resizing = tuple[tuple[int, int], ...]
"""Sizes that a model's constructor is given, each with the one that takes its place."""


class NeedsProblemFile(InputError):
    """A substrate does not say how a `ModelNew` is built."""


class Candidate(NamedTuple):
    path: Path
    function: str | None = None
    """None stands for the class `ModelNew`."""

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path)


@dataclass(frozen=True)
class Matter(Errand):
    """A candidate and its reference. The worker loads both, and answers `Opened` or `Refused`."""

    candidate: Candidate
    reference: Target | ModelFile
    key: str
    """Equal where the reference's code and inputs are."""
    weights: Mapping[str, str]
    invariants: Sequence[str]
    full_precision: bool
    guards_count: bool
    timeout: float
    resized: Resizing = ()

    def answers(self, duty: Duty) -> Iterator[object]:
        from kernelmut.check.worker.service import service_for

        return service_for(duty).open(self)


class Opened(NamedTuple):
    target: Target
    shapes: Mapping[str, Sizes] | None
    """For a problem file: the small sizes that its model takes, by name."""
    state_elements: int
    invariants: Sequence[str]
    readings: Sequence[Mapping[str, Option]]
    """Other options under which a candidate that seems wrong may be right."""
    doubt: str | None
    """Why wrong values would prove nothing."""
    findings: Sequence[Finding]
    resizings: Sequence[Resizing] = ()
    """Those to try, until the reference takes one."""


class Party(Enum):
    """Whose code is running, and so who is to blame if the worker is lost."""

    REFERENCE = auto()
    CANDIDATE = auto()
    NOBODY = auto()


class Status(Enum):
    RIGHT = auto()
    WRONG = auto()
    """Its values are."""
    FAULTY = auto()
    """In a way that needs no answer to compare with."""
    UNJUDGED = auto()
    REFUSED = auto()
    """It raised, or did not compile."""
    HUNG = auto()
    NEEDS_GPU = auto()
    TOO_SLOW = auto()
    NO_MEMORY = auto()
    OUR_FAULT = auto()
    """The check's own code failed, so a wrong answer may have gone unseen."""
    KEEPS_TENSORS = auto()
    """It held on to memory of the arena, which the next call would find wiped."""


class Refused(NamedTuple):
    party: Party
    status: Status
    reason: str


@dataclass(frozen=True)
class Step(Errand):
    """One probe, and how to run it. The worker answers with each `Party` in turn, and then a `Report`."""

    layer: Layer
    probe: Probe
    memory: Memory = Memory.ZEROS
    specialised: bool = False
    """Kernels compile for these very sizes, as Triton would have them."""
    guarded: bool = True
    large: bool = False
    """Its inputs are neither copied nor kept, and it is judged a part at a time."""
    invariant: str | None = None
    rehearsed: bool = False
    """The candidate first meets other values in the same tensors, and any side stream is held up."""
    spoiling: bool = False
    """What its kernels write is spoilt, so the step fails only if the result is right."""
    configs_ahead: int = 0
    """So many of each tuner's configs are first compiled at once, for the steps that will pin them."""

    def answers(self, duty: Duty) -> Iterator[object]:
        from kernelmut.check.worker.service import service_for

        return service_for(duty).run(self)


@dataclass(frozen=True)
class Report:
    status: Status
    detail: str = ""
    symptom: Layer | None = None
    """The layer of a failure, if it is not the step's."""
    evidence: Evidence = field(default_factory=Evidence)
    launched: bool | None = None
    """None if the candidate did not return, or not as it would on a GPU."""
    configs: int = 0
    config: str | None = None
    has_backward: bool = False
    findings: Sequence[Finding] = ()
    spoilt: bool = False
    """The worker must not be used again."""

    @property
    def failed(self) -> bool:
        return self.status in (Status.WRONG, Status.FAULTY)

    @property
    def ran(self) -> bool:
        return self.launched is not None


class Close(Errand):
    """The worker answers whether the candidate left it fit for another."""

    def answers(self, duty: Duty) -> Iterator[object]:
        from kernelmut.check.worker.service import service_for

        yield service_for(duty).close()
