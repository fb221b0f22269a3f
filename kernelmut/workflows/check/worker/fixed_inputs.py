"""Find a problem's integer inputs that may point into other tensors, and the sizes that they constrain.

If the role of every such input is recognised, `related_inputs.py` draws them anew. Otherwise each keeps its
official values, and every size that it might refer to is held fixed.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.worker.related.recognition import may_point
from kernelmut.worker.torch_compat.trees import tree_flatten, tree_leaves, tree_unflatten
from kernelmut.workflows.check.messages import SMALL_ELEMENTS
from kernelmut.workflows.check.worker.model_calls import INT64_MAX, ResizedProblem
from kernelmut.workflows.check.worker.related_inputs import CallContext, FloatMixing, RelatedInputs, Segments
from kernelmut.workflows.check.worker.size_formulas import Axis

_LEAST_PRODUCT, _MOST_SLACK = 16, 4
"""An integer of 16 or more may index two flattened axes, if their product is one to four times as large."""


class _Tie(NamedTuple):
    """A `randint` draw whose upper bound equals the size of an axis, and so shrinks with that axis."""

    draw: int
    choices: int


class FixedInputs:
    """The integer inputs that keep their official values, and the limits that this puts on sizes."""

    def __init__(
        self,
        problem: ResizedProblem,
        state: Sequence[torch.Tensor],
        device: torch.device,
        context: CallContext | None,
    ) -> None:
        """With no `context`, no input's role is recognised."""
        self._problem = problem
        self._draws: list[Draw] = []
        self._drawn: dict[int, torch.Tensor] = {}
        """The values of the integer draws that are held, by position among the draws."""
        self._arguments: dict[int, torch.Tensor] = {}
        """The official values of the tensors that are held or have a role, by position among the leaves."""
        self.fixed: set[int] = set()
        """The official sizes that must not change, in any axis of that size."""
        self.floors: set[int] = set()
        """The official sizes that may grow but not shrink, in any axis of that size."""
        self.bounds: set[int] = set()
        """Lower bounds on axes. An axis whose official size reaches a bound must not shrink below it."""
        self.ties: list[_Tie] = []
        self._mixing = FloatMixing()
        leaves = tree_leaves(arguments := self._official_arguments(device))
        if problem.unrelated_draws:
            leaves, state, context = [], (), None
        self.related = self._related(arguments, context) if context else None
        with_roles = self.related.positions if self.related else ()
        shapes = [x.shape for x in (*leaves, *state) if isinstance(x, torch.Tensor)]
        self._sizes = {int(size) for shape in (*shapes, *(d.shape for d in self._draws)) for size in shape}
        independent = set()
        for at, x in enumerate(leaves):
            if at in with_roles:
                self._arguments |= {at: x} if isinstance(x, torch.Tensor) else {}
            elif with_roles and _holds_8_bit_integers(x) and (source := self._source_of(x)) is not None:
                independent.add(source)
            elif type(x) is int:
                self._bound(x, is_exact=True)
            elif may_point(x) and (source := self._source_of(x)) is not None:
                independent.add(source)
                self._admit_draw(source, x)
            elif may_point(x):
                self._arguments[at] = x
                self._hold(x)
        for x in filter(may_point, state):
            if x.dim():
                self._hold(x)
        is_holding = bool(self._arguments)
        self._drawn = {at: x for at, x in self._drawn.items() if is_holding and at not in independent}
        # A size that a related tensor shares with another input varies with that input.
        shared = {size for (at, _), size in self._axes() if with_roles and at not in self._drawn}
        self.fixed.update(size for x in self._drawn.values() for size in x.shape if size not in shared)

    def _related(self, arguments: list[Any], context: CallContext) -> RelatedInputs | None:
        pointing = {at: x for at, x in enumerate(tree_leaves(arguments)) if may_point(x)}
        if not pointing or self._mixing.found:
            return None
        free = [at for at, x in pointing.items() if self._source_of(x) is not None]
        related = RelatedInputs(arguments, context, free)
        return related if related.positions else None

    def _official_arguments(self, device: torch.device) -> list[Any]:
        """The official arguments. They are meta tensors if possible, unless one holds integers."""
        with contextlib.suppress(RuntimeError, TypeError, ValueError):
            if not any(map(may_point, tree_leaves(arguments := self._draw(torch.device("meta"))))):
                return arguments
        with self._mixing:
            return self._draw(device)

    def _draw(self, device: torch.device) -> list[Any]:
        self._draws.clear()
        generator = torch.Generator().manual_seed(0)

        def supply(draw: Draw) -> torch.Tensor:
            self._draws.append(draw := self._problem.resized(draw))
            shape = [int(size) for size in draw.shape]
            if device.type == "meta" or (math.prod(shape) > SMALL_ELEMENTS and not draw.choices):
                return torch.full((), 0 if draw.choices else 0.5, device=device).expand(shape)
            if not draw.choices:
                sample = torch.rand if draw.distribution == "uniform" else torch.randn
                return sample(shape, generator=generator, device="cpu").to(device)
            drawn = torch.randint(min(draw.choices, INT64_MAX), shape, generator=generator, device="cpu").to(
                device
            )
            self._drawn[len(self._draws) - 1] = drawn
            return drawn.clone()

        return self._problem.arguments(0, device, supply)

    def _source_of(self, x: torch.Tensor) -> int | None:
        """The position of a draw such that `x` equals `a * draw + b`, or None if there is no such draw."""
        for at, drawn in self._drawn.items():
            if drawn.numel() == x.numel():
                a, b = drawn.flatten(), x.flatten().long()
                low, high = a.argmin(), a.argmax()
                if torch.equal((b - b[low]) * (a[high] - a[low]), (a - a[low]) * (b[high] - b[low])):
                    return at
        return None

    def _admit_draw(self, at: int, x: torch.Tensor) -> None:
        drawn, choices = self._drawn[at].flatten(), self._draws[at].choices
        low = x.flatten() - drawn
        is_shifted = bool((low == low[0]).all())
        if is_shifted and int(low[0]) in (0, 1) and choices > 2 and choices in self._sizes:
            self.ties.append(_Tie(at, choices))
        elif x.min() >= -1:
            span = int(x.max() - x.min()) // max(1, int(drawn.max() - drawn.min()))
            self._bound(int(x.max()) + max(1, span) * (choices - 1 - int(drawn.max())), is_exact=False)

    def _bound(self, largest: int, *, is_exact: bool) -> None:
        """Keep axes long enough for an index, offset or length as high as `largest`.

        Two axes whose product it may index cannot shrink. With `is_exact` they cannot grow either, since the
        value may have to equal that product.
        """
        if largest > 1:
            self.bounds.add(largest)
        if largest >= _LEAST_PRODUCT:
            for pair in itertools.combinations_with_replacement(self._sizes, 2):
                if max(pair) < largest <= math.prod(pair) <= _MOST_SLACK * largest:
                    (self.fixed if is_exact else self.floors).update(pair)

    def _hold(self, x: torch.Tensor) -> None:
        largest, flat = int(x.max()), x.flatten()
        # The last offset must equal the size of its data. Distinct, unsorted integers are only indices.
        is_index = len(flat.unique()) == len(flat) >= _LEAST_PRODUCT and not (x.diff() >= 0).all()
        self._bound(largest, is_exact=not is_index)
        # A few values that recur in no order are classes, and refer to no axis much longer than their range.
        are_classes = len(flat) >= _LEAST_PRODUCT * len(flat.unique()) and bool(flat.diff().min() < 0)
        longest = _MOST_SLACK * largest if are_classes else math.inf
        self.fixed.update(size for size in self._sizes if longest >= size >= largest > 1)
        # For n sequences there are n + 1 offsets or n - 1 split points, so hold the neighbouring sizes too.
        self.fixed.update(size + step for size in x.shape for step in (-1, 0, 1))
        if (total := int(x.sum())) in self._sizes:
            self.fixed.add(total)

    def follows_an_axis(self, draw: int) -> bool:
        return self._problem.unrelated_draws or any(tie.draw == draw for tie in self.ties)

    def allows(self, changes: Mapping[Axis, int]) -> bool:
        for (at, axis), size in changes.items():
            official = int(self._draws[at].shape[axis])
            is_short = any(size < bound <= official for bound in self.bounds)
            is_short |= size < official and official in self.floors
            if size != official and (official in self.fixed or is_short):
                return False
        # A draw's bound may equal one axis by chance, while its values really index a longer axis.
        for tie in self.ties:
            tied = [changes.get(axis, size) for axis, size in self._axes() if size == tie.choices]
            own = self._draws[tie.draw].shape
            longer = (
                changes.get(a, size) for a, size in self._axes() if size > tie.choices and size not in own
            )
            if min(longer, default=math.inf) < max(tied, default=tie.choices):
                return False
        return True

    def _axes(self) -> Iterator[tuple[Axis, int]]:
        return (
            ((at, axis), int(n)) for at, draw in enumerate(self._draws) for axis, n in enumerate(draw.shape)
        )

    def allows_resizing(self, before: int, after: int) -> bool:
        """Whether a size that the constructor is given may change from `before` to `after`."""
        return (
            not self._arguments
            and before not in self.fixed | self.floors
            and not any(after < n <= before for n in self.bounds)
        )

    def drawn(self, position: int) -> torch.Tensor | None:
        """The fixed values of the draw at `position`, or None if it is drawn anew for each probe."""
        return self._drawn.get(position)

    def seed(self, wanted: int) -> int:
        """The seed for what `get_inputs` draws by other means than `rand`, `randn` and `randint`."""
        return 0 if self._arguments else wanted

    def restored(self, arguments: list[Any], device: torch.device, segments: Segments) -> list[Any]:
        """The arguments, with the problem's own values in the held tensors, and valid ones in the related."""
        leaves, structure = tree_flatten(arguments)
        for at, x in self._arguments.items():
            leaves[at] = x.to(device, copy=True)
        if self.related:
            leaves = self.related.redrawn(leaves, segments)
        return list(tree_unflatten(leaves, structure))

    def describe(self) -> str | None:
        """A finding's message that lists the sizes that were held fixed, or None if none was."""
        official = sorted({size for _, size in self._axes() if size > 1})
        kinds = {"varied": self.fixed, "shortened": self.floors - self.fixed}
        held = {verb: [str(size) for size in official if size in sizes] for verb, sizes in kinds.items()}
        parts = [f"sizes {', '.join(sizes)} were not {verb}" for verb, sizes in held.items() if sizes]
        return f"{' and '.join(parts)}, since integer inputs may point into them" if parts else None


def _holds_8_bit_integers(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype in (torch.int8, torch.uint8)
