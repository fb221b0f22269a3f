"""What passes between an audit and the workers in the suite's interpreter, as JSON.

The journal and `witnesses.json` store several of these dictionaries, so their keys are a file format. The
suite's interpreter imports this module. It may be Python 3.10, and has `typing_extensions` through PyTorch.
"""

from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from typing_extensions import NotRequired, TypedDict  # noqa: UP035

READS = "reads.jsonl"
"""The log of the files that a suite reads, in the audit's temporary folder."""

Line = tuple[str, int]
"""A file's real path, and a line number in it."""
Sample = tuple[int, float | int, float | int]
"""A flat index into an output, the value there, and the error that is allowed."""


class MutantEdit(TypedDict):
    """An edit, as a worker needs it."""

    id: str
    file: str
    start: int
    end: int
    replacement: str
    in_kernel: bool
    definition: tuple[int, int] | None
    """The first and the last line of the function whose code can be swapped in a live process."""


class EntryDefinition(TypedDict):
    """A function at which a test's call enters the file of kernels."""

    function: str
    name: str | None
    """What a caller calls. None for a `backward` method, which cannot be called again."""
    skip: int
    """How many of its first parameters the caller does not give."""


class ReferenceImport(TypedDict):
    """Where the user's reference is imported from."""

    module: str
    name: str
    folder: str


class SuiteSettings(TypedDict):
    """What every process in the suite's interpreter is told at its start."""

    file: str
    sources: dict[str, str]
    """The text of each file that has mutants, by its real path."""
    entries: dict[str, EntryDefinition]
    """The functions whose calls are recorded, by their first lines."""
    arguments: list[str]
    """The arguments for pytest."""
    reference: ReferenceImport | None
    specialisations: str
    """The folder in which workers share how the original's kernels were compiled."""
    scratch: str


class WorkerRole(TypedDict):
    """What a new child of a fork server is to do."""

    collects: bool
    """Whether it imports the suite, and then becomes the fork server of the ordinary workers."""
    mutant: MutantEdit | None
    """The mutant to have in place from the first import."""


class Argument(TypedDict, total=False):
    """One argument of a call. It has a `value`, `items`, a `type` for a dtype, or a `shape` for a tensor."""

    name: str
    keyword: bool
    value: Any
    items: list[Any]
    type: str
    shape: list[int]
    dtype: str
    requires_grad: bool
    # What a recorded tensor held.
    low: float
    high: float
    normalised: bool
    markers: list[str]
    ordered: bool
    # How a varied tensor is drawn, in the terms of `standalone.tensor`.
    draw: list[Any]
    seed: int
    scale: float
    offset: float
    then: list[str]
    strides: list[int]


class RecordedCall(TypedDict):
    """A call that a test made."""

    module: str
    name: str
    arguments: list[Argument]


class VariedCall(RecordedCall):
    """A call like a recorded one, with other sizes, values or options."""

    strided: bool
    key: str


class CallEffects(TypedDict):
    """What the original does with a varied call. Arguments are given by their positions."""

    upstream: list[Argument | None]
    """The upstream gradient of each output. It is empty if there is no backward pass."""
    written: list[int]
    """The arguments that hold its result."""
    intact: list[int]


class ExpectedTensor(TypedDict):
    """What a generated test asserts of one output or gradient."""

    shape: list[int]
    dtype: str
    rtol: float
    atol: float
    samples: list[Sample]


class RunCoverage(TypedDict, total=False):
    """The code that a run reached."""

    lines: list[Line]
    specialisations: dict[str, list[Line]]
    """The lines that each launched binary was compiled from, by its key."""


class CallGate(RunCoverage, total=False):
    """What a varied call can witness, as the original's runs on it show."""

    parts: dict[str, list[ExpectedTensor]]
    """The expected `values` and `gradient`, where those are well enough conditioned to compare."""
    by_reference: bool
    disagrees: list[str]
    """The parts on which the original is far from the reference."""
    upstream: list[Argument | None]
    written: list[int]
    intact: list[int]
    tuned: bool


AnswerKind = Literal[
    "ready",
    "uncollected",
    "described",
    "gated",
    "passed",
    "failed",
    "skipped",
    "xfail",
    "same",
    "differs",
    "unviable",
    "crashed",
    "hung",
    "no-memory",
    "no-disk",
    "error",
    "stale",
    "cannot-swap",
    # Only the audit concludes these.
    "killed",
    "witnessed",
    "unreached",
]


class WorkerAnswer(TypedDict):
    """What every answer has. The further keys of each kind are there only if the request was carried out."""

    outcome: AnswerKind
    detail: NotRequired[str | None]
    leaks: NotRequired[bool]
    """The worker holds memory or state that it cannot give back."""


class SuiteDescription(WorkerAnswer, total=False):
    """The answer to `Describe`."""

    tests: list[str]
    xfails: list[str]
    device: str
    memory: int
    versions: dict[str, str]
    launches_on_import: bool
    bad_reference: str | None
    root: str
    path: list[str]
    namesakes: list[str]
    """Other copies of the file of kernels, which the suite imports in its place."""


class RunTestAnswer(WorkerAnswer, RunCoverage, total=False):
    """The answer to `RunTest`. The keys from `calls` on, and the coverage, need `record`."""

    seconds: float
    memory: int
    launches: bool
    calls: list[RecordedCall]
    spawns: bool
    copies: bool
    imports: list[str]
    alone: bool
    """The audit adds this: the test needs a new worker for each run."""


class GatesAnswer(WorkerAnswer, total=False):
    """The answer to `MeasureGates`: a gate for each call, or None where the original refuses it."""

    gates: list[CallGate | None]


class CallAnswer(WorkerAnswer, total=False):
    """The answer to `RunCall`. With the outcome `failed`, the call is a witness."""

    rest: Literal["same", "differs", "unknown"]
    """For a pass: how all else that the call gives compares with the original's."""
    part: str
    output: int
    sample: Sample
    overwrites: tuple[int, ExpectedTensor]


Reply = TypeVar("Reply", bound=WorkerAnswer)


@dataclass(frozen=True)
class Request(Generic[Reply]):
    """Something for a worker to do, with the mutant that is sent beside it in place."""


@dataclass(frozen=True)
class Describe(Request[SuiteDescription]):
    """Describe the collected suite and the device."""


@dataclass(frozen=True)
class BuildBinary(Request[WorkerAnswer]):
    """Compile one specialisation. The outcome is `same`, `differs` or `unviable`."""

    key: str


@dataclass(frozen=True)
class RunTest(Request[RunTestAnswer]):
    """Run one test."""

    test: str
    record: bool = False
    """Record the lines that it reaches and the calls that it makes."""
    spawns: bool = False
    """Whether the test starts Python processes, which must import the mutant too."""


@dataclass(frozen=True)
class MeasureGates(Request[GatesAnswer]):
    """Run the original on these calls, of which the first has ordinary values."""

    calls: list[VariedCall]
    by_reference: bool


@dataclass(frozen=True)
class RunCall(Request[CallAnswer]):
    """Make a call that has passed its gate, and compare what it gives."""

    call: VariedCall
    effects: CallEffects
    watched: list[int]
    """The arguments that are compared too, since they must stay intact."""


REQUESTS: dict[str, type[Request[Any]]] = {kind.__name__: kind for kind in Request.__subclasses__()}


class TrialRecord(TypedDict):
    """What the tests made of one mutant."""

    outcome: AnswerKind
    tests: list[str]
    """The tests that were seen to kill it."""
    detail: str | None
    spared: NotRequired[list[str]]
    """The tests that ran before the first kill, and passed."""
    compared: NotRequired[bool]
    """Whether faster tests have been tried on it too."""


class SearchRecord(TypedDict):
    """What the search for a witness made of one surviving mutant. The last three keys need a witness."""

    outcome: AnswerKind
    tried: int
    call: NotRequired[VariedCall]
    gate: NotRequired[CallGate]
    finding: NotRequired[CallAnswer]
