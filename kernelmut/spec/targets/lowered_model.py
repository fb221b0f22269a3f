"""A lowered model as plain data, and as a target for a census.

A lowered model is a PyTorch model whose operators run on the bundled Triton kernels, where one exists.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Self

from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import Target, bundled_substrate
from kernelmut.substrate import Dim, Official, OfficialDistribution, Option, Problem, Substrate, Tensor
from kernelmut.support import hashing, syntax

LOWERING_VERSION = 1
"""The lowering's version. Raise it when a model's calls would get other arguments or tensors."""
MODEL_SUBSTRATE = "model"
WEIGHTS = "weights"
"""The name under which a probe gives the values of all of a model's parameters."""
FOLLOWERS = ("normalisation", "saturation", "pooling")


class Draw(NamedTuple):
    """One call of `rand`, `randn` or `randint` in `get_inputs`."""

    distribution: Literal["uniform", "normal", "integers"]
    shape: Sequence[int | str]
    """An axis that may vary is given by the name of its dimension."""
    choices: int = 0
    """For `randint`: the number of possible values."""


class CallSite(NamedTuple):
    """One call of a bundled kernel in the forward pass."""

    substrate: str
    layer: str
    distance: int
    """The number of operators on the shortest path from the call's result to the model's output."""
    followed_by: Sequence[str]
    """The kinds of operator in `FOLLOWERS` that lie on every path from the call's result to the output."""


class Signature(NamedTuple):
    """The layouts and options of a call's arguments."""

    layouts: tuple[tuple[tuple[int, ...], tuple[int, ...], str], ...]
    """Each tensor's shape, strides and dtype."""
    options: tuple[tuple[str, Option], ...]


class Footprint(NamedTuple):
    """How much memory a model takes, in elements. All but the weights are at the official sizes."""

    weights: int
    peak: int
    """The largest number of input and activation elements that are alive at once."""
    computed: int
    output: int


@dataclass(frozen=True)
class Lowering:
    """What recording a model's forward pass found: its inputs, sizes, kernel calls and memory use."""

    digest: str
    """A hash of the model's code."""
    draws: Sequence[Draw]
    official: Mapping[str, int]
    miniature: Mapping[str, int]
    ragged: Mapping[str, int]
    calls: Sequence[CallSite]
    left: Mapping[str, int]
    """The operators that have no bundled kernel, each with its number of calls."""
    footprint: Footprint

    @functools.cached_property
    def call_sites(self) -> dict[str, CallSite]:
        return dict(zip(site_names(call.substrate for call in self.calls), self.calls, strict=True))

    def to_text(self) -> str:
        """The JSON that a matrix stores. Each draw, call and footprint is a list of its fields, in order."""
        stored = {
            "digest": self.digest,
            "draws": self.draws,
            "official": self.official,
            "miniature": self.miniature,
            "ragged": self.ragged,
            "calls": self.calls,
            "left": self.left,
            "footprint": self.footprint,
        }
        return json.dumps(stored, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> Self:
        stored = json.loads(text)
        return cls(
            digest=stored["digest"],
            draws=[Draw(*each) for each in stored["draws"]],
            official=stored["official"],
            miniature=stored["miniature"],
            ragged=stored["ragged"],
            calls=[CallSite(*each) for each in stored["calls"]],
            left=stored["left"],
            footprint=Footprint(*stored["footprint"]),
        )


@dataclass(frozen=True)
class ModelTarget(Target):
    """A lowered model as a target.

    Its tensors are the draws of `get_inputs`, and its dimensions the axes that may vary.
    """

    file: ModelFile
    lowering: Lowering
    signatures: Mapping[str, Sequence[Signature]] = field(default_factory=dict, compare=False)
    """Each call site's signatures at the official sizes and at the pool's. A matrix does not store them."""

    @classmethod
    def of(
        cls, file: ModelFile, lowering: Lowering, signatures: Mapping[str, Sequence[Signature]] | None = None
    ) -> Self:
        draws = {f"x{number}": draw for number, draw in enumerate(lowering.draws, start=1)}
        normal: dict[str, OfficialDistribution] = {
            name: "normal" for name, draw in draws.items() if draw.distribution == "normal"
        }
        problem = Problem(file.id, file.title, {"current": Official(lowering.official, exceptions=normal)})
        tensors = {name: _tensor_of(draw) for name, draw in draws.items()}
        substrate = Substrate(
            name=MODEL_SUBSTRATE,
            launcher="Model",
            reference="Model",
            dims=dict.fromkeys(lowering.official, Dim()),
            tensors=tensors | {WEIGHTS: Tensor((), initialiser="ones")},
            options={"training": True},
        )
        return cls(problem, substrate, file.path, "", file, lowering, signatures or {})

    @classmethod
    def stored(cls, problem_id: str, title: str, location: str, text: str) -> Self:
        return cls.of(ModelFile(problem_id, title, Path(location), location), Lowering.from_text(text))

    @functools.cached_property
    def location(self) -> str:
        return self.file.location

    @functools.cached_property
    def fingerprint(self) -> str:
        lowering = self.lowering
        names = [call.substrate for call in lowering.calls]
        kernels = [bundled_substrate(name).fingerprint for name in sorted(set(names))]
        return hashing.digest(LOWERING_VERSION, lowering.digest, lowering.draws, names, kernels)

    def footprint(self, sizes: Mapping[str, int]) -> Footprint:
        """The estimated memory use at these sizes, assuming that activations grow in proportion to inputs."""
        weights, *activations = self.lowering.footprint
        share = self.elements(sizes) / self.elements(self.lowering.official)
        return Footprint(weights, *(round(share * elements) for elements in activations))


def site_names(substrates: Iterable[str]) -> list[str]:
    """Name each call by its substrate and a count: `linear.2` is the second call of `linear`."""
    counts: Counter[str] = Counter()
    names = []
    for substrate in substrates:
        counts[substrate] += 1
        names.append(f"{substrate}.{counts[substrate]}")
    return names


def substrate_at(call_site: str) -> Target:
    """The bundled substrate that a call site such as `linear.2` calls."""
    return bundled_substrate(call_site.rpartition(".")[0])


def digest_of_file(path: Path) -> str:
    """A hash of a file's syntax, and of the files beside it that it imports."""
    code = syntax.parse(syntax.read_source(path), str(path)).body
    for file in syntax.local_imports(code, path):
        code += syntax.parse(syntax.read_source(file), str(file)).body
    return hashing.digest(syntax.normal_form(code))[:16]


def _tensor_of(draw: Draw) -> Tensor:
    shape = tuple(map(str, draw.shape))
    return Tensor(shape, "index", str(draw.choices)) if draw.distribution == "integers" else Tensor(shape)
