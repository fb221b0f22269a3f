"""Watch how a reference uses its arguments: which axes it indexes, and which it first cuts to a length."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.related.roles import Extent
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode
from kernelmut.worker.torch_compat.trees import tree_leaves

_COPIES = ("clone", "_to_copy")
_BY_TUPLE = ("index", "index_put", "_index_put_impl")
_ALONG_AN_AXIS = ("index_select", "index_copy", "index_add", "index_fill")


class TensorUses(EagerDispatchMode):
    """Notes what is done with some named tensors, and with their copies."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self._origins = {x.untyped_storage().data_ptr(): (name, x) for name, x in tensors.items()}
        """For each storage address, the argument that it comes from, and a tensor that keeps it in use."""
        self.indices: dict[Extent, list[int]] = defaultdict(list)
        """The indices that were applied to each axis, or to the first two as one, in order."""
        self.sliced: set[str] = set()
        self.cuts: dict[str, set[tuple[int, int] | None]] = defaultdict(set)
        """The axis and end of each slice from the start of a whole argument. None marks any other use."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), operator_name(func)
        for x in tree_leaves((args, kwargs)):
            is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
            if not (is_dense and (origin := self._origins.get(x.untyped_storage().data_ptr()))):
                continue
            owner, whole = origin
            if name == "slice":
                self.sliced.add(owner)
            if name in _COPIES and x.shape == whole.shape:
                self._origins[result.untyped_storage().data_ptr()] = owner, result
            elif x.numel() == whole.numel():
                is_cut = name == "slice" and len(args) == 4 and not args[2] and x.shape == whole.shape
                if not (func.is_view and isinstance(result, torch.Tensor) and result.shape == x.shape):
                    self.cuts[owner].add((args[1] % x.dim(), args[3]) if is_cut else None)
                for axes, indices in _indexing(name, args, whole) if args and x is args[0] else ():
                    self.indices[Extent(tuple((owner, axis) for axis in axes))] += indices
        return result


def _indexing(name: str, args: Any, whole: torch.Tensor) -> Iterator[tuple[tuple[int, ...], list[int]]]:
    """The axes of `whole` that an operator indexes in its first operand, each with the indices."""
    x, by_axis = args[0], dict[int, torch.Tensor]()
    if name in _BY_TUPLE:
        by_axis = {at: each for at, each in enumerate(args[1]) if each is not None and each.itemsize > 1}
    elif name in (*_ALONG_AN_AXIS, "select"):
        by_axis = {args[1] % max(1, x.dim()): torch.as_tensor(args[2], device="cpu")}
    elif name == "embedding":
        by_axis = {0: args[1]}
    if x.shape == whole.shape:
        yield from (((axis,), each.flatten().tolist()) for axis, each in by_axis.items())
        if {0, 1} <= by_axis.keys():
            yield (0, 1), (by_axis[0].cpu() * x.shape[1] + by_axis[1].cpu()).flatten().tolist()
    elif 0 in by_axis and x.shape[1:] == whole.shape[2:]:
        yield (0, 1), by_axis[0].flatten().tolist()


def indexed_by(
    name: str, tensors: Mapping[str, torch.Tensor], reference: Callable[[Mapping[str, torch.Tensor]], object]
) -> list[Extent]:
    """The sizes that the reference indexes with a tensor of distinct integers.

    The tensor is rotated first, since a plain loop over an axis would look like indexing with 0, 1, 2.
    """
    rotated = tensors[name].roll(1)
    given = {**{other: x.clone() for other, x in tensors.items()}, name: rotated}
    uses = TensorUses({other: x for other, x in given.items() if other != name})
    with contextlib.suppress(Exception), CheckingBounds(), uses:
        reference(given)
    wanted = rotated.tolist()
    return [extent for extent, used in uses.indices.items() if list(dict.fromkeys(used)) == wanted]
