"""A failure saved as JSON, and its replay. Reading one runs no code: only the replay runs what it names."""

import contextlib
import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelmut import __version__
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.matrix.rows import Memory
from kernelmut.runtime.jobs import Device
from kernelmut.spec.allowance import ORACLE_VERSION
from kernelmut.spec.probes.recipe import DTYPES, Probe
from kernelmut.spec.targets.model_files import ModelFile, in_checkout, model_at
from kernelmut.spec.targets.target import Target, targets_at
from kernelmut.support import hashing, user_files
from kernelmut.support.as_json import to_json
from kernelmut.support.files import write_atomically
from kernelmut.workflows.check.lookup import candidate_named, key_of
from kernelmut.workflows.check.messages import (
    NO_LAUNCH,
    WRITES,
    Candidate,
    CheckRequest,
    CheckStep,
    ExcusableFault,
    Guards,
    LoadFailure,
    StepStatus,
)
from kernelmut.workflows.check.results import Failure, FailureEvidence, Layer
from kernelmut.workflows.check.session import CheckSession, CheckWorkers

FAILURE_FORMAT_VERSION = 2
_KIND = "check-failure"
_SETTINGS = ("weights", "full_precision", "timeout", "resized", "precision")


@dataclass(frozen=True)
class FailureReplay:
    candidate: str
    reference: str
    device: str
    probe: dict[str, Any]
    layer: Layer
    reproduced: bool
    """It fails again."""
    identical: bool | None
    """Its inputs and outputs have the saved bytes. None for a run that leaves no outputs."""
    message: str
    evidence: FailureEvidence
    changed: list[str]
    """What is not as it was when the failure was saved."""


def save(folder: Path, request: CheckRequest, step: CheckStep, failure: Failure, device: Device) -> Path:
    reference = request.reference
    record = {
        "kind": _KIND,
        "format_version": FAILURE_FORMAT_VERSION,
        "candidate": str(request.candidate),
        "reference": {
            "id": reference.id,
            "kind": "model" if isinstance(reference, ModelFile) else "substrate",
            "location": reference.location,
            "path": str(reference.path),
        },
        "environment": _environment(request, device),
        "settings": {name: getattr(request, name) for name in _SETTINGS},
        "step": {
            **vars(step),
            "spoiling": step.poisons_outputs,
            "probe": step.probe.to_json(),
            "earlier": [probe.to_json() for probe in step.earlier],
            "excused": sorted(step.excused),
        },
        "failure": failure,
    }
    name = hashing.digest(record["candidate"], record["environment"], record["step"], reference.id)[:10]
    path = folder / f"{request.candidate.path.stem}-{failure.layer}-{name}.json"
    write_atomically(path, to_json(record).encode() + b"\n")
    return path


def _environment(request: CheckRequest, device: Device) -> dict[str, object]:
    def digest(path: Path) -> str:
        return hashlib.sha256(user_files.read_bytes(path)).hexdigest()

    return {
        "candidate": digest(request.candidate.path),
        "reference": digest(request.reference.path),
        "device": device.name,
        "torch": device.torch,
        "triton": device.triton,
        "kernelmut": __version__,
        "oracle": ORACLE_VERSION,
    }


def is_failure(path: Path) -> bool:
    with contextlib.suppress(InputError, OSError):
        data = user_files.read_json(path) if path.is_file() else None
        return isinstance(data, dict) and data.get("kind") == _KIND
    return False


@dataclass(frozen=True)
class SavedFailure:
    request: CheckRequest
    step: CheckStep
    layer: Layer
    environment: dict[str, object]
    digests: tuple[object, object]

    @classmethod
    def read(cls, path: Path, checkout: Path | None) -> "SavedFailure":
        data = user_files.read_json(path)
        try:
            if data["format_version"] > FAILURE_FORMAT_VERSION:
                raise InputError(f"it has format {data['format_version']}, newer than this kernelmut reads")
            data = _from_version_1(data) if data["format_version"] == 1 else data
            step, settings, failure = _step(data["step"]), data["settings"], data["failure"]
            request = _request(
                candidate_named(data["candidate"]), _reference(data["reference"], checkout), settings
            )
            digests = failure["evidence"]["input_digest"], failure["evidence"]["output_digest"]
            request = dataclasses.replace(request, invariants=[step.invariant] if step.invariant else [])
            return cls(request, step, Layer(failure["layer"]), dict(data["environment"]), digests)
        except KeyError as error:
            raise InputError(f"{path} is not a saved failure: it lacks {error}") from error
        except (InputError, ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{path} cannot be replayed: {error}") from error

    @property
    def reference_name(self) -> str:
        """As `check` takes it."""
        reference = self.request.reference
        if isinstance(reference, ModelFile):
            return str(reference.path)
        return (
            f"{reference.path}:{reference.id}" if reference.location == str(reference.path) else reference.id
        )

    def replay(self, workers: CheckWorkers) -> FailureReplay:
        with CheckSession(workers, self.request) as session:
            opened = session.open()
            if isinstance(opened, LoadFailure):
                unfit = opened.status in (StepStatus.NEEDS_GPU, StepStatus.NO_MEMORY)
                raise (IncompleteError if unfit else BaselineError)(f"it does not load: {opened.reason}")
            substrate, probe = opened.target.substrate, self.step.probe
            tensors = substrate.tensors_for(backward=probe.backward and substrate.backward is not None)
            for each in (*self.step.earlier, probe):
                each.require_names(substrate.dims, tensors, "the saved probe")
            report = session.run(self.step)
        if report.status in (
            StepStatus.NEEDS_GPU,
            StepStatus.TOO_SLOW,
            StepStatus.NO_MEMORY,
            StepStatus.OUR_FAULT,
        ):
            raise IncompleteError(f"it cannot be replayed here: {report.detail}")
        reproduced = report.shows(self.layer)
        message = NO_LAUNCH if self.layer == Layer.LAUNCH and report.launched is False else report.detail
        evidence, now = report.evidence, _environment(self.request, workers.device)
        return FailureReplay(
            candidate=str(self.request.candidate),
            reference=self.request.reference.id,
            device=workers.device.name,
            probe=probe.to_json(),
            layer=self.layer,
            reproduced=reproduced,
            identical=(evidence.input_digest, evidence.output_digest) == self.digests
            if self.digests[1]
            else None,
            message=message,
            evidence=evidence,
            changed=[name for name, value in now.items() if self.environment.get(name) != value],
        )


def _from_version_1(data: Any) -> Any:
    """Version 1 allowed for any half type that it saw, had one kind of guard, and kept no earlier calls."""
    step, settings = data["step"], data["settings"]
    excused = [*([] if settings["guards_count"] else WRITES)]
    excused += [] if settings["full_precision"] else [ExcusableFault.HALF_ARITHMETIC]
    added: dict[str, object] = dict.fromkeys(("ieee", "watches_driver", "compiles_only", "spoiling"), False)
    added |= {"guards": Guards.ARENA if step["guarded"] else Guards.NONE, "excused": excused}
    step = {**added, "earlier": [], "warm_ups": 0, **step}
    return {**data, "step": step, "settings": {"precision": None, **settings}}


def _step(saved: Any) -> CheckStep:
    return CheckStep(
        Layer(saved["layer"]),
        Probe.from_json(saved["probe"]),
        Memory(saved["memory"]),
        specialised=bool(saved["specialised"]),
        guards=Guards(saved["guards"]),
        large=bool(saved["large"]),
        invariant=None if saved["invariant"] is None else str(saved["invariant"]),
        rehearsed=bool(saved["rehearsed"]),
        poisons_outputs=bool(saved["spoiling"]),
        excused=frozenset(map(ExcusableFault, saved["excused"])),
        ieee=bool(saved["ieee"]),
        watches_driver=bool(saved["watches_driver"]),
        earlier=tuple(map(Probe.from_json, saved["earlier"])),
        warm_ups=int(saved["warm_ups"]),
        compiles_only=bool(saved["compiles_only"]),
    )


def _request(candidate: Candidate, reference: Target | ModelFile, settings: Any) -> CheckRequest:
    weights = {str(ours): str(theirs) for ours, theirs in settings["weights"].items()}
    if not 0 < (timeout := float(settings["timeout"])) < 1e6:
        raise InputError(f"its time limit is {timeout}")
    if (precision := settings["precision"]) not in (None, *DTYPES):
        raise InputError(f"its precision is {precision}")
    is_strict = bool(settings["full_precision"])
    resized = tuple((int(before), int(after)) for before, after in settings["resized"])
    return CheckRequest(
        candidate, reference, key_of(reference), weights, (), is_strict, timeout, resized, precision
    )


def _reference(saved: Any, checkout: Path | None) -> Target | ModelFile:
    location, path = str(saved["location"]), Path(saved["path"])
    if saved["kind"] == "model":
        if in_checkout(location) and checkout is None and path.is_file():
            return ModelFile(str(saved["id"]), "", path, location)
        return model_at(location, checkout)
    for target in targets_at(location):
        if target.id == saved["id"]:
            return target
    raise InputError(f"{location} no longer declares {saved['id']}")
