"""Make a probe huge by stacking copies of its inputs, so that its answer is known without the reference.

If the reference treats two stacked copies as two calls, the last of any number of copies must give the result
of a single call. Which inputs to stack is found by trial, so this needs no schema of their sizes.
"""

import dataclasses
import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import torch

from kernelmut.worker.failures import lacks_memory
from kernelmut.worker.low_bit import computable
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.exact import Reference

_SEARCH_SECONDS = 3.0
_MOST_ANCHORS = 3
_GROSS_ERROR = 2**-5
"""The share of an output's largest value that counts as a difference. Rounding gives far less."""
_FACTORS = (1, 2, 0.5)
"""What two copies may do to a result: nothing, double a sum over the rows, or halve a mean's gradient."""


class Stacking(NamedTuple):
    """Which inputs are stacked, by position, and along which axis."""

    stacked: Collection[int]
    indices: int | None = None
    """An input that indexes the stacked ones, and is made to point into their last copy.

    Their other copies are then zeros. Without an index, all copies are equal.
    """
    step: int = 0
    """What one copy adds to the index."""
    by_columns: bool = False
    """Whether the copies lie along the last axis, and not the first."""

    def fits(self, inputs: Sequence[torch.Tensor], copies: int) -> bool:
        """Whether the index's dtype can point into the last of this many copies."""
        return self.indices is None or copies * self.step <= torch.iinfo(inputs[self.indices].dtype).max

    def applied(self, reference: Reference, copies: int) -> Reference:
        inputs = list(reference.inputs)
        for at in self.stacked:
            x = inputs[at]
            if self.by_columns:
                inputs[at] = x.repeat(*[1] * (x.dim() - 1), copies)
                continue
            stack = x.new_zeros((copies, *x.shape))
            (stack if self.indices is None else stack[-1]).copy_(x)
            inputs[at] = stack.flatten(0, 1)
        if self.indices is not None:
            # A negative index may mark padding, so it is kept.
            index = inputs[self.indices]
            inputs[self.indices] = torch.where(index < 0, index, index + (copies - 1) * self.step)
        return dataclasses.replace(reference, inputs=inputs)


class Growth(NamedTuple):
    """A stacking that the reference accepts, and what it does to the outputs."""

    stacking: Stacking
    grown: Collection[int]
    """The outputs that grow with each copy."""
    repeated: Collection[int]
    """The outputs whose last copy equals the result of a single call."""
    elements: int
    """What one copy adds to the largest input or output."""
    bytes: int
    """What one copy adds to all inputs and outputs."""

    def copies_for(self, elements: int, inputs: Sequence[torch.Tensor]) -> int:
        """The fewest copies with which the last row of the largest tensor starts past this many elements."""
        row = max(inputs[at].shape[-1] for at in self.stacking.stacked) if self.stacking.by_columns else 0
        return -(-elements // (self.elements - row)) + 1

    def wrong_values(self, single: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> int:
        """How many values in the outputs' last copy contradict the outputs of a single call."""
        wrong = 0
        for at, (expected, y) in enumerate(zip(single, outputs, strict=True)):
            if at in self.repeated and not y.is_meta:
                wrong += _differences(_last_copy(y, expected), expected)
            elif at in self.grown and not y.is_meta:
                wrong += int((_widened(_last_copy(y, expected)).isnan() & ~_widened(expected).isnan()).sum())
        return wrong


def find_growth(reference: Reference) -> Growth | None:
    """The first stacking under which the reference treats two copies as two calls, or None."""
    inputs, schema = reference.inputs, reference.substrate.tensors.values()
    free = [
        at
        for at, (x, tensor) in enumerate(zip(inputs, schema, strict=True))
        if x.dim() and x.numel() and x.is_contiguous() and not tensor.initialiser
    ]
    free.sort(key=lambda at: -inputs[at].numel())
    single = reference.in_working_dtype()
    deadline = time.monotonic() + _SEARCH_SECONDS
    ways = [_by_rows(inputs, free), _by_columns(inputs, free)]
    if free and any(_is_shuffled(x) and len(x) != len(inputs[free[0]]) for x in inputs):
        # The permutation orders chunks of rows. With more rows a kernel needs a longer one, even if the
        # reference does not, so columns are tried first.
        ways.reverse()
    for stacking in dict.fromkeys(itertools.chain(_by_index(inputs, free), *ways)):
        if time.monotonic() > deadline:
            break
        try:
            # On a GPU, an index out of range would end the CUDA context.
            with CheckingBounds():
                double = stacking.applied(reference, 2).in_working_dtype()
        except Exception as error:
            if lacks_memory(error):
                raise
            continue
        if growth := _growth_of(stacking, inputs, single, double):
            return growth
    return None


def _is_shuffled(x: torch.Tensor) -> bool:
    """Whether a tensor is a permutation other than the identity."""
    if x.dtype not in (torch.int32, torch.int64) or x.dim() != 1:
        return False
    in_order = torch.arange(len(x), dtype=x.dtype, device=x.device)
    return x.sort().values.equal(in_order) and not x.equal(in_order)


def _by_index(inputs: Sequence[torch.Tensor], free: Sequence[int]) -> Iterator[Stacking]:
    """The stackings that treat the largest input as a cache, of which a call uses only a few slots."""
    indices = [at for at in free if inputs[at].dtype in (torch.int32, torch.int64)]
    largest = [at for at in free if inputs[at].numel() == inputs[free[0]].numel()]
    for cache, index in itertools.product(largest, indices):
        shape, most = inputs[cache].shape, int(inputs[index].max())
        twins = frozenset(at for at in free if len(inputs[at]) == shape[0] and at not in indices)
        # An index may count pages, or the slots in them, which lie along some other axis.
        for step in sorted({shape[0] * slots for slots in (1, *shape[1:])}):
            if most < step and cache != index:
                yield from (Stacking(each, index, step) for each in (frozenset([cache]), twins))


def _by_rows(inputs: Sequence[torch.Tensor], free: Sequence[int]) -> Iterator[Stacking]:
    """The stackings that add rows to a large input, and to the inputs that may have to grow with it."""
    for anchor in free[:_MOST_ANCHORS]:
        as_long = [at for at in free if len(inputs[at]) == len(inputs[anchor])]
        for others in ([], as_long, free, *([at] for at in free)):
            yield Stacking(frozenset([anchor, *others]))


def _by_columns(inputs: Sequence[torch.Tensor], free: Sequence[int]) -> Iterator[Stacking]:
    """The stackings that widen the rows of the largest input. They serve where rows depend on each other."""
    if free and (largest := inputs[free[0]]).numel() > largest.shape[-1]:
        as_wide = [at for at in free if inputs[at].shape[-1] == largest.shape[-1]]
        yield from (Stacking(frozenset(each), by_columns=True) for each in (free[:1], as_wide))


def _growth_of(
    stacking: Stacking,
    inputs: Sequence[torch.Tensor],
    single: Sequence[torch.Tensor],
    double: Sequence[torch.Tensor],
) -> Growth | None:
    """What a stacking does, if the outputs for two copies follow from those for one."""
    if len(single) != len(double):
        return None
    grown, repeated = [], []
    for at, (one, two) in enumerate(zip(single, double, strict=True)):
        doubled = [(*one.shape[:a], 2 * one.shape[a], *one.shape[a + 1 :]) for a in range(one.dim())]
        if two.shape not in (one.shape, *doubled):
            return None
        factors = _FACTORS if stacking.indices is None else (1,)
        factor = next((each for each in factors if not _differences(_last_copy(two, one), one, each)), None)
        if factor is None:
            return None
        if two.shape != one.shape:
            grown.append(at)
        # A mean over all rows is equal too, but its rounding error grows with their number.
        if factor == 1 and (at in grown or stacking.indices is not None):
            repeated.append(at)
    if stacking.by_columns and not repeated:
        return None
    tensors = [*(inputs[at] for at in stacking.stacked), *(single[at] for at in grown)]
    return Growth(stacking, grown, repeated, max(x.numel() for x in tensors), sum(x.nbytes for x in tensors))


def _last_copy(y: torch.Tensor, single: torch.Tensor) -> torch.Tensor:
    return y[tuple(slice(whole - part, None) for whole, part in zip(y.shape, single.shape, strict=True))]


def _widened(y: torch.Tensor) -> torch.Tensor:
    y = computable(y)
    return y.to(torch.promote_types(y.dtype, torch.float32))


def _differences(y: torch.Tensor, expected: torch.Tensor, factor: float = 1) -> int:
    """How many values are far from `factor` times the expected ones. An integer may be off by one."""
    if not expected.numel():
        return 0
    dtype, expected = expected.dtype, _widened(expected) * factor
    allowed = float(dtype != torch.bool)
    if dtype.is_floating_point or dtype.is_complex:
        largest = float(expected.abs().nan_to_num(0, 0).max())
        allowed = largest * max(_GROSS_ERROR, 2 * torch.finfo(dtype).eps)
    return int((~torch.isclose(_widened(y), expected, rtol=0, atol=allowed, equal_nan=True)).sum())
