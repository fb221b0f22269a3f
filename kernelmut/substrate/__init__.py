"""A substrate's legal inputs and its benchmark problems, as plain data."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from kernelmut.substrate.calls import Descriptor, Longest, arguments_of, construction_of
from kernelmut.substrate.sizes import names_in
from kernelmut.substrate.tensors import Tensor, require_choice

__all__ = ["Backward", "Dim", "Official", "Problem", "Substrate", "Tensor"]

Option = bool | int | float | str | None
OfficialDistribution = Literal["uniform", "normal", "uniform-times-scalar"]
Precision = Literal["tf32", "float16", "bfloat16"]
CLAIMS = ("float16", "bfloat16", "strides", "huge-tensors")
EXCLUSIONS = ("views", "minus-infinity", "sentinels", "long-axes")


@dataclass(frozen=True)
class Dim:
    """A named dimension, which probes vary."""

    tile: int = 1
    """How many elements along this dimension one program or loop step covers.

    Probes use sizes at and around its multiples.
    """
    minimum: int = 1
    independent: bool = False
    """Whether slices along this dimension do not affect each other, so it may shrink to fit a device."""
    extra_sizes: Sequence[int] = ()
    """Further sizes to probe, at which the launcher or a kernel takes a different code path."""
    multiple_of: int = 1
    power_of_two: bool = False
    maximum: int | None = None

    def nearest_legal(self, size: int) -> int:
        """Round `size` up to a legal size, capped at the maximum. The minimum is not applied."""
        if self.power_of_two:
            size = 1 << (size - 1).bit_length()
        size = -(-size // self.multiple_of) * self.multiple_of
        return min(size, self.maximum or size)


@dataclass(frozen=True)
class Backward:
    """Declares the launcher differentiable. Its gradients are judged against the reference's in fp64."""

    of: Sequence[str]
    """The tensors that get a gradient."""
    upstream: Mapping[str, Tensor]
    """The gradient that arrives for each output, in the outputs' order."""
    reduces: Sequence[str] = ()
    """Like a substrate's `reduces`, but for sums that only the backward pass computes."""


@dataclass(frozen=True)
class Official:
    """The inputs of a problem in one revision of its benchmark."""

    sizes: Mapping[str, int]
    values: OfficialDistribution = "uniform"
    """The distribution of the inputs: `uniform`, `normal` or `uniform-times-scalar`."""
    exceptions: Mapping[str, OfficialDistribution] = field(default_factory=dict)
    """The distribution of each tensor that is not drawn from `values`."""


@dataclass(frozen=True)
class Problem:
    """A substrate at a benchmark's sizes and options."""

    id: str
    title: str = ""
    official: Mapping[str, Official] = field(default_factory=dict)
    """The benchmark's inputs by revision: `current`, and `v0` if that had the same problem."""
    options: Mapping[str, Option] = field(default_factory=dict)
    minimum: Mapping[str, int] = field(default_factory=dict)
    """The smallest size of each dimension that this problem's options allow."""
    output_share: float = 1.0
    """The ratio of output elements to input elements at the official sizes, used to plan memory."""


@dataclass(frozen=True)
class Substrate:
    """Correct Triton code, its PyTorch reference, and the schema of their legal inputs.

    Usually `launcher` and `reference` name functions of the declaring file, which take `tensors` by position
    and `options` by keyword. Alternatively both are named as `file.py:function`, relative to the declaring
    file's folder, and are called as `call` says. In that form `reference` may be empty.
    """

    name: str
    launcher: str
    """The function that launches the kernels, by name or as `file.py:function`."""
    reference: str
    dims: Mapping[str, Dim]
    tensors: Mapping[str, Tensor]
    options: Mapping[str, Option] = field(default_factory=dict)
    """The other arguments, with their values. One that has a dimension's name takes that dimension's size."""
    alternatives: Mapping[str, Sequence[Option]] = field(default_factory=dict, repr=False, kw_only=True)
    """Other values of options that are not sizes, such as flags. A few probes try each, one at a time."""
    constants: Mapping[str, int] = field(default_factory=dict)
    """Fixed sizes that appear in shapes but are not passed as arguments, such as a filter's height.

    A problem sets them as it sets options.
    """
    reduces: Sequence[str] = ()
    """The sizes whose product is the number of terms summed into one output."""
    defines_ties: bool = False
    """Whether the operator defines which integer answer is right in a tie, such as argmax's first index."""
    problems: Sequence[Problem] = ()
    supports: Sequence[str] = ()
    """What the code handles beyond dense fp32: `float16`, `bfloat16`, `strides`, `huge-tensors`."""
    excludes: Sequence[str] = field(default=(), repr=False, kw_only=True)
    """The edge inputs that callers must not pass: `views`, `minus-infinity`, `sentinels`, `long-axes`."""
    backward: Backward | None = None
    tuner_configs: int = 0
    """The largest number of configs that any of its autotuned kernels has."""
    subtracts_sums: bool = False
    """Whether the operator subtracts a long sum, such as a mean, which magnifies that sum's rounding."""
    call: str | None = None
    """How the launcher and the reference are called, such as `f(x, rows * cols, eps=eps)`.

    A module is built and then called, as in `f(cols)(x)`. `longest(t)` is the longest segment that `t`
    describes, and `descriptor(t, [16, 16])` gives the launcher a `TensorDescriptor`. `device()` is the
    tensors' device, `complex(t)` reads the last axis as two parts, and `named("module:name")` is an import.
    """
    writes: Sequence[str] = ()
    """The tensors that the launcher and the reference write results to. They count as further outputs."""
    overwrites: Sequence[str] = ()
    """The tensors and upstream gradients that the launcher or the reference may use as scratch memory."""
    precision: Precision | None = None
    """A lower precision that the code computes in, whatever its inputs' dtype.

    Its results are judged at that precision.
    """
    inferred: bool = False
    """Whether the schema was inferred, and so may allow inputs that the kernel was not written for.

    A probe that the original fails is then left out, and is not treated as a bug.
    """
    # Left out of `repr`, because `check` keys its saved failures by the substrate's `repr`.
    wrong_on: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For an inferred schema: the inputs on which the kernel gave a wrong result without raising."""
    launcher_weights: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For a module: the tensor that each of its weights takes, by name. A name ending in `.T` is transposed.

    Its other weights and buffers keep the values that its constructor gives them, from a fixed seed.
    """
    reference_weights: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Like `launcher_weights`, for the reference."""

    def __post_init__(self) -> None:
        if not self.tensors:
            raise ValueError("a substrate needs at least one tensor")
        for name, dim in self.dims.items():
            if min(dim.tile, dim.minimum, dim.multiple_of, *dim.extra_sizes) < 1:
                raise ValueError(f"the sizes of dimension '{name}' must be at least 1")
            most = dim.maximum
            if most is not None and (
                most < dim.minimum or replace(dim, maximum=None).nearest_legal(most) != most
            ):
                raise ValueError(f"the maximum of dimension '{name}' must be a size that it can have")
        self._require_sizes("reduces", self.reduces)
        for name, tensor in self.tensors.items():
            self._check_tensor(name, tensor)
        sizes = {size for each in self.tensors.values() for axis in each.shape for size in names_in(axis)}
        for name, values in self.alternatives.items():
            plain = [each for each in self.options if each not in {*sizes, *self.dims}]
            require_choice("an option with alternatives", name, plain)
            if not isinstance(values, list | tuple):
                raise ValueError(f"the alternatives of '{name}' must be a list")
        for problem in self.problems:
            self._check_problem(problem)
        for claim in [self.supports] if isinstance(self.supports, str) else self.supports:
            require_choice("an entry of `supports`", claim, CLAIMS)
        for edge in [self.excludes] if isinstance(self.excludes, str) else self.excludes:
            require_choice("an entry of `excludes`", edge, EXCLUSIONS)
        if "huge-tensors" in self.supports and self.batch_dim is None:
            raise ValueError("'huge-tensors' needs an independent dimension that leads the first tensor")
        if self.backward:
            self._check_backward(self.backward)
        require_choice("the precision", self.precision, (None, *get_args(Precision)))
        self._check_call()

    @property
    def is_elsewhere(self) -> bool:
        """Whether the launcher is named as `file.py:function`, and not defined in the declaring file."""
        return ":" in str(self.launcher)

    @property
    def call_text(self) -> str:
        return self.call or f"f({', '.join([*self.tensors, *(f'{name}={name}' for name in self.options)])})"

    def judged_as(self, dtype: str) -> str:
        """The dtype whose allowance applies to a probe of `dtype`: the coarser of that and `precision`.

        TF32 counts as float16, which has as many mantissa bits.
        """
        own = "float16" if self.precision == "tf32" else self.precision
        return max(dtype, own or dtype, key=("float32", "float16", "bfloat16").index)

    @functools.cached_property
    def with_upstream(self) -> "Substrate":
        """The schema of the backward pass, which takes the upstream gradients after the other tensors."""
        if self.backward is None:
            raise ValueError(f"{self.name} declares no backward pass")
        return replace(self, tensors={**self.tensors, **self.backward.upstream}, backward=None, problems=())

    def tensors_for(self, *, backward: bool) -> Mapping[str, Tensor]:
        return self.with_upstream.tensors if backward else self.tensors

    @property
    def weights(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor.initialiser]

    @property
    def batch_dim(self) -> str | None:
        """The first dimension of the first tensor, if it is independent. Every output then starts with it."""
        leading = next(iter(self.tensors.values())).shape[:1]
        return next((name for name in leading if name in self.dims and self.dims[name].independent), None)

    def _check_tensor(self, name: str, tensor: Tensor) -> None:
        tensor.check(name)
        sizes = [*tensor.shape, *tensor.fan_in, *([tensor.bound] if tensor.bound else [])]
        self._require_sizes(f"tensor '{name}'", sizes)
        is_plain = not tensor.is_related and all(names_in(size) == [size] for size in sizes)
        for extents in () if is_plain else self._extreme_extents():
            if all(each in extents for size in sizes for each in names_in(size)) and (
                reason := tensor.shortfall(extents)
            ):
                used = {each: extents[each] for size in sizes for each in names_in(size)}
                raise ValueError(
                    f"tensor '{name}' has no legal values at {used}: {reason}. Make one size follow from the"
                    " other, as in 'tokens+spare'"
                )

    def _extreme_extents(self) -> Iterator[dict[str, int]]:
        """The value of each name with all dimensions least, and with each in turn large, for each problem."""
        for problem in self.problems or [Problem(self.name)]:
            given = {**self.options, **self.constants, **problem.options}
            least = {name: value for name, value in given.items() if isinstance(value, int)}
            for name, dim in self.dims.items():
                least[name] = dim.nearest_legal(max(dim.minimum, problem.minimum.get(name, 1)))
            yield least
            yield from (least | {name: dim.nearest_legal(2**20)} for name, dim in self.dims.items())

    def _check_call(self) -> None:
        if not self.is_elsewhere:
            if self.call or self.writes or self.overwrites:
                raise ValueError(
                    "`call`, `writes` and `overwrites` need a launcher named as file.py:function"
                )
            return
        if self.backward and not self.reference:
            raise ValueError("a backward pass needs a reference")
        for name in self.writes:
            require_choice("a tensor that it writes", name, list(self.tensors))
        sizes = [size for tensor in self.tensors.values() for size in tensor.shape if size in self.dims]
        names = {**dict.fromkeys(sizes, 1), **self.constants, **self.options, **dict.fromkeys(self.tensors)}

        def check(derived: Longest | Descriptor) -> None:
            if isinstance(derived, Longest):
                segments = [name for name, tensor in self.tensors.items() if tensor.upto]
                require_choice("the tensor of `longest` in its call", derived.name, segments)

        arguments_of(self.call_text, names, str, check)
        weights = [*self.launcher_weights.values(), *self.reference_weights.values()]
        if construction_of(self.call_text, names, str) is None and weights:
            raise ValueError("a module's weights need a call that builds the module, such as f(cols)(x)")
        for name in weights:
            require_choice("the tensor of a module's weight", name.removesuffix(".T"), list(self.tensors))

    def _check_backward(self, backward: Backward) -> None:
        if not backward.of or not backward.upstream:
            raise ValueError("a backward pass needs a tensor in `of`, and an upstream gradient")
        for name in backward.of:
            real = [name for name, tensor in self.tensors.items() if tensor.is_real]
            require_choice("a tensor with a gradient", name, real)
        for name, tensor in backward.upstream.items():
            if name in self.tensors:
                raise ValueError(f"'{name}' names both a tensor and an upstream gradient")
            self._check_tensor(name, tensor)
        self._require_sizes("the backward pass's reduces", backward.reduces)

    def _check_problem(self, problem: Problem) -> None:
        if not problem.output_share > 0:
            raise ValueError(f"the output share of {problem.id} must be above 0")
        for name in problem.options:
            require_choice(f"an option of {problem.id}", name, [*self.options, *self.constants])
        for name in problem.minimum:
            require_choice(f"a minimum of {problem.id}", name, list(self.dims))
        for revision, official in problem.official.items():
            require_choice(f"a revision of {problem.id}", revision, ("current", "v0"))
            for name in official.exceptions:
                require_choice(f"an exception of {problem.id}", name, list(self.tensors))
            if set(official.sizes) != set(self.dims):
                raise ValueError(f"{problem.id} must give a size for each of {', '.join(self.dims)}")
            for values in (official.values, *official.exceptions.values()):
                require_choice(f"the values of {problem.id}", values, get_args(OfficialDistribution))

    def _require_sizes(self, user: str, sizes: Sequence[str]) -> None:
        known = [*self.dims, *self.options, *self.constants]
        for name in (name for size in sizes if size not in known for name in names_in(size)):
            require_choice(f"a size in {user}", name, known)
