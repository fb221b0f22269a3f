"""What a generated pytest file tests, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelmut.spec.probes.recipe import Values


@dataclass(frozen=True)
class ImportedFunction:
    """A function that a test file imports, and the folder to import it from."""

    module: str
    name: str
    """The function's name, which may be dotted, as in `RMSNormFunction.apply`."""
    root: Path | None = None
    """The folder that the module is imported from. An installed one needs none."""


@dataclass(frozen=True)
class Dtype:
    """A dtype that a test passes as an argument."""

    name: str


@dataclass(frozen=True)
class Between:
    """Uniform values from `low` to under `high`."""

    low: float
    high: float
    whole: bool = False


@dataclass(frozen=True)
class Drawn:
    """A tensor that a test draws. Given a probe's values and seed, it holds that probe's numbers."""

    shape: Sequence[int]
    values: Values | Between | float
    """A number fills it."""
    seed: int = 0
    dtype: str = "float32"
    strides: Sequence[int] | None = None
    then: Sequence[str] = ()
    """Applied in order, each one of `positive`, `upper`, `lower`, `symmetric`, `softmax` and `sign`."""
    requires_grad: bool = False
    name: str = "x"


class Sample(NamedTuple):
    """One expected element of an output: its flat index, its value and the error allowed."""

    at: int
    """Its index in the flattened output."""
    value: float
    tolerance: float


@dataclass(frozen=True)
class StoredOutput:
    """Regression values for one output: what the original gave, which nothing shows to be right."""

    shape: Sequence[int]
    samples: Sequence[Sample]


@dataclass(frozen=True)
class GeneratedTest:
    """One test. An argument is a `Drawn`, a `Dtype`, a literal, or a list, tuple or dictionary of those."""

    name: str
    function: ImportedFunction
    args: Sequence[object]
    expected: ImportedFunction | Sequence[StoredOutput]
    """A reference, which gets the same arguments in fp64; or else values for each output."""
    kwargs: Mapping[str, object] = field(default_factory=dict)
    rtol: float = 0.0
    atol: float = 0.0
    """With `rtol`, the oracle's allowance against a reference."""
    upstream: Sequence[Drawn | None] = ()
    """Each output's upstream gradient. If there are any, the test compares gradients."""
    written: Sequence[int | str] = ()
    """The positions or keywords of arguments that it writes to. They count as further outputs."""
    dtypes: Sequence[str] = ()
    """The dtypes that the outputs must have, if known."""
    config: int | None = None
    """The config to which every autotuner is pinned."""
    asks_for_cuda: bool = False
    """Whether the code reads `is_cuda`, which must then be true on the interpreter too."""
    notes: Sequence[str] = ()
    """Comments, such as the faults that it catches."""
    reference_dtypes: bool = False
    """The outputs must have the dtypes that the reference gives on the same arguments."""
    writes_to_a_leaf: bool = False
    """Whether the code writes to an argument that requires a gradient."""
