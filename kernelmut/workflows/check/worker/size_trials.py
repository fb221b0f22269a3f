"""Run a problem file's model at other sizes, on the meta device if possible, to find the sizes it accepts."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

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
from kernelmut.workflows.check.worker.size_formulas import Axis, SizeFormulas, formulas_of, get_inputs_with
from kernelmut.workflows.check.worker.size_relations import EqualAxes, SizeRelations
from kernelmut.workflows.check.worker.size_use import SizeUse

_META, _CPU = torch.device("meta"), torch.device("cpu")
_SHORT_FILTER = 16
"""A convolution's filter of up to this size is part of the operator, as a constructor's size is."""


def require_room(device: torch.device, elements: int) -> None:
    """Raise `MemoryError` for a trial that is too large to run on the CPU."""
    if device.type == "cpu" and elements > 8 * SMALL_ELEMENTS:
        raise MemoryError


class _Run(NamedTuple):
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
        self._symbols: Mapping[Axis, str] = {}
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
        self._needs_bounds, self._official = official.operators.has_bounded_operator, official
        self._runs: dict[frozenset[tuple[Axis, int]], _Run | None] = {frozenset(): official}
        self._told = [each for each in tree_leaves(problem.init_arguments()) if type(each) is int]
        self._misfits: set[Axis] = set()
        """The axes of the trials that the model took only by cutting or regrouping a tensor otherwise."""
        self._divisors: list[Axis] = []
        self.kept: list[str] = []
        """What `dimensions` has kept as it is in the problem file, as messages for findings."""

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
        changed = (axis for axis in self._symbols if axis in changes and changes[axis] != self._size(axis))
        values = {self._symbols[axis]: changes[axis] for axis in changed}
        get_inputs = get_inputs_with(self._problem, values) if values else None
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
        pointed_into = filter(self._follows_integers, found.computed)
        return found.without(
            [*pointed_into, *(a for a, name in found.named.items() if found.values[name] == 1)]
        )

    def _changeable_names(self, spelt: SizeFormulas) -> dict[Axis, str]:
        """The axes whose names may be given other values. There are none if a copy of the file differs."""
        supply, official = self._supplier({}, [], self._device), self._supplier({}, [], self._device)
        if not spelt.named:
            return {}
        copied = self._problem.arguments(0, self._device, supply, get_inputs_with(self._problem, {}))
        if _outline(copied) != _outline(self._problem.arguments(0, self._device, official)):
            return {}
        if not (self._held.related or self._held.fixed):
            return spelt.named
        # The file may compute its integers from the number of sequences, tokens or pages.
        tokens = self._held.related.token_counts if self._held.related else ()
        counting = {
            symbol
            for (at, axis), symbol in spelt.named.items()
            if self._follows_integers((at, axis))
            or axis < len(self.draws[at].shape) - 2
            or self._size((at, axis)) in tokens
        }
        return {axis: symbol for axis, symbol in spelt.named.items() if symbol not in counting}

    def _run(self, changes: Mapping[Axis, int], seen: list[Draw], device: torch.device) -> _Run:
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
        return _Run(_outline(arguments), len(seen), outputs, operators, use)

    def work(self, changes: Mapping[Axis, int]) -> list[int] | None:
        """The elements of each operator's result and each input. None if the model refuses these sizes."""
        if all(changes.values()) and self._held.allows(changes):
            with contextlib.suppress(Exception):
                run = self._run(changes, [], self._device)
                given = (each.numel() for each in run.arguments if isinstance(each, torch.Size))
                return [*run.operators.results, *given]
        return None

    def _taken(self, changes: Mapping[Axis, int]) -> _Run | None:
        """The run at these sizes, or None if the model refuses them or computes something else at them."""
        if (key := frozenset(changes.items())) not in self._runs:
            self._runs[key] = None
            with contextlib.suppress(Exception):
                if self._held.allows(changes) and self._is_alike(run := self._run(changes, [], self._device)):
                    self._runs[key] = run if self._fits(run.use, changes) else None
        return self._runs[key]

    def _is_alike(self, run: _Run) -> bool:
        """Whether a run has the official number of inputs, no longer filter and no newly empty tensor."""
        if (run.draws, len(run.arguments)) != (self._official.draws, len(self._official.arguments)):
            return False
        official = self._official.operators
        filters = zip(official.filter_sizes, run.operators.filter_sizes, strict=False)
        has_grown = any(before < after and before <= _SHORT_FILTER for before, after in filters)
        return not has_grown and run.operators.empty_results <= official.empty_results

    def _fits(self, use: SizeUse, changes: Mapping[Axis, int]) -> bool:
        official = self._official.use
        # Where lengths are drawn anew, a slice may end anywhere.
        are_sliced_alike = self._held.related is not None or use.slices_like(official)
        if self._problem.unrelated_draws or (are_sliced_alike and use.views_like(official, self._told)):
            return True
        self._misfits.update(changes)
        return False

    def dimensions(self) -> Dimensions:
        told = set(self._told) - {size for x in self._state for size in x.shape}
        named = {
            size for name, size in self._problem.namespace.items() if "batch" in name and type(size) is int
        }
        batches = named | {int(draw.shape[0]) for draw in self.draws if len(draw.shape) > 2}
        if any("batch" in name for name in self._problem.parameters):
            batches -= told

        def outputs(changes: Mapping[Axis, int]) -> Shapes | None:
            return run.outputs if (run := self._taken(changes)) else None

        found = functools.partial(Dimensions, self.draws, outputs, told, batches, self._held.floors)
        if self._problem.unrelated_draws:
            return found()
        spelt = self._formulas()
        self._symbols, self._divisors = self._changeable_names(spelt), self._block_sizes(spelt)
        dimensions = found(formulas := spelt.keeping_alike(self.draws), self._divisors)
        relations = SizeRelations(
            self._groups(dimensions, spelt),
            formulas,
            lambda changes: run.use.numbers if (run := self._taken(changes)) else None,
            self._told,
            dimensions.heads,
        )
        self._divisors += [axis for each in relations.divisors for axis in each.axes]
        if relations.sources or relations.divisors:
            dimensions = found(relations.formulas, self._divisors)
        self._note_kept(relations, {*self._misfits, *self._divisors} - dimensions.spellings().keys())
        return dimensions

    def _block_sizes(self, spelt: SizeFormulas) -> list[Axis]:
        """The axes that `get_inputs` only cuts others into. Their size is in no input, and is a format's."""
        given = {size for each in self._official.arguments if isinstance(each, torch.Size) for size in each}
        divisors = spelt.divisors
        return [
            axis for axis, name in spelt.named.items() if name in divisors and self._size(axis) not in given
        ]

    def _size(self, axis: Axis) -> int:
        return int(self.draws[axis[0]].shape[axis[1]])

    def _groups(self, dimensions: Dimensions, spelt: SizeFormulas) -> list[EqualAxes]:
        """The groups of axes that may have a relation which the file does not spell."""
        if len(self.draws) < 2:
            return []
        tokens = self._held.related.token_counts if self._held.related else ()
        return [
            EqualAxes(tuple(axes), size, all(axis in spelt.named for axis in axes))
            for axes in (*dimensions.axes.values(), *dimensions.refused)
            if (size := self._size(axes[0])) > 1
            and size not in tokens
            and not any(map(self._follows_integers, axes))
        ]

    def _follows_integers(self, axis: Axis) -> bool:
        """Whether an axis may count tokens or pages, or be a table's, and so suit the integer inputs."""
        has_pointers = bool(self._held.related or self._held.fixed)
        return has_pointers and (not axis[1] or bool(self.draws[axis[0]].choices))

    def tied_sizes(self, dimensions: Dimensions) -> set[int]:
        """The input sizes that a constructor must keep, since another input has a fixed size to suit them.

        That size is in no weight and has no formula, so it would not change with the constructor's.
        """
        in_weights = {size for x in self._state for size in x.shape}
        fixed = [axis for axes in dimensions.refused for axis in axes] + self._divisors
        unspelt = [axis for axis in fixed if self._size(axis) not in {1, *in_weights}]
        return {
            size
            for at, other in unspelt
            for draw in self.draws
            for size in map(int, draw.shape)
            if draw is not self.draws[at] and _are_akin(size, self._size((at, other)))
        }

    def _note_kept(self, relations: SizeRelations, held: Collection[Axis]) -> None:
        if sizes := ", ".join(map(str, sorted(set(map(self._size, held))))):
            self.kept.append(f"sizes {sizes} were not varied, since the reference would split them otherwise")
        for group, sources in relations.sources.items():
            others = " and ".join(str(each.size) for each in sources)
            self.kept.append(f"size {group.size} varied only with {others}, since the reference relates them")


def _outline(arguments: Sequence[Any]) -> list[object]:
    """The shape of each tensor among these arguments, each integer, and None for anything else."""
    leaves = tree_leaves(arguments)
    return [x.shape if isinstance(x, torch.Tensor) else x if type(x) is int else None for x in leaves]


def _are_akin(a: int, b: int) -> bool:
    """Whether one size is a multiple of the other, or one more."""
    return min(a, b) > 0 and (max(a, b) % min(a, b) == 0 or abs(a - b) == 1)
