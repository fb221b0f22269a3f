"""Save a failure as JSON, and replay it. Reading the file runs no code, but a replay runs the candidate."""

import contextlib
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelmut import __version__
from kernelmut.errors import BaselineError, IncompleteError, InputError
from kernelmut.runtime.jobs import Device
from kernelmut.spec.allowance import ORACLE_VERSION
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.targets.model_files import ModelFile, in_checkout, model_at
from kernelmut.spec.targets.target import Target, targets_at
from kernelmut.support import hashing, user_files
from kernelmut.support.as_json import to_json
from kernelmut.support.files import write_atomically
from kernelmut.workflows.check.failure_format import (
    FAILURE_FORMAT,
    KIND,
    StoredReference,
    StoredSettings,
    step_to_json,
)
from kernelmut.workflows.check.lookup import candidate_named, key_of
from kernelmut.workflows.check.messages import (
    NO_LAUNCH,
    UNRUN,
    CheckRequest,
    CheckStep,
    LoadFailure,
    OpenedCheck,
    StepStatus,
)
from kernelmut.workflows.check.plan import CheckPlan
from kernelmut.workflows.check.results import Failure, FailureEvidence, Layer
from kernelmut.workflows.check.session import CheckSession, CheckWorkers


@dataclass(frozen=True)
class FailureReplay:
    """The result of `replay` on a failure that `check` saved."""

    candidate: str
    reference: str
    device: str
    probe: dict[str, Any]
    layer: Layer
    reproduced: bool
    """Whether the candidate failed again."""
    identical: bool | None
    """Whether the inputs and outputs are bit for bit as saved. None if the saved failure had no outputs."""
    message: str
    evidence: FailureEvidence
    changed: list[str]
    """What has changed since the failure was saved, such as `candidate`, `device` or `triton`."""
    script: str | None = None
    """The script that was written to show the failure, if one was asked for and the failure recurred."""


def save(folder: Path, request: CheckRequest, step: CheckStep, failure: Failure, device: Device) -> Path:
    """Write a failure to a new JSON file in `folder`, and return its path."""
    reference = request.reference
    record = {
        "kind": KIND,
        "format_version": FAILURE_FORMAT.version,
        "candidate": str(request.candidate),
        "reference": {
            "id": reference.id,
            "kind": "model" if isinstance(reference, ModelFile) else "substrate",
            "location": reference.location,
            "path": str(reference.path),
        },
        "environment": _environment(request, device),
        "settings": StoredSettings.of(request).model_dump(),
        "step": step_to_json(step),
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
    """Whether a file is a failure that `check` saved."""
    with contextlib.suppress(InputError, OSError):
        data = user_files.read_json(path) if path.is_file() else None
        return isinstance(data, dict) and data.get("kind") == KIND
    return False


@dataclass(frozen=True)
class SavedFailure:
    """A failure read from its file, ready to replay."""

    request: CheckRequest
    step: CheckStep
    layer: Layer
    environment: dict[str, object]
    digests: tuple[object, object]

    @classmethod
    def read(cls, path: Path, checkout: Path | None) -> "SavedFailure":
        stored = FAILURE_FORMAT.read(path)
        step, settings, evidence = stored.step.step(), stored.settings, stored.failure.evidence
        try:
            candidate, reference = candidate_named(stored.candidate), _reference(stored.reference, checkout)
        except InputError as error:
            raise InputError(f"{path} cannot be replayed: {error}") from error
        request = CheckRequest(
            candidate,
            reference,
            key_of(reference),
            settings.weights,
            [step.invariant] if step.invariant else [],
            settings.full_precision,
            settings.timeout,
            settings.resized,
            settings.precision,
            settings.unrelated_draws,
        )
        digests = evidence.input_digest, evidence.output_digest
        return cls(request, step, stored.failure.layer, stored.environment, digests)

    @property
    def reference_name(self) -> str:
        """The reference's name, in the form that `check --reference` accepts."""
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
            step = self.step if opened.shapes is None else _with_official_rest(self.step, opened)
            substrate, probe = opened.target.substrate, step.probe
            tensors = substrate.tensors_for(backward=probe.backward and substrate.backward is not None)
            for each in (*step.earlier, probe):
                each.require_names(substrate.dims, tensors, "the saved probe")
            report = session.run(step)
        if report.status in (*UNRUN, StepStatus.OUR_FAULT):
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


def _with_official_rest(step: CheckStep, opened: OpenedCheck) -> CheckStep:
    """A problem file's step, with the official size or values wherever its probes give none.

    Which sizes and draws can vary is found anew each time, and a later release may find more.
    """
    plan = CheckPlan(opened, (), is_model_candidate=True)
    official = plan.plain(plan.official_sizes or {})

    def completed(probe: Probe) -> Probe:
        sizes, values = {**official.sizes, **probe.sizes}, {**official.values, **probe.values}
        return replace(probe, sizes=sizes, values=values)

    return replace(step, probe=completed(step.probe), earlier=tuple(map(completed, step.earlier)))


def _reference(saved: StoredReference, checkout: Path | None) -> Target | ModelFile:
    location, path = saved.location, Path(saved.path)
    if saved.kind == "model":
        if in_checkout(location) and checkout is None and path.is_file():
            return ModelFile(saved.id, "", path, location)
        return model_at(location, checkout)
    for target in targets_at(location):
        if target.id == saved.id:
            return target
    raise InputError(f"{location} no longer declares {saved.id}")
