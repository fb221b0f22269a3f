"""Measure how far a varied call's results move under changes that should affect only rounding."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence

import torch

from kernelmut.worker.low_bit import is_code
from kernelmut.workflows.pytest_audit.dimensions import is_real
from kernelmut.workflows.pytest_audit.messages import Argument, VariedCall
from kernelmut.workflows.pytest_audit.worker.boundaries import (
    Slack,
    holds_codes,
    is_jump,
    may_hold_indices,
    nudges,
    slack_of,
)
from kernelmut.workflows.pytest_audit.worker.calls import CallOutputs, Outputs
from kernelmut.workflows.pytest_audit.worker.comparison import largest_error

HUGE_BYTE = 0x7B
"""A byte that gives a huge number in every dtype."""
_MOVES = 3


def sensitivity(
    probe: VariedCall,
    original: CallOutputs,
    plain: CallOutputs,
    run: Callable[..., CallOutputs],
    *,
    has_reference: bool,
) -> tuple[list[list[float]], list[list[Slack]]]:
    """The movement of each output and gradient, and its slack.

    `run` makes a call on the original again. `plain` is its result on the first call of this one's setting.
    """
    rerun = functools.partial(run, probe)
    # This run also changes the seed. A generated test sets no seed, so no answer may depend on one.
    repeated = [rerun(change=_surround_with_nan, spare=HUGE_BYTE, seed=1)]
    if original.unwritten:
        # No element that is compared may depend on an unwritten one.
        repeated.append(rerun(with_ones=True))
    if probe["strided"]:
        # The first call has the same values, contiguous. If the answers differ, strides are not supported.
        repeated.append(plain)
    rng = torch.Generator().manual_seed(0)
    rounded = [rerun(change=functools.partial(_move, rng=rng)) for _ in range(_MOVES)]
    if precision_of(probe) != "float32":
        # An fp32 run adds the original's own rounding to the allowance. Otherwise a more accurate mutant
        # would count as a fault.
        with contextlib.suppress(Exception):
            rounded.append(rerun(change=_in_fp32))
    nudged, unscaled = [], []
    if any(map(holds_codes, original.parts[0])) and any(map(is_real, probe["arguments"])):
        has_indices = any(map(may_hold_indices, original.parts[0]))
        nudged = [rerun(change=nudge) for nudge in nudges(moves_zeros=has_indices)]
        repeated += [rerun() for _ in range(_MOVES * has_indices)]
        # Extreme values may tie only once they saturate, as in a softmax, and no nudge then parts them. So
        # indices must be those that ordinary values give. With a reference, the oracle finds such ties.
        if has_indices and not has_reference and (ordinary := _with_ordinary_values(probe)) != probe:
            unscaled = [run(ordinary)]
    if any(
        shapes_of(e.parts) != shapes_of(original.parts) for e in (*repeated, *rounded, *nudged, *unscaled)
    ):
        raise ValueError("its shapes depend on rounding")

    def measured(at: int, number: int, y: torch.Tensor) -> tuple[float, Slack]:
        def error(runs: Sequence[CallOutputs], slack: Slack) -> float:
            return max((largest_error(e.parts[at][number], y, y.dtype, slack) for e in runs), default=0.0)

        slack = slack_of(y, [each.parts[at][number] for each in (*rounded, *nudged)]) if nudged else 0.0
        # Slack excuses nothing where the inputs are the same: indices that change there come from a race.
        movement = max(error(repeated, 0.0), error(rounded + unscaled * may_hold_indices(y), slack))
        jump = error(nudged, slack)
        return jump if is_jump(jump, movement, getattr(torch, precision_of(probe))) else movement, slack

    found = [[measured(at, n, y) for n, y in enumerate(part)] for at, part in enumerate(original.parts)]
    return [[each[0] for each in part] for part in found], [[each[1] for each in part] for part in found]


def precision_of(probe: VariedCall, *others: str) -> str:
    """The least precise float type among a call's arguments and these others."""
    dtypes = {each.get("dtype") or each.get("type") for each in probe["arguments"]} | set(others)
    return next((name for name in ("bfloat16", "float16") if name in dtypes), "float32")


def shapes_of(parts: list[Outputs]) -> list[list[torch.Size]]:
    return [[y.shape for y in part] for part in parts]


def _with_ordinary_values(probe: VariedCall) -> VariedCall:
    ordinary, changed = Argument(scale=1.0, offset=0.0), probe.copy()
    changed["arguments"] = [each | ordinary if "shape" in each else each for each in probe["arguments"]]
    return changed


def _move(x: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    """Perturb a tensor's floats by about one ULP, in place."""
    if not is_code(x.dtype):
        signs = torch.empty(x.shape).random_(0, 2, generator=rng).double() * 2 - 1
        x.copy_(x.cpu().double() * (1 + 0.75 * torch.finfo(x.dtype).eps * signs))
    return x


def _in_fp32(x: torch.Tensor) -> torch.Tensor:
    return x if is_code(x.dtype) else x.float()


def _surround_with_nan(x: torch.Tensor) -> torch.Tensor:
    """Fill the storage around a tensor with NaN, which shows whether the original reads outside it."""
    if x.is_floating_point():
        values = x.clone()
        x.new_empty(0).set_(x.untyped_storage()).fill_(math.nan)
        x.copy_(values)
    return x
