"""Decide which of a problem file's sizes vary, which follow others, and which stay as they are."""

import contextlib
import functools
from collections.abc import Collection, Mapping, Sequence

import torch

from kernelmut.worker.torch_compat.trees import tree_leaves
from kernelmut.workflows.check.worker.dimensions import Dimensions, Shapes
from kernelmut.workflows.check.worker.fixed_inputs import FixedInputs
from kernelmut.workflows.check.worker.model_calls import ResizedProblem
from kernelmut.workflows.check.worker.size_formulas import Axis, SizeFormulas, names_with
from kernelmut.workflows.check.worker.size_relations import EqualAxes, SizeRelations
from kernelmut.workflows.check.worker.size_trials import SizeTrials


class SizeSearch:
    """A problem's `Dimensions`, found from how the file spells its sizes and from trials of its model."""

    def __init__(
        self, problem: ResizedProblem, trials: SizeTrials, held: FixedInputs, state: Sequence[torch.Tensor]
    ) -> None:
        self._problem, self._trials, self._held, self._draws = problem, trials, held, trials.draws
        self._in_weights = {size for x in state for size in x.shape}
        self._fixed: list[Axis] = []
        """The axes that the model lets vary, but that a kernel may need as they are."""
        self.kept: list[str] = []
        """What stays as it is in the problem file, as messages for findings."""
        self.dimensions = self._search()

    def _search(self) -> Dimensions:
        trials, told = self._trials, set(self._trials.told) - self._in_weights

        def outputs(changes: Mapping[Axis, int]) -> Shapes | None:
            return run.outputs if (run := trials.taken(changes)) else None

        found = functools.partial(
            Dimensions, self._draws, outputs, told, self._batches(told), self._held.floors
        )
        if self._problem.unrelated_draws:
            return found()
        spelt = self._formulas()
        trials.symbols = self._changeable_names(spelt)
        self._fixed = [*self._block_sizes(spelt), *self._behind_the_constructor(spelt)]
        formulas = spelt.keeping_alike(self._draws)
        sides = self._sides_of_filters(formulas)
        dimensions = found(formulas, self._fixed, sides)
        relations = SizeRelations(
            self._groups(dimensions, spelt),
            formulas,
            lambda changes: run.use.numbers if (run := trials.taken(changes)) else None,
            trials.told,
            dimensions.heads,
        )
        self._fixed += [axis for each in relations.divisors for axis in each.axes]
        if relations.sources or relations.divisors:
            dimensions = found(relations.formulas, self._fixed, sides)
        self._note_kept(relations, {*trials.misfits, *self._fixed} - dimensions.spellings().keys())
        for size in dimensions.kept_equal:
            self.kept.append(f"the sizes that are {size} in the problem stayed equal to each other")
        return dimensions

    def _sides_of_filters(self, spelt: SizeFormulas) -> set[Axis]:
        """The axes of each name that gives a later side of a square filter, if that may be shortened alone.

        Other equal sizes, such as a state's length, stay with the filter's first side.
        """
        filters, apart = self._trials.official.operators.filter_shapes, set[Axis]()
        for (at, axis), symbol in spelt.named.items():
            shape = tuple(self._draws[at].shape)
            is_later = axis > 2 and shape in filters and shape[axis] == shape[2]
            if is_later and spelt.named.get((at, 2), symbol) != symbol:
                axes = [each for each, name in spelt.named.items() if name == symbol]
                apart.update(axes if self._trials.taken(dict.fromkeys(axes, 1)) else ())
        return apart

    def _batches(self, told: Collection[int]) -> set[int]:
        """The sizes that are likely to be a batch's."""
        names = self._problem.namespace.items()
        sizes = {size for name, size in names if "batch" in name and type(size) is int}
        sizes |= {int(draw.shape[0]) for draw in self._draws if len(draw.shape) > 2}
        return sizes - set(told) if any("batch" in name for name in self._problem.parameters) else sizes

    def _formulas(self) -> SizeFormulas:
        found = self._trials.formulas()
        if not self._has_pointers:
            return found
        ones = (axis for axis, name in found.named.items() if found.values[name] == 1)
        return found.without([*filter(self._follows_integers, found.computed), *ones])

    @property
    def _has_pointers(self) -> bool:
        return bool(self._held.related or self._held.fixed)

    def _follows_integers(self, axis: Axis) -> bool:
        """Whether an axis may count tokens or pages, or be a table's, and so suit the integer inputs."""
        return self._has_pointers and (not axis[1] or bool(self._draws[axis[0]].choices))

    def _counts_tokens(self, axis: Axis) -> bool:
        tokens = self._held.related.token_counts if self._held.related else ()
        return self._follows_integers(axis) or self._trials.size(axis) in tokens

    def _changeable_names(self, spelt: SizeFormulas) -> dict[Axis, str]:
        """The axes whose names `get_inputs` may be run with other values for."""
        if not (spelt.named and self._trials.is_like_its_copy()):
            return {}
        # The file may compute its integers from the number of sequences, tokens or pages.
        counting = {
            symbol
            for (at, axis), symbol in spelt.named.items()
            if self._has_pointers
            and (self._counts_tokens((at, axis)) or axis < len(self._draws[at].shape) - 2)
        }
        return {axis: symbol for axis, symbol in spelt.named.items() if symbol not in counting}

    def _block_sizes(self, spelt: SizeFormulas) -> list[Axis]:
        """The axes that `get_inputs` only cuts others into. Their size is in no input, and is a format's."""
        shapes = (each for each in self._trials.official.arguments if isinstance(each, torch.Size))
        given, divisors = {size for shape in shapes for size in shape}, spelt.divisors
        return [
            a for a, name in spelt.named.items() if name in divisors and self._trials.size(a) not in given
        ]

    def _behind_the_constructor(self, spelt: SizeFormulas) -> list[Axis]:
        """The axes from which the constructor gets a size that no weight has, such as `cols // 32`."""

        def given(values: Mapping[str, int]) -> list[object]:
            return tree_leaves(list(names_with(self._problem, values)["get_init_inputs"]()))

        @functools.cache
        def is_behind(symbol: str) -> bool:
            size = spelt.values[symbol]
            with contextlib.suppress(Exception):
                pairs = zip(given({}), given({symbol: 2 * size}), strict=True)
                return any(type(a) is int and a not in {b, size, *self._in_weights} for a, b in pairs)
            return False

        return [axis for axis, symbol in spelt.named.items() if is_behind(symbol)]

    def _groups(self, dimensions: Dimensions, spelt: SizeFormulas) -> list[EqualAxes]:
        """The groups of axes that may have a relation which the file does not spell."""
        return [
            EqualAxes(tuple(axes), size, all(axis in spelt.named for axis in axes))
            for axes in (*dimensions.axes.values(), *dimensions.refused)
            if len(self._draws) > 1
            and (size := self._trials.size(axes[0])) > 1
            and not any(map(self._counts_tokens, axes))
        ]

    def _note_kept(self, relations: SizeRelations, held: Collection[Axis]) -> None:
        if sizes := ", ".join(map(str, sorted(set(map(self._trials.size, held))))):
            self.kept.append(f"sizes {sizes} were not varied, since the problem splits a tensor by them")
        for group, sources in relations.sources.items():
            others = " and ".join(str(each.size) for each in sources)
            self.kept.append(f"size {group.size} varied only with {others}, since the reference relates them")

    def tied_sizes(self) -> set[int]:
        """The input sizes that a constructor must keep, since another input has a fixed size to suit them.

        That size is in no weight and has no formula, so it would not change with the constructor's.
        """
        fixed = (axis for axes in (*self.dimensions.refused, self._fixed) for axis in axes)
        # No axis of size 2 varies, whatever it means.
        unspelt = [(a[0], n) for a in fixed if (n := self._trials.size(a)) > 2 and n not in self._in_weights]
        sizes = [(at, int(size)) for at, draw in enumerate(self._draws) for size in draw.shape if size]
        return {size for at, size in sizes for other, n in unspelt if at != other and _are_akin(size, n)}


def _are_akin(a: int, b: int) -> bool:
    """Whether one size is a multiple of the other, or one more."""
    return max(a, b) % min(a, b) == 0 or abs(a - b) == 1
