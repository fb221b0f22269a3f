"""A substrate's legal inputs and its benchmark problems, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

Option = bool | int | float | str | None
Domain = Literal["real", "positive", "sign", "index"]
Initialiser = Literal["ones", "zeros", "fan-in"]
OfficialDistribution = Literal["uniform", "normal", "uniform-times-scalar"]


@dataclass(frozen=True)
class Dim:
    """A named dimension, which probes vary."""

    tile: int = 1
    """How far one program or loop step reaches along it. Probes straddle its multiples."""
    minimum: int = 1
    independent: bool = False
    """Slices along it do not affect each other, so it may shrink to fit a device."""
    extra_sizes: Sequence[int] = ()
    """Sizes at which the launcher or a kernel takes another path."""


@dataclass(frozen=True)
class Tensor:
    """A tensor argument. Each entry of its shape names a dimension or an integer option."""

    shape: Sequence[str]
    domain: Domain = "real"
    """`sign` is -1 or +1, and `index` is an int64 under the size that `below` names."""
    below: str | None = None
    initialiser: Initialiser | None = None
    """Marks a weight, and says how PyTorch's layer starts it."""
    fan_in: Sequence[str] = ()
    """For `fan-in`: the weight is uniform within one over the root of these sizes' product."""


@dataclass(frozen=True)
class Official:
    """The inputs of a problem in one revision of its benchmark."""

    sizes: Mapping[str, int]
    values: OfficialDistribution = "uniform"
    exceptions: Mapping[str, OfficialDistribution] = field(default_factory=dict)
    """The tensors that are drawn otherwise."""


@dataclass(frozen=True)
class Problem:
    """A substrate at a benchmark's sizes and options."""

    id: str
    title: str = ""
    official: Mapping[str, Official] = field(default_factory=dict)
    """By revision: `current`, and `v0` where it had the same operator and options."""
    options: Mapping[str, Option] = field(default_factory=dict)
    minimum: Mapping[str, int] = field(default_factory=dict)
    """Least sizes that these options impose."""


@dataclass(frozen=True)
class Substrate:
    """Correct Triton code and its PyTorch reference, both named as callables of the declaring file.

    Both take `tensors` by position and `options` by keyword.
    """

    name: str
    launcher: str
    reference: str
    dims: Mapping[str, Dim]
    tensors: Mapping[str, Tensor]
    options: Mapping[str, Option] = field(default_factory=dict)
    constants: Mapping[str, int] = field(default_factory=dict)
    """Sizes that a problem fixes like options, but that only shapes carry, such as a filter's height."""
    reduces: Sequence[str] = ()
    """The sizes whose product is the number of terms summed into one output."""
    defines_ties: bool = False
    """The operator says which of several tied integer answers is right."""
    problems: Sequence[Problem] = ()

    def __post_init__(self) -> None:
        if not self.tensors:
            raise ValueError("a substrate needs at least one tensor")
        for name, dim in self.dims.items():
            if min(dim.tile, dim.minimum, *dim.extra_sizes) < 1:
                raise ValueError(f"the sizes of dimension '{name}' must be at least 1")
        self._require_sizes("reduces", self.reduces)
        for name, tensor in self.tensors.items():
            self._check_tensor(name, tensor)
        for problem in self.problems:
            self._check_problem(problem)

    @property
    def weights(self) -> list[str]:
        return [name for name, tensor in self.tensors.items() if tensor.initialiser]

    @property
    def batch_dim(self) -> str | None:
        """The independent dimension that leads the first tensor, and so every output."""
        leading = next(iter(self.tensors.values())).shape[:1]
        return next((name for name in leading if name in self.dims and self.dims[name].independent), None)

    def _check_tensor(self, name: str, tensor: Tensor) -> None:
        _require_choice(f"the domain of '{name}'", tensor.domain, get_args(Domain))
        _require_choice(f"the initialiser of '{name}'", tensor.initialiser, (None, *get_args(Initialiser)))
        if (tensor.domain == "index") != (tensor.below is not None):
            raise ValueError(f"tensor '{name}' needs `below` exactly when its domain is 'index'")
        bound = [tensor.below] if tensor.below else []
        self._require_sizes(f"tensor '{name}'", [*tensor.shape, *tensor.fan_in, *bound])

    def _check_problem(self, problem: Problem) -> None:
        for name in problem.options:
            _require_choice(f"an option of {problem.id}", name, [*self.options, *self.constants])
        for name in problem.minimum:
            _require_choice(f"a minimum of {problem.id}", name, list(self.dims))
        for revision, official in problem.official.items():
            _require_choice(f"a revision of {problem.id}", revision, ("current", "v0"))
            for name in official.exceptions:
                _require_choice(f"an exception of {problem.id}", name, list(self.tensors))
            if set(official.sizes) != set(self.dims):
                raise ValueError(f"{problem.id} must give a size for each of {', '.join(self.dims)}")
            for values in (official.values, *official.exceptions.values()):
                _require_choice(f"the values of {problem.id}", values, get_args(OfficialDistribution))

    def _require_sizes(self, user: str, names: Sequence[str]) -> None:
        for name in names:
            _require_choice(f"a size in {user}", name, [*self.dims, *self.options, *self.constants])


def _require_choice(what: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{what} is {value!r}, not one of {', '.join(map(repr, choices))}")
