"""The comparisons of `measures`, each fused into one pass over GPU memory that never waits for the host."""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from kernelmut.spec.allowance import Allowance
from kernelmut.spec.protocols.comparison import EITHER_EPSILON, Comparison, Side
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.oracle.measures import CHECKSUM_MULTIPLIER, ExpectedOutput

_BLOCK = 1024
_MOST_PROGRAMS = 2048
"""The largest grid. Each program loops over many blocks, so that few atomics contend at the end."""
_INF = tl.constexpr(float("inf"))


@triton.jit
def _distance(a, b):
    same = (a == b) | ((a != a) & (b != b))
    distance = tl.abs(a - b)
    return tl.where(same, 0.0, tl.where(distance == distance, distance, _INF))


@triton.jit
def _finite_size(values):
    return tl.where(tl.abs(values) < _INF, tl.abs(values), 0.0)


@triton.jit
def _ordinals(values):
    if values.dtype.primitive_bitwidth == 32:
        bits = values.to(tl.int32, bitcast=True)
        ordinals = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    else:
        bits = values.to(tl.int16, bitcast=True).to(tl.int32)
        ordinals = tl.where(bits < 0, -(bits & 0x7FFF), bits)
    return ordinals


@triton.jit
def _steps_between(a, b):
    """The distance between two floats in ULPs. It is unsigned, since it may not fit in int32."""
    first, second = _ordinals(a), _ordinals(b)
    high, low = tl.maximum(first, second), tl.minimum(first, second)
    return high.to(tl.uint32, bitcast=True) - low.to(tl.uint32, bitcast=True)


@triton.jit
def _raise_to(out_ptr, lanes):
    # Non-negative floats have the same order as their bit patterns, so an integer max works.
    largest = tl.max(lanes, axis=0).to(tl.float64)
    tl.atomic_max(out_ptr.to(tl.pointer_type(tl.int64)), largest.to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=["out_ptr", "n", "row_length"])
def _exact_kernel(
    out_ptr,
    candidate_ptr,
    exact_ptr,
    row_scale_ptr,
    control_ptr,
    n: tl.int64,
    row_length: tl.int64,
    rtol,
    atol,
    CODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    error = tl.zeros([BLOCK], tl.float64)
    wrong = tl.zeros([BLOCK], tl.float64)
    tolerance = tl.zeros([BLOCK], tl.float64)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, n, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        mask = offsets < n
        values = tl.load(candidate_ptr + offsets, mask, 0).to(tl.float64)
        exact = tl.load(exact_ptr + offsets, mask, 0)
        control = tl.load(control_ptr + offsets, mask, 0).to(tl.float64)
        scale = _finite_size(exact) + tl.load(row_scale_ptr + offsets // row_length, mask, 1)
        distance = _distance(values, exact)
        if CODES:
            distance = tl.where(distance > 0, _INF, distance)
        error = tl.maximum(error, distance / scale)
        wrong = tl.where(distance > rtol * scale + atol, 1.0, wrong)
        tolerance = tl.maximum(tolerance, _distance(values, control) / (1 + _finite_size(values)))
    _raise_to(out_ptr, error)
    _raise_to(out_ptr + 1, wrong)
    _raise_to(out_ptr + 2, tolerance)


@triton.jit(do_not_specialize=["out_ptr", "n"])
def _reference_kernel(
    out_ptr,
    candidate_ptr,
    reference_ptr,
    tolerances_ptr,
    n: tl.int64,
    CHECKS: tl.constexpr,
    RELATIVE_TO_CANDIDATE: tl.constexpr,
    DETAILED: tl.constexpr,
    HAS_ULPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    zeros = tl.zeros([BLOCK], tl.float32)
    tolerance, relative, reference_scale, candidate_scale = zeros, zeros, zeros, zeros
    atol_0, atol_5, atol_4, atol_3, atol_2, atol_1 = zeros, zeros, zeros, zeros, zeros, zeros
    ulps = tl.zeros([BLOCK], tl.uint32)
    failed = tl.zeros([BLOCK], tl.int32)
    for block in range(tl.program_id(0).to(tl.int64), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        offsets = block * BLOCK + tl.arange(0, BLOCK)
        # Only unmasked loads are vectorised.
        if (block + 1) * BLOCK <= n:
            stored_candidate = tl.load(candidate_ptr + offsets)
            stored_reference = tl.load(reference_ptr + offsets)
        else:
            stored_candidate = tl.load(candidate_ptr + offsets, offsets < n, 0)
            stored_reference = tl.load(reference_ptr + offsets, offsets < n, 0)
        candidate, reference = stored_candidate.to(tl.float32), stored_reference.to(tl.float32)
        distance = tl.abs(candidate - reference)
        distance = tl.where(candidate == reference, 0.0, tl.where(distance == distance, distance, _INF))
        reference_size = _finite_size(reference)
        size = _finite_size(candidate) if RELATIVE_TO_CANDIDATE else reference_size
        tolerance = tl.maximum(tolerance, distance / (1 + size))
        atol_0 = tl.maximum(atol_0, distance)
        atol_5 = tl.maximum(atol_5, distance - 1e-5 * size)
        atol_4 = tl.maximum(atol_4, distance - 1e-4 * size)
        atol_3 = tl.maximum(atol_3, distance - 1e-3 * size)
        atol_2 = tl.maximum(atol_2, distance - 1e-2 * size)
        atol_1 = tl.maximum(atol_1, distance - 1e-1 * size)
        if DETAILED:
            relative = tl.maximum(relative, tl.where(reference_size > 0, distance / reference_size, 0.0))
        if DETAILED and HAS_ULPS:
            steps = _steps_between(stored_candidate, stored_reference)
            ulps = tl.where((distance < _INF) & (steps > ulps), steps, ulps)
        reference_scale = tl.maximum(reference_scale, reference_size)
        candidate_scale = tl.maximum(
            candidate_scale, tl.where(candidate == candidate, tl.abs(candidate), _INF)
        )
        for check in tl.static_range(CHECKS):
            allowed = tl.load(tolerances_ptr + 2 * check) + tl.load(tolerances_ptr + 2 * check + 1) * size
            failed |= (distance > allowed).to(tl.int32) << check
    _raise_to(out_ptr, tolerance)
    _raise_to(out_ptr + 1, atol_0)
    _raise_to(out_ptr + 2, atol_5)
    _raise_to(out_ptr + 3, atol_4)
    _raise_to(out_ptr + 4, atol_3)
    _raise_to(out_ptr + 5, atol_2)
    _raise_to(out_ptr + 6, atol_1)
    if DETAILED:
        _raise_to(out_ptr + 7, relative)
        _raise_to(out_ptr + 8, ulps.to(tl.float64) if HAS_ULPS else atol_0)
    _raise_to(out_ptr + 9, reference_scale)
    _raise_to(out_ptr + 10, candidate_scale)
    for check in tl.static_range(CHECKS):
        _raise_to(out_ptr + 11 + check, (failed >> check) & 1)


@triton.jit(do_not_specialize=["out_ptr", "n", "to_candidate", "either", "nans_match", "finite_reference"])
def _count_kernel(
    out_ptr,
    candidate_ptr,
    reference_ptr,
    n: tl.int64,
    atol,
    rtol,
    to_candidate: tl.int32,
    either: tl.int32,
    nans_match: tl.int32,
    finite_reference: tl.int32,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
):
    failures = tl.zeros([BLOCK], tl.float32)
    for start in range(tl.program_id(0).to(tl.int64) * BLOCK, n, tl.num_programs(0) * BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        candidate = tl.load(candidate_ptr + offsets, offsets < n, 0).to(tl.float32)
        reference = tl.load(reference_ptr + offsets, offsets < n, 0).to(tl.float32)
        size = _finite_size(tl.where(to_candidate != 0, candidate, reference))
        allowed = tl.where(either != 0, tl.maximum(rtol * (size + EPSILON), atol), atol + rtol * size)
        failed = (_distance(candidate, reference) > allowed) | ((candidate != candidate) & (nans_match == 0))
        is_finite = tl.abs(reference) < _INF
        failures += tl.where(is_finite | (finite_reference == 0), failed.to(tl.float32), _INF)
    tl.atomic_add(out_ptr, tl.sum(failures.to(tl.float64), axis=0), sem="relaxed")


@triton.jit(do_not_specialize=["out_ptr", "blocks", "fill", "skip_from", "skip_to"])
def _checksum_kernel(
    out_ptr,
    words_ptr,
    blocks: tl.int64,
    fill: tl.int32,
    skip_from: tl.int64,
    skip_to: tl.int64,
    MULTIPLIER: tl.constexpr,
    BLOCK: tl.constexpr,
):
    total = tl.zeros([BLOCK], tl.int64)
    for block in range(tl.program_id(0).to(tl.int64), blocks, tl.num_programs(0)):
        start = block * BLOCK
        if (start < skip_from) | (start + BLOCK > skip_to):
            offsets = start + tl.arange(0, BLOCK)
            changes = tl.load(words_ptr + offsets) ^ fill
            weights = (offsets.to(tl.int32) * MULTIPLIER) | 1
            total += changes.to(tl.int64) * weights.to(tl.int64)
    tl.atomic_add(out_ptr, tl.sum(total, axis=0), sem="relaxed")


@triton.jit(do_not_specialize=["out_ptr", "pristine_length", "fill"])
def _restore_kernel(
    out_ptr, words_ptr, pristine_ptr, pristine_length: tl.int32, fill: tl.int32, BLOCK: tl.constexpr
):
    start = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = start + tl.arange(0, BLOCK)
    expected = tl.zeros([BLOCK], tl.int32) + fill
    if start < pristine_length:
        expected = tl.load(pristine_ptr + offsets, offsets < pristine_length, fill)
    if tl.max((tl.load(words_ptr + offsets) != expected).to(tl.int32), axis=0) != 0:
        tl.store(words_ptr + offsets, expected)
        tl.store(out_ptr, 1)


def against_exact(
    out: torch.Tensor, candidate: torch.Tensor, expected: ExpectedOutput, allowed: Allowance
) -> None:
    exact, row_scale, control = expected
    n, operands = candidate.numel(), (_loadable(candidate), exact, row_scale, computable(control))
    _exact_kernel[_grid(n)](
        out, *operands, n, exact.shape[1], *allowed, is_code(control.dtype), _BLOCK, num_warps=8
    )


def against_reference(
    out: torch.Tensor,
    candidate: torch.Tensor,
    reference: torch.Tensor,
    relative_to: Side,
    tolerances: Sequence[tuple[float, float]],
    *,
    detailed: bool = False,
) -> None:
    n = candidate.numel()
    _reference_kernel[_grid(n)](
        out,
        _loadable(candidate),
        computable(reference),
        _on_device(tuple(tolerances), out.device),
        n,
        len(tolerances),
        relative_to == "candidate",
        detailed,
        candidate.is_floating_point() and candidate.element_size() in (2, 4),
        _BLOCK,
        # The detailed margins need more registers per element, which would lower occupancy. Twice the warps
        # halves each thread's elements.
        num_warps=8 if detailed else 4,
        maxnreg=128,
        # No fused multiply-add: `allclose` rounds the product before it adds, and the verdicts must match.
        enable_fp_fusion=False,
    )


def count_failures(
    out: torch.Tensor, candidate: torch.Tensor, reference: torch.Tensor, check: Comparison
) -> None:
    n = candidate.numel()
    flags = (
        check.relative_to == "candidate",
        check.rule == "either",
        check.non_finite == "must-match",
        check.non_finite == "any-fails",
    )
    _count_kernel[_grid(n)](
        out,
        _loadable(candidate),
        computable(reference),
        n,
        float(check.atol),
        float(check.rtol),
        *map(int, flags),
        EITHER_EPSILON,
        _BLOCK,
        num_warps=8,
        enable_fp_fusion=False,
    )


def checksum(out: torch.Tensor, words: torch.Tensor, fill: int, skipped: tuple[int, int]) -> None:
    """Add the checksum of `words` to `out`.

    The length of `words` must be a multiple of `4 * _BLOCK`, and the words in the range `skipped` must equal
    `fill`.
    """
    blocks = len(words) // (4 * _BLOCK)
    _checksum_kernel[(min(blocks, _MOST_PROGRAMS),)](
        out, words, blocks, fill, *skipped, CHECKSUM_MULTIPLIER, 4 * _BLOCK, num_warps=8
    )


def restore(out: torch.Tensor, words: torch.Tensor, pristine: torch.Tensor, fill: int) -> None:
    """The GPU form of `measures.restore`. The length of `words` must be a multiple of `4 * _BLOCK`."""
    _restore_kernel[(len(words) // (4 * _BLOCK),)](
        out, words, pristine, len(pristine), fill, 4 * _BLOCK, num_warps=8
    )


def _loadable(x: torch.Tensor) -> torch.Tensor:
    """The tensor as the kernels read it: contiguous, and not in an 8-bit float, which older GPUs lack."""
    return computable(x).contiguous()


def _grid(n: int) -> tuple[int]:
    return (min(-(-n // _BLOCK), _MOST_PROGRAMS),)


@functools.cache
def _on_device(tolerances: tuple[tuple[float, float], ...], device: torch.device) -> torch.Tensor:
    return torch.tensor(tolerances or [(0, 0)], dtype=torch.float32, device=device)
