"""Quantisation to fp8 and int8, and products of quantised matrices."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from independent.linear_algebra import Product, with_every_product
from independent.orders import Implementation

FP8 = torch.float8_e4m3fn


def _by_blocks(
    to_codes: Callable[[Tensor, Tensor], Tensor], x: Tensor, *, span: int, eps: float
) -> tuple[Tensor, Tensor]:
    """`to_codes` takes a block and the largest magnitude in each of its rows."""
    blocks = x.split(span, 1)
    peaks = [torch.linalg.vector_norm(block, torch.inf, 1, keepdim=True).clamp_min(eps) for block in blocks]
    return torch.cat(list(map(to_codes, blocks, peaks)), 1).to(FP8), torch.cat(peaks, 1) * (1 / 448)


def _by_reciprocal(block: Tensor, peak: Tensor) -> Tensor:
    return (block * (448 / peak)).clamp(-448, 448)


def _by_normalising_first(block: Tensor, peak: Tensor) -> Tensor:
    return block / peak * 448


def _by_nearest_code(block: Tensor, peak: Tensor) -> Tensor:
    """A search among the codes, which breaks a tie towards zero."""
    codes = torch.arange(127, dtype=torch.uint8, device=block.device).view(FP8).float()
    return codes[
        torch.bucketize(448 * block.abs().contiguous() / peak, (codes[1:] + codes[:-1]) / 2)
    ].copysign(block)


def int8_by_reciprocal(x: Tensor, scales: Tensor) -> Tensor:
    return (x * scales.reciprocal()).clamp(-128, 127).round().to(torch.int8)


def int8_with_ties_away_from_zero(x: Tensor, scales: Tensor) -> Tensor:
    return (x / scales + 0.5 * x.sign()).clamp(-128, 127).to(torch.int8)


def int8_by_search(x: Tensor, scales: Tensor) -> Tensor:
    boundaries = torch.arange(-127.5, 127, device=x.device)
    return (torch.bucketize((x / scales).contiguous(), boundaries) - 128).to(torch.int8)


def fp8_matmul(
    product: Product, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor, *, span: int
) -> Tensor:
    """The codes of each block are multiplied, and their product is scaled."""
    by_column = b_scales.repeat_interleave(span, 0)[: len(b)]
    blocks = zip(a.float().split(span, 1), b.float().split(span, 1), a_scales.T, by_column.T, strict=True)
    return torch.stack([product(x, y.T) * s.outer(t) for x, y, s, t in blocks]).sum(0)


def _nibbles(words: Tensor) -> Tensor:
    """The 4-bit fields along the last axis, read from the words' bytes."""
    octets = words.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([octets % 16, octets // 16], -1).view(len(words), -1).float()


def w4a16_matmul(
    product: Product, x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor, *, group_size: int
) -> Tensor:
    """Each group's product is taken on integers, and scaled afterwards."""
    codes = _nibbles(packed.T).T.split(group_size)
    groups = zip(x.split(group_size, 1), codes, _nibbles(zeros), scales, strict=True)
    return torch.stack([product(part, code - zero) * scale for part, code, zero, scale in groups]).sum(0)


INDEPENDENT: dict[str, list[Implementation]] = {
    "fp8_quantise": [
        partial(_by_blocks, to_codes)
        for to_codes in (_by_reciprocal, _by_normalising_first, _by_nearest_code)
    ],
    "int8_quantise": [int8_by_reciprocal, int8_with_ties_away_from_zero, int8_by_search],
    "fp8_matmul": with_every_product(fp8_matmul),
    "w4a16_matmul": with_every_product(w4a16_matmul),
}
