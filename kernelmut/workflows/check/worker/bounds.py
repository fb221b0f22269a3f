"""Raise on an out-of-range operand before it trips a device-side assert, which ruins the CUDA context."""

from collections.abc import Iterator
from typing import Any

import torch

from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, without_any_mode

_BY_TUPLE = ("index", "index_put", "_index_put_impl", "_unsafe_index")
_ALONG_AN_AXIS = (
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
)
_TABLES = ("embedding", "_embedding_bag", "_embedding_bag_forward_only")
LABEL_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")
BOUNDED = frozenset([*_BY_TUPLE, *_ALONG_AN_AXIS, *_TABLES, *LABEL_LOSSES, "take", "binary_cross_entropy"])


class CheckingBounds(EagerDispatchMode):
    """A dispatch mode that raises for an index or a probability that is out of range."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := operator_name(func)) in BOUNDED:
            # Hide these comparisons from other modes, which would record them as the reference's.
            with without_any_mode():
                for values, least, most in _ranges(name, args):
                    if not values.is_meta and not ((values >= least) & (values <= most)).all():
                        raise IndexError(f"{name} is given a value that is not from {least} to {most}")
        return func(*args, **kwargs or {})


def _ranges(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each bounded operand, with the least and the greatest value that it may hold."""
    x = torch.atleast_1d(args[0])
    if name in _BY_TUPLE:
        axis = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and axis < x.dim():
                yield index, -x.shape[axis], x.shape[axis] - 1
            axis += index.dim() if is_mask else 1
    elif name in _ALONG_AN_AXIS:
        size = x.shape[args[1]]
        yield args[2], -size if name == "index_fill" else 0, size - 1
    elif name in _TABLES:
        yield args[1], 0, len(x) - 1
    elif name in LABEL_LOSSES:
        yield args[1].masked_fill(args[1] == args[4], 0), 0, x.shape[min(1, x.dim() - 1)] - 1
    elif name == "take":
        yield args[1], -x.numel(), x.numel() - 1
    else:
        yield from ((args[0], 0, 1), (args[1], 0, 1))
