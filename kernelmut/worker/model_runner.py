"""Prepare a lowered model's job in a worker."""

import functools
import gc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelmut.errors import BaselineError
from kernelmut.matrix.rows import Memory, Outcome
from kernelmut.runtime.probe_jobs import Gate, OracleJob, ProbeJob, Program, ProtocolJob, Subject
from kernelmut.spec.targets.lowered_model import substrate_at
from kernelmut.spec.targets.target import bundled_substrate
from kernelmut.worker.execution.batches import BatchExecutor, ProgramRun, digest_of
from kernelmut.worker.execution.model_call import ModelCallExecutor
from kernelmut.worker.failures import lacks_memory
from kernelmut.worker.launcher_calls import Launcher, with_first_config
from kernelmut.worker.lowering.instance import ModelInputs, ModelInstance
from kernelmut.worker.lowering.tape import Playback
from kernelmut.worker.oracle.comparers import OutputComparer
from kernelmut.worker.oracle.oracle import Oracle, largest_magnitude
from kernelmut.worker.oracle.protocol_judge import ProtocolJudge
from kernelmut.worker.probe_job import PreparedJob, measure_gate, time_limit
from kernelmut.worker.programs.loading import launcher_or_failure, load
from kernelmut.worker.torch_compat.tf32 import allowing_tf32

_BATCH = 16
"""The most programs in a batch. Each runs a whole forward pass, so a larger batch would be no faster."""
_LARGEST_KEPT_ELEMENTS = 2**22


class ModelJobRunner:
    """Prepares the jobs of lowered models.

    Kernels are compiled without specialisation on sizes, so one binary of an edit serves every call and
    model.
    """

    def __init__(self, executor: BatchExecutor) -> None:
        self._executor, self._device = executor, executor.arena.device
        self._launchers: dict[tuple[Path, str], Callable[..., Any]] = {}
        self._model: ModelInstance | None = None
        self._scale: float | None = None
        self._oracles: dict[str, Oracle] = {}
        self._limits: dict[str, float] = {}

    def forget(self) -> None:
        """Drop all that belongs to one model, and give its memory back for other workers."""
        if self._model:
            self._model, self._scale, self._oracles, self._limits = None, None, {}, {}
            gc.collect()
            torch.cuda.empty_cache()

    def prepare(self, job: ProbeJob) -> PreparedJob:
        subject = job.subject
        self._model = self._model or ModelInstance(subject.original.path, subject.substrate, self._device)
        if (bound := self._bind(self._model, job)) is None:
            gate = Gate("the model refuses it") if isinstance(job, OracleJob) else None
            return PreparedJob(1.0, gate, 1, lambda _: [ProgramRun(Outcome.UNSUPPORTED)])
        # Compute the references first, before the arena takes its share of the memory.
        judging = self._oracle(job, bound) if isinstance(job, OracleJob) else self._protocol_judge(job, bound)
        sites = [program.call_site for program in job.programs if program.call_site]
        guards_original = job.memory != Memory.ZEROS and subject.original in job.programs
        calls = ModelCallExecutor(
            self._executor,
            bound.tape,
            self._original,
            bound.reference.inputs,
            job.memory,
            list(bound.tape.calls) if guards_original else sites,
            costly=job.specialised,
        )
        if job.probe.form not in self._limits:
            with allowing_tf32(False, False):
                self._limits[job.probe.form] = time_limit(calls.time_original(), on_gpu=self._executor.on_gpu)
        limit = self._limits[job.probe.form]
        step = _BATCH if job.batched and calls.small and not job.specialised else 1

        def run(
            batch: Sequence[Program], judge_of: Callable[[int], OutputComparer], *, digests: bool = False
        ) -> list[ProgramRun]:
            launches = [(each.call_site, self._mutant(each), judge_of(each.key)) for each in batch]
            # Turn TF32 off, so that a convolution that stays in PyTorch is as accurate as the kernels.
            with allowing_tf32(False, False):
                runs = calls.run(launches, limit, digests=digests)
            # Do not store this as a result. Other workers share the device, so a retry may have room.
            if full := next((run for run in runs if run.out_of_memory), None):
                raise torch.OutOfMemoryError(full.detail)
            return runs

        if isinstance(judging, ProtocolJudge):
            return PreparedJob(
                limit, None, step, lambda batch: judging.arranged(run(batch, judging.judge_of))
            )
        assert isinstance(job, OracleJob)
        gate, allowance = None, job.allowance
        if allowance is None:
            if not judging.is_finite:
                # Skip the probe, since no kernel promises how a NaN propagates through a model.
                return PreparedJob(limit, Gate("the answer is not finite"), 1, lambda _: [])
            conditioning = judging.conditioning(bound.reference, job.probe, self._operator_scale(subject))
            gate, allowance = measure_gate(
                judging,
                bound.reference,
                conditioning,
                lambda judge: run([subject.original], lambda _: judge)[0],
            )
        judge, digest = judging.judge(allowance), digest_of(bound.reference.inputs) if job.digests else None
        return PreparedJob(
            limit, gate, step, lambda batch: run(batch, lambda _: judge, digests=job.digests), digest
        )

    def _bind(self, model: ModelInstance, job: ProbeJob) -> ModelInputs | None:
        """Bind the model to a job's probe. None if a lowered model does not support that probe."""
        is_case = isinstance(job, ProtocolJob) and not any(kind.own_weights for kind in job.references)
        if job.probe.dtype != "float32" or not (is_case or isinstance(job, OracleJob)):
            return None
        try:
            bound = model.bind(job.probe, same_draws=not is_case)
        except Exception as error:
            # A fuzzing protocol may ask for sizes that the model rejects. The pool's sizes and the official
            # ones worked when the model was lowered, so an error there is real.
            if is_case and not job.specialised and not lacks_memory(error):
                return None
            raise
        if job.subject.call_sites == " ".join(bound.tape.calls):
            return bound
        if isinstance(job, OracleJob) and job.probe.options["training"]:
            raise BaselineError(
                f"at the sizes {dict(job.probe.sizes)} it makes other calls than when it was lowered:"
                " its forward pass must not depend on the seed, the device or earlier passes"
            )
        return None

    def _oracle(self, job: ProbeJob, bound: ModelInputs) -> Oracle:
        oracle = self._oracles.get(job.probe.recipe) or Oracle.of(self._device, bound.reference)
        if sum(bound.tape.layouts[slot].numel() for slot in bound.tape.outputs) <= _LARGEST_KEPT_ELEMENTS:
            self._oracles[job.probe.recipe] = oracle
        return oracle

    def _protocol_judge(self, job: ProbeJob, bound: ModelInputs) -> ProtocolJudge:
        def original(*inputs: torch.Tensor) -> object:
            return Playback.of(bound.tape, self._original, self._device, inputs).finish()

        assert isinstance(job, ProtocolJob)
        return ProtocolJudge(self._executor, job, bound.reference, original, ignores_tf32=False)

    def _operator_scale(self, subject: Subject) -> float:
        if self._scale is None:
            assert self._model
            self._scale = largest_magnitude(
                self._model.bind(subject.scale_probe, same_draws=True).reference.exact()
            )
        return self._scale

    def _original(self, substrate: str) -> Callable[..., torch.Tensor]:
        target = bundled_substrate(substrate)
        return self._launcher(target.path, target.substrate.launcher)

    def _mutant(self, program: Program) -> Launcher | None:
        if program.call_site is None:
            return None
        return self._launcher(program.path, substrate_at(program.call_site).substrate.launcher)

    def _launcher(self, path: Path, name: str) -> Callable[..., Any]:
        if (path, name) not in self._launchers:
            module = functools.partial(load, None, path, specialised=False)
            self._launchers[path, name] = with_first_config(launcher_or_failure(module, name))
        return self._launchers[path, name]
