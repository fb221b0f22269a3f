"""Comparisons in plain PyTorch, which run on the CPU and define what the GPU's fused kernels compute.

A comparison yields fp64 numbers, called readings. It combines them with those already in `out`, by maximum or
by sum, so several outputs can share one `out`.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from kernelmut.matrix.rows import MARGIN_RTOLS
from kernelmut.spec.allowance import Allowance
from kernelmut.spec.protocols.comparison import EITHER_EPSILON, Comparison, Side
from kernelmut.worker.low_bit import is_code

CHECKSUM_MULTIPLIER = 0x61C88647
_SMALL_OUTPUT = 2**20


class ExpectedOutput(NamedTuple):
    """One output's exact value, the scale of its rows, and PyTorch's own result."""

    exact: torch.Tensor
    row_scale: torch.Tensor
    """For each row along the last axis: its RMS, plus the working dtype's smallest normal number."""
    control: torch.Tensor

    @classmethod
    def of(cls, exact: torch.Tensor, control: torch.Tensor) -> "ExpectedOutput":
        rows = exact.double().reshape(-1, max(1, exact.shape[-1]) if exact.dim() else 1)
        # Only a large output tries without `nan_to_num` first, which saves a copy but waits for the device.
        norms = torch.linalg.vector_norm(rows, dim=1) if rows.numel() > _SMALL_OUTPUT else None
        if norms is None or not norms.isfinite().all():
            norms = torch.linalg.vector_norm(rows.nan_to_num(0, 0, 0), dim=1)
        tiny = 1 if is_code(control.dtype) else torch.finfo(control.dtype).tiny
        return cls(rows, norms / math.sqrt(rows.shape[1]) + tiny, control)


def against_exact(
    out: torch.Tensor, candidate: torch.Tensor, expected: ExpectedOutput, allowed: Allowance
) -> None:
    values = candidate.double().reshape(expected.exact.shape)
    distance = distance_between(values, expected.exact)
    if is_code(expected.control.dtype):
        distance = torch.where(distance > 0, math.inf, 0)
    scale = finite_size(expected.exact) + expected.row_scale[:, None]
    wrong = distance > allowed.rtol * scale + allowed.atol
    from_control = distance_between(values, expected.control.double().reshape(values.shape))
    _raise_to(out, [distance / scale, wrong, from_control / (1 + finite_size(values))])


def against_reference(
    out: torch.Tensor,
    candidate: torch.Tensor,
    reference: torch.Tensor,
    relative_to: Side,
    tolerances: Sequence[tuple[float, float]],
    *,
    detailed: bool = False,
) -> None:
    """Record in `out` the margins, and whether `allclose` fails at each `(atol, rtol)`. Any NaN fails."""
    steps = (_ordinals(candidate) - _ordinals(reference)).abs()
    candidate, reference = candidate.float(), reference.float()
    other, base = (reference, candidate) if relative_to == "candidate" else (candidate, reference)
    distance = torch.where(base.isnan(), math.inf, distance_between(base, other))
    size, reference_size = finite_size(base), finite_size(reference)
    margins = [
        distance / (1 + size),
        *((distance - rtol * size).clamp(min=0) for rtol in MARGIN_RTOLS),
        torch.where((reference_size > 0) & detailed, distance / reference_size, 0),
        torch.where((distance < math.inf) & detailed, steps, 0),
        reference_size,
        candidate.abs().nan_to_num(nan=math.inf, posinf=math.inf),
    ]
    _raise_to(out, [*margins, *(~torch.isclose(other, base, rtol, atol) for atol, rtol in tolerances)])


def count_failures(
    out: torch.Tensor, candidate: torch.Tensor, reference: torch.Tensor, check: Comparison
) -> None:
    """Add the number of elements that fail `check` to `out`.

    It adds infinity if the check forbids any NaN or Inf, and the reference has one.
    """
    candidate, reference = candidate.float(), reference.float()
    size = finite_size(candidate if check.relative_to == "candidate" else reference)
    if check.rule == "either":
        allowed = (check.rtol * (size + EITHER_EPSILON)).clamp(min=check.atol)
    else:
        allowed = check.atol + check.rtol * size
    failed = distance_between(candidate, reference) > allowed
    if check.non_finite != "must-match":
        failed |= candidate.isnan()
    forbidden = check.non_finite == "any-fails" and not reference.isfinite().all()
    out += math.inf if forbidden else failed.sum()


def checksum(out: torch.Tensor, words: torch.Tensor, fill: int, skipped: tuple[int, int]) -> None:
    """Add a checksum of `words` to the int64 in `out`.

    It is a position-weighted sum over the words that differ from `fill`, outside the range `skipped`.
    """
    array = words.numpy()
    positions = np.flatnonzero(array != fill)
    positions = positions[(positions < skipped[0]) | (positions >= skipped[1])]
    changes = (array[positions] ^ np.int32(fill)).astype(np.int64)
    weights = (positions.astype(np.int32) * np.int32(CHECKSUM_MULTIPLIER)) | 1
    out += int((changes * weights).sum())


def restore(out: torch.Tensor, words: torch.Tensor, pristine: torch.Tensor, fill: int) -> None:
    """Reset `words` to `pristine` followed by `fill`, and set the int64 in `out` to 1 if they differed."""
    head, rest = words[: len(pristine)], words[len(pristine) :]
    # `aminmax` makes one pass and no temporary, so it is three times as fast as comparing each word.
    if not np.array_equal(head.numpy(), pristine.numpy()) or any(each != fill for each in rest.aminmax()):
        head.copy_(pristine)
        rest.fill_(fill)
        out.fill_(1)


def distance_between(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """The elementwise absolute difference.

    It is 0 where both are NaN or the same infinity, and infinite at any other NaN or infinity.
    """
    same = (a == b) | (a.isnan() & b.isnan())
    return torch.where(same, 0, (a - b).abs().nan_to_num(nan=math.inf, posinf=math.inf))


def _ordinals(values: torch.Tensor) -> torch.Tensor:
    """Number the values of a dtype so that neighbouring values get neighbouring integers."""
    if values.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return values.double()
    bits = values.view(torch.int32 if values.dtype == torch.float32 else torch.int16)
    return torch.where(bits < 0, torch.iinfo(bits.dtype).min - bits, bits).double()


def finite_size(values: torch.Tensor) -> torch.Tensor:
    """The absolute values, with 0 for NaN and infinity."""
    return values.abs().nan_to_num(nan=0, posinf=0)


def _raise_to(out: torch.Tensor, elementwise: Sequence[torch.Tensor]) -> None:
    if elementwise[0].numel():
        torch.maximum(out, torch.stack([values.max().double() for values in elementwise]), out=out)
