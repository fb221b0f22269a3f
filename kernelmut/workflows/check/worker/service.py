"""A worker's part in checks: open a matter, run its steps, and close it."""

import dataclasses
import functools
import traceback
from collections.abc import Iterator

import torch
import triton

from kernelmut.errors import BaselineError, InputError
from kernelmut.runtime.messages import Duty
from kernelmut.runtime.workers import compile_cache
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import Target
from kernelmut.worker.memory import budget
from kernelmut.worker.programs.loading import describe_error, is_deliberate, is_misnamed, lacks_memory
from kernelmut.worker.tf32 import set_tf32
from kernelmut.worker.triton_backend.ahead_of_time import AbsentGpu
from kernelmut.worker.triton_backend.machine_errors import require_disk
from kernelmut.workflows.check.messages import (
    TIMED_OUT,
    Guards,
    Matter,
    Opened,
    Party,
    Refused,
    Report,
    Status,
    Step,
    Variations,
)
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.worker.cache import Shelf
from kernelmut.workflows.check.worker.candidate_call import Ended
from kernelmut.workflows.check.worker.driver_launches import is_counting_launches
from kernelmut.workflows.check.worker.executor import Stage
from kernelmut.workflows.check.worker.global_state import process_settings
from kernelmut.workflows.check.worker.hooks import install_hooks
from kernelmut.workflows.check.worker.launch_log import OutOfTime, Watch
from kernelmut.workflows.check.worker.loaded_check import Court
from kernelmut.workflows.check.worker.model_calls import ResizedProblem
from kernelmut.workflows.check.worker.model_task import model_subject
from kernelmut.workflows.check.worker.module_state import Holder
from kernelmut.workflows.check.worker.outputs import Incomparable
from kernelmut.workflows.check.worker.step import Trial
from kernelmut.workflows.check.worker.task import DeclaredSubject, NoGradient, Subject

_SHELF_BYTES = 2**30
_COMPILED_CAPABILITY = 90
"""With no GPU, kernels are compiled as if for an H100."""
_SHORT_OF_MEMORY = (
    "CUDNN_STATUS_INTERNAL_ERROR",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "unable to find an engine",
)
"""What CUDA's libraries say when they cannot get a workspace."""


def _is_ours(error: BaseException, matter: Matter) -> bool:
    """Whether it was raised outside the reference's file, and outside both of its passes."""
    if isinstance(error, BaselineError | NoGradient | SyntaxError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = str(matter.reference.path), torch.autograd.__file__
    entries = (Holder.call.__code__, ResizedProblem.built.__code__)
    return not any(frame.f_code.co_filename in theirs or frame.f_code in entries for frame in frames)


@functools.cache
def service_for(duty: Duty) -> "Service":
    return Service(torch.device(duty.device or "cpu"), duty.memory)


class Service:
    def __init__(self, device: torch.device, most_bytes: int | None) -> None:
        self._device = device
        self._stage = Stage(device, most_bytes)
        self._shelf = Shelf(min(_SHELF_BYTES, (most_bytes or 8 * _SHELF_BYTES) // 8))
        self._subjects: dict[object, Subject] = {}
        self._reference_key = ""
        self._court: Court | None = None
        self._settings = process_settings()
        # A kernel's IR shows its precision. The census's cache holds binaries alone.
        triton.knobs.cache.dir = str(compile_cache() / "with-ir")
        triton.knobs.compilation.store_binary_only = False
        install_hooks(on_gpu=self._stage.on_gpu)
        if not (self._stage.on_gpu or triton.knobs.runtime.interpret):
            triton.runtime.driver.set_active(AbsentGpu(_COMPILED_CAPABILITY))
        set_tf32(False, False)

    def open(self, matter: Matter) -> Iterator[Party | Opened | Refused | InputError]:
        party, watch = Party.REFERENCE, Watch()
        yield party
        try:
            court = self._court = Court(self._stage, self._shelf, self._subject_of(matter), matter)
            # A fault of the reference's kernels must surface before the candidate can be blamed for it.
            self._stage.wait()
            party = Party.CANDIDATE
            yield party
            paired = court.load(watch)
            party = Party.REFERENCE
            yield party
            yield court.admit(paired())
        except InputError as error:
            yield error
        except (Exception, SystemExit, OutOfTime) as error:
            report = self._ending(error, party, watch, matter)
            detail = describe_error(error) if report.status == Status.UNJUDGED else report.detail
            yield Refused(party, report.status, detail, is_final=isinstance(error, SyntaxError))

    def _subject_of(self, matter: Matter) -> Subject:
        """Those of the last reference are kept."""
        if matter.key != self._reference_key:
            self._reference_key = matter.key
            self._subjects.clear()
            self._shelf.clear()
        key, reference = (matter.resized, matter.precision), matter.reference
        try:
            if key not in self._subjects and isinstance(reference, ModelFile):
                self._subjects[key] = model_subject(
                    reference, self._device, dict(matter.resized), matter.precision
                )
            elif key not in self._subjects and isinstance(reference, Target):
                self._subjects[key] = DeclaredSubject(reference, self._device, matter.precision)
        finally:
            set_tf32(False, False)
        return self._subjects[key]

    def vary(self, sizes: Sizes) -> Variations:
        assert self._court is not None
        return self._court.subject.variations(sizes)

    def run(self, step: Step) -> Iterator[Party | Report]:
        assert self._court is not None
        yield Party.REFERENCE
        trial = Trial(self._court, step)
        try:
            report = yield from trial.run()
        except Ended as ended:
            report = ended.report
        except Incomparable as error:
            trial.caller.returned |= trial.caller.party == Party.CANDIDATE
            report = Report(Status.UNJUDGED, str(error))
        except (Exception, SystemExit, OutOfTime) as error:
            report = self._ending(error, trial.caller.party, trial.watch, self._court.matter)
        if step.compiles_only:
            failure = trial.watch.compile_error
            report = Report(
                Status.REFUSED if failure else Status.UNJUDGED, failure or "", spoilt=report.spoilt
            )
        if report.status == Status.NO_MEMORY and not report.spoilt:
            self._shelf.clear()
            budget.release(self._device)
        report = trial.completed(report)
        # Outside the arena, a faulty kernel may have written anywhere.
        spoilt = report.spoilt or (report.failed and report.guards != Guards.ARENA)
        yield dataclasses.replace(report, spoilt=spoilt)

    def _ending(self, error: BaseException, party: Party, watch: Watch, matter: Matter) -> Report:
        """Whose fault an exception is, by its type and by whose code was running."""
        require_disk(error)
        detail, works = describe_error(error), self._context_works()
        if isinstance(error, OutOfTime):
            status = Status.HUNG if error.stuck else Status.TOO_SLOW
            detail = TIMED_OUT if error.stuck else "it is too slow on the interpreter"
            return Report(status, detail, spoilt=True)
        is_of_a_library = works and not is_deliberate(error)
        if lacks_memory(error) or (
            is_of_a_library and any(words in str(error) for words in _SHORT_OF_MEMORY)
        ):
            return Report(Status.NO_MEMORY, "the device's memory is too small for it", spoilt=not works)
        if party == Party.REFERENCE:
            if works and _is_ours(error, matter):
                return Report(Status.OUR_FAULT, detail)
            return Report(Status.UNJUDGED, f"the reference fails: {detail}", spoilt=not works)
        if not works:
            return Report(Status.FAULTY, f"it crashed: {detail}", Layer.RUNS, spoilt=True)
        assert self._court is not None
        status = Status.REFUSED
        if not self._stage.on_gpu and self._court.gpu_needs.explains(error, watch):
            status, detail = Status.NEEDS_GPU, f"the interpreter cannot run it: {detail}"
        return Report(status, detail, is_deliberate=is_deliberate(error), is_misnamed=is_misnamed(error))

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
        fit = fit and process_settings() == self._settings and not is_counting_launches()
        del court
        if fit := fit and not self._stage.arena.is_still_held():
            self._stage.shrink()
            budget.release(self._device)
        return fit
