"""Check that the original uses a guessed or borrowed tensor as the guess assumes."""

from collections.abc import Callable, Mapping
from typing import Protocol

import torch

from kernelmut.worker import standalone as helpers
from kernelmut.worker.memory.fresh import RedZones
from kernelmut.workflows.pytest_audit.dimensions import is_real, main_tensor
from kernelmut.workflows.pytest_audit.messages import Argument, VariedCall
from kernelmut.workflows.pytest_audit.worker.calls import CallOutputs, Outputs, value_of
from kernelmut.workflows.pytest_audit.worker.failures import failure
from kernelmut.workflows.pytest_audit.worker.sensitivity import HUGE_BYTE

_Attempt = Callable[[Mapping[int, Argument]], Outputs | None]
"""Makes the call with other arguments at these positions. None if the original refuses that."""
_STEP = 8.0
_ROUNDING_STEPS, _LEAST_CHANGE = 4, 1e-4


class _Run(Protocol):
    def __call__(self, call: VariedCall, *, backward: bool) -> list[Outputs]: ...


def guesses_hold(probe: VariedCall, outputs: Outputs, forward: Callable[[VariedCall], Outputs]) -> bool:
    """Whether each guessed tensor of a call is right. `outputs` are what `forward` gives for the call."""
    attempt = _attempting(probe, forward)
    return all(
        _divides_a_batch(probe, at, attempt) if "related" in each else _fits(each, at, outputs, attempt)
        for at, each in enumerate(probe["arguments"])
        if each.get("guessed") and "shape" in each
    )


def borrowed_arguments_suit(probe: VariedCall, original: CallOutputs, run: _Run) -> bool:
    """Whether a function that no test calls takes the tensors of another function as they are shaped.

    It must read each float input to its end, and stay within its tensors. Further rows of an input other than
    the main one must be refused, be ignored or change the shapes of the results.
    """
    if not any(each.get("borrowed") for each in probe["arguments"]):
        return True
    attempt, outputs = _attempting(probe, lambda call: run(call, backward=False)[0]), original.parts[0]
    for at, each in enumerate(probe["arguments"]):
        if not (each.get("borrowed") and is_real(each) and each["shape"] and at in original.intact):
            continue
        x = value_of(each).detach().cpu().double()
        if each is not main_tensor(probe):
            longer = attempt({at: _holding(each, torch.cat([x, x + _STEP]))}) or []
            if [y.shape for y in longer] == [y.shape for y in outputs] and not _agree(longer, outputs):
                return False
        # A clamp or an exponential may hide one of these changes.
        steps = _STEP, -_STEP, 1 - float(x.flatten()[-1])
        if not any(_reads_the_end(each, at, step, outputs, attempt) for step in steps):
            return False
    return _stays_in_bounds(probe, original, run)


def _stays_in_bounds(probe: VariedCall, original: CallOutputs, run: _Run) -> bool:
    """Whether the results stay the same with huge numbers around the tensors that a launcher computes.

    An ordinary run pads only those that it allocates.
    """
    zones = RedZones(torch.device(helpers.DEVICE), HUGE_BYTE)

    def guarded(call: VariedCall) -> Outputs:
        with zones:
            return [y for part in run(call, backward=True) for y in part]

    results = _attempting(probe, guarded)({})
    expected = [y for part in original.parts for y in part]
    return results is not None and _agree(results, expected) and not zones.has_strayed()


def _attempting(probe: VariedCall, forward: Callable[[VariedCall], Outputs]) -> _Attempt:
    def attempt(changes: Mapping[int, Argument]) -> Outputs | None:
        changed = probe.copy()
        changed["arguments"] = [changes.get(at, each) for at, each in enumerate(probe["arguments"])]
        try:
            return forward(changed)
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None

    return attempt


def _fits(guess: Argument, at: int, outputs: Outputs, attempt: _Attempt) -> bool:
    """Whether the original reads a tensor of floats up to its last element, and no further.

    Padding with NaN would not show a read beyond a copy that the launcher makes, so further rows are added.
    The original must refuse those or ignore them.
    """
    x = value_of(guess).detach().cpu().double()
    longer = attempt({at: _holding(guess, torch.cat([x, x + _STEP]))})
    if longer is not None and not _agree(longer, outputs):
        return False
    return _reads_the_end(guess, at, _STEP, outputs, attempt)


def _reads_the_end(argument: Argument, at: int, step: float, outputs: Outputs, attempt: _Attempt) -> bool:
    """Whether the results change if `step` is added to the last element of a tensor."""
    x = value_of(argument).detach().cpu().double().contiguous()
    x.view(-1)[-1] += step
    changed = attempt({at: _holding(argument, x)})
    return changed is not None and not _agree(changed, outputs)


def _divides_a_batch(probe: VariedCall, at: int, attempt: _Attempt) -> bool:
    """Whether offsets of equal segments give the results of a batch of those segments, with no offsets."""
    offsets = probe["arguments"][at]
    count, total = offsets["shape"][0] - 1, offsets["draw"][-1]
    length = total // count
    packed = {at: offsets | Argument(draw=["given", *range(0, count * length + 1, length)])}
    batched = {at: Argument(name=offsets["name"], keyword=offsets["keyword"], value=None)}
    for position, each in enumerate(probe["arguments"]):
        if each.get("shape", [])[:2] == [1, total]:
            # Both draws have as many elements and the same seed, and so the same values.
            packed[position] = each | Argument(shape=[1, count * length, *each["shape"][2:]], strides=[])
            batched[position] = each | Argument(shape=[count, length, *each["shape"][2:]], strides=[])
    first, second = attempt(packed), attempt(batched)
    return count > 1 and first is not None and second is not None and _agree(first, second)


def _holding(argument: Argument, x: torch.Tensor) -> Argument:
    draw = ["given", *x.flatten().tolist()]
    return argument | Argument(shape=list(x.shape), draw=draw, scale=1.0, offset=0.0, then=[], strides=[])


def _agree(outputs: Outputs, others: Outputs) -> bool:
    """Whether two runs give the same elements up to rounding, in whatever shape."""

    def is_close(y: torch.Tensor, other: torch.Tensor) -> bool:
        eps = torch.finfo(y.dtype).eps if y.is_floating_point() else 0.0
        y, other = (each.double().flatten().nan_to_num() for each in (y, other))
        if y.shape != other.shape or not y.numel():
            return y.shape == other.shape
        return bool((y - other).abs().max() <= max(_ROUNDING_STEPS * eps, _LEAST_CHANGE) * other.abs().max())

    return len(outputs) == len(others) and all(map(is_close, outputs, others))
