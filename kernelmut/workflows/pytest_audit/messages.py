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
HELD, DERIVED = "held", "derived"
"""The `related` of an integer tensor of unknown role, and of an argument computed from another."""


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
    """The name that callers use, such as `Norm.apply`. None for `backward`, which is not called directly."""
    skip: int
    """How many leading parameters, such as `ctx`, the caller does not pass."""
    is_method: bool


class ReferenceImport(TypedDict):
    """Where the user's reference, or a class of theirs, is imported from."""

    module: str
    name: str
    folder: str


class SuiteSettings(TypedDict):
    """What every process in the suite's interpreter is told at its start."""

    named: list[str]
    """The real paths of the files that the user named, or whose folder."""
    sources: dict[str, str]
    """The text of each file that has mutants, by its real path."""
    entries: dict[str, dict[str, EntryDefinition]]
    """The functions whose calls are recorded, by their file and then by the number of their first line."""
    arguments: list[str]
    """The arguments for pytest."""
    reference: ReferenceImport | None
    specialisations: str
    """The folder in which workers share how the original's kernels were compiled."""
    expected: str
    """The folder in which workers share the expected values of varied calls."""
    emulates_cuda: bool
    scratch: str


class WorkerRole(TypedDict):
    """What a new child of a fork server is to do."""

    preloads: NotRequired[bool]
    """Whether the child only becomes a fork server like its parent, in which libraries can be imported."""
    collects: bool
    """Whether the child imports the suite, and then becomes the fork server of the ordinary workers."""
    mutant: MutantEdit | None
    """The mutant to have in place from the first import."""


class Step(TypedDict):
    """One step into a container: what the container is, and which of its members is meant."""

    kind: Literal["list", "tuple", "dict", "record"]
    key: int | str
    record: NotRequired[ReferenceImport]
    """The class of a dataclass, a named tuple or a namespace."""


class Argument(TypedDict, total=False):
    """One argument of a call. It has `value`, `items`, `type` (a dtype), `constant`, `device` or `shape`.

    Each member of a container, such as a list of tensors, counts as an argument of its own.
    """

    name: str
    parameter: str
    """The parameter that gets the container which this is a member of."""
    path: list[Step]
    """Where it lies in that container."""
    keyword: bool
    positional: bool
    """Whether it cannot be passed by name."""
    default: bool
    """Whether it has its parameter's default value."""
    role: Literal["init", "state"]
    """In a method's call: whether it goes to the constructor, or is set on the object by its dotted name."""
    guessed: bool
    """Whether neither a test nor the code shows that this value is legal."""
    borrowed: bool
    """Whether a test passed it to another function, and no test calls this one."""
    value: Any
    items: list[Any]
    is_list: bool
    type: str
    constant: list[str]
    """The module and the dotted name of a value that can be imported, such as a member of an enum."""
    device: bool
    shape: list[int]
    dtype: str
    requires_grad: bool
    # A summary of a recorded tensor's values.
    low: float
    high: float
    normalised: bool
    holds_data: bool
    """Whether its values differed and were finite, unlike those of a buffer that is only written to."""
    order: list[int]
    """Its axes from the outermost in memory, if it was a permuted view."""
    broadcast: list[int]
    """The axes along which it was expanded, and so has a stride of 0."""
    related: str
    """The kind of its role, such as `offsets`, or `HELD` or `DERIVED`."""
    values: list[int]
    """The values of a tensor that is `HELD`."""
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
    folder: NotRequired[str]
    """The folder from which the module is imported."""
    method: NotRequired[str]
    """The method's own name, if the call needs an object. `name` then starts with the class's."""
    roles: NotRequired[dict[str, dict[str, Any]]]
    """The fields of each argument's role, by `key_of`."""
    within: NotRequired[list[str]]
    """The recorded calls that made this one, by `title_of`. It is varied only if they cannot be."""
    limits: NotRequired[list[int]]
    """The largest sizes named by the functions that it runs in its package's files that have no mutants."""


class VariedCall(RecordedCall):
    """A call like a recorded one, with other sizes, values or options."""

    strided: bool
    key: str
    resizable: NotRequired[bool]
    """Whether its sizes are independent of each other, and of its integers' values."""


def key_of(argument: Argument) -> str:
    """A name that no other argument of the call has."""
    return {"init": "init.", "state": "self.", "": ""}[argument.get("role", "")] + argument["name"]


def title_of(call: RecordedCall) -> str:
    return f"{call['module']}:{call['name']}"


def is_public(call: RecordedCall) -> bool:
    """Whether a call is of a public function or an autograd function, and not of a method."""
    return "method" not in call and not call["name"].rpartition(".")[2].startswith("_")


class CallEffects(TypedDict):
    """What the original does with a varied call. Arguments are given by their positions."""

    upstream: list[Argument | None]
    """The upstream gradient of each output. It is empty if there is no backward pass."""
    written: list[int]
    """The arguments that the call writes its result to."""
    intact: list[int]


class ExpectedTensor(TypedDict):
    """What a generated test asserts of one output or gradient."""

    shape: list[int]
    dtype: str
    rtol: float
    atol: float
    samples: list[Sample]
    unwritten: NotRequired[int]
    """How many elements the original leaves uninitialised, if any. They are never compared."""


class RunCoverage(TypedDict, total=False):
    """The code that a run reached."""

    lines: list[Line]
    specialisations: dict[str, list[Line]]
    """The lines that each launched binary was compiled from, by its key."""


class CallGate(RunCoverage, total=False):
    """The result of a varied call's validity check on the original: what to expect, and within what error."""

    parts: dict[str, list[ExpectedTensor]]
    """The expected outputs (key "values") and gradients (key "gradient").

    A key is absent if rounding makes that part too unstable to compare.
    """
    by_reference: bool
    disagrees: list[str]
    """The parts on which the original is far from the reference."""
    upstream: list[Argument | None]
    written: list[int]
    intact: list[int]
    tuned: bool
    near_ties: bool
    """Whether the elements that `standalone.near_ties` finds in the reference's outputs are not compared."""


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
    """The keys of every answer. A subclass's own keys are present only if the request was carried out."""

    outcome: AnswerKind
    detail: NotRequired[str | None]
    leaks: NotRequired[bool]
    """The worker holds memory or state that it cannot give back."""
    wants_cuda: NotRequired[bool]
    """A test or an import failed or was skipped on the interpreter, and might pass with CUDA emulated."""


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
    """Other copies of the audited files, which the suite imports instead of them."""


class RunTestAnswer(WorkerAnswer, RunCoverage, total=False):
    """The answer to `RunTest`. The coverage, and the keys from `calls` on, are set only with `record`."""

    seconds: float
    memory: int
    launches: bool
    needs_gpu: bool
    """With CUDA emulated: whether the test's failure may be due to the emulation or the interpreter."""
    needs_interpreter: bool
    """Whether a compiled kernel refused the CPU tensors that it was launched with."""
    calls: list[RecordedCall]
    spawns: bool
    copies: bool
    imports: list[str]
    alone: bool
    """Whether the test needs a new worker for each run. The audit sets this key, and not the worker."""


class GatesAnswer(WorkerAnswer, total=False):
    """The answer to `MeasureGates`: a gate for each call, or None where the original refuses it."""

    gates: list[CallGate | None]


class RelatedAnswer(WorkerAnswer, total=False):
    """The answer to `DrawRelated`: for each pattern, what changes in each argument that has a role."""

    drawn: list[dict[str, Argument] | None]


class CallAnswer(WorkerAnswer, total=False):
    """The answer to `RunCall`. With the outcome `failed`, the call is a witness."""

    rest: Literal["same", "differs", "unknown"]
    """For a pass, whether the call's other results, such as plain values, match the original's."""
    compiled: bool
    """Whether the call launched a binary that the original does not."""
    seconds: float
    part: str
    output: int
    sample: Sample
    overwrites: tuple[int, ExpectedTensor]
    error: float
    wrong_share: float


Reply = TypeVar("Reply", bound=WorkerAnswer)


@dataclass(frozen=True)
class Request(Generic[Reply]):
    """Something for a worker to do. If a mutant is sent with the request, it is put in place first."""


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
    """Whether to record the lines that the test reaches and the calls that it makes."""
    spawns: bool = False
    """Whether the test starts Python processes, which must import the mutant too."""


@dataclass(frozen=True)
class DrawRelated(Request[RelatedAnswer]):
    """Draw the arguments that have these roles to suit the others' shapes, for each pattern and seed."""

    roles: dict[str, dict[str, Any]]
    arguments: list[Argument]
    patterns: list[tuple[str, int]]


@dataclass(frozen=True)
class MeasureGates(Request[GatesAnswer]):
    """Run the original on these calls, to get a `CallGate` for each. The first has ordinary values."""

    calls: list[VariedCall]
    by_reference: bool


@dataclass(frozen=True)
class RunCall(Request[CallAnswer]):
    """Make a valid varied call, and compare its results with those that `MeasureGates` stored."""

    call: VariedCall
    effects: CallEffects
    watched: list[int]
    """The positions of arguments that the call must not change, and that are checked for that."""


REQUESTS: dict[str, type[Request[Any]]] = {kind.__name__: kind for kind in Request.__subclasses__()}


class TrialRecord(TypedDict):
    """The result of running the tests on one mutant."""

    outcome: AnswerKind
    tests: list[str]
    """The tests that were seen to kill the mutant."""
    detail: str | None
    spared: NotRequired[list[str]]
    """The tests that passed: before the first kill, or while other tests had yet to run on the original."""
    outdated: NotRequired[bool]
    """Whether the mutant survived, and the audit has come to use further tests since."""
    compared: NotRequired[bool]
    """Whether `fast_tier` has also tried further tests on the mutant."""


class SearchRecord(TypedDict):
    """The result of the witness search on one survivor. `call`, `gate` and `finding` are a witness."""

    outcome: AnswerKind
    tried: int
    call: NotRequired[VariedCall]
    gate: NotRequired[CallGate]
    finding: NotRequired[CallAnswer]
    provisional: NotRequired[bool]
    """Whether no witness was found in a pool that a time limit had made smaller."""
    changed: NotRequired[list[str]]
    """What the call changes in one that the suite made."""
