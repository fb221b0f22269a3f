"""The JSON file in which `check` saves a failure."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field

from kernelmut.matrix.rows import Memory
from kernelmut.spec.probes.stored import Dtype, StoredProbe
from kernelmut.support.stored import FileFormat, Stored, WholeNumber
from kernelmut.workflows.check.messages import WRITES, CheckRequest, CheckStep, ExcusableFault, Guards
from kernelmut.workflows.check.results import Layer

KIND = "check-failure"


class StoredReference(Stored):
    """Where a replay finds the reference."""

    id: str
    kind: Literal["model", "substrate"]
    location: str
    path: str


class StoredSettings(Stored):
    """The options of the check that a replay needs."""

    weights: dict[str, str]
    full_precision: bool
    timeout: Annotated[float, Field(gt=0, lt=1e6)]
    resized: tuple[tuple[int, int], ...]
    precision: Dtype | None
    unrelated_draws: bool = False

    @classmethod
    def of(cls, request: CheckRequest) -> Self:
        return cls(
            weights=dict(request.weights),
            full_precision=request.full_precision,
            timeout=request.timeout,
            resized=request.resized,
            precision=request.precision,
            unrelated_draws=request.unrelated_draws,
        )


class StoredStep(Stored):
    """The JSON of a `CheckStep`."""

    layer: Layer
    probe: StoredProbe
    memory: Memory
    specialised: bool
    guards: Guards
    large: bool
    invariant: str | None
    rehearsed: bool
    spoiling: bool
    excused: list[ExcusableFault]
    ieee: bool
    watches_driver: bool
    earlier: list[StoredProbe]
    warm_ups: WholeNumber
    compiles_only: bool

    def step(self) -> CheckStep:
        return CheckStep(
            self.layer,
            self.probe.probe(),
            self.memory,
            specialised=self.specialised,
            guards=self.guards,
            large=self.large,
            invariant=self.invariant,
            rehearsed=self.rehearsed,
            poisons_outputs=self.spoiling,
            excused=frozenset(self.excused),
            ieee=self.ieee,
            watches_driver=self.watches_driver,
            earlier=tuple(each.probe() for each in self.earlier),
            warm_ups=self.warm_ups,
            compiles_only=self.compiles_only,
        )


def step_to_json(step: CheckStep) -> dict[str, object]:
    """A step as the JSON that `StoredStep` reads."""
    return {
        "layer": step.layer,
        "probe": step.probe.to_json(),
        "memory": step.memory,
        "specialised": step.specialised,
        "guards": step.guards,
        "large": step.large,
        "invariant": step.invariant,
        "rehearsed": step.rehearsed,
        "spoiling": step.poisons_outputs,
        "excused": sorted(step.excused),
        "ieee": step.ieee,
        "watches_driver": step.watches_driver,
        "earlier": [probe.to_json() for probe in step.earlier],
        "warm_ups": step.warm_ups,
        "compiles_only": step.compiles_only,
    }


class _Evidence(Stored):
    input_digest: str | None
    output_digest: str | None


class _Failure(Stored):
    layer: Layer
    evidence: _Evidence


class StoredFailure(Stored):
    """The keys of the file that a replay reads."""

    format_version: int
    candidate: str
    reference: StoredReference
    environment: dict[str, object]
    settings: StoredSettings
    step: StoredStep
    failure: _Failure


def _from_version_1(data: Any) -> Any:
    """Upgrade a saved failure to version 2.

    Version 1 excuses half-precision arithmetic unless `full_precision` is set, has only one kind of memory
    guard, and stores no earlier calls. It takes a problem file's draws as unrelated.
    """
    step, settings = data["step"], data["settings"]
    excused = [*([] if settings["guards_count"] else WRITES)]
    excused += [] if settings["full_precision"] else [ExcusableFault.HALF_ARITHMETIC]
    added: dict[str, object] = dict.fromkeys(("ieee", "watches_driver", "compiles_only", "spoiling"), False)
    added |= {"guards": Guards.ARENA if step["guarded"] else Guards.NONE, "excused": excused}
    step = {**added, "earlier": [], "warm_ups": 0, **step}
    return {**data, "step": step, "settings": {"precision": None, **settings, "unrelated_draws": True}}


FAILURE_FORMAT = FileFormat("a saved failure", StoredFailure, 2, {1: _from_version_1})
