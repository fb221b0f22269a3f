"""The steps that test a candidate's addresses: on a huge tensor, and for reads outside a tensor."""

import dataclasses
import time
from collections.abc import Generator

import torch

from kernelmut.runtime.exits import Phase
from kernelmut.spec.probes.huge import INT32_ELEMENTS
from kernelmut.support.words import count
from kernelmut.worker.failures import describe_error
from kernelmut.worker.memory.outside_reads import OutsideReads
from kernelmut.workflows.check.messages import CheckStep, StepReport, StepStatus
from kernelmut.workflows.check.results import Layer
from kernelmut.workflows.check.worker.candidate_call import CandidateCaller
from kernelmut.workflows.check.worker.loaded_check import LoadedCheck
from kernelmut.workflows.check.worker.stacking import Growth, find_growth
from kernelmut.workflows.check.worker.task import TaskCase

_SECONDS_AT_INT32 = 3.0
"""The longest that a call on 2^31 elements may be expected to take, judging by a call on fewer."""

Running = Generator[Phase, None, StepReport]


def in_bounds(loaded: LoadedCheck, step: CheckStep, caller: CandidateCaller) -> Running:
    """Call the candidate, and report a kernel's read outside its tensors. No value is judged."""
    case = _case(loaded, step)
    reads = caller.launch_log.outside_reads = OutsideReads(
        loaded.executor.device, loaded.executor.context_works
    )
    try:
        with reads:
            yield from caller.call(case)
    except Exception:
        if not (reads.found or reads.unclear):
            raise
    if reads.unclear:
        return StepReport(StepStatus.FAULTY, reads.unclear, Layer.RUNS, worker_tainted=True)
    if reads.found:
        return StepReport(StepStatus.FAULTY, reads.found, Layer.MEMORY, worker_tainted=loaded.executor.on_gpu)
    return StepReport(StepStatus.RIGHT)


def stacked(loaded: LoadedCheck, step: CheckStep, caller: CandidateCaller) -> Running:
    """Call the candidate on stacked copies of a probe, and compare the last copy with a single call.

    A right result on fewer than 2^31 elements is `TOO_SLOW` if a call on that many would take too long.
    """
    case, key = _case(loaded, step), ("growth", step.probe.recipe, loaded.adapter.variant)
    if key not in loaded.task.measured:
        loaded.task.measured[key] = None if loaded.is_random else find_growth(case.reference)
    growth: Growth | None = loaded.task.measured[key]
    copies = growth.copies_for(step.stacked_elements, case.reference.inputs) if growth else 0
    if growth is None or not growth.stacking.fits(case.reference.inputs, copies):
        return StepReport(StepStatus.UNJUDGED, "the reference's inputs cannot be stacked")
    if loaded.executor.on_gpu:
        torch.cuda.empty_cache()
        # Leave half of the free memory, for the candidate's temporaries and for other processes.
        if 2 * copies * growth.bytes > torch.cuda.mem_get_info()[0]:
            return StepReport(StepStatus.NO_MEMORY, "the device's memory is too small for it")
    report = yield from _compared(loaded, step, caller, case, growth, copies)
    if loaded.executor.on_gpu and not report.failed:
        torch.cuda.empty_cache()
    return report


def _compared(
    loaded: LoadedCheck, step: CheckStep, caller: CandidateCaller, case: TaskCase, growth: Growth, copies: int
) -> Running:
    # Copy the outputs, since the candidate may reuse their memory.
    single = [y.clone() for y in (yield from caller.call(case)).execution.outputs]
    stack = case._replace(reference=growth.stacking.applied(case.reference, copies))
    inputs, names = stack.reference.inputs, list(stack.reference.substrate.tensors)
    at = max(growth.stacking.stacked, key=lambda at: inputs[at].numel())
    where = f"with {names[at]} of shape {list(inputs[at].shape)},"
    where += f" a tensor has {copies * growth.elements:,} elements,"
    where += " and its backward pass" if step.probe.backward else " and it"
    if growth.stacking.by_columns:
        caller.launch_log.tiles = dataclasses.replace(caller.launch_log.tiles, long_axis=inputs[at].shape[-1])
    started = time.monotonic()
    try:
        outputs = (yield from caller.call(stack)).execution.outputs
    except RuntimeError as error:
        if loaded.executor.context_works():
            raise
        return StepReport(StepStatus.FAULTY, f"{where} crashes: {describe_error(error)}", worker_tainted=True)
    seconds = time.monotonic() - started
    if wrong := growth.wrong_values(single, outputs):
        return StepReport(StepStatus.FAULTY, f"{where} gets {count(wrong, 'value')} of the last rows wrong")
    allowed = _SECONDS_AT_INT32 * step.stacked_elements / INT32_ELEMENTS
    if loaded.executor.on_gpu and step.stacked_elements < INT32_ELEMENTS and seconds > allowed:
        # Time it again without compiling, and leave out the cost that does not grow with the stack.
        seconds = (yield from _seconds_of(caller, stack)) - (yield from _seconds_of(caller, case))
        if seconds > allowed:
            return StepReport(StepStatus.TOO_SLOW, "it would take too long")
    return StepReport(StepStatus.RIGHT)


def _seconds_of(caller: CandidateCaller, case: TaskCase) -> Generator[Phase, None, float]:
    started = time.monotonic()
    yield from caller.call(case)
    return time.monotonic() - started


def _case(loaded: LoadedCheck, step: CheckStep) -> TaskCase:
    return loaded.case(dataclasses.replace(step.probe, edge=""), keep=not step.large)
