"""Raise on an out-of-range operand before it trips a device-side assert, which ruins the CUDA context."""

import math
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
_SAMPLERS = ("bernoulli", "poisson", "multinomial")
_OTHERS = (
    *("take", "put", "masked_scatter", "repeat_interleave", "max_unpool2d", "max_unpool3d"),
    *("binary_cross_entropy", "multi_margin_loss", "_assert_async"),
)
_BOUNDED = frozenset([*_BY_TUPLE, *_ALONG_AN_AXIS, *_TABLES, *LABEL_LOSSES, *_SAMPLERS, *_OTHERS])
_SCALAR_BERNOULLI = (torch.ops.aten.bernoulli.p, torch.ops.aten.bernoulli_.float)
_Range = tuple[torch.Tensor, float, float]
"""An operand, with the least and the greatest value that it may hold."""


def is_bounded(func: Any) -> bool:
    """Whether an operator asserts on the device that its operands' values are in range."""
    return operator_name(func) in _BOUNDED and func not in _SCALAR_BERNOULLI


class CheckingBounds(EagerDispatchMode):
    """A dispatch mode that raises for an index, a count or a probability that is out of range."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_bounded(func):
            name = operator_name(func)
            ranges = _sampler_ranges if name in _SAMPLERS else _operand_ranges
            # Hide these comparisons from other modes, which would record them as the reference's.
            with without_any_mode():
                for values, least, most in ranges(name, args):
                    if not values.is_meta and not ((values >= least) & (values <= most)).all():
                        raise IndexError(f"{name} is given a value that is not from {least} to {most}")
        return func(*args, **kwargs or {})


def _sampler_ranges(name: str, args: Any) -> Iterator[_Range]:
    if name == "bernoulli":
        yield args[-1], 0, 1
    elif name == "poisson":
        yield args[0], 0, math.inf
    else:
        yield args[0], 0, torch.finfo(args[0].dtype).max
        yield args[0].count_nonzero(-1), 1, math.inf


def _operand_ranges(name: str, args: Any) -> Iterator[_Range]:
    x = torch.atleast_1d(args[0])
    classes = x.shape[min(1, x.dim() - 1)]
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
        yield args[1].masked_fill(args[1] == args[4], 0), 0, classes - 1
    elif name == "multi_margin_loss":
        yield args[1], 0, classes - 1
    elif name in ("take", "put"):
        yield args[1], -x.numel(), x.numel() - 1
    elif name == "masked_scatter":
        yield torch.broadcast_tensors(x, args[1])[1].sum(), 0, args[2].numel()
    elif name == "repeat_interleave":
        # In inference mode the overloads that take values come here too, with the counts second.
        if isinstance(counts := args[min(1, len(args) - 1)], torch.Tensor):
            yield counts, 0, math.inf
    elif name.startswith("max_unpool"):
        yield args[1], 0, math.prod(args[2]) - 1
    elif name == "_assert_async":
        yield x.count_nonzero(), 1, 1
    else:
        yield from ((args[0], 0, 1), (args[1], 0, 1))
