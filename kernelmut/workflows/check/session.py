"""The warm worker of one Checker, and a candidate's session in it, which outlives a crash."""

import contextlib
import dataclasses
import importlib.util
import signal
import sys
import time
from typing import Any

from kernelmut.errors import IncompleteError, InputError
from kernelmut.runtime.executor import device_named
from kernelmut.runtime.messages import DescribeJob, Device, Job, WorkerConfig, WorkerFailed
from kernelmut.runtime.workers import ForkServer, Worker, WorkerLost
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.workflows.check.messages import (
    TIMED_OUT,
    CheckRequest,
    CheckStep,
    CloseJob,
    LoadFailure,
    OpenedCheck,
    Phase,
    StepReport,
    StepStatus,
    Variations,
    VariationsJob,
)
from kernelmut.workflows.check.results import Layer

MEMORY_PAUSES = (0.5, 2.0)
"""In seconds. Another process may hold the GPU's memory for a moment."""
_GIB = 2**30
_CONTEXT_BYTES = _GIB
"""What a worker takes on the GPU beside its tensors."""
_ROOM_FOR_STANDBY = 8 * _GIB
_SILENT_SECONDS = 300.0
"""The worker times a candidate's calls itself. This is for compiling, and for the reference."""
_CANDIDATES_PER_WORKER = 64
"""Triton frees no loaded binary."""


class CheckWorkers:
    def __init__(self, device: str, gpu_memory: int | None, *, compiles_only: bool = False) -> None:
        wanted = device_named(device)
        missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
        if missing or sys.platform != "linux":
            raise IncompleteError(f"running kernels needs {' and '.join(missing) or 'Linux'}")
        if gpu_memory is not None and gpu_memory < 2 * _CONTEXT_BYTES:
            raise InputError(
                f"{gpu_memory / _GIB:.1f} GB of GPU memory is too little: it takes at least 2 GB"
            )
        self._wanted, self._gpu_memory = wanted, gpu_memory
        self._server = ForkServer(interpret=wanted == "cpu" and not compiles_only)
        self._compiler: CheckWorkers | None = None
        self._device: Device | None = None
        self._worker: Worker | None = None
        self._standby: Worker | None = None
        self._knows_models = False
        self.served = 0
        """How many candidates the present worker has met."""

    @property
    def device(self) -> Device:
        """Waits for the workers' libraries."""
        if self._device is None:
            found = self._describe(cuda=True) if self._wanted != "cpu" else []
            if self._wanted == "cuda" and not found:
                raise IncompleteError(
                    "no NVIDIA GPU is visible to PyTorch; `--device cpu` uses the interpreter"
                )
            if self._wanted == "auto" and not found:
                self._server.close()
                self._server = ForkServer(interpret=True)
            [self._device] = found or self._describe(cuda=False)
        return self._device

    @property
    def on_gpu(self) -> bool:
        return self.device.memory > 0

    @property
    def compiler(self) -> "CheckWorkers":
        """With no GPU: a station whose workers compile kernels for one, and run none."""
        self._compiler = self._compiler or CheckWorkers("cpu", None, compiles_only=True)
        return self._compiler

    def _describe(self, *, cuda: bool) -> list[Device]:
        worker = Worker(self._server, WorkerConfig())
        try:
            return list(worker.stream(DescribeJob(cuda), _SILENT_SECONDS))
        except WorkerLost as loss:
            raise IncompleteError(f"cannot query the device: {loss}") from loss
        finally:
            worker.end()

    def prepare_for_models(self) -> None:
        if not self._knows_models and self.device:
            self._server.request("models")
            self._knows_models = True

    def ask(self, errand: Job, patience: float = _SILENT_SECONDS) -> tuple[Phase, Any]:
        """Who ran last, and the last answer or else how the worker was lost."""
        phase, last = Phase.NOBODY, None
        try:
            with contextlib.closing(self._hired().stream(errand, patience)) as answers:
                for answer in answers:
                    phase, last = (answer, last) if isinstance(answer, Phase) else (phase, answer)
        except (WorkerLost, WorkerFailed) as loss:
            last = loss
        return phase, last

    @property
    def has_worker(self) -> bool:
        return self._worker is not None and self._worker.alive

    def _hired(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            memory = self._gpu_memory and min(self._gpu_memory, self.device.memory)
            # A CUDA context takes most of a second to make, so the next worker makes its own in advance.
            standby = self.on_gpu and (memory is None or memory >= _ROOM_FOR_STANDBY)
            for_tensors = memory - _CONTEXT_BYTES * (1 + standby) if memory and self.on_gpu else None
            config = WorkerConfig("cuda" if self.on_gpu else "cpu", for_tensors)
            self._worker, self.served = self._standby or Worker(self._server, config), 0
            self._standby = Worker(self._server, config) if standby else None
        return self._worker

    def end_worker(self) -> None:
        if self._worker:
            with contextlib.suppress(IncompleteError):
                self._worker.end()

    def close(self) -> None:
        self.end_worker()
        self._server.close()
        if self._compiler:
            self._compiler.close()


class CheckSession:
    """Use it as a context manager."""

    def __init__(self, workers: CheckWorkers, request: CheckRequest) -> None:
        self.workers, self.request = workers, request
        self._patience = _SILENT_SECONDS + 10 * request.timeout
        self._compiling: CheckSession | None = None

    def __enter__(self) -> "CheckSession":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        workers = self.workers
        if self._compiling:
            self._compiling.__exit__(error)
        workers.served += 1
        fit = workers.has_worker and not error and workers.ask(CloseJob())[1] is True
        if not fit or workers.served >= _CANDIDATES_PER_WORKER:
            workers.end_worker()

    def open(self) -> OpenedCheck | LoadFailure:
        if isinstance(self.request.reference, ModelFile):
            self.workers.prepare_for_models()
        answer = self._open()
        for pause in MEMORY_PAUSES:
            if (
                isinstance(answer, LoadFailure)
                and answer.status == StepStatus.NO_MEMORY
                and self.workers.on_gpu
            ):
                self.workers.end_worker()
                time.sleep(pause)
                answer = self._open()
        return answer

    def _open(self, *, is_retry: bool = False) -> OpenedCheck | LoadFailure:
        was_used = self.workers.has_worker and self.workers.served
        phase, answer = self.workers.ask(self.request, self._patience)
        if isinstance(answer, OpenedCheck):
            return answer
        if isinstance(answer, WorkerLost) and answer.from_outside and not is_retry:
            return self._open(is_retry=True)
        if isinstance(answer, WorkerLost | WorkerFailed):
            report = self._lost(phase, answer)
            answer = LoadFailure(phase, report.status, report.detail)
        is_its_own = answer.is_final or answer.status in (StepStatus.NEEDS_GPU, StepStatus.HUNG)
        if was_used and not is_its_own and not (self.request.resized and answer.phase == Phase.REFERENCE):
            # What an earlier candidate registered must not be held against this one.
            self.workers.end_worker()
            return self._open()
        refused: LoadFailure = answer
        if refused.status == StepStatus.OUR_FAULT and phase == Phase.NOBODY:
            raise IncompleteError(f"kernelmut's own worker cannot start: {refused.reason}")
        return refused

    def variations(self, sizes: Sizes) -> Variations | None:
        """None if the worker was lost."""
        if not self.workers.has_worker and isinstance(self.open(), LoadFailure):
            self.workers.end_worker()
            return None
        _, answer = self.workers.ask(VariationsJob(sizes), self._patience)
        return answer if isinstance(answer, Variations) else None

    def run(self, step: CheckStep) -> StepReport:
        if step.compiles_only and not self.workers.on_gpu:
            return self._compile(step)
        report = self._run(
            dataclasses.replace(
                step, compiles_only=False, watches_driver=step.watches_driver and self.workers.on_gpu
            )
        )
        # A crash or a hang on spoilt values is no fault.
        is_spoilt = report.status in (StepStatus.REFUSED, StepStatus.HUNG) or report.symptom not in (
            None,
            Layer.LAUNCH,
        )
        return StepReport(StepStatus.UNJUDGED) if step.poisons_outputs and is_spoilt else report

    def _compile(self, step: CheckStep) -> StepReport:
        if self._compiling is None:
            self._compiling = CheckSession(self.workers.compiler, self.request)
            # A worker that is warm from another candidate does not know this one.
            if isinstance(self._compiling.open(), LoadFailure):
                self._compiling.workers.end_worker()
        report = self._compiling._run(step)
        return report if report.status == StepStatus.REFUSED else StepReport(StepStatus.UNJUDGED)

    def run_afresh(self, step: CheckStep) -> StepReport:
        """In a worker that has run nothing else."""
        (self.workers.compiler if step.compiles_only else self.workers).end_worker()
        return self.run(step)

    def _run(self, step: CheckStep, *, is_retry: bool = False) -> StepReport:
        if not self.workers.has_worker and isinstance(refused := self.open(), LoadFailure):
            self.workers.end_worker()
            status = StepStatus.NO_MEMORY if refused.status == StepStatus.NO_MEMORY else StepStatus.OUR_FAULT
            return StepReport(status, f"it did not load again: {refused.reason}")
        # A tile that covers a long axis can take minutes to compile.
        phase, answer = self.workers.ask(step, self.request.timeout if step.is_long else self._patience)
        if isinstance(answer, WorkerLost) and answer.from_outside and not is_retry:
            return self._run(step, is_retry=True)
        report: StepReport = (
            self._lost(phase, answer) if isinstance(answer, WorkerLost | WorkerFailed) else answer
        )
        if report.worker_tainted:
            self.workers.end_worker()
        return report

    def _lost(self, phase: Phase, loss: WorkerLost | WorkerFailed) -> StepReport:
        def ending(status: StepStatus, detail: str, symptom: Layer | None = None) -> StepReport:
            return StepReport(status, detail, symptom, worker_tainted=True)

        if loss.out_of_memory if isinstance(loss, WorkerFailed) else loss.signal == signal.SIGKILL:
            return ending(StepStatus.NO_MEMORY, "the memory ran out, or its worker was killed")
        if isinstance(loss, WorkerFailed):
            return ending(StepStatus.OUR_FAULT, loss.cause)
        if loss.from_outside:
            return ending(StepStatus.OUR_FAULT, f"its worker was ended from outside: {loss}")
        if phase == Phase.NOBODY:
            # Before any of the work, what fails is making a context on a GPU that is full.
            return ending(StepStatus.NO_MEMORY, f"no worker started: {loss}")
        if phase == Phase.REFERENCE:
            status = StepStatus.TOO_SLOW if loss.hung else StepStatus.UNJUDGED
            return ending(status, f"the reference ended its worker: {loss}")
        if loss.signal == signal.SIGALRM or (loss.hung and not self.workers.on_gpu):
            return ending(StepStatus.HUNG, TIMED_OUT)
        if loss.hung:
            return ending(StepStatus.TOO_SLOW, "compiling it takes too long")
        # A kernel's own crash is an exception on a GPU. What ends the process there is mostly the compiler.
        return ending(
            StepStatus.REFUSED if self.workers.on_gpu else StepStatus.FAULTY,
            f"it crashed: {loss}",
            Layer.RUNS,
        )
