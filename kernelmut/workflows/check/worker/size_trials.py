"""Run a problem file's model at other sizes, on the meta device if possible, to find the sizes it accepts."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.tensors import write_count
from kernelmut.worker.torch_compat.trees import tree_leaves, tree_map_only
from kernelmut.workflows.check.messages import SMALL_ELEMENTS
from kernelmut.workflows.check.worker.dimensions import Dimensions, Shapes
from kernelmut.workflows.check.worker.fixed_inputs import FixedInputs
from kernelmut.workflows.check.worker.live_module import LiveModule
from kernelmut.workflows.check.worker.model_calls import BeyondMeta, NotedDraws, ResizedProblem
from kernelmut.workflows.check.worker.outputs import Flattened
from kernelmut.workflows.check.worker.related_inputs import Segments
from kernelmut.workflows.check.worker.size_formulas import Axis, SizeFormulas, formulas_of

_META, _CPU = torch.device("meta"), torch.device("cpu")
_SHORT_FILTER = 16
"""A convolution's filter of up to this size is part of the operator, as a constructor's size is."""


def require_room(device: torch.device, elements: int) -> None:
    """Raise `MemoryError` for a trial that is too large to run on the CPU."""
    if device.type == "cpu" and elements > 8 * SMALL_ELEMENTS:
        raise MemoryError


class SizeTrials:
    """Runs a problem's model at other sizes, to learn which it takes and how much work each is."""

    def __init__(
        self,
        problem: ResizedProblem,
        module_state: LiveModule,
        state: Sequence[torch.Tensor],
        held: FixedInputs,
        cast: Callable[[torch.Tensor], torch.Tensor],
        device: torch.device,
    ) -> None:
        self._problem, self._module_state, self._state, self._held, self._cast = (
            problem,
            module_state,
            state,
            held,
            cast,
        )
        self._on_gpu, self._needs_bounds = device.type == "cuda", True
        self.draws: list[Draw] = []
        self.writes = False
        """Whether the model has written to an input, or to a tensor of its own."""
        # The meta device decomposes a recurrent layer into time steps, which is far slower than a real run.
        self._device = device if module_state.recurrent else _META
        try:
            _, official = self._run({}, self.draws, self._device)
        except Exception:
            # The model probably reads tensor values, so the trials need real tensors.
            require_room(device, sum(math.prod(map(int, draw.shape)) for draw in self.draws))
            self.draws.clear()
            self._device = device
            _, official = self._run({}, self.draws, device)
        self._needs_bounds, self._empty_results = official.has_bounded_operator, official.empty_results
        self._filter_sizes = official.filter_sizes

    def bounds(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which an operand out of range raises on a GPU, as it does on a CPU."""
        return CheckingBounds() if self._on_gpu and self._needs_bounds else contextlib.nullcontext()

    def _supplier(
        self, changes: Mapping[Axis, int], seen: list[Draw], device: torch.device
    ) -> Callable[[Draw], torch.Tensor]:
        def supply(draw: Draw) -> torch.Tensor:
            position, draw = len(seen), self._problem.resized(draw)
            seen.append(draw)
            if (held := self._held.drawn(position)) is not None:
                return held.to(device, copy=True)
            shape = [changes.get((position, axis), int(size)) for axis, size in enumerate(draw.shape)]
            return torch.full(shape, 0 if draw.distribution == "integers" else 0.5, device=device)

        return supply

    def _formulas(self) -> SizeFormulas:
        """How the file spells its sizes. There are no formulas if that cannot be traced."""
        seen: list[Draw] = []
        try:
            found = formulas_of(self._problem, self._supplier({}, seen, self._device), self._device)
        except Exception:
            return SizeFormulas()
        if seen != self.draws:
            return SizeFormulas()
        if not (self._held.related or self._held.fixed):
            return found
        # The number of tokens or pages, and the shape of a table, follow the integers that point into them.
        pointed_into = [(at, axis) for at, axis in found.computed if not axis or seen[at].choices]
        return found.without(
            [*pointed_into, *(a for a, name in found.named.items() if found.values[name] == 1)]
        )

    def _run(
        self, changes: Mapping[Axis, int], seen: list[Draw], device: torch.device
    ) -> tuple[Shapes, BeyondMeta]:
        supply = self._supplier(changes, seen, device)
        arguments = self._held.restored(self._problem.arguments(0, device, supply), device, Segments())
        arguments = tree_map_only(torch.Tensor, self._cast, arguments)
        try:
            with NotedDraws(), self.bounds(), BeyondMeta() as operators:
                state = {at: x.to(device, copy=True) for at, x in enumerate(self._state)}
                given = [x for x in tree_leaves((arguments, state)) if isinstance(x, torch.Tensor)]
                before = list(map(write_count, given))
                result, _ = self._module_state.call(arguments, state, (), training=True)
                self.writes |= before != list(map(write_count, given))
        finally:
            self._module_state.forget()
        elements = sum(x.numel() for x in (*flatten_outputs(arguments), *self._state))
        if device == _META and operators.has_bounded_operator and changes and elements <= SMALL_ELEMENTS:
            # The meta device does not check indices, so run on the CPU too.
            with CheckingBounds(), contextlib.suppress(RuntimeError):
                self._run(changes, [], _CPU)
        return [tuple(y.shape) for y in Flattened(lambda: result, device)()], operators

    def work(self, changes: Mapping[Axis, int]) -> list[int] | None:
        """The number of elements in each operator's result. None if the model refuses these sizes."""
        if all(changes.values()) and self._held.allows(changes):
            with contextlib.suppress(Exception):
                return self._run(changes, [], self._device)[1].results
        return None

    def dimensions(self) -> Dimensions:
        @functools.cache
        def outputs(changes: frozenset[tuple[Axis, int]]) -> Shapes | None:
            if not self._held.allows(dict(changes)):
                return None
            with contextlib.suppress(Exception):
                shapes, operators = self._run(dict(changes), [], self._device)
                filters = zip(self._filter_sizes, operators.filter_sizes, strict=False)
                if any(before < after and before <= _SHORT_FILTER for before, after in filters):
                    return None
                # If an intermediate tensor has become empty, the model computes something else at these
                # sizes.
                return shapes if operators.empty_results <= self._empty_results else None
            return None

        told = {each for each in tree_leaves(self._problem.init_arguments()) if type(each) is int}
        told -= {size for x in self._state for size in x.shape}
        named = {
            size for name, size in self._problem.namespace.items() if "batch" in name and type(size) is int
        }
        batches = named | {int(draw.shape[0]) for draw in self.draws if len(draw.shape) > 2}
        if any("batch" in name for name in self._problem.parameters):
            batches -= told
        return Dimensions(
            self.draws,
            lambda changes: outputs(frozenset(changes.items())),
            told,
            batches,
            self._held.floors,
            None if self._problem.unrelated_draws else self._formulas(),
        )
