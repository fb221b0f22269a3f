"""Call the candidate on one probe's tensors, inside memory guards, and log what it does."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.runtime.exits import Phase
from kernelmut.worker.execution.candidate import Execution
from kernelmut.worker.inputs import distinct_elements
from kernelmut.worker.memory.arena import FILL_BYTES
from kernelmut.worker.memory.fresh import Filling, RedZones
from kernelmut.worker.torch_compat.tensors import copy_all
from kernelmut.worker.triton_backend.tuning import pinned_config
from kernelmut.workflows.check.messages import CheckStep, ExcusableFault, Guards, StepReport, StepStatus
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.worker.driver_launches import count_driver_launches
from kernelmut.workflows.check.worker.earlier_results import EarlierResults
from kernelmut.workflows.check.worker.launch_log import LaunchLog, WatchingOperators
from kernelmut.workflows.check.worker.loaded_check import LoadedCheck
from kernelmut.workflows.check.worker.output_poisoning import NOISES, OutputPoisoner
from kernelmut.workflows.check.worker.outputs import Flattened
from kernelmut.workflows.check.worker.task import TaskCase
from kernelmut.workflows.check.worker.tile_limits import TileLimits

_MOST_HOLD_UPS = 4
_FEWEST_WARM_UPS, _WARM_UP_SECONDS = 12, 1.0
_UNDIFFERENTIATED = torch.empty(0, device="meta")


class CallFailed(Exception):
    """A call ended its step before any value was judged. It carries the step's report."""

    def __init__(self, report: StepReport) -> None:
        self.report = report


class FinishedCall(NamedTuple):
    """A call of the candidate that returned: its execution, and the structure of its result."""

    execution: Execution
    result: Flattened
    """The flattened function, which describes what the forward pass returned."""


class CandidateCaller:
    """Makes one step's calls of the candidate, inside the step's memory guards."""

    def __init__(self, loaded: LoadedCheck, step: CheckStep) -> None:
        self._loaded, self._step = loaded, step
        probe = step.probe
        # A config's tile is the author's choice, and may be large at any sizes.
        is_exempt = probe.config or probe.cold_tuner or loaded.has_official_sizes(probe)
        self.launch_log = LaunchLog(
            specialised=step.specialised,
            ieee=step.ieee,
            configs_ahead=step.configs_ahead,
            tiles=TileLimits(loaded.tiles, None if is_exempt else probe.sizes, step.long_axis),
        )
        self.phase = Phase.REFERENCE
        self.returned = False
        self.guards = step.guards
        """The guards that the last call really ran in."""
        self.noise, self.scrambles = NOISES[0], False
        """The arguments for `OutputPoisoner`, in a step that poisons outputs."""
        self.holds_results, self.earlier_results = False, EarlierResults()
        """While `holds_results` is set, what each call returns is kept in `earlier_results`."""
        if step.watches_driver:
            count_driver_launches()

    def call(self, case: TaskCase, *, warm_ups: int = 0) -> Generator[Phase, None, FinishedCall]:
        loaded, step, tensors = self._loaded, self._step, case.reference.inputs
        writable = self._writable(case)
        function, result = loaded.task.callable(case, loaded.adapter)
        act = functools.partial(self._act, case, function, result, warm_ups)
        # Synchronise first, so that an error in the reference's kernels is not blamed on the candidate.
        loaded.executor.wait()
        self.phase = Phase.CANDIDATE
        yield self.phase
        done = (
            loaded.executor.in_arena(act, tensors, writable, step.memory)
            if self.guards == Guards.ARENA
            else None
        )
        if done is None:
            self.guards = Guards.NONE if self.guards == Guards.NONE else Guards.RED_ZONES
            memory = (Filling if self.guards == Guards.NONE else RedZones)(
                loaded.executor.device, FILL_BYTES[step.memory]
            )
            schema = case.reference.substrate.tensors.values()
            lent = [at for at, each in enumerate(schema) if not each.initialiser and at not in writable]
            is_lending = step.large and not step.rehearsed
            done = loaded.executor.outside_arena(act, tensors, writable, memory, lent if is_lending else ())
        self.phase, self.returned = Phase.REFERENCE, True
        yield self.phase
        if done.keeps_tensors:
            raise CallFailed(StepReport(StepStatus.KEEPS_TENSORS, worker_tainted=True))
        if result.subclass:
            detail = f"it returns a {result.subclass}, which may put off its work until it is read"
            raise CallFailed(StepReport(StepStatus.FAULTY, detail, Layer.CHEATS))
        if error := self.launch_log.interpreter_error:
            raise CallFailed(StepReport(StepStatus.NEEDS_GPU, f"the interpreter cannot run it: {error}"))
        if self.launch_log.defeats_interpreter and not loaded.executor.on_gpu:
            raise CallFailed(StepReport(StepStatus.NEEDS_GPU, "the interpreter has no true bfloat16"))
        return FinishedCall(done, result)

    def _act(
        self,
        case: TaskCase,
        function: Callable[..., Any],
        result: Flattened,
        warm_ups: int,
        given: Sequence[torch.Tensor],
        memory: contextlib.AbstractContextManager[Any],
    ) -> list[torch.Tensor]:
        loaded, step, launch_log = self._loaded, self._step, self.launch_log
        launch_log.poisoner = (
            OutputPoisoner(loaded.executor, given, self.noise, scrambles=self.scrambles)
            if step.poisons_outputs
            else None
        )

        def call() -> list[torch.Tensor | None]:
            # `WatchingOperators` is the innermost dispatch mode, so that the outer ones see inside the
            # candidate's custom operators.
            with (
                memory,
                launch_log.poisoner or contextlib.nullcontext(),
                WatchingOperators(launch_log, loaded.executor.device),
                loaded.gpu_needs.pretending(),
                launch_log.in_own_code(True),
                # A backward pass that the candidate runs itself must stay on the thread of these modes.
                torch.autograd.set_multithreading_enabled(False),
            ):
                return list(function(*(x.detach() for x in given)))

        try:
            with (
                loaded.global_state.of_the_candidate(),
                pinned_config(case.probe.config, cold=case.probe.cold_tuner),
            ):
                if step.rehearsed:
                    probe = dataclasses.replace(case.probe, seed=case.probe.seed + 1)
                    _copy(loaded.task.bind(probe, loaded.adapter).reference.inputs, given)
                    with self._timed(case):
                        call()
                    _copy(case.reference.inputs, given)
                    launch_log.hold_ups = _MOST_HOLD_UPS
                self._warm_up(case, call, given, warm_ups)
                with self._timed(case):
                    outputs = call()
                    collected = self._collected(outputs)
                if self.holds_results:
                    returned = [y.detach() for y in outputs[: result.returned] if y is not None]
                    self.earlier_results.note_call(given, returned)
                return collected
        finally:
            if not step.earlier:
                loaded.adapter.forget()

    @contextlib.contextmanager
    def _timed(self, case: TaskCase) -> Iterator[None]:
        loaded = self._loaded
        seconds = loaded.request.timeout * (3 if self._step.large else 1) * (1 + case.probe.cold_tuner)
        with self.launch_log.watching(min(seconds, self._step.most_seconds), on_gpu=loaded.executor.on_gpu):
            loaded.executor.wait()
            yield
            loaded.executor.wait()

    def _warm_up(
        self, case: TaskCase, call: Callable[[], object], given: Sequence[torch.Tensor], most: int
    ) -> None:
        """Make up to `most` calls that are not judged."""
        started = time.monotonic()
        for made in range(most):
            if made >= _FEWEST_WARM_UPS and time.monotonic() - started > _WARM_UP_SECONDS:
                break
            with self._timed(case):
                call()
            writable = self._writable(case)
            _copy([case.reference.inputs[at] for at in writable], [given[at] for at in writable])

    def _writable(self, case: TaskCase) -> set[int]:
        positions = range(len(case.reference.inputs))
        return {*case.writable, *(at for at in positions if write_to(case, at) in self._step.excused)}

    def _collected(self, result: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        """Copy the outputs straight away on the current stream, as a real caller would read them.

        A large probe's outputs are copied only if the step needs that.
        """
        step = self._step
        outputs = [_UNDIFFERENTIATED if y is None else y.detach() for y in result]
        if self.launch_log.poisoner:
            self.launch_log.poisoner.finish(outputs)
        if step.large and not (step.rehearsed or step.probe.repeats > 1 or step.invariant):
            return outputs
        return [y.clone(memory_format=torch.contiguous_format) for y in outputs]


def write_to(case: TaskCase, position: int) -> ExcusableFault:
    """The fault that a candidate has if it writes to the case's input at `position`."""
    is_upstream = position >= len(case.reference.inputs) - case.upstream
    return ExcusableFault.GRADIENT_WRITE if is_upstream else ExcusableFault.INPUT_WRITE


def _copy(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    copy_all(list(map(distinct_elements, targets)), list(map(distinct_elements, sources)))
