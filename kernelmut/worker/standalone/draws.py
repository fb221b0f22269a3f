"""Draw the tensors of a test."""

import base64
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kernelmut.worker.standalone.device import DEVICE


def tensor(
    draw: Callable[..., torch.Tensor],
    shape: Sequence[int],
    seed: int = 0,
    scale: float = 1.0,
    offset: float = 0.0,
    then: Sequence[Callable[..., torch.Tensor]] = (),
    dtype: torch.dtype = torch.float32,
    strides: Sequence[int] = (),
    padding: int = 0,
) -> torch.Tensor:
    """Draw a tensor that is the same on any device, amid bytes of `padding`."""
    strides = strides or torch.empty(shape, device="meta").stride()
    axes = list(zip(shape, strides, strict=True))
    distinct = [size if stride else min(size, 1) for size, stride in axes]
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    with torch.device("cpu"):
        values = draw(torch.empty(distinct), torch.Generator().manual_seed(seed))
    torch.set_default_dtype(usual)
    if values.is_floating_point():
        values = values * scale + offset
    for step in then:
        values = step(values)
    if dtype.is_floating_point and dtype.itemsize == 1:
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    margin, reach = 2**16, sum(size * stride for size, stride in axes)
    memory = torch.zeros(reach + 2 * margin, dtype=dtype, device=DEVICE)
    memory.view(torch.uint8).fill_(padding * (dtype != torch.bool))
    memory.as_strided(distinct, strides, margin).copy_(values)
    return memory.as_strided(shape, strides, margin).detach()


def given(*values: float) -> Callable[..., torch.Tensor]:
    """A draw of exactly these numbers, in row-major order."""
    dtype = torch.float64 if float in map(type, values) else torch.int64
    return lambda out, _: torch.tensor(values, dtype=dtype).view(out.shape)


def decoded(text: str, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """A draw of the elements whose bytes are in this Base64 text."""
    values = torch.frombuffer(bytearray(base64.b64decode(text)), dtype=dtype)
    values = values.double() if dtype.is_floating_point else values
    return lambda out, _: values.view(out.shape)


def codes(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    """A draw of any bits of an integer dtype, as in quantised or packed weights."""
    dtype = torch.int64 if dtype == torch.uint64 else dtype
    low = torch.iinfo(dtype).min
    return lambda out, rng: out.to(dtype).random_(low, None, generator=rng)


def zeros(out: torch.Tensor, _: torch.Generator) -> torch.Tensor:
    return out.zero_()


def full(value: float) -> Callable[..., torch.Tensor]:
    return lambda out, _: out.fill_(value)


def uniform(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.uniform_(generator=rng)


def normal(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.normal_(generator=rng)


def between(low: float, high: float) -> Callable[..., torch.Tensor]:
    return lambda out, rng: out.uniform_(low, high, generator=rng)


def integers(low: int, below: int) -> Callable[..., torch.Tensor]:
    return lambda out, rng: out.random_(low, below, generator=rng)


def in_int64(draw: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A draw of integers that are too large for fp32."""
    return lambda out, rng: draw(out.long(), rng)


def bits(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return codes(torch.int32)(out, rng)


def uniform_times_scalar(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return torch.rand((), generator=rng) * uniform(out, rng)


def constant(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.fill_(torch.randn((), generator=rng))


def ties(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return out.random_(-2, 3, generator=rng)


def sparse(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return normal(out, rng) * (torch.rand(out.shape, generator=rng) < 1 / 16)


def spikes(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    normal(out, rng)
    return out.where(torch.rand(out.shape, generator=rng) >= 1 / 64, out * 1e3)


def ramp(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    start = torch.rand((), generator=rng) / 8
    return torch.linspace(0, 1, out.numel()).view(out.shape) + start


def log_uniform(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    signs = normal(out, rng).sign()
    return signs * torch.pow(10, torch.rand(out.shape, generator=rng) * 6 - 3)


def row_scales(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    rows = (*out.shape[:1], *[1] * (out.dim() - 1))
    return normal(out, rng).mul_(10 ** (6 * torch.rand(rows, generator=rng) - 3))


def scattered(shape: Sequence[int], share: float, rng: torch.Generator) -> torch.Tensor:
    """A random mask of about `share` of the elements: the second, but not the first."""
    drawn = torch.empty(shape, dtype=torch.uint8, device=rng.device)
    chosen = drawn.random_(0, None, generator=rng) < round(256 * share)
    chosen.view(-1)[:2] = torch.tensor([False, True])[: chosen.numel()]
    return chosen


def logit_mask(shape: Sequence[int], rng: torch.Generator) -> torch.Tensor:
    """A mask of scattered elements and of whole tiles, which covers no whole line.

    The tiles are most of every second line along the longest axis.
    """
    mask: torch.Tensor = torch.atleast_1d(scattered(shape, 1 / 4, rng))
    lines = mask.movedim(max(range(mask.dim()), key=mask.size), -1)
    (lines[::2] if mask.dim() > 1 else lines)[..., : lines.shape[-1] * 3 // 4] = True
    for axis in range(mask.dim()):
        if mask.shape[axis] > 1:
            mask.select(axis, -1).fill_(False)
    return mask.view(shape)


def masked(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
    return normal(out, rng).masked_fill_(logit_mask(out.shape, rng), -math.inf)


def indices(below: int, sentinel: int) -> Callable[..., torch.Tensor]:
    """A draw of indices, about a quarter of which are the sentinel."""

    def draw(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        out.random_(0, below, generator=rng)
        return out.masked_fill_(scattered(out.shape, 1 / 4, rng), sentinel)

    return draw


def in_turn(*kinds: tuple[Any, float, float]) -> Callable[..., torch.Tensor]:
    """A draw whose rows cycle through these `(draw, scale, offset)` triples."""

    def draw(out: torch.Tensor, rng: torch.Generator) -> torch.Tensor:
        rows = torch.atleast_1d(out)
        for index, part in enumerate(rows.split(max(1, len(rows) // 32))):
            kind, scale, offset = kinds[index % len(kinds)]
            part.copy_(kind(part, rng) * scale + offset)
        return out

    return draw


def positive(x: torch.Tensor) -> torch.Tensor:
    return x.abs().clamp(min=2.0**-14)


def upper(x: torch.Tensor) -> torch.Tensor:
    return x.triu()


def lower(x: torch.Tensor) -> torch.Tensor:
    return x.tril()


def symmetric(x: torch.Tensor) -> torch.Tensor:
    return (x + x.mT) / 2


def softmax(x: torch.Tensor) -> torch.Tensor:
    return x.softmax(-1)


def ascending(x: torch.Tensor) -> torch.Tensor:
    return x.sort().values
