"""Compare outputs as KernelBench's `allclose` does, in chunks, with one synchronisation each."""

import math
from collections.abc import Iterator, Sequence

import torch

_CHUNK_ELEMENTS = 2**25


def margin(
    reference: Sequence[torch.Tensor], candidate: Sequence[torch.Tensor], device: torch.device
) -> float:
    """The smallest atol = rtol at which `allclose(reference, candidate)` passes. NaN never passes."""
    if [x.shape for x in reference] != [x.shape for x in candidate]:
        return math.inf
    worst = []
    for pair in zip(reference, candidate, strict=True):
        dtype = torch.float32 if all(x.dtype == torch.float32 for x in pair) else torch.float64
        for chunks in _chunks(*pair):
            r, c = (chunk.to(device).to(dtype) for chunk in chunks)
            needed = (r - c).abs_().div_(c.abs().add_(1))
            # Equal infinities pass.
            worst.append(needed.masked_fill_(r == c, 0).amax())
    largest = _gathered(worst).amax().item()
    return math.inf if math.isnan(largest) else largest


def extremes(outputs: Sequence[torch.Tensor]) -> tuple[float, float]:
    """The least and the greatest value. Both are NaN if any value is."""
    ends = [end for x in outputs for (chunk,) in _chunks(x) for end in (chunk.amin(), chunk.amax())]
    values = _gathered(ends)
    return values.amin().item(), values.amax().item()


def constant_margin(constant: float, least: float, greatest: float) -> float:
    """The margin of a candidate that returns one value, against a reference with these extremes."""
    if least == greatest == constant:
        return 0.0
    needed = max(greatest - constant, constant - least) / (1 + abs(constant))
    return math.inf if math.isnan(needed) else needed


def _gathered(scalars: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([x.to(scalars[0].device, torch.float64) for x in scalars]).cpu()


def _chunks(*tensors: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Split tensors of one shape into matching views. Flattening would copy any that is not contiguous."""
    first = tensors[0]
    if first.numel() <= _CHUNK_ELEMENTS:
        yield tensors
        return
    dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
    step = max(1, first.shape[dim] * _CHUNK_ELEMENTS // first.numel())
    for parts in zip(*(x.split(step, dim) for x in tensors), strict=True):
        yield from _chunks(*parts)
