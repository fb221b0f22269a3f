"""Running sums and products, and the minimum along an axis."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation, chunked_scan, doubling_scan, sequential_scan

Scan = Callable[[Tensor], Tensor]

_PRODUCT_CHUNK = 13  # A prime, and short enough that the short probes of a product have several.


def _by_every_scan(formula: Implementation) -> list[Implementation]:
    variants: list[Implementation] = []
    for scan in (sequential_scan, doubling_scan, chunked_scan):
        variant = partial(formula, scan)
        vars(variant)["__name__"] = f"{formula.__name__}_with_{scan.__name__}"
        variants.append(variant)
    return variants


def reverse_cumsum(scan: Scan, x: Tensor) -> Tensor:
    return scan(x.flip(1)).flip(1)


def reverse_cumsum_from_the_total(x: Tensor) -> Tensor:
    prefixes = x.cumsum(1)
    return prefixes[:, -1:] - prefixes + x


def exclusive_cumsum(scan: Scan, x: Tensor) -> Tensor:
    return scan(F.pad(x, (1, 0)))[:, :-1]


def exclusive_cumsum_by_subtraction(x: Tensor) -> Tensor:
    return x.cumsum(1) - x


def masked_cumsum(scan: Scan, x: Tensor, mask: Tensor) -> Tensor:
    return scan(torch.where(mask, x, 0))


def sequential_cumprod(x: Tensor) -> Tensor:
    # NumPy stays in the array's own dtype, where PyTorch widens on a CPU.
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.cumprod(x.cpu().numpy(), axis=-1)).to(x.device)


def doubling_cumprod(x: Tensor) -> Tensor:
    distance = 1
    while distance < x.shape[1]:
        x = x * F.pad(x[:, :-distance], (distance, 0), value=1)
        distance *= 2
    return x


def chunked_cumprod(x: Tensor) -> Tensor:
    chunks = [torch.ones_like(x[:, :1])]
    for chunk in torch.split(x, _PRODUCT_CHUNK, dim=1):
        chunks.append(chunks[-1][:, -1:] * sequential_cumprod(chunk))
    return torch.cat(chunks[1:], dim=1)


def cumprod_by_logarithms(x: Tensor) -> Tensor:
    return x.sign().cumprod(1) * x.abs().log().cumsum(1).exp()


def min_by_sorting(x: Tensor) -> Tensor:
    return x.sort(dim=1).values[:, 0]


def min_by_negated_maximum(x: Tensor) -> Tensor:
    return -(-x).amax(1)


def min_by_running_minimum(x: Tensor) -> Tensor:
    return x.cummin(1).values[:, -1]


def argmin_by_stable_sort(x: Tensor) -> Tensor:
    # Adding zero turns -0 into +0, which a radix sort would tell apart.
    return (x + 0.0).argsort(dim=1, stable=True)[:, 0]


def argmin_by_negated_argmax(x: Tensor) -> Tensor:
    return (-x).argmax(1)


def argmin_by_counting_greater_prefixes(x: Tensor) -> Tensor:
    running = x.cummin(1).values
    return (running > running[:, -1:]).sum(1)


INDEPENDENT: dict[str, list[Implementation]] = {
    "reverse_cumsum": [*_by_every_scan(reverse_cumsum), reverse_cumsum_from_the_total],
    "exclusive_cumsum": [*_by_every_scan(exclusive_cumsum), exclusive_cumsum_by_subtraction],
    "masked_cumsum": _by_every_scan(masked_cumsum),
    "cumprod": [sequential_cumprod, doubling_cumprod, chunked_cumprod, cumprod_by_logarithms],
    "min_reduction": [min_by_sorting, min_by_negated_maximum, min_by_running_minimum],
    "argmin": [argmin_by_stable_sort, argmin_by_negated_argmax, argmin_by_counting_greater_prefixes],
}
