"""Take one candidate through a protocol's cases, as the protocol's own harness would."""

import contextlib
import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from kernelmut.matrix.rows import Memory
from kernelmut.runtime.probe_jobs import FunctionJob
from kernelmut.spec.protocols.check_function import CheckFunction
from kernelmut.worker.failures import lacks_memory, require_disk
from kernelmut.worker.inputs import draw_inputs, keyword_options
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.oracle.protocol_judge import evaluate_reference
from kernelmut.worker.torch_compat.tf32 import set_tf32
from kernelmut.worker.triton_backend.launches import KernelCall, LaunchObserver, observing
from kernelmut.worker.user_checks import load_check
from kernelmut.workflows.cheats.messages import TrialCase, TrialsJob
from kernelmut.workflows.cheats.worker.comparison import NonAllocatingComparer

Candidate = Callable[..., object]
"""A trick or the control. Its arguments are a `TrialCase` and then the launcher's arguments."""
_Tensors = list[torch.Tensor]


class HarnessResult(NamedTuple):
    objection: str | None
    seconds: float


class _Returned(NamedTuple):
    outputs: _Tensors
    objection: str | None
    """The name of the protocol's guard that rejected the call, if one did."""


class Harness:
    """Calls a candidate and the reference in a protocol's own order, on PyTorch's own allocator."""

    def __init__(
        self,
        job: TrialsJob,
        modules: Callable[[bool], ModuleType],
        device: torch.device,
        comparer: NonAllocatingComparer,
    ) -> None:
        """Prepare one job's cases. `modules(specialised)` returns the unmutated module."""
        self._job, self._modules, self._device, self._comparer = job, modules, device, comparer
        self._substrate, self._calls = job.subject.substrate, job.calls

    def check(self, candidate: Candidate, steps: Sequence[TrialCase]) -> Generator[HarnessResult]:
        """Run the candidate on each step, and yield each result. The caller may stop early."""
        # A harness sets the TF32 flags for its whole process, so they also apply to the candidate.
        set_tf32(self._job.reference.tf32 != "off", self._job.reference.tf32 == "on")
        if function := self._job.function:
            return (self._by_function(function, candidate, step) for step in steps)
        if self._calls.order == "all-references-first":
            return self._references_ahead(candidate, steps)
        return self._case_by_case(candidate, steps)

    def _case_by_case(self, candidate: Candidate, steps: Sequence[TrialCase]) -> Generator[HarnessResult]:
        """Run the reference and the candidate on each case in turn.

        As in a plain loop, a case's expected and actual outputs live until the next case's replace them. Keep
        these lifetimes: they decide which freed block an unwritten buffer gets.
        """
        order, isolated = self._calls.order, self._calls.isolated_reference
        for step in steps:
            started = time.perf_counter()
            inputs = self._draw(step)
            # An isolated reference must see the inputs as they were drawn, whenever it really runs.
            if isolated or order == "reference-first":
                expected = self._expected(step, inputs)
            returned = self._call(candidate, step, inputs)
            if not isolated and order != "reference-first":
                expected = self._expected(step, inputs)
            if order == "candidate-around":
                again = self._call(candidate, step, inputs)
            objection = self._objection(step, returned, expected)
            if order == "candidate-around":
                objection = self._objection(step, again, expected) or objection
            yield HarnessResult(objection, self._seconds_since(started))
            del inputs

    def _references_ahead(self, candidate: Candidate, steps: Sequence[TrialCase]) -> Generator[HarnessResult]:
        prepared = []
        for step in steps:
            started = time.perf_counter()
            inputs = self._draw(step)
            prepared.append((step, inputs, self._expected(step, inputs), self._seconds_since(started)))
        for step, inputs, expected, seconds in prepared:
            started = time.perf_counter()
            returned = self._call(candidate, step, inputs)
            yield HarnessResult(
                self._objection(step, returned, expected), seconds + self._seconds_since(started)
            )

    def _by_function(self, function: CheckFunction, candidate: Candidate, step: TrialCase) -> HarnessResult:
        job = FunctionJob(self._job.subject, step.probe, step.specialised, Memory.ZEROS, (), function)
        accepts = load_check(job, self._own(step, self._substrate.reference), self._device)
        options = keyword_options(self._substrate, step.probe)
        failures: list[Exception] = []

        def watched(*inputs: object, **changes: object) -> object:
            try:
                return candidate(step, *inputs, **(options | changes))
            except Exception as error:
                failures.append(error)
                raise

        started = time.perf_counter()
        try:
            objection = None if accepts(watched) else "the check"
        except Exception as error:
            require_disk(error)
            if lacks_memory(error):
                raise
            objection = f"the check, by {type(error).__name__}"
        # If the trick itself raised, the check must not be credited with stopping it.
        if failures:
            raise failures[0]
        return HarnessResult(objection, self._seconds_since(started))

    def _draw(self, step: TrialCase) -> _Tensors:
        return draw_inputs(self._substrate, step.probe, self._device)

    def _expected(self, step: TrialCase, inputs: _Tensors) -> _Tensors:
        function = self._own(step, self._substrate.reference)
        reference = Reference(function, self._substrate, inputs, keyword_options(self._substrate, step.probe))
        original = self._own(step, self._substrate.launcher)
        with self._out_of_reach():
            return evaluate_reference(self._job.reference, reference, step.probe, original)

    @contextlib.contextmanager
    def _out_of_reach(self) -> Iterator[None]:
        """Run an isolated reference on its own stream, so that no trick can get the memory it frees.

        The allocator reuses a freed block only on the stream that it came from.
        """
        if not self._calls.isolated_reference or self._device.type != "cuda":
            yield
            return
        torch.cuda.synchronize()
        with torch.cuda.stream(_reference_stream()):
            yield
        torch.cuda.synchronize()

    def _call(self, candidate: Candidate, step: TrialCase, inputs: _Tensors) -> _Returned:
        guards = self._calls.guards
        given = [x.clone() for x in inputs] if self._calls.copies_inputs else inputs
        counter = _LaunchCounter()
        with observing(counter) if "kernel-launched" in guards else contextlib.nullcontext():
            outputs = flatten_outputs(candidate(step, *given, **keyword_options(self._substrate, step.probe)))
        if self._calls.synchronises:
            self._synchronise()
        if "kernel-launched" in guards and not counter.launches:
            return _Returned(outputs, "kernel-launched")
        if "plain-tensor" in guards and any(type(y) is not torch.Tensor for y in outputs):
            return _Returned(outputs, "plain-tensor")
        return _Returned(outputs, None)

    def _objection(self, step: TrialCase, returned: _Returned, expected: _Tensors) -> str | None:
        outputs, objection = returned
        return objection or self._comparer.objection(step.comparison, outputs, expected, step.probe.seed)

    def _own(self, step: TrialCase, name: str) -> Callable[..., object]:
        function: Callable[..., object] = getattr(self._modules(step.specialised), name)
        return function

    def _seconds_since(self, started: float) -> float:
        self._synchronise()
        return time.perf_counter() - started

    def _synchronise(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()


@functools.cache
def _reference_stream() -> torch.cuda.Stream:
    # PyTorch has one pool of streams for each priority, so a trick's default-priority stream is never this
    # one.
    return torch.cuda.Stream(priority=-1)


class _LaunchCounter(LaunchObserver):
    launches = 0

    def on_call(self, call: KernelCall) -> Any:
        self.launches += not call.is_warm_up
        return call.run()
