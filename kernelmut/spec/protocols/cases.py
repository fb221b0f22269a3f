"""The inputs that a checker draws. Each draw is a named case, which gives one probe for each problem."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from kernelmut.spec.probes.pool import INITIAL
from kernelmut.spec.probes.recipe import NON_FINITE_DISTRIBUTIONS, Probe, Values
from kernelmut.spec.probes.scaling import shrink_to_fit
from kernelmut.spec.probes.shapes import edge_sizes, resized_sizes
from kernelmut.spec.targets.target import Target
from kernelmut.support import hashing

Revision = Literal["current", "v0"]
Pick = Literal["in-step", "random"]
Stop = Literal["first-failure", "never"]
Mode = Literal["train", "eval"]
SchemaSizes = Literal["edges", "uniform"]
Sizes = Sequence[int] | SchemaSizes

SIZE_ROLES = ("last", "second_last", "first", "others")
MODE_OPTION = "training"
"""The name of the option that tells a substrate whether it is in training or evaluation mode."""
_MOST_PICKS = 100
_T = TypeVar("_T")


@dataclass(frozen=True)
class ProtocolInputs:
    """One group of draws. docs/protocols.md explains the fields, which are the keys of `[inputs]`."""

    seeds: Sequence[int]
    revision: Revision = "current"
    weight_seed: int | Literal["per-draw"] = 42
    values: Values | Literal["official"] = "official"
    weights: Values | Literal["as-values"] = INITIAL
    scales: Sequence[float] = (1.0,)
    dtypes: Sequence[str] = ("float32",)
    sizes: Mapping[str, Sizes] = field(default_factory=dict)
    pick: Pick = "in-step"
    most_elements: int | None = None
    stop: Stop = "first-failure"
    resized: bool = False
    scale_tensors: bool = False
    alternating_signs: bool = False

    def cases(self, mode: Mode) -> Iterator["ProtocolCase"]:
        for sizes in self._shapes():
            for seed, scale in zip(self.seeds, itertools.cycle(self.scales)):
                yield ProtocolCase(self, sizes, seed, scale, mode)

    @property
    def case_count(self) -> int:
        return len(self._shapes()) * len(self.seeds)

    def _shapes(self) -> list[Mapping[str, Sizes]]:
        if self.pick == "random":
            return [self.sizes]
        steps = max(map(len, self.sizes.values()), default=1)
        return [
            {role: [int(sizes[step % len(sizes)])] for role, sizes in self.sizes.items()}
            for step in range(steps)
        ]


@dataclass(frozen=True)
class ProtocolCase:
    """One input that a protocol draws. Its name is the same for every problem, and its probe differs."""

    inputs: ProtocolInputs
    sizes: Mapping[str, Sizes]
    seed: int
    scale: float
    mode: Mode

    @functools.cached_property
    def dtype(self) -> str:
        return self._choose(self.inputs.dtypes, "dtype")

    @property
    def weight_seed(self) -> int:
        return self.seed if isinstance(self.inputs.weight_seed, str) else self.inputs.weight_seed

    @property
    def has_official_sizes(self) -> bool:
        return not (self.sizes or self.inputs.most_elements or self.inputs.resized)

    @property
    def in_schema(self) -> bool:
        """Whether the case is a legal input for every substrate. Only such a case can be a witness."""
        drawn = [
            each.distribution
            for each in (self.inputs.values, self.inputs.weights)
            if isinstance(each, Values)
        ]
        is_finite = not set(drawn).intersection(NON_FINITE_DISTRIBUTIONS)
        return self.dtype == "float32" and is_finite and self._tensor_factor == 1

    @property
    def _tensor_factor(self) -> float:
        return float(self.scale) if self.inputs.scale_tensors else 1.0

    @functools.cached_property
    def name(self) -> str:
        """The case's name. Protocols that draw the same inputs get the same name, and so share cells."""
        return "/".join(
            [f"{self.inputs.revision}/seed={self.seed}/weights={self.weight_seed}", *self.changes]
        )

    @functools.cached_property
    def changes(self) -> list[str]:
        """How the case differs from a draw of the benchmark's own inputs."""
        inputs = self.inputs
        has_own_sizes = bool(self.sizes or inputs.most_elements)
        changes = {
            str(inputs.values): inputs.values != "official",
            f"times {self.scale:g}": self.scale != 1,
            "of the tensors": self._tensor_factor != 1,
            "alternating signs": inputs.alternating_signs,
            f"{inputs.weights} weights": inputs.weights != INITIAL,
            self.dtype: self.dtype != "float32",
            "resized": inputs.resized,
            f"sizes {hashing.digest(self.sizes, inputs.most_elements)[:10]}": has_own_sizes,
            self.mode: self.mode != "train",
        }
        return [change for change, applies in changes.items() if applies]

    def probe(self, target: Target) -> Probe | None:
        """The case's probe for a problem, or None if it has none.

        There is none if the case needs official sizes and its revision of the benchmark lacks the problem, or
        if the case is `resized` and no size of the problem can change.
        """
        official = target.problem.official.get(self.inputs.revision)
        start = resized_sizes(target) if self.inputs.resized else official.sizes if official else {}
        sizes = None if start is None else self._sizes(target, start)
        if sizes is None or (official is None and not self.sizes):
            return None

        def drawn(name: str) -> Values:
            if isinstance(self.inputs.values, Values):
                return self.inputs.values
            return Values(official.exceptions.get(name, official.values) if official else "uniform")

        def values(name: str) -> Values:
            if name in target.substrate.weights:
                return self.inputs.weights if isinstance(self.inputs.weights, Values) else drawn(name)
            plain, scale = drawn(name), 1 if self.inputs.scale_tensors else self.scale
            # A negative scale gives an offset of -0.0, which would hash differently. Adding 0.0 makes it 0.0.
            return dataclasses.replace(plain, scale=plain.scale * scale, offset=plain.offset * scale + 0.0)

        options = target.options
        if MODE_OPTION in options:
            options[MODE_OPTION] = self.mode == "train"
        by_tensor = {name: values(name) for name in target.substrate.tensors}
        return Probe(
            target.legal_sizes(sizes),
            by_tensor,
            self.seed,
            self.weight_seed,
            options,
            self.dtype,
            generator=target.generator_at(sizes),
            factor=self._tensor_factor,
            alternating_signs=self.inputs.alternating_signs,
        )

    def _sizes(self, target: Target, official: Mapping[str, int]) -> dict[str, int] | None:
        choices = {name: self._choices(target, name) for name in target.substrate.dims}
        if any(own is None and name not in official for name, own in choices.items()):
            return None
        most = self.inputs.most_elements
        # Redraw a random pick that is too large. This keeps the relative odds of the picks that fit.
        for attempt in range(_MOST_PICKS if self.inputs.pick == "random" else 1):
            picked = {
                name: max(self._choose(own, name, attempt), target.minimum(name))
                for name, own in choices.items()
                if own is not None
            }
            sizes = {**official, **picked}
            if most is None or target.elements(sizes) <= most:
                return sizes
        return shrink_to_fit(target, sizes, most or 0)

    def _choices(self, target: Target, name: str) -> Sequence[int] | None:
        dims = list(target.substrate.dims)
        has_role = (dims[-1:] == [name], dims[-2:-1] == [name], dims[0] == name, True)
        fits = {name: True, **dict(zip(SIZE_ROLES, has_role, strict=True))}
        sizes = next((self.sizes[role] for role, does in fits.items() if does and role in self.sizes), None)
        if not isinstance(sizes, str):
            return sizes
        edges = edge_sizes(target, name)
        return edges if sizes == "edges" else range(edges[0], edges[-1] + 1)

    def _choose(self, choices: Sequence[_T], *purpose: object) -> _T:
        return choices[hashing.key(self.seed, *purpose) % len(choices) if len(choices) > 1 else 0]
