"""What passes between a check and its worker. Nothing here needs torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import NamedTuple

from kernelmut.errors import InputError
from kernelmut.matrix.rows import Memory
from kernelmut.runtime.exits import Phase
from kernelmut.runtime.jobs import Job
from kernelmut.spec.probes.recipe import Probe, Values
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import Target
from kernelmut.substrate import Option
from kernelmut.workflows.check.results import FailureEvidence, Finding, Gap, Layer

SMALL_ELEMENTS = 2**23
TIMED_OUT = "it did not finish in time"
NO_LAUNCH = "it launches no kernel of its own"
TRAINING, TRANSPOSED, OWN_WEIGHTS = "training", "transposed", "own_weights"
"""The options of a model's probe, which say how the candidate is read."""
SKIP_WEIGHTS, ALLOW_SCALED = "--skip weights", "--allow-scaled"
CALLS = "calls"
"""The option of a model's probe that says how often both models are called. The last result is compared."""
STATEFUL_CALLS = 3
UPDATED = Values("normal")
"""The values of a model's weights after all have moved, as in a step of training."""

Resizing = tuple[tuple[int, int], ...]
"""Sizes that a model's constructor is given, each with the one that takes its place."""


class NeedsProblemFile(InputError):
    """A `ModelNew` was given with a substrate, which does not say how to build it."""


class Candidate(NamedTuple):
    """The file to check, and the function in it. No function means its `ModelNew`."""

    path: Path
    function: str | None = None
    """None stands for the class `ModelNew`."""

    def __str__(self) -> str:
        return f"{self.path}:{self.function}" if self.function else str(self.path)


@dataclass(frozen=True)
class CheckRequest(Job):
    """A candidate and its reference. The worker loads both, and answers `OpenedCheck` or `LoadFailure`."""

    handler = "kernelmut.workflows.check.worker.service:open_check"
    candidate: Candidate
    reference: Target | ModelFile
    key: str
    """A hash of the reference's code and inputs."""
    weights: Mapping[str, str]
    invariants: Sequence[str]
    full_precision: bool
    timeout: float
    resized: Resizing = ()
    precision: str | None = None
    """The dtype that inputs and weights are cast to. None leaves the problem's own."""


class OpenedCheck(NamedTuple):
    """What a worker learns of the reference and the candidate by loading them. The plan is made from it."""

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
    """The changes of constructor sizes to try, until the reference takes one."""
    gaps: Sequence[Gap] = ()
    """The weights that cannot be varied."""
    may_derive_weights: bool = False
    """Whether some of the candidate's tensors are unpaired, and may be derived from weights."""
    is_stateful: bool = False
    """The reference's result depends on its earlier calls."""
    has_weights: bool = False
    """Whether some of the reference's weights can be updated in the candidate."""
    has_constant_weights: bool = False
    edge_values: Sequence[str] = ()
    """The kinds of edge value to try in the inputs: -inf, sentinels or wide integers."""
    has_float16_inputs: bool = False


class Variations(NamedTuple):
    """Shapes of a problem file that differ from a given one in a single dimension."""

    shorter: Sequence[Sizes] = ()
    longer: Sequence[Sizes] = ()
    """The shapes that are well past the official size."""


@dataclass(frozen=True)
class VariationsJob(Job):
    """The worker answers with the `Variations` of these sizes that the reference takes."""

    handler = "kernelmut.workflows.check.worker.service:vary"
    sizes: Sizes


class StepStatus(Enum):
    """How one step of a check ended."""

    RIGHT = auto()
    WRONG = auto()
    """The candidate's values are wrong."""
    FAULTY = auto()
    """The candidate has a fault that needs no comparison of values, such as a stray write."""
    UNJUDGED = auto()
    REFUSED = auto()
    """The candidate raised, or did not compile."""
    HUNG = auto()
    NEEDS_GPU = auto()
    TOO_SLOW = auto()
    NO_MEMORY = auto()
    OUR_FAULT = auto()
    """The check's own code failed, so a wrong answer may have gone unseen."""
    KEEPS_TENSORS = auto()
    """An earlier call holds on to memory of the arena, which this one would wipe."""


class ExcusableFault(StrEnum):
    """A fault that a step can be told to excuse, so that it shows what else is wrong."""

    INPUT_WRITE = "input-write"
    STRAY_WRITE = "stray-write"
    GRADIENT_WRITE = "gradient-write"
    APPROXIMATION = "approximation"
    HALF_ARITHMETIC = "half-arithmetic"


WRITES = frozenset([ExcusableFault.INPUT_WRITE, ExcusableFault.STRAY_WRITE, ExcusableFault.GRADIENT_WRITE])


class Guards(StrEnum):
    """What surrounds a candidate's tensors, from the strictest down."""

    ARENA = "arena"
    RED_ZONES = "red-zones"
    NONE = "none"


class LoadFailure(NamedTuple):
    """Why a reference or a candidate could not be loaded."""

    phase: Phase
    status: StepStatus
    reason: str
    is_final: bool = False
    """A fresh worker would refuse it too."""


@dataclass(frozen=True)
class CheckStep(Job):
    """One probe, and how to run it. The worker answers with each `Phase` in turn, and then a `StepReport`."""

    handler = "kernelmut.workflows.check.worker.service:run_step"
    layer: Layer
    probe: Probe
    memory: Memory = Memory.ZEROS
    specialised: bool = False
    """Whether kernels compile for these very sizes, as Triton would do by itself."""
    guards: Guards = Guards.ARENA
    large: bool = False
    """Whether the probe is too large to copy or keep, and is judged a part at a time."""
    invariant: str | None = None
    rehearsed: bool = False
    """The candidate first meets other values in the same tensors, and any side stream is held up."""
    poisons_outputs: bool = False
    """What its kernels write is poisoned, so the step fails only if the result is right."""
    configs_ahead: int = 0
    """How many of each tuner's configs to compile at once, for the steps that will pin them."""
    excused: frozenset[ExcusableFault] = frozenset()
    ieee: bool = False
    """Triton's TF32 products are compiled as IEEE ones."""
    watches_driver: bool = False
    """Launches are also counted at CUDA's driver, which shows them in any language."""
    earlier: tuple[Probe, ...] = ()
    """The candidate is first called and judged on these, and keeps its state from each call to the next."""
    warm_ups: int = 0
    """The most unjudged calls to make just before the judged one."""
    compiles_only: bool = False
    """Whether to only compile the kernels for a GPU, on a machine that has none."""
    is_long: bool = False
    """An axis is past its official size. It counts only if it fits the device and the time limit."""


@dataclass(frozen=True)
class StepReport:
    """What one step showed: its status, its evidence, and what the candidate did."""

    status: StepStatus
    detail: str = ""
    symptom: Layer | None = None
    """The layer of a failure, if it is not the step's."""
    evidence: FailureEvidence = field(default_factory=FailureEvidence)
    launched: bool | None = None
    """Whether it launched a kernel. None if it did not return as it would on a GPU."""
    configs: int = 0
    config: str | None = None
    has_backward: bool = False
    findings: Sequence[Finding] = ()
    worker_tainted: bool = False
    """The worker must not be used again."""
    fault: ExcusableFault | None = None
    earlier_call: int | None = None
    """The position among the step's `earlier` probes of the one that this is about. None for its own."""
    guards: Guards = Guards.NONE
    """The guards that the call really ran in."""
    used_tf32: bool = False
    used_half: bool = False
    """Whether it used a 16-bit or 8-bit float that is narrower than the problem allows."""
    has_finite_answer: bool = False
    """Whether it raised on a probe whose exact answer is finite."""
    is_deliberate: bool = False
    """Whether the candidate's exception came from a `raise` or an `assert`."""
    is_misnamed: bool = False
    """Whether the candidate's exception is about a name that does not exist."""
    kernel_raised: bool = False
    """Whether a kernel raised on the interpreter, where only the compiler can assign blame."""
    launches: Sequence[str] = ()
    """With no GPU: each kernel that was launched, with those of its arguments that are no tensors."""
    wants_other_kernels: bool = False
    """Whether it imported a library for kernels that the interpreter cannot run."""

    @property
    def failed(self) -> bool:
        return self.status in (StepStatus.WRONG, StepStatus.FAULTY)

    @property
    def ran(self) -> bool:
        return self.launched is not None

    def shows(self, layer: Layer) -> bool:
        """Whether a step that once failed in this layer has failed again."""
        if layer == Layer.RUNS and self.status in (StepStatus.REFUSED, StepStatus.HUNG):
            return True
        return self.failed or (layer == Layer.LAUNCH and self.launched is False)


class CloseJob(Job):
    """Unload the candidate. The worker answers whether it is fit for another."""

    handler = "kernelmut.workflows.check.worker.service:close_check"
