"""What a generated pytest file tests, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelmut.spec.probes.recipe import Values
from kernelmut.workflows.pytest_audit.nesting import Place


@dataclass(frozen=True)
class ImportedFunction:
    """A function that a test file imports, and the folder to import it from."""

    module: str
    name: str
    """The function's name, which may be dotted, as in `RMSNormFunction.apply`."""
    root: Path | None = None
    """The folder that the module is imported from. None for an installed module."""
    is_inlined: bool = False
    """Whether the generated file holds the function's own code, and so imports nothing."""


@dataclass(frozen=True)
class Dtype:
    """A dtype that a test passes as an argument."""

    name: str


@dataclass(frozen=True)
class Device:
    """The device that the test runs on, passed as an argument."""


@dataclass(frozen=True)
class Named:
    """An argument that cannot be passed by keyword, and so gets a variable of its parameter's name."""

    name: str
    value: object


@dataclass(frozen=True)
class Built:
    """A dataclass, a named tuple or a namespace, which a test builds from its fields."""

    cls: ImportedFunction
    fields: Mapping[str, object]


@dataclass(frozen=True)
class Given:
    """A tensor's elements, in row-major order. An axis of stride 0 counts as one element long."""

    values: Sequence[float]


@dataclass(frozen=True)
class Encoded:
    """Like `Given`, as the elements' bytes, for too many to list."""

    data: bytes


@dataclass(frozen=True)
class Described:
    """A tensor that is passed as Triton's `TensorDescriptor`."""

    tensor: object
    block_shape: Sequence[int]


@dataclass(frozen=True)
class OwnWeight:
    """A weight that has the value which the reference's module starts with."""

    name: str
    requires_grad: bool = False


@dataclass(frozen=True)
class Codes:
    """Any bits of the tensor's integer dtype."""


@dataclass(frozen=True)
class Between:
    """A uniform distribution over `[low, high)`, of integers if `whole` is true."""

    low: float
    high: float
    whole: bool = False
    sentinel: int | None = None
    """A further value that some of the integers take. `low` is then 0."""
    in_int64: bool = False
    """Whether the integers are drawn as such. Otherwise it is in fp32, which is exact up to 2**24."""


@dataclass(frozen=True)
class Drawn:
    """The recipe for a tensor that a test draws. A probe's values and seed reproduce that probe's tensor."""

    shape: Sequence[int]
    values: Values | Between | Given | Encoded | Codes | float
    """The distribution to draw from, or a constant to fill the tensor with."""
    seed: int = 0
    dtype: str = "float32"
    strides: Sequence[int] | None = None
    then: Sequence[str] = ()
    """The transforms to apply in order: `positive`, `sign`, or a schema's structure such as `upper`."""
    requires_grad: bool = False
    name: str = "x"
    padding: int = 0
    """The byte that fills the memory around the tensor."""


class Sample(NamedTuple):
    """One expected element of an output: its flat index, its value and the error allowed."""

    at: int
    """The element's index in the flattened output."""
    value: float
    tolerance: float


@dataclass(frozen=True)
class StoredOutput:
    """Regression values for one output: samples of what the original returned, not checked to be right."""

    shape: Sequence[int]
    samples: Sequence[Sample]


class Leeway(NamedTuple):
    """What one output may hold besides the exact answer. Indices are into the flattened output."""

    output: int
    unordered_axis: int | None = None
    """If set, the output holds indices that may come in any order along this axis."""
    anything: Sequence[tuple[int, int]] = ()
    """The start and end of each run of elements that are not compared."""
    between: Sequence[tuple[int, float, float]] = ()
    """An index, and the least and greatest value there."""
    in_bits: Sequence[tuple[int, int]] = ()
    """An index, and the bits that may differ there."""


class Call(NamedTuple):
    """The arguments of one call, and the positions or keywords of those that it writes to."""

    args: Sequence[object]
    kwargs: Mapping[str, object]
    written: Sequence[Place] = ()


class SeededModule(NamedTuple):
    """A module that a test builds from a fixed seed, and the tensors that replace some of its weights."""

    construction: Call
    settings: Sequence[str] = ()
    """The methods to apply to it, such as `eval`."""
    weights: Mapping[str, object] = {}
    method: str = "forward"


class Instance(NamedTuple):
    """The object whose method a test calls: its constructor's arguments, and its state by dotted name."""

    method: str
    init: Mapping[str, object]
    state: Mapping[str, object]


@dataclass(frozen=True)
class GeneratedTest:
    """One test. An argument is a `Drawn`, `Dtype`, `Device` or literal, or a collection of those."""

    name: str
    function: ImportedFunction
    args: Sequence[object]
    expected: ImportedFunction | Sequence[StoredOutput]
    """A reference function, which gets the same arguments in fp64, or stored values for each output."""
    kwargs: Mapping[str, object] = field(default_factory=dict)
    rtol: float = 0.0
    atol: float = 0.0
    """`atol` and `rtol` are the error that the oracle allows against a reference function."""
    upstream: Sequence[Drawn | None] = ()
    """Each output's upstream gradient. If there are any, the test compares gradients."""
    written: Sequence[Place] = ()
    """The positions or keywords of the arguments that the function writes to.

    They are compared as outputs.
    """
    dtypes: Sequence[str] = ()
    """The dtypes that the outputs must have, if known."""
    config: int | None = None
    """The index of the config that every autotuner is forced to use. None leaves autotuners alone."""
    asks_for_cuda: bool = False
    """Whether the code reads `is_cuda`, which must then be true on the interpreter too."""
    notes: Sequence[str] = ()
    """The comments to put in the test, such as which faults it catches."""
    reference_dtypes: bool = False
    """Whether the outputs must have the dtypes that the reference gives on the same arguments."""
    writes_to_a_leaf: bool = False
    """Whether the code writes to an argument that requires a gradient."""
    instance: Instance | None = None
    """If set, `function` is a class, and the test calls a method of it."""
    imports_ask_for_cuda: bool = False
    """Whether the code asks about CUDA while it is imported."""
    module: SeededModule | None = None
    reference_module: SeededModule | None = None
    """If set, `expected` is a class, as `function` is if `module` is set."""
    reference_call: Call | None = None
    """The reference's arguments, if they are not those of `function`."""
    has_near_ties: bool = False
    """Whether rounding may decide integer or fp8 outputs. Such elements are not compared."""
    leeway: Sequence[Leeway] = ()
    """What the oracle allows besides the reference's answer. A test has this or `has_near_ties`."""
    turns_tf32_off: bool = False
    """Whether the code may call cuDNN, and was measured with cuDNN's TF32 off."""
    needs_gpu: bool = False
    """Whether the test is skipped on the interpreter, which rounds to bfloat16 and fp8 wrongly."""
