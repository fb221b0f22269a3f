"""Check that the original uses a guessed tensor as the guess assumes."""

from collections.abc import Callable, Mapping

import torch

from kernelmut.workflows.pytest_audit.messages import Argument, VariedCall
from kernelmut.workflows.pytest_audit.worker.calls import Outputs, value_of
from kernelmut.workflows.pytest_audit.worker.failures import failure

_Attempt = Callable[[Mapping[int, Argument]], Outputs | None]
"""Makes the call with other arguments at these positions. None if the original refuses that."""
_STEP = 8.0
_ROUNDING_STEPS, _LEAST_CHANGE = 4, 1e-4


def guesses_hold(probe: VariedCall, outputs: Outputs, forward: Callable[[VariedCall], Outputs]) -> bool:
    """Whether each guessed tensor of a call is right. `outputs` are what `forward` gives for the call."""

    def attempt(changes: Mapping[int, Argument]) -> Outputs | None:
        changed = probe.copy()
        changed["arguments"] = [changes.get(at, each) for at, each in enumerate(probe["arguments"])]
        try:
            return forward(changed)
        except Exception as error:
            if failure(error)["outcome"] in ("no-memory", "no-disk"):
                raise
            return None

    return all(
        _divides_a_batch(probe, at, attempt) if "related" in each else _fits(each, at, outputs, attempt)
        for at, each in enumerate(probe["arguments"])
        if each.get("guessed") and "shape" in each
    )


def _fits(guess: Argument, at: int, outputs: Outputs, attempt: _Attempt) -> bool:
    """Whether the original reads a tensor of floats up to its last element, and no further.

    Padding with NaN would not show a read beyond a copy that the launcher makes, so further rows are added.
    The original must refuse those or ignore them.
    """
    x = value_of(guess).detach().cpu().double()
    longer = attempt({at: _holding(guess, torch.cat([x, x + _STEP]))})
    if longer is not None and not _agree(longer, outputs):
        return False
    x = x.contiguous()
    x.view(-1)[-1] += _STEP
    changed = attempt({at: _holding(guess, x)})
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
