"""Make a forward pass's random numbers repeat, in any dtype, so that two runs of it can be compared."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

_LIKE = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}


def seeded_draw(
    sampler: Callable[..., torch.Tensor], shape: Sequence[int], seed: int, device: torch.device
) -> torch.Tensor:
    return sampler(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


class RepeatingDraws(TorchFunctionMode):
    """Dropout, `rand` and `randn` take their numbers from `draw`, each call with a seed of its own."""

    def __init__(self, draw: Callable[..., torch.Tensor] = seeded_draw, first_seed: int = 0) -> None:
        super().__init__()
        self._draw, self._seeds = draw, itertools.count(first_seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            x, kept = args[0], 1 - kwargs["p"]
            dropped = x * ((self._next(torch.rand, x.shape, x.device) < kept).to(x.dtype) / kept)
            return x.copy_(dropped) if kwargs["inplace"] else dropped
        if func in _LIKE:
            return self._next(_LIKE[func], args[0].shape, args[0].device)
        if func in (torch.rand, torch.randn):
            shape = kwargs.get("size") or (args[0] if args and not isinstance(args[0], int) else args)
            return self._next(func, shape, torch.device(kwargs.get("device") or "cpu"))
        return func(*args, **kwargs)

    def _next(self, sampler: Callable[..., torch.Tensor], shape: Sequence[int], device: torch.device) -> Any:
        return self._draw(sampler, list(shape), next(self._seeds), device)
