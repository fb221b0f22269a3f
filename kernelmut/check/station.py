"""The warm worker of one Checker, and a candidate's session in it, which outlives a crash."""

import contextlib
import dataclasses
import importlib.util
import signal
import sys
import time
from typing import Any

from kernelmut.check.messages import TIMED_OUT, Close, Matter, Opened, Party, Refused, Report, Status, Step
from kernelmut.check.results import Layer
from kernelmut.errors import IncompleteError, InputError
from kernelmut.execution.executor import device_named
from kernelmut.execution.messages import DescribeTask, Device, Duty, Errand
from kernelmut.execution.workers import Worker, WorkerLost, Zygote, cause_of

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


class _OwnFailure(WorkerLost):
    """An exception that the worker's own code let out."""


class Station:
    def __init__(self, device: str, gpu_memory: int | None) -> None:
        wanted = device_named(device)
        missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
        if missing or sys.platform != "linux":
            raise IncompleteError(f"running kernels needs {' and '.join(missing) or 'Linux'}")
        if gpu_memory is not None and gpu_memory < 2 * _CONTEXT_BYTES:
            raise InputError(
                f"{gpu_memory / _GIB:.1f} GB of GPU memory is too little: it takes at least 2 GB"
            )
        self._wanted, self._gpu_memory = wanted, gpu_memory
        self._zygote = Zygote(interpret=wanted == "cpu")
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
        except WorkerLost as loss:
            last = loss
        except RuntimeError as error:
            last = _OwnFailure(cause_of(error))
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


class Session:
    """Use it as a context manager."""

    def __init__(self, station: Station, matter: Matter) -> None:
        self.station, self.matter = station, matter
        self._patience = _SILENT_SECONDS + 10 * matter.timeout

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        station = self.station
        station.served += 1
        fit = station.has_worker and not error and station.ask(Close())[1] is True
        if not fit or station.served >= _CANDIDATES_PER_WORKER:
            station.dismiss()

    def open(self) -> Opened | Refused:
        answer = self._open()
        for pause in MEMORY_PAUSES:
            if isinstance(answer, Refused) and answer.status == Status.NO_MEMORY and self.station.on_gpu:
                self.station.dismiss()
                time.sleep(pause)
                answer = self._open()
        return answer

    def _open(self) -> Opened | Refused:
        was_used = self.station.has_worker and self.station.served
        party, answer = self.station.ask(self.matter, self._patience)
        if isinstance(answer, Opened):
            return answer
        if isinstance(answer, WorkerLost):
            report = self._lost(party, answer)
            answer = Refused(party, report.status, report.detail)
        is_its_own = answer.status in (Status.NEEDS_GPU, Status.HUNG) or answer.reason.startswith(
            "SyntaxError"
        )
        if was_used and not is_its_own and not (self.matter.resized and answer.party == Party.REFERENCE):
            # What an earlier candidate registered must not be held against this one.
            self.station.dismiss()
            return self._open()
        refused: Refused = answer
        if refused.status == Status.OUR_FAULT and party == Party.NOBODY:
            raise IncompleteError(f"kernelmut's own worker cannot start: {refused.reason}")
        return refused

    def run(self, step: Step) -> Report:
        if not self.station.has_worker and isinstance(refused := self.open(), Refused):
            self.station.dismiss()
            is_telling = refused.status in (Status.NO_MEMORY, Status.OUR_FAULT)
            status = refused.status if is_telling else Status.UNJUDGED
            return Report(status, f"it did not load again: {refused.reason}")
        party, answer = self.station.ask(step, self._patience)
        report: Report = self._lost(party, answer) if isinstance(answer, WorkerLost) else answer
        if report.spoilt:
            self.station.dismiss()
        # A crash or a hang on spoilt values is no fault.
        return Report(Status.UNJUDGED) if step.spoiling and report.symptom != Layer.LAUNCH else report

    def _lost(self, party: Party, loss: WorkerLost) -> Report:
        report = Report(Status.UNJUDGED, f"the reference ended its worker: {loss}", spoilt=True)
        if str(loss) == signal.strsignal(signal.SIGKILL) or "out of memory" in str(loss):
            return dataclasses.replace(report, status=Status.NO_MEMORY, detail="the memory ran out")
        if isinstance(loss, _OwnFailure) and not (party == Party.NOBODY and "CUDA" in str(loss)):
            return dataclasses.replace(report, status=Status.OUR_FAULT, detail=str(loss))
        if party == Party.NOBODY:
            # Before any of the work, what fails is making a context on a GPU that is full.
            return dataclasses.replace(report, status=Status.NO_MEMORY, detail=f"no worker started: {loss}")
        if party == Party.REFERENCE:
            return report
        if str(loss) == signal.strsignal(signal.SIGALRM) or (loss.hung and not self.station.on_gpu):
            return dataclasses.replace(report, status=Status.HUNG, detail=TIMED_OUT)
        if loss.hung:
            return dataclasses.replace(report, status=Status.REFUSED, detail="compiling it takes too long")
        # A kernel's own crash is an exception on a GPU. What ends the process there is mostly the compiler.
        status = Status.REFUSED if self.station.on_gpu else Status.FAULTY
        return dataclasses.replace(report, status=status, detail=f"it crashed: {loss}", symptom=Layer.RUNS)
