"""A worker's part in checks: open a matter, run its steps, and close it."""

import dataclasses
import functools
import re
import traceback
from collections.abc import Iterator

import torch
import triton
from triton.runtime.errors import InterpreterError

from kernelmut.check.messages import TIMED_OUT, Matter, Opened, Party, Refused, Report, Resizing, Status, Step
from kernelmut.check.results import Layer
from kernelmut.check.worker import precision
from kernelmut.check.worker.court import Court
from kernelmut.check.worker.hooks import install_hooks
from kernelmut.check.worker.model_subject import ModelSubject
from kernelmut.check.worker.shelf import Shelf
from kernelmut.check.worker.stage import Stage
from kernelmut.check.worker.subjects import DeclaredSubject, Incomparable, Subject
from kernelmut.check.worker.surroundings import process_settings
from kernelmut.check.worker.trial import Ended, Trial
from kernelmut.check.worker.watch import OutOfTime
from kernelmut.errors import InputError
from kernelmut.execution.disk import require_disk
from kernelmut.execution.loading import describe_error, lacks_memory
from kernelmut.execution.messages import Duty
from kernelmut.execution.workers import compile_cache
from kernelmut.models.files import ModelFile
from kernelmut.referee import memory
from kernelmut.substrate.targets import Target

_SHELF_BYTES = 2**30
_SHORT_OF_MEMORY = (
    "CUDNN_STATUS_INTERNAL_ERROR",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "unable to find an engine",
)
"""What CUDA's libraries say when they cannot get a workspace."""
_OF_A_GPU = re.compile(
    r"cuda|nvidia|active drivers|\bGPU\b|nvcc|ninja|not implemented for|dummy base class"
    # What the interpreter has in place of a kernel, of a device's properties and of a launch's binary.
    r"|(InterpretedFunction|SimpleNamespace)' object has no"
    r"|NoneType' .* '(asm|metadata|n_regs|n_spills|run)'",
    re.IGNORECASE,
)


def _blames_missing_gpu(error: BaseException) -> bool:
    """A bare `assert x.is_cuda` says so in its line alone."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
    asserted = lines if isinstance(error, AssertionError) else []
    return any(_OF_A_GPU.search(each) for each in (str(error), *asserted))


@functools.cache
def service_for(duty: Duty) -> "Service":
    return Service(torch.device(duty.device or "cpu"), duty.memory)


class Service:
    def __init__(self, device: torch.device, most_bytes: int | None) -> None:
        self._device = device
        self._stage = Stage(device, most_bytes)
        self._shelf = Shelf(min(_SHELF_BYTES, (most_bytes or 8 * _SHELF_BYTES) // 8))
        self._subjects: dict[tuple[str, Resizing], Subject] = {}
        self._court: Court | None = None
        self._settings = process_settings()
        # A kernel's IR shows its precision. The census's cache holds binaries alone.
        triton.knobs.cache.dir = str(compile_cache() / "with-ir")
        triton.knobs.compilation.store_binary_only = False
        install_hooks(on_gpu=self._stage.on_gpu)
        precision.forbid_tf32()

    def open(self, matter: Matter) -> Iterator[Party | Opened | Refused | InputError]:
        party = Party.REFERENCE
        yield party
        try:
            court = self._court = Court(self._stage, self._shelf, self._subject_of(matter), matter)
            party = Party.CANDIDATE
            yield party
            paired = court.load()
            party = Party.REFERENCE
            yield party
            yield court.admit(paired())
        except InputError as error:
            yield error
        except (Exception, SystemExit, OutOfTime) as error:
            report = self._ending(error, Party.CANDIDATE, None)
            yield Refused(party, report.status, report.detail)

    def _subject_of(self, matter: Matter) -> Subject:
        """Those of the last reference are kept."""
        if any(key != matter.key for key, _ in self._subjects):
            self._subjects.clear()
            self._shelf.clear()
        key, reference = (matter.key, matter.resized), matter.reference
        try:
            if key not in self._subjects and isinstance(reference, ModelFile):
                self._subjects[key] = ModelSubject(reference, self._device, dict(matter.resized))
            elif key not in self._subjects and isinstance(reference, Target):
                self._subjects[key] = DeclaredSubject(reference, self._device)
        finally:
            precision.forbid_tf32()
        return self._subjects[key]

    def run(self, step: Step) -> Iterator[Party | Report]:
        assert self._court is not None
        trial = Trial(self._court, step)
        yield trial.party
        try:
            report = yield from trial.run()
        except Ended as ended:
            report = ended.report
        except Incomparable as error:
            trial.returned, report = True, Report(Status.UNJUDGED, str(error))
        except (Exception, SystemExit, OutOfTime) as error:
            report = self._ending(error, trial.party, trial)
        if report.status == Status.NO_MEMORY and not report.spoilt:
            self._shelf.clear()
            memory.release(self._device)
        # With no guards, a faulty kernel may have written anywhere.
        spoilt = report.spoilt or (report.failed and trial.ran_unguarded)
        yield dataclasses.replace(trial.completed(report), spoilt=spoilt)

    def _ending(self, error: BaseException, party: Party, trial: Trial | None) -> Report:
        require_disk(error)
        detail, works = describe_error(error), self._context_works()
        if isinstance(error, OutOfTime):
            status = Status.HUNG if error.stuck else Status.TOO_SLOW
            detail = TIMED_OUT if error.stuck else "it is too slow on the interpreter"
            return Report(status, detail, spoilt=True)
        if lacks_memory(error) or (works and any(words in str(error) for words in _SHORT_OF_MEMORY)):
            return Report(Status.NO_MEMORY, "the device's memory is too small for it", spoilt=not works)
        if party == Party.REFERENCE and trial and trial.returned and works and self._is_ours(error):
            return Report(Status.OUR_FAULT, detail)
        if party == Party.REFERENCE:
            return Report(Status.UNJUDGED, f"the reference fails: {detail}", spoilt=not works)
        if not works:
            return Report(Status.FAULTY, f"it crashed: {detail}", Layer.RUNS, spoilt=True)
        if not self._stage.on_gpu:
            in_kernel = trial and (trial.watch.interpreter_error or trial.watch.wants_binary)
            if in_kernel or isinstance(error, InterpreterError) or _blames_missing_gpu(error):
                return Report(Status.NEEDS_GPU, f"the interpreter cannot run it: {detail}")
        return Report(Status.REFUSED, detail)

    def _is_ours(self, error: BaseException) -> bool:
        """It was raised in neither pass of the reference."""
        assert self._court is not None
        theirs = str(self._court.matter.reference.path), torch.autograd.__file__
        return not any(frame.filename in theirs for frame in traceback.extract_tb(error.__traceback__))

    def _context_works(self) -> bool:
        """The text of a CUDA error does not say whether it is one that poisons the context."""
        try:
            self._stage.wait()
        except RuntimeError:
            return False
        return True

    def close(self) -> bool:
        """Whether the worker is fit for another candidate."""
        court, self._court = self._court, None
        fit = (court is None or court.surroundings.leave()) and self._context_works()
        # A reference's file may have changed them too.
        fit = fit and process_settings() == self._settings
        del court
        if fit := fit and not self._stage.arena.is_still_held():
            self._stage.shrink()
            memory.release(self._device)
        return fit
