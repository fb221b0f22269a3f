"""Record how a reference cuts and regroups its tensors, to tell the sizes that it is meant for.

A slice or a view with -1 raises nothing at sizes that no longer suit each other, but a kernel may assume that
they do.
"""

import contextlib
import inspect
import itertools
import operator
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from kernelmut.worker.torch_compat.trees import tree_leaves

_SLICES = ("__getitem__", "narrow")
_VIEWS = ("view", "reshape", "view_as", "reshape_as", "unflatten")
_Site = tuple[object, ...]
"""A call in the problem file: the function's name, and the instructions that led to it."""


class _Slice(NamedTuple):
    """A slice of an input with an explicit end."""

    length: int
    end: int

    def is_like(self, official: "_Slice") -> bool:
        """Whether the slice still ends inside its axis, and still takes all of it if the official one does.

        An end that moves with the length, such as `n // 2 * 2`, may leave a rest.
        """
        moved = (self.length != official.length) + (self.end != official.end)
        if official.end == official.length and moved == 1:
            return False
        return self.end <= self.length or official.end > official.length


class _View(NamedTuple):
    """The shapes before and after a view or a reshape."""

    before: Sequence[int]
    after: Sequence[int]

    def is_like(self, official: "_View", told: Collection[int]) -> bool:
        """Whether the view still splits the same axes, and keeps factors that the constructor was given."""
        if (len(self.before), len(self.after)) != (len(official.before), len(official.after)):
            return True
        for at, pair in enumerate(itertools.pairwise(official.after)):
            is_told = min(pair) > 1 and Counter(pair) <= Counter(told)
            if is_told and pair[0] * pair[1] in official.before and tuple(self.after[at : at + 2]) != pair:
                return False
        for (i, j, a, b), (*_, c, d) in zip(official._rows(), self._rows(), strict=True):
            if official.before[i] > 1 and official.after[j] > 1 and a and c:
                # A named size of 1 may grow, and so multiply the rows.
                is_whole = a == b and official.before[i + 1] > 1
                if (is_whole and c != d) or (b % a == 0 and d % c):
                    return False
        return True

    def _rows(self) -> Iterator[tuple[int, int, int, int]]:
        """Each pair of an axis before and an axis after, with the product of the sizes up to each."""
        before, after = (enumerate(itertools.accumulate(shape[:-1], operator.mul)) for shape in self)
        return ((i, j, a, b) for (i, a), (j, b) in itertools.product(before, after))


class SizeUse(TorchFunctionMode):
    """The sizes that each call in a problem file takes and gives, in one run of its model."""

    def __init__(self, namespace: object, inputs: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._namespace = namespace
        self._of_inputs = weakref.WeakSet(x.untyped_storage() for x in inputs if x.layout == torch.strided)
        """The storages of the inputs, and of tensors that were computed from them element by element."""
        self.numbers: dict[tuple[_Site, int], int] = {}
        """Each call's integer arguments, its result's sizes, and how much of each axis a slice leaves out.

        A call in a loop has its last ones.
        """
        self._slices: dict[_Site, list[list[_Slice]]] = {}
        self._views: dict[_Site, _View] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            # A sparse or nested tensor, or one inside `vmap`, lacks a storage or a shape.
            with contextlib.suppress(RuntimeError, IndexError):
                self._note(getattr(func, "__name__", ""), args, tree_leaves((args, kwargs)), result)
        return result

    def _note(self, name: str, args: Sequence[Any], leaves: Sequence[Any], result: torch.Tensor) -> None:
        site = (name, *self._instructions())
        numbers = [*result.shape, *(each for each in leaves if type(each) is int)]
        if name in _SLICES and args and args[0].ndim == result.ndim:
            numbers += map(operator.sub, args[0].shape, result.shape)
        self.numbers.update(((site, at), number) for at, number in enumerate(numbers))
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        inputs = [x for x in tensors if x.untyped_storage() in self._of_inputs]
        if name in _VIEWS and tensors and tensors[0].dtype == result.dtype:
            self._views[site] = _View(tensors[0].shape, result.shape)
        elif name in _SLICES and inputs and args and inputs[0] is args[0]:
            self._slices.setdefault(site, []).append(list(_slices_in(*args)))
        if any(x.numel() == result.numel() for x in inputs):
            self._of_inputs.add(result.untyped_storage())

    def _instructions(self) -> Iterator[tuple[int, int]]:
        frame = inspect.currentframe()
        while frame:
            if frame.f_globals is self._namespace:
                yield frame.f_lineno, frame.f_lasti
            frame = frame.f_back

    def slices_like(self, official: "SizeUse") -> bool:
        """Whether the inputs are sliced as in the official run. A loop's last slice may be a partial one."""
        pairs = ((official._slices.get(site, ()), now) for site, now in self._slices.items())
        once = (zip(was[0], now[0], strict=False) for was, now in pairs if len(was) == len(now) == 1)
        return all(now.is_like(was) for was, now in itertools.chain.from_iterable(once))

    def views_like(self, official: "SizeUse", told: Collection[int]) -> bool:
        """Whether tensors are regrouped as in the official run. `told` has the constructor's sizes."""
        shared = self._views.keys() & official._views.keys()
        return all(self._views[site].is_like(official._views[site], told) for site in shared)


def _slices_in(x: torch.Tensor, *index: Any) -> Iterator[_Slice]:
    """The slices with an explicit end in `x[index]` or `x.narrow(*index)`."""
    match index:
        case (int() as axis, int() as start, int() as length) if start >= 0:
            yield _Slice(x.shape[axis], start + length)
        case (entries,):
            entries = [e for e in (entries if isinstance(entries, tuple) else [entries]) if e is not None]
            dots = next((at for at, each in enumerate(entries) if each is ...), len(entries))
            for at, each in enumerate(entries):
                if isinstance(each, slice) and type(each.stop) is int and each.stop >= 0:
                    yield _Slice(x.shape[at if at < dots else at - len(entries)], each.stop)
