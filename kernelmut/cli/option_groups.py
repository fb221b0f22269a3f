"""Dataclasses that group related options, and the decorator that turns their fields into flags."""

import dataclasses
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelmut.cli import options


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Return the command as Typer needs it, with each dataclass parameter replaced by its fields."""
    own = inspect.signature(command).parameters
    groups = {name: each.annotation for name, each in own.items() if isinstance(each.annotation, type)}
    groups = {name: group for name, group in groups.items() if dataclasses.is_dataclass(group)}
    flat = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [parameter])
    ]

    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field: given.pop(field) for field in names_in(group)})
        command(**given)

    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {each.name: each.annotation for each in flat}
    vars(run)["__signature__"] = inspect.Signature(flat)
    return run


def names_in(group: type) -> list[str]:
    """The names of a group's options."""
    return [field.name for field in dataclasses.fields(group)]


@dataclass(frozen=True)
class RunOptions:
    """Which mutants to run, on which device, and within what time and memory."""

    rule: options.Rules = None
    family: options.Families = None
    device: options.Device = "auto"
    sample: options.Sample = None
    seed: options.Seed = 0
    time_limit: options.TimeLimit = None
    gpu_memory: options.GpuMemory = None

    @property
    def selects_mutants(self) -> bool:
        return bool(self.rule or self.family or self.sample is not None)

    def keywords(self) -> dict[str, Any]:
        """These options as `api.run` and `api.audit_pytest` take them."""
        return {
            "rules": self.rule or (),
            "families": self.family or (),
            "device": self.device,
            "sample": self.sample,
            "seed": self.seed,
            "time_limit": self.time_limit,
            "gpu_memory": options.parse_memory(self.gpu_memory),
        }


@dataclass(frozen=True)
class CensusOptions:
    """How to run a census of many problems."""

    per_problem: options.PerProblem = None
    shard: options.Shard = "1/1"
    ray: options.Ray = None
    kernelbench: options.KernelBench = None

    @property
    def selects_mutants(self) -> bool:
        return (self.per_problem, self.shard) != (None, "1/1")

    def keywords(self) -> dict[str, Any]:
        """These options as `api.run` takes them."""
        return vars(self) | {"shard": options.parse_shard(self.shard)}
