"""Run a problem file's model at other sizes, on the meta device if possible, to find the sizes it accepts."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.spec.targets.lowered_model import Draw
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.tensors import write_count
from kernelmut.worker.torch_compat.trees import tree_leaves, tree_map_only
from kernelmut.workflows.check.messages import SMALL_ELEMENTS
from kernelmut.workflows.check.worker.dimensions import Shapes
from kernelmut.workflows.check.worker.fixed_inputs import FixedInputs
from kernelmut.workflows.check.worker.live_module import LiveModule
from kernelmut.workflows.check.worker.model_calls import BeyondMeta, NotedDraws, ResizedProblem
from kernelmut.workflows.check.worker.outputs import Flattened
from kernelmut.workflows.check.worker.related_inputs import Segments
from kernelmut.workflows.check.worker.size_formulas import Axis, SizeFormulas, formulas_of, names_with
from kernelmut.workflows.check.worker.size_use import SizeUse

_META, _CPU = torch.device("meta"), torch.device("cpu")
_SHORT_FILTER = 16
"""A convolution's filter of up to this size is part of the operator, as a constructor's size is."""


def require_room(device: torch.device, elements: int) -> None:
    """Raise `MemoryError` for a trial that is too large to run on the CPU."""
    if device.type == "cpu" and elements > 8 * SMALL_ELEMENTS:
        raise MemoryError


class ModelRun(NamedTuple):
    """What one run of the model showed."""

    arguments: list[object]
    """The `_outline` of its arguments."""
    draws: int
    outputs: Shapes
    operators: BeyondMeta
    use: SizeUse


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
        self.symbols: Mapping[Axis, str] = {}
        """The name of each axis's size, where all that `get_inputs` computes from it follows the axis."""
        self.writes = False
        """Whether the model has written to an input, or to a tensor of its own."""
        # The meta device decomposes a recurrent layer into time steps, which is far slower than a real run.
        self._device = device if module_state.recurrent else _META
        try:
            official = self._run({}, self.draws, self._device)
        except Exception:
            # The model probably reads tensor values, so the trials need real tensors.
            require_room(device, sum(math.prod(map(int, draw.shape)) for draw in self.draws))
            self.draws.clear()
            self._device = device
            official = self._run({}, self.draws, device)
        self._needs_bounds, self.official = official.operators.has_bounded_operator, official
        self._runs: dict[frozenset[tuple[Axis, int]], ModelRun | None] = {frozenset(): official}
        self.told = [each for each in tree_leaves(problem.init_arguments()) if type(each) is int]
        """The integers that the model's constructor is given."""
        self.misfits: set[Axis] = set()
        """The axes of the trials that the model took only by cutting or regrouping a tensor otherwise."""

    def bounds(self) -> contextlib.AbstractContextManager[Any]:
        """A context in which an operand out of range raises on a GPU, as it does on a CPU."""
        return CheckingBounds() if self._on_gpu and self._needs_bounds else contextlib.nullcontext()

    def arguments(
        self,
        changes: Mapping[Axis, int],
        seed: int,
        device: torch.device,
        supply: Callable[[Draw], torch.Tensor],
    ) -> list[Any]:
        """The result of `get_inputs`, where `supply` gives draws with these axes resized.

        The names of those sizes change too, so a `torch.zeros(n)` or a `view(n, -1)` follows the draws.
        """
        changed = (axis for axis in self.symbols if axis in changes and changes[axis] != self.size(axis))
        values = {self.symbols[axis]: changes[axis] for axis in changed}
        get_inputs = names_with(self._problem, values)["get_inputs"] if values else None
        return self._problem.arguments(seed, device, supply, get_inputs)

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

    def size(self, axis: Axis) -> int:
        """An axis's official size."""
        return int(self.draws[axis[0]].shape[axis[1]])

    def formulas(self) -> SizeFormulas:
        """How the file spells its sizes. There are no formulas if that cannot be traced."""
        seen: list[Draw] = []
        with contextlib.suppress(Exception):
            found = formulas_of(self._problem, self._supplier({}, seen, self._device), self._device)
            if seen == self.draws:
                return found
        return SizeFormulas()

    def is_like_its_copy(self) -> bool:
        """Whether `get_inputs` gives the same sizes when the file's constants are assigned anew."""
        own, copied = (
            self._problem.arguments(0, self._device, self._supplier({}, [], self._device), each)
            for each in (None, names_with(self._problem, {})["get_inputs"])
        )
        return _outline(own) == _outline(copied)

    def _run(self, changes: Mapping[Axis, int], seen: list[Draw], device: torch.device) -> ModelRun:
        supply = self._supplier(changes, seen, device)
        arguments = self._held.restored(self.arguments(changes, 0, device, supply), device, Segments())
        arguments = tree_map_only(torch.Tensor, self._cast, arguments)
        try:
            with NotedDraws(), self.bounds(), BeyondMeta() as operators:
                state = {at: x.to(device, copy=True) for at, x in enumerate(self._state)}
                given = [x for x in tree_leaves((arguments, state)) if isinstance(x, torch.Tensor)]
                before = list(map(write_count, given))
                with SizeUse(self._problem.namespace, given[: len(given) - len(state)]) as use:
                    result, _ = self._module_state.call(arguments, state, (), training=True)
                self.writes |= before != list(map(write_count, given))
        finally:
            self._module_state.forget()
        elements = sum(x.numel() for x in (*flatten_outputs(arguments), *self._state))
        if device == _META and operators.has_bounded_operator and changes and elements <= SMALL_ELEMENTS:
            # The meta device does not check indices, so run on the CPU too.
            with CheckingBounds(), contextlib.suppress(RuntimeError):
                self._run(changes, [], _CPU)
        outputs = [tuple(y.shape) for y in Flattened(lambda: result, device)()]
        return ModelRun(_outline(arguments), len(seen), outputs, operators, use)

    def work(self, changes: Mapping[Axis, int]) -> list[int] | None:
        """The elements of each operator's result and each input. None if the model refuses these sizes."""
        if all(changes.values()) and self._held.allows(changes):
            with contextlib.suppress(Exception):
                run = self._run(changes, [], self._device)
                given = (each.numel() for each in run.arguments if isinstance(each, torch.Size))
                return [*run.operators.results, *given]
        return None

    def taken(self, changes: Mapping[Axis, int]) -> ModelRun | None:
        """The run at these sizes, or None if the model refuses them or computes something else at them."""
        if (key := frozenset(changes.items())) not in self._runs:
            self._runs[key] = None
            with contextlib.suppress(Exception):
                if self._held.allows(changes) and self._is_alike(run := self._run(changes, [], self._device)):
                    self._runs[key] = run if self._fits(run.use, changes) else None
        return self._runs[key]

    def _is_alike(self, run: ModelRun) -> bool:
        """Whether a run has the official number of inputs, no longer filter and no newly empty tensor."""
        if (run.draws, len(run.arguments)) != (self.official.draws, len(self.official.arguments)):
            return False
        official = self.official.operators
        filters = zip(official.filter_shapes, run.operators.filter_shapes, strict=False)
        sides = ((max(before[2:]), max(after[2:])) for before, after in filters)
        has_grown = any(before < after and before <= _SHORT_FILTER for before, after in sides)
        return not has_grown and run.operators.empty_results <= official.empty_results

    def _fits(self, use: SizeUse, changes: Mapping[Axis, int]) -> bool:
        official = self.official.use
        # Where lengths are drawn anew, a slice may end anywhere.
        are_sliced_alike = self._held.related is not None or use.slices_like(official)
        if self._problem.unrelated_draws or (are_sliced_alike and use.views_like(official, self.told)):
            return True
        self.misfits.update(changes)
        return False


def _outline(arguments: Sequence[Any]) -> list[object]:
    """The shape of each tensor among these arguments, each integer, and None for anything else."""
    leaves = tree_leaves(arguments)
    return [x.shape if isinstance(x, torch.Tensor) else x if type(x) is int else None for x in leaves]
