"""Find edge values for a call's `dim`, `start` and `end`: negative ones, and an end past its axis.

A value is tried only if the reference gives exactly the result that it gives for the plain value which means
the same, as PyTorch's own operators do.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from kernelmut.spec.probes.recipe import END_PAST_AXIS, NEGATIVE_DIM, NEGATIVE_END, NEGATIVE_START
from kernelmut.worker.flags import are_identical
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.trees import tree_leaves

_END = r"(end|stop)(_(idx|index))?"
_NAMES = {
    NEGATIVE_DIM: r"((start|end|reduce|cat|split)_)?(dim|axis)\d?",
    NEGATIVE_START: r"(start|begin)(_(idx|index))?",
    NEGATIVE_END: _END,
    END_PAST_AXIS: _END,
}
_PAST = 5
Place = int | str
"""An argument's position, or its keyword."""
Edits = Mapping[Place, int]


def edited(function: Callable[..., object], edits: Edits) -> Callable[..., object]:
    """Wrap a function so that some of its arguments are replaced."""

    def call(*args: Any, **kwargs: Any) -> object:
        return function(
            *(edits.get(at, each) for at, each in enumerate(args)),
            **{name: edits.get(name, each) for name, each in kwargs.items()},
        )

    return call


def names_an_edge_argument(reference: Callable[..., object]) -> bool:
    return any(re.fullmatch("|".join(_NAMES.values()), each.name.lower()) for each in _parameters(reference))


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):
        return list(inspect.signature(function).parameters.values())
    return []


class ArgumentEdges:
    """The edge values that a reference takes in one call."""

    def __init__(
        self,
        reference: Callable[..., object],
        arguments: tuple[Sequence[Any], Mapping[str, Any]],
        run: Callable[[Edits], object],
    ) -> None:
        """`run` makes the call with some arguments replaced."""
        args, kwargs = arguments
        names = [each.name for each in _parameters(reference) if each.kind < each.VAR_POSITIONAL]
        given: list[tuple[Place, str, Any]] = [(name, name, value) for name, value in kwargs.items()]
        given += [(at, name, value) for at, (name, value) in enumerate(zip(names, args, strict=False))]
        self._numbers = [each for each in given if type(each[2]) is int and each[2] >= 0]
        shapes: list[Sequence[Any]] = [x.shape for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        shapes += [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
        self._sizes = sorted({size for shape in shapes for size in shape if type(size) is int})
        self._ranks = sorted({len(shape) + added for shape in shapes for added in (0, 1)})
        self._run = run
        self._result = functools.cache(self._result_with)

    def edits(self, kind: str) -> Edits:
        """The arguments that take this kind of edge value, each with such a value."""
        found = {}
        for place, name, value in self._numbers:
            if re.fullmatch(_NAMES[kind], name.lower()):
                edges = (e for e, plain in self._pairs(kind, value) if self._means(place, e, plain))
                if (edge := next(edges, None)) is not None:
                    found[place] = edge
        return found

    def _pairs(self, kind: str, value: int) -> Iterator[tuple[int, int]]:
        """Edge values that an argument may take, each with the plain value that would mean the same."""
        if kind == NEGATIVE_DIM:
            yield from ((value - axes, value) for axes in self._ranks if axes > value)
        elif kind == END_PAST_AXIS:
            yield from ((size + _PAST, size) for size in self._sizes if size >= value)
        else:
            yield from ((value - size, value) for size in self._sizes if size > value)
            if kind == NEGATIVE_END:
                yield from ((-1, size - 1) for size in self._sizes if 1 < size <= value)

    def _means(self, place: Place, edge: int, plain: int) -> bool:
        """Whether two values give one result, which has elements and is not the result of every value."""
        if not (any(y.numel() for y in self._result(place, plain) or ()) and self._agree(place, edge, plain)):
            return False
        return not all(self._agree(place, other, plain) for other in (0, 1, plain + 1))

    def _agree(self, place: Place, value: int, other: int) -> bool:
        a, b = self._result(place, value), self._result(place, other)
        return bool(a and b and len(a) == len(b) and all(are_identical(zip(a, b, strict=True))))

    def _result_with(self, place: Place, value: int) -> list[torch.Tensor] | None:
        with contextlib.suppress(Exception), CheckingBounds():
            return flatten_outputs(self._run({place: value}))
        return None
