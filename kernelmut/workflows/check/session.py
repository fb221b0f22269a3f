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
from kernelmut.runtime.messages import DescribeTask, Device, Duty, Errand, WorkerFailed
from kernelmut.runtime.workers import Worker, WorkerLost, Zygote
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.workflows.check.messages import (
    TIMED_OUT,
    Close,
    Matter,
    Opened,
    Party,
    Refused,
    Report,
    Status,
    Step,
    Variations,
    Vary,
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


class Station:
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
        self._zygote = Zygote(interpret=wanted == "cpu" and not compiles_only)
        self._compiler: Station | None = None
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
                self._zygote.close()
                self._zygote = Zygote(interpret=True)
            [self._device] = found or self._describe(cuda=False)
        return self._device

    @property
    def on_gpu(self) -> bool:
        return self.device.memory > 0

    @property
    def compiler(self) -> "Station":
        """With no GPU: a station whose workers compile kernels for one, and run none."""
        self._compiler = self._compiler or Station("cpu", None, compiles_only=True)
        return self._compiler

    def _describe(self, *, cuda: bool) -> list[Device]:
        worker = Worker(self._zygote, Duty())
        try:
            return list(worker.stream(DescribeTask(cuda), _SILENT_SECONDS))
        except WorkerLost as loss:
            raise IncompleteError(f"cannot query the device: {loss}") from loss
        finally:
            worker.end()

    def prepare_for_models(self) -> None:
        if not self._knows_models and self.device:
            self._zygote.request("models")
            self._knows_models = True

    def ask(self, errand: Errand, patience: float = _SILENT_SECONDS) -> tuple[Party, Any]:
        """Who ran last, and the last answer or else how the worker was lost."""
        party, last = Party.NOBODY, None
        try:
            with contextlib.closing(self._hired().stream(errand, patience)) as answers:
                for answer in answers:
                    party, last = (answer, last) if isinstance(answer, Party) else (party, answer)
        except (WorkerLost, WorkerFailed) as loss:
            last = loss
        return party, last

    @property
    def has_worker(self) -> bool:
        return self._worker is not None and self._worker.alive

    def _hired(self) -> Worker:
        if self._worker is None or not self._worker.alive:
            memory = self._gpu_memory and min(self._gpu_memory, self.device.memory)
            # A CUDA context takes most of a second to make, so the next worker makes its own in advance.
            standby = self.on_gpu and (memory is None or memory >= _ROOM_FOR_STANDBY)
            for_tensors = memory - _CONTEXT_BYTES * (1 + standby) if memory and self.on_gpu else None
            duty = Duty("cuda" if self.on_gpu else "cpu", for_tensors)
            self._worker, self.served = self._standby or Worker(self._zygote, duty), 0
            self._standby = Worker(self._zygote, duty) if standby else None
        return self._worker

    def dismiss(self) -> None:
        if self._worker:
            with contextlib.suppress(IncompleteError):
                self._worker.end()

    def close(self) -> None:
        self.dismiss()
        self._zygote.close()
        if self._compiler:
            self._compiler.close()


class Session:
    """Use it as a context manager."""

    def __init__(self, station: Station, matter: Matter) -> None:
        self.station, self.matter = station, matter
        self._patience = _SILENT_SECONDS + 10 * matter.timeout
        self._compiling: Session | None = None

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        station = self.station
        if self._compiling:
            self._compiling.__exit__(error)
        station.served += 1
        fit = station.has_worker and not error and station.ask(Close())[1] is True
        if not fit or station.served >= _CANDIDATES_PER_WORKER:
            station.dismiss()

    def open(self) -> Opened | Refused:
        if isinstance(self.matter.reference, ModelFile):
            self.station.prepare_for_models()
        answer = self._open()
        for pause in MEMORY_PAUSES:
            if isinstance(answer, Refused) and answer.status == Status.NO_MEMORY and self.station.on_gpu:
                self.station.dismiss()
                time.sleep(pause)
                answer = self._open()
        return answer

    def _open(self, *, is_retry: bool = False) -> Opened | Refused:
        was_used = self.station.has_worker and self.station.served
        party, answer = self.station.ask(self.matter, self._patience)
        if isinstance(answer, Opened):
            return answer
        if isinstance(answer, WorkerLost) and answer.from_outside and not is_retry:
            return self._open(is_retry=True)
        if isinstance(answer, WorkerLost | WorkerFailed):
            report = self._lost(party, answer)
            answer = Refused(party, report.status, report.detail)
        is_its_own = answer.is_final or answer.status in (Status.NEEDS_GPU, Status.HUNG)
        if was_used and not is_its_own and not (self.matter.resized and answer.party == Party.REFERENCE):
            # What an earlier candidate registered must not be held against this one.
            self.station.dismiss()
            return self._open()
        refused: Refused = answer
        if refused.status == Status.OUR_FAULT and party == Party.NOBODY:
            raise IncompleteError(f"kernelmut's own worker cannot start: {refused.reason}")
        return refused

    def variations(self, sizes: Sizes) -> Variations | None:
        """None if the worker was lost."""
        if not self.station.has_worker and isinstance(self.open(), Refused):
            self.station.dismiss()
            return None
        _, answer = self.station.ask(Vary(sizes), self._patience)
        return answer if isinstance(answer, Variations) else None

    def run(self, step: Step) -> Report:
        if step.compiles_only and not self.station.on_gpu:
            return self._compile(step)
        report = self._run(
            dataclasses.replace(
                step, compiles_only=False, watches_driver=step.watches_driver and self.station.on_gpu
            )
        )
        # A crash or a hang on spoilt values is no fault.
        is_spoilt = report.status in (Status.REFUSED, Status.HUNG) or report.symptom not in (
            None,
            Layer.LAUNCH,
        )
        return Report(Status.UNJUDGED) if step.spoiling and is_spoilt else report

    def _compile(self, step: Step) -> Report:
        if self._compiling is None:
            self._compiling = Session(self.station.compiler, self.matter)
            # A worker that is warm from another candidate does not know this one.
            if isinstance(self._compiling.open(), Refused):
                self._compiling.station.dismiss()
        report = self._compiling._run(step)
        return report if report.status == Status.REFUSED else Report(Status.UNJUDGED)

    def run_afresh(self, step: Step) -> Report:
        """In a worker that has run nothing else."""
        (self.station.compiler if step.compiles_only else self.station).dismiss()
        return self.run(step)

    def _run(self, step: Step, *, is_retry: bool = False) -> Report:
        if not self.station.has_worker and isinstance(refused := self.open(), Refused):
            self.station.dismiss()
            status = Status.NO_MEMORY if refused.status == Status.NO_MEMORY else Status.OUR_FAULT
            return Report(status, f"it did not load again: {refused.reason}")
        # A tile that covers a long axis can take minutes to compile.
        party, answer = self.station.ask(step, self.matter.timeout if step.is_long else self._patience)
        if isinstance(answer, WorkerLost) and answer.from_outside and not is_retry:
            return self._run(step, is_retry=True)
        report: Report = (
            self._lost(party, answer) if isinstance(answer, WorkerLost | WorkerFailed) else answer
        )
        if report.spoilt:
            self.station.dismiss()
        return report

    def _lost(self, party: Party, loss: WorkerLost | WorkerFailed) -> Report:
        def ending(status: Status, detail: str, symptom: Layer | None = None) -> Report:
            return Report(status, detail, symptom, spoilt=True)

        if loss.out_of_memory if isinstance(loss, WorkerFailed) else loss.signal == signal.SIGKILL:
            return ending(Status.NO_MEMORY, "the memory ran out, or its worker was killed")
        if isinstance(loss, WorkerFailed):
            return ending(Status.OUR_FAULT, loss.cause)
        if loss.from_outside:
            return ending(Status.OUR_FAULT, f"its worker was ended from outside: {loss}")
        if party == Party.NOBODY:
            # Before any of the work, what fails is making a context on a GPU that is full.
            return ending(Status.NO_MEMORY, f"no worker started: {loss}")
        if party == Party.REFERENCE:
            status = Status.TOO_SLOW if loss.hung else Status.UNJUDGED
            return ending(status, f"the reference ended its worker: {loss}")
        if loss.signal == signal.SIGALRM or (loss.hung and not self.station.on_gpu):
            return ending(Status.HUNG, TIMED_OUT)
        if loss.hung:
            return ending(Status.TOO_SLOW, "compiling it takes too long")
        # A kernel's own crash is an exception on a GPU. What ends the process there is mostly the compiler.
        return ending(
            Status.REFUSED if self.station.on_gpu else Status.FAULTY, f"it crashed: {loss}", Layer.RUNS
        )
