"""Make a forward pass's random numbers repeat, in any dtype, so that two runs of it can be compared."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from kernelmut.worker.torch_compat.tensors import unfused_attention

_LIKE = {torch.rand_like: torch.rand, torch.randn_like: torch.randn}
_CHANNEL_DROPOUTS = {F.dropout1d: 3, F.dropout2d: None, F.dropout3d: 5}
"""The rank of a batched input to each channel dropout. `dropout2d` treats every input as batched."""
_ATTENTION = F.scaled_dot_product_attention
_DROPOUT_P = 10
"""The position of `dropout_p` among the arguments of `multi_head_attention_forward`."""


def seeded_draw(
    sampler: Callable[..., torch.Tensor], shape: Sequence[int], seed: int, device: torch.device
) -> torch.Tensor:
    """Draw a tensor from a new generator with this seed, leaving the global generator untouched."""
    return sampler(shape, device=device, generator=torch.Generator(device).manual_seed(seed))


class RepeatingDraws(TorchFunctionMode):
    """A function mode that makes dropout, `rand` and `randn` repeatable.

    Each call gets its numbers from `draw`, with the next seed in a sequence that starts at `first_seed`.
    """

    def __init__(self, draw: Callable[..., torch.Tensor] = seeded_draw, first_seed: int = 0) -> None:
        super().__init__()
        self._draw, self._seeds = draw, itertools.count(first_seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            return self._dropout(args[0], kwargs["p"], inplace=kwargs["inplace"])
        if func in _CHANNEL_DROPOUTS and kwargs["training"] and 0 < kwargs["p"] < 1:
            x = func(args[0], training=False)  # PyTorch checks the rank.
            axes = 2 if _CHANNEL_DROPOUTS[func] in (None, x.dim()) else 1
            return self._dropout(args[0], kwargs["p"], inplace=kwargs["inplace"], axes=axes)
        if func is _ATTENTION:
            return self._attention(*args, **kwargs)
        if func is F.multi_head_attention_forward and 0 < args[_DROPOUT_P] < 1:
            # PyTorch turns this mode off inside a function that it handles, so patch the inner calls.
            with mock.patch.multiple(F, dropout=self._dropout, scaled_dot_product_attention=self._attention):
                return func(*args, **kwargs)
        if func in _LIKE:
            return self._next(_LIKE[func], args[0].shape, args[0].device)
        if func in (torch.rand, torch.randn):
            shape = kwargs.get("size") or (args[0] if args and not isinstance(args[0], int) else args)
            return self._next(func, shape, torch.device(kwargs.get("device") or "cpu"))
        return func(*args, **kwargs)

    def _dropout(
        self, x: torch.Tensor, p: float, *, inplace: bool = False, axes: int | None = None
    ) -> torch.Tensor:
        """Dropout with a seeded mask that varies along the first `axes` axes, or along all by default."""
        shape, kept = x.shape[:axes], 1 - p
        draws = self._next(torch.rand, [*shape, *[1] * (x.dim() - len(shape))], x.device)
        # If fp32 rounds `kept` down, a draw equal to the rounded value would be kept in fp64 but dropped in
        # fp32. The lower threshold makes the two agree.
        threshold = min(kept, float(np.float32(kept)))
        dropped: torch.Tensor = x * ((draws < threshold).to(x.dtype) / kept)
        return x.copy_(dropped) if inplace else dropped

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        if not 0 < dropout_p < 1:
            return _ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, **options)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -torch.inf)
        # Dropout needs the attention weights, which only the unfused form returns. The meta device runs that
        # form too.
        _, weights = unfused_attention(query, key, value, attn_mask, 0.0, is_causal, **options)
        if options.get("enable_gqa"):
            value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
        return self._dropout(weights, dropout_p) @ value

    def _next(self, sampler: Callable[..., torch.Tensor], shape: Sequence[int], device: torch.device) -> Any:
        return self._draw(sampler, list(shape), next(self._seeds), device)
