"""A worker's part in checks: load a candidate with its reference, run its steps, and unload it."""

import dataclasses
import functools
import traceback
from collections.abc import Iterator

import torch

from kernelmut.errors import BaselineError, InputError
from kernelmut.runtime.exits import Phase
from kernelmut.runtime.jobs import WorkerConfig
from kernelmut.spec.probes.recipe import Probe
from kernelmut.spec.probes.shapes import Sizes
from kernelmut.spec.targets.model_files import ModelFile
from kernelmut.spec.targets.target import Target
from kernelmut.worker.cuda_backend.errors import BuildError, CannotBuildHere, NeedsGpu
from kernelmut.worker.cuda_backend.extensions import has_loaded_any
from kernelmut.worker.execution.candidate import CandidateExecutor
from kernelmut.worker.failures import (
    describe_error,
    is_deliberate,
    is_misnamed,
    lacks_memory,
    place_of,
    require_disk,
)
from kernelmut.worker.memory import budget
from kernelmut.worker.oracle.exact import was_raised_in_fp64
from kernelmut.worker.programs.user_calls import call_as_declared
from kernelmut.worker.tensor_descriptors import UNALIGNED_ROWS
from kernelmut.worker.torch_compat.settings import process_settings
from kernelmut.worker.torch_compat.tf32 import set_tf32
from kernelmut.workflows.check.messages import (
    TIMED_OUT,
    CheckRequest,
    CheckStep,
    CloseJob,
    Guards,
    LoadFailure,
    OpenedCheck,
    StepReport,
    StepStatus,
    Variations,
    VariationsJob,
)
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.worker.cache import SizedLruCache
from kernelmut.workflows.check.worker.candidate_call import CallFailed
from kernelmut.workflows.check.worker.driver_launches import is_counting_launches
from kernelmut.workflows.check.worker.hooks import install_hooks
from kernelmut.workflows.check.worker.launch_log import CallTimedOut, LaunchLog
from kernelmut.workflows.check.worker.live_module import LiveModule
from kernelmut.workflows.check.worker.loaded_check import LoadedCheck
from kernelmut.workflows.check.worker.model_calls import ResizedProblem
from kernelmut.workflows.check.worker.model_task import model_task
from kernelmut.workflows.check.worker.outputs import Incomparable
from kernelmut.workflows.check.worker.project_task import ProjectTask
from kernelmut.workflows.check.worker.step import StepRun
from kernelmut.workflows.check.worker.task import NoGradient, SubstrateTask, Task
from kernelmut.workflows.check.worker.tile_limits import OversizedTile

_CACHE_BYTES = 2**30
_SHORT_OF_MEMORY = (
    "CUDNN_STATUS_INTERNAL_ERROR",
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "unable to find an engine",
)
"""What CUDA's libraries say when they cannot get a workspace."""


def _is_ours(error: BaseException, request: CheckRequest) -> bool:
    """Whether an error came from kernelmut's own code, and not from building or running the reference."""
    if isinstance(error, BaselineError | NoGradient | SyntaxError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    project = request.reference.project if isinstance(request.reference, Target) else None
    files = [request.reference.path, *(project.reference_names if project else ())]
    theirs = *map(str, files), torch.autograd.__file__
    entries = (LiveModule.call.__code__, ResizedProblem.built.__code__, call_as_declared.__code__)
    return not any(frame.f_code.co_filename in theirs or frame.f_code in entries for frame in frames)


def _with_place(error: BaseException, request: CheckRequest) -> str:
    place = place_of(error, request.candidate.path)
    return describe_error(error) + f" ({place})" * bool(place)


def open_check(request: CheckRequest, config: WorkerConfig) -> Iterator[object]:
    """The handler of `CheckRequest`."""
    return service_of(config).open(request)


def vary(job: VariationsJob, config: WorkerConfig) -> Iterator[Variations]:
    """The handler of `VariationsJob`."""
    yield service_of(config).vary(job.sizes)


def run_step(step: CheckStep, config: WorkerConfig) -> Iterator[Phase | StepReport]:
    """The handler of `CheckStep`."""
    return service_of(config).run(step)


def close_check(_: CloseJob, config: WorkerConfig) -> Iterator[bool]:
    """The handler of `CloseJob`."""
    yield service_of(config).close()


@functools.cache
def service_of(config: WorkerConfig) -> "CheckService":
    return CheckService(torch.device(config.device or "cpu"), config.memory)


class CheckService:
    def __init__(self, device: torch.device, most_bytes: int | None) -> None:
        self._device = device
        self._executor = CandidateExecutor(device, most_bytes)
        self._cache = SizedLruCache(min(_CACHE_BYTES, (most_bytes or 8 * _CACHE_BYTES) // 8))
        self._tasks: dict[object, Task] = {}
        self._reference_key = "", False
        self.loaded: LoadedCheck | None = None
        self._settings = process_settings()
        install_hooks(on_gpu=self._executor.on_gpu)
        set_tf32(False, False)

    def open(self, request: CheckRequest) -> Iterator[Phase | OpenedCheck | LoadFailure | InputError]:
        phase, launch_log = Phase.REFERENCE, LaunchLog()
        yield phase
        try:
            loaded = self.loaded = LoadedCheck(self._executor, self._cache, self._task_of(request), request)
            # Synchronise first, so that an error in the reference's kernels is not blamed on the candidate.
            self._executor.wait()
            phase = Phase.CANDIDATE
            yield phase
            paired = loaded.load(launch_log)
            phase = Phase.REFERENCE
            yield phase
            yield loaded.admit(paired())
        except InputError as error:
            yield error
        except (Exception, SystemExit, CallTimedOut, CannotBuildHere) as error:
            report = self._ending(error, phase, launch_log, request)
            detail = describe_error(error) if report.status == StepStatus.UNJUDGED else report.detail
            yield LoadFailure(
                phase, report.status, detail, is_final=isinstance(error, SyntaxError | BuildError)
            )

    def _task_of(self, request: CheckRequest) -> Task:
        """The `Task` of a request's reference. Only the latest reference's tasks are cached."""
        if (request.key, request.unrelated_draws) != self._reference_key:
            self._reference_key = request.key, request.unrelated_draws
            self._tasks.clear()
            self._cache.clear()
        key, reference = (request.resized, request.precision), request.reference
        try:
            if key not in self._tasks and isinstance(reference, ModelFile):
                self._tasks[key] = model_task(
                    reference,
                    self._device,
                    dict(request.resized),
                    request.precision,
                    unrelated_draws=request.unrelated_draws,
                )
            elif key not in self._tasks and isinstance(reference, Target):
                kind = ProjectTask if reference.substrate.is_elsewhere else SubstrateTask
                self._tasks[key] = kind(reference, self._device, request.precision)
        finally:
            set_tf32(False, False)
        return self._tasks[key]

    def vary(self, sizes: Sizes) -> Variations:
        assert self.loaded is not None
        return self.loaded.task.variations(sizes)

    def run(self, step: CheckStep) -> Iterator[Phase | StepReport]:
        assert self.loaded is not None
        yield Phase.REFERENCE
        trial = StepRun(self.loaded, step)
        try:
            report = yield from trial.run()
        except CallFailed as ended:
            report = ended.report
        except OversizedTile as error:
            report = StepReport(StepStatus.OVERSIZED, str(error))
        except Incomparable as error:
            trial.caller.returned |= trial.caller.phase == Phase.CANDIDATE
            report = StepReport(StepStatus.UNJUDGED, str(error))
        except (Exception, SystemExit, CallTimedOut, CannotBuildHere) as error:
            report = self._ending(error, trial.caller.phase, trial.launch_log, self.loaded.request)
        if report.failed and trial.launch_log.has_unaligned_rows and not self._has_official_rows(step.probe):
            is_tainted = report.worker_tainted or trial.caller.guards != Guards.ARENA
            report = StepReport(StepStatus.REFUSED, UNALIGNED_ROWS, worker_tainted=is_tainted)
        if step.compiles_only and (trial.caller.returned or trial.caller.phase == Phase.CANDIDATE):
            # The candidate was called. `RIGHT` here means only that no kernel failed to compile.
            failure = trial.launch_log.compile_error
            report = StepReport(
                StepStatus.REFUSED if failure else StepStatus.RIGHT,
                _with_place(failure, self.loaded.request) if failure else "",
                worker_tainted=report.worker_tainted,
            )
        if report.status == StepStatus.NO_MEMORY and not report.worker_tainted:
            self._cache.clear()
            budget.release(self._device)
        report = trial.completed(report)
        # Outside the arena, a faulty kernel may have written anywhere.
        worker_tainted = report.worker_tainted or (report.failed and report.guards != Guards.ARENA)
        yield dataclasses.replace(report, worker_tainted=worker_tainted)

    def _has_official_rows(self, probe: Probe) -> bool:
        """Whether a probe's tensors are laid out as the problem's own, which the candidate must take."""
        assert self.loaded is not None
        return (probe.layout, probe.dtype) == ("dense", "float32") and self.loaded.has_official_sizes(probe)

    def _ending(
        self, error: BaseException, phase: Phase, launch_log: LaunchLog, request: CheckRequest
    ) -> StepReport:
        """Report an exception. Its type, and whose code was running, decide whose fault it is."""
        require_disk(error)
        detail, works = describe_error(error), self._executor.context_works()
        if isinstance(error, CallTimedOut):
            status = StepStatus.HUNG if error.stuck else StepStatus.TOO_SLOW
            detail = TIMED_OUT if error.stuck else "it is too slow on the interpreter"
            return StepReport(status, detail, worker_tainted=True)
        if isinstance(error, CannotBuildHere):
            return StepReport(StepStatus.NEEDS_GPU, str(error))
        is_of_a_library = works and not is_deliberate(error)
        if lacks_memory(error) or (
            is_of_a_library and any(words in str(error) for words in _SHORT_OF_MEMORY)
        ):
            return StepReport(
                StepStatus.NO_MEMORY, "the device's memory is too small for it", worker_tainted=not works
            )
        if phase == Phase.REFERENCE:
            if works and _is_ours(error, request):
                return StepReport(StepStatus.OUR_FAULT, detail)
            where = " on the fp64 inputs that the exact answer needs" * was_raised_in_fp64(error)
            return StepReport(
                StepStatus.UNJUDGED, f"the reference fails{where}: {detail}", worker_tainted=not works
            )
        # A kernel's crash is raised at a later line than its launch, so no line is reported for it.
        detail = _with_place(error, request) if works else detail
        if not works:
            return StepReport(StepStatus.FAULTY, f"it crashed: {detail}", Layer.RUNS, worker_tainted=True)
        assert self.loaded is not None
        status = StepStatus.REFUSED
        if not self._executor.on_gpu and self.loaded.gpu_needs.explains(error, launch_log):
            status = StepStatus.NEEDS_GPU
            detail = str(error) if isinstance(error, NeedsGpu) else f"the interpreter cannot run it: {detail}"
        return StepReport(status, detail, is_deliberate=is_deliberate(error), is_misnamed=is_misnamed(error))

    def close(self) -> bool:
        """Unload the candidate, and return whether the worker can be reused for another."""
        loaded, self.loaded = self.loaded, None
        fit = (loaded is None or loaded.global_state.leave()) and self._executor.context_works()
        # The reference's file may have changed the process's settings too.
        fit = fit and process_settings() == self._settings and not is_counting_launches()
        # A library cannot be unloaded, and its static variables and operators would outlive the candidate.
        fit = fit and not has_loaded_any()
        del loaded
        if fit := fit and not self._executor.arena.is_still_held():
            self._executor.shrink()
            budget.release(self._device)
        return fit
