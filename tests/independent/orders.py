"""Orders of summation. Each works along the last axis."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Implementation = Callable[..., Tensor]
Summation = Callable[[Tensor], Tensor]

CHUNK = 97  # A prime, so that no kernel's tiles line up with it.


def sequential_scan(x: Tensor) -> Tensor:
    # NumPy adds one term at a time in the array's own dtype. PyTorch widens on a CPU and reorders on a GPU.
    return torch.from_numpy(np.cumsum(x.cpu().numpy(), axis=-1)).to(x.device)


def doubling_scan(x: Tensor) -> Tensor:
    distance = 1
    while distance < x.shape[-1]:
        x = x + F.pad(x[..., :-distance], (distance, 0))
        distance *= 2
    return x


def chunked_scan(x: Tensor) -> Tensor:
    within_chunks = sequential_scan(in_chunks(x, CHUNK))
    carries = F.pad(sequential_scan(within_chunks[..., -1]), (1, 0))[..., :-1]
    return (within_chunks + carries[..., None]).flatten(-2)[..., : x.shape[-1]]


def sequential_sum(x: Tensor) -> Tensor:
    # The same bits either way. Many short sums are far quicker side by side, and stay on their device.
    if x.numel() > 64 * x.shape[-1] ** 2:
        return reduce(torch.add, x.unbind(-1))
    return sequential_scan(x)[..., -1]


def reversed_sum(x: Tensor) -> Tensor:
    return sequential_sum(x.flip(-1))


def pairwise_sum(x: Tensor) -> Tensor:
    while x.shape[-1] > 1:
        pairs = in_chunks(x, 2)
        x = pairs[..., 0] + pairs[..., 1]
    return x[..., 0]


def chunked_sum(x: Tensor) -> Tensor:
    return sequential_sum(in_chunks(x, CHUNK).sum(-1))


def in_chunks(x: Tensor, size: int) -> Tensor:
    return torch.unflatten(F.pad(x, (0, -x.shape[-1] % size)), -1, (-1, size))


def in_every_order(formula: Implementation) -> list[Implementation]:
    """`formula` with each order of summation as its first argument, named after both."""
    variants: list[Implementation] = []
    for total in (sequential_sum, reversed_sum, pairwise_sum, chunked_sum):
        variant = partial(formula, total)
        vars(variant)["__name__"] = f"{formula.__name__}_with_{total.__name__}"
        variants.append(variant)
    return variants
