"""Find the relations that a problem file does not spell, as when it writes 512 for 8 heads of 64.

Most arithmetic that fits the official sizes is chance. A relation counts only if the reference bears it out:
it takes the sizes changed together but not one of them alone, or some number that it computes, such as a
group's size, stays only when they change together.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kernelmut.substrate.sizes import names_in, size_of
from kernelmut.workflows.check.worker.size_formulas import Axis, SizeFormulas

Numbers = Callable[[Mapping[Axis, int]], Mapping[Any, int] | None]
"""A function that gives the numbers that the model computes with some axes resized. None if it refuses."""
_BLOCKS = tuple(2**power for power in range(1, 11))
_MOST_GUESSES = 200


class EqualAxes(NamedTuple):
    """Axes of one official size that vary together, or that do not vary."""

    axes: tuple[Axis, ...]
    size: int
    is_named: bool

    @property
    def symbol(self) -> str:
        return "axis_{}_{}".format(*self.axes[0])


class _Guess(NamedTuple):
    """Formulas that give some sizes from others, and the size of `base` at which to try them."""

    formulas: Mapping[EqualAxes, str]
    base: EqualAxes
    size: int
    needs_refusal: bool = False
    """Whether the relation counts only if the model refuses to do without it."""


class SizeRelations:
    """The formulas of a problem file, extended by those that its reference bears out."""

    def __init__(
        self,
        groups: Sequence[EqualAxes],
        formulas: SizeFormulas,
        numbers: Numbers,
        told: Collection[int],
        heads: Collection[tuple[Axis, Axis]],
    ) -> None:
        """`told` has the constructor's sizes. `heads` pairs query and key heads, whose ratio is free."""
        self._groups, self._numbers = sorted(groups, key=lambda each: each.size), numbers
        self._told, self._heads, self.formulas = told, heads, formulas
        self._official = numbers({}) or {}
        self.sources: dict[EqualAxes, list[EqualAxes]] = {}
        """For each group that follows others, those others."""
        # Simpler relations come first, since each one that is found explains some of the model's refusals.
        kinds = (
            self._sums(),
            self._neighbours(),
            self._multiples(),
            self._products(),
            self._common_factors(),
        )
        for guess in itertools.islice(itertools.chain(*kinds), _MOST_GUESSES):
            self._try(guess)
        self.divisors = [each for each in self._free() if self._divides_a_fixed_size(each)]
        """The groups that must not vary, since they count the parts of an axis that cannot follow them."""

    def _free(self) -> list[EqualAxes]:
        return [each for each in self._groups if each not in self.sources]

    def _free_ones(self, count: int) -> Iterator[tuple[EqualAxes, ...]]:
        """The combinations, by rising size, of groups that follow no other when their turn comes."""
        combinations = itertools.combinations(self._groups, count)
        return (each for each in combinations if not self.sources.keys() & each)

    def _sums(self) -> Iterator[_Guess]:
        for a, b, total in self._free_ones(3):
            if a.size + b.size == total.size:
                yield _Guess({total: f"({a.symbol} + {b.symbol})"}, a, a.size // 2)

    def _neighbours(self) -> Iterator[_Guess]:
        for short, long in self._free_ones(2):
            if short.size + 1 == long.size:
                yield _Guess({short: f"({long.symbol} - 1)"}, long, short.size)

    def _multiples(self) -> Iterator[_Guess]:
        for short, long in self._free_ones(2):
            ratio, rest = divmod(long.size, short.size)
            if long.size == short.size or self._are_heads(long, short):
                continue
            usual = [block for block in (*sorted(self._told), *_BLOCKS) if block > 1]
            fitting = (block for block in usual if math.ceil(long.size / block) == short.size)
            if (rest or ratio not in usual) and (block := next(fitting, None)):
                # No model that divides evenly takes this size.
                partial = (short.size + 1) * block - 1
                yield _Guess({short: f"cdiv({long.symbol}, {block})"}, long, partial, True)
            if not rest and short not in self.sources:
                # A file that names both sizes, for a model that works out their ratio, leaves that free.
                is_free = long.is_named and short.is_named and ratio not in self._told
                yield _Guess({long: f"({ratio} * {short.symbol})"}, short, short.size // 2, is_free)

    def _products(self) -> Iterator[_Guess]:
        for factor, (product, sources) in itertools.product(self._free(), list(self.sources.items())):
            formula = self.formulas.formulas[product.axes[0]]
            whole = math.prod(each.size for each in (*sources, factor))
            if factor.symbol not in names_in(formula) and product.size % whole == 0:
                formula = f"({formula} * {factor.symbol} // {factor.size})"
                yield _Guess({product: formula}, factor, factor.size // 2, True)

    def _common_factors(self) -> Iterator[_Guess]:
        """Three sizes that change only together, such as a length, its packed words and its scales."""
        for base, *others in self._free_ones(3):
            are_multiples = all(each.size % base.size == 0 for each in others)
            if are_multiples and all(self._alone(each, each.size // 2) is None for each in (base, *others)):
                formulas = {each: f"({each.size // base.size} * {base.symbol})" for each in others}
                yield _Guess(formulas, base, base.size // 2)

    def _are_heads(self, long: EqualAxes, short: EqualAxes) -> bool:
        return any(a in long.axes and b in short.axes for a, b in self._heads)

    def _alone(
        self, group: EqualAxes, size: int, formulas: SizeFormulas | None = None
    ) -> Mapping[Any, int] | None:
        changes = dict.fromkeys(group.axes, size)
        changes |= (formulas or self.formulas).following(changes)
        return self._numbers(changes) if all(changes.values()) else None

    def _try(self, guess: _Guess) -> None:
        """Add a guess's formulas, if the model bears them out."""
        used = {name for formula in guess.formulas.values() for name in names_in(formula)}
        sources, formulas = [each for each in self._groups if each.symbol in used], self.formulas
        for each in sources:
            formulas = formulas.naming(each.axes, each.symbol, each.size)
        for each, formula in guess.formulas.items():
            formulas = formulas.defining(each.axes, formula)
        values = {**formulas.values, guess.base.symbol: guess.size}
        sizes = {guess.base: guess.size} | {each: size_of([f], values) for each, f in guess.formulas.items()}
        alone = [self._alone(each, size) for each, size in sizes.items()]
        taken = [each for each in alone if each is not None]
        opposed = [] if guess.needs_refusal else self._opposed(taken)
        if len(taken) == len(alone) and not opposed:
            return
        if (together := self._alone(guess.base, guess.size, formulas)) is None:
            return
        if len(taken) < len(alone) or any(together.get(key) == self._official[key] for key in opposed):
            self.formulas = formulas
            self.sources |= dict.fromkeys(guess.formulas, sources)

    def _opposed(self, runs: Sequence[Mapping[Any, int]]) -> list[object]:
        """The keys of the numbers that rise in one of these runs and fall in another."""
        moved = {key: [run.get(key, n) - n for run in runs] for key, n in self._official.items()}
        return [key for key, steps in moved.items() if steps and min(steps) < 0 < max(steps)]

    def _divides_a_fixed_size(self, group: EqualAxes) -> bool:
        if group.size % 2 or any(short in group.axes for _, short in self._heads):
            return False
        halved = self._alone(group, group.size // 2) or {}
        doubled = [n for key, n in self._official.items() if n > 1 and halved.get(key) == 2 * n]
        return any(n in self._told or not group.is_named for n in doubled)
