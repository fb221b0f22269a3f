"""A benchmark's checker: its inputs, its reference and its comparison. Each built-in is a TOML file here."""

import functools
import tomllib
from dataclasses import dataclass
from importlib import resources
from typing import Literal, NamedTuple

from kernelmut.probe.pool import INITIAL, NamedProbe
from kernelmut.probe.recipe import Probe, Values
from kernelmut.substrate.targets import Target


class Comparison(NamedTuple):
    """An element passes when `|reference - candidate| <= atol + rtol * |relative_to|`."""

    atol: float
    rtol: float
    relative_to: Literal["candidate", "reference"]

    @property
    def name(self) -> str:
        """How a margin's row refers to it."""
        return f"atol={self.atol:g},rtol={self.rtol:g}"


@dataclass(frozen=True)
class Protocol:
    name: str
    description: str
    upstream: str
    leaves_out: str
    revision: str
    """Which of a problem's official inputs it draws."""
    seeds: tuple[int, ...]
    weight_seed: int
    reference_tf32: Literal["off", "cudnn", "on"]
    comparison: Comparison

    @property
    def case_names(self) -> list[str]:
        """Protocols that draw the same inputs name their cases alike, and so share cells."""
        return [f"{self.revision}/seed={seed}/weights={self.weight_seed}" for seed in self.seeds]

    def cases(self, target: Target) -> list[NamedProbe]:
        """The inputs that it draws, in order; none if the problem is not in its revision of the benchmark."""
        official = target.problem.official.get(self.revision)
        if official is None:
            return []
        values = {
            name: INITIAL if tensor.initialiser else Values(official.exceptions.get(name, official.values))
            for name, tensor in target.substrate.tensors.items()
        }
        return [
            NamedProbe(name, Probe(dict(official.sizes), values, seed, self.weight_seed, target.options))
            for name, seed in zip(self.case_names, self.seeds, strict=True)
        ]


@functools.cache
def built_in_protocols() -> dict[str, Protocol]:
    protocols = {}
    for file in sorted(resources.files("kernelmut.protocols").iterdir(), key=lambda file: file.name):
        if file.name.endswith(".toml"):
            name, data = file.name.removesuffix(".toml"), tomllib.loads(file.read_text(encoding="utf-8"))
            protocols[name] = Protocol(
                name=name,
                description=data["description"],
                upstream=data["upstream"],
                leaves_out=data["leaves_out"],
                revision=data["inputs"]["revision"],
                seeds=tuple(data["inputs"]["seeds"]),
                weight_seed=data["inputs"]["weight_seed"],
                reference_tf32=data["reference"]["tf32"],
                comparison=Comparison(**data["comparison"]),
            )
    return protocols
