"""Call the candidate on one case, guarded and watched."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.worker.inputs import distinct_elements
from kernelmut.worker.launcher_calls import tuners_picking
from kernelmut.workflows.check.messages import Fault, Guards, Party, Report, Status, Step
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.worker.driver_launches import count_driver_launches
from kernelmut.workflows.check.worker.executor import Performance
from kernelmut.workflows.check.worker.launch_log import Watch, WatchingOperators
from kernelmut.workflows.check.worker.loaded_check import Court
from kernelmut.workflows.check.worker.output_poisoning import NOISES, Spoiler
from kernelmut.workflows.check.worker.outputs import Flattened
from kernelmut.workflows.check.worker.red_zones import Filling, RedZones
from kernelmut.workflows.check.worker.task import Case

_MOST_HOLD_UPS = 4
_FEWEST_WARM_UPS, _WARM_UP_SECONDS = 12, 1.0
_UNDIFFERENTIATED = torch.empty(0, device="meta")


class Ended(Exception):
    """The step is over, before its values have been judged."""

    def __init__(self, report: Report) -> None:
        self.report = report


class Called(NamedTuple):
    performance: Performance
    result: Flattened
    """It describes what the forward pass returned."""


class Caller:
    """It makes the calls of one step."""

    def __init__(self, court: Court, step: Step) -> None:
        self._court, self._step = court, step
        self.watch = Watch(specialised=step.specialised, ieee=step.ieee, configs_ahead=step.configs_ahead)
        self.party = Party.REFERENCE
        self.returned = False
        self.guards = step.guards
        """Those that the last call ran in."""
        self.noise, self.scrambles = NOISES[0], False
        """For a step that spoils: see `Spoiler`."""
        if step.watches_driver:
            count_driver_launches()

    def call(self, case: Case, *, warm_ups: int = 0) -> Generator[Party, None, Called]:
        court, step, tensors = self._court, self._step, case.reference.inputs
        writable = self._writable(case)
        function, result = court.subject.callable(case, court.contestant)
        act = functools.partial(self._act, case, function, warm_ups)
        # A fault of the reference's kernels must surface before the candidate can be blamed for it.
        court.stage.wait()
        self.party = Party.CANDIDATE
        yield self.party
        done = (
            court.stage.in_arena(act, tensors, writable, step.memory) if self.guards == Guards.ARENA else None
        )
        if done is None:
            self.guards = Guards.NONE if self.guards == Guards.NONE else Guards.RED_ZONES
            memory = (Filling if self.guards == Guards.NONE else RedZones)(court.stage.device, step.memory)
            schema = case.reference.substrate.tensors.values()
            lent = [at for at, each in enumerate(schema) if not each.initialiser and at not in writable]
            is_lending = step.large and not step.rehearsed
            done = court.stage.outside_arena(act, tensors, writable, memory, lent if is_lending else ())
        self.party, self.returned = Party.REFERENCE, True
        yield self.party
        if done.keeps_tensors:
            raise Ended(Report(Status.KEEPS_TENSORS, spoilt=True))
        if result.subclass:
            detail = f"it returns a {result.subclass}, which may put off its work until it is read"
            raise Ended(Report(Status.FAULTY, detail, Layer.CHEATS))
        if error := self.watch.interpreter_error:
            raise Ended(Report(Status.NEEDS_GPU, f"the interpreter cannot run it: {error}"))
        if self.watch.defeats_interpreter and not court.stage.on_gpu:
            raise Ended(Report(Status.NEEDS_GPU, "the interpreter has no true bfloat16 or float8"))
        return Called(done, result)

    def _act(
        self,
        case: Case,
        function: Callable[..., Any],
        warm_ups: int,
        given: Sequence[torch.Tensor],
        memory: contextlib.AbstractContextManager[Any],
    ) -> list[torch.Tensor]:
        court, step, watch = self._court, self._step, self.watch
        watch.spoiler = (
            Spoiler(court.stage, given, self.noise, scrambles=self.scrambles) if step.spoiling else None
        )

        def call() -> list[torch.Tensor | None]:
            # The watch is entered last, so the other modes see inside the candidate's custom operators.
            with (
                memory,
                watch.spoiler or contextlib.nullcontext(),
                WatchingOperators(watch, court.stage.device),
                court.gpu_needs.pretending(),
                watch.in_own_code(True),
            ):
                return list(function(*(x.detach() for x in given)))

        try:
            with (
                court.surroundings.of_the_candidate(),
                tuners_picking(case.probe.config, cold=case.probe.cold_tuner),
            ):
                if step.rehearsed:
                    probe = dataclasses.replace(case.probe, seed=case.probe.seed + 1)
                    _copy(court.subject.pose(probe, court.contestant).reference.inputs, given)
                    with self._timed(case):
                        call()
                    _copy(case.reference.inputs, given)
                    watch.hold_ups = _MOST_HOLD_UPS
                self._warm_up(case, call, given, warm_ups)
                with self._timed(case):
                    return self._collected(call())
        finally:
            if not step.earlier:
                court.contestant.forget()

    @contextlib.contextmanager
    def _timed(self, case: Case) -> Iterator[None]:
        court = self._court
        seconds = court.matter.timeout * (3 if self._step.large else 1) * (1 + case.probe.cold_tuner)
        with self.watch.watching(seconds, on_gpu=court.stage.on_gpu):
            court.stage.wait()
            yield
            court.stage.wait()

    def _warm_up(
        self, case: Case, call: Callable[[], object], given: Sequence[torch.Tensor], most: int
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

    def _writable(self, case: Case) -> set[int]:
        positions = range(len(case.reference.inputs))
        return {*case.writable, *(at for at in positions if write_to(case, at) in self._step.excused)}

    def _collected(self, result: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        """Read at once, on the caller's stream, as a caller would."""
        step = self._step
        outputs = [_UNDIFFERENTIATED if y is None else y.detach() for y in result]
        if self.watch.spoiler:
            self.watch.spoiler.finish(outputs)
        if step.large and not (step.rehearsed or step.probe.repeats > 1 or step.invariant):
            return outputs
        return [y.clone(memory_format=torch.contiguous_format) for y in outputs]


def write_to(case: Case, position: int) -> Fault:
    """The fault of writing to this one of a case's tensors."""
    is_upstream = position >= len(case.reference.inputs) - case.upstream
    return Fault.GRADIENT_WRITE if is_upstream else Fault.INPUT_WRITE


def _copy(sources: Sequence[torch.Tensor], targets: Sequence[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(map(distinct_elements, targets)), list(map(distinct_elements, sources)))
