"""Dispatch modes that make a reference's choices as other correct code might, within each choice's reach."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kernelmut.worker.oracle.choices import Choice, ChoiceKind, ChoiceMode
from kernelmut.worker.oracle.reach import ExactChoice, Reach

_SCRAMBLER = 0x1E3779B1
"""An odd number. Multiplying by it permutes the integers modulo any power of two."""
_FEWEST_PATTERNS = 12


class Nudge(ChoiceMode):
    """A dispatch mode that moves the operands of some choices. `sign` scales or reverses every move.

    A choice that the exact run did not make gets the reach `usual`.
    """

    def __init__(
        self, exact: Sequence[ExactChoice], usual: Reach, sign: float, *, with_selections: bool
    ) -> None:
        super().__init__(with_selections=with_selections)
        self._exact, self._usual, self._sign = exact, usual, sign
        self.selected: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        """The operand and the indices of each selection that the exact run made too, by its number."""

    def choose(self, number: int, choice: Choice) -> Any:
        is_known = number < len(self._exact) and self._exact[number].matches(choice)
        reach = self._exact[number].reach if is_known else self._usual
        if choice.kind != ChoiceKind.SELECTION:
            return self._step(choice, reach)
        indices, own = self._select(choice, reach), choice.result_for(choice.operand)
        values = own[0] if isinstance(own, tuple) else None
        if values is not None and not choice.parameters.get("sorted", True):
            values, indices = self._in_any_order(choice, values, indices)
        if is_known:
            self.selected[number] = choice.operand.clone(), indices.clone()
        return indices if values is None else (values, indices)

    def _step(self, choice: Choice, reach: Reach) -> Any:
        return None

    def _select(self, choice: Choice, reach: Reach) -> torch.Tensor:
        return choice.indices_for(choice.operand)

    def _in_any_order(
        self, choice: Choice, values: torch.Tensor, indices: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return values, indices


class TieBreak(Nudge):
    """A `Nudge` of the selections: along a ramp if `seed` is None, and otherwise at random."""

    def __init__(self, exact: Sequence[ExactChoice], usual: Reach, sign: float, seed: int | None) -> None:
        super().__init__(exact, usual, sign, with_selections=True)
        self._seed = seed

    def _select(self, choice: Choice, reach: Reach) -> torch.Tensor:
        x = choice.operand.double()
        if self._seed is None:
            directions = torch.linspace(-1, 1, x.numel(), dtype=x.dtype, device=x.device).view(x.shape)
        else:
            generator = torch.Generator(x.device).manual_seed(self._seed)
            directions = torch.empty_like(x).uniform_(-1, 1, generator=generator)
        # Masked elements tie too, and a NaN has no place in the order, so both start from a number.
        huge = torch.finfo(x.dtype).max / 4
        shift = torch.where(x.isfinite(), reach.at(choice), huge / 4)
        return choice.indices_for(x.nan_to_num(0, huge, -huge) + self._sign * directions * shift)

    def _in_any_order(
        self, choice: Choice, values: torch.Tensor, indices: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dim = choice.parameters["dim"]
        order = choice.operand.gather(dim, indices).argsort(dim=dim, descending=self._sign > 0)
        return values.sort(dim=dim, descending=self._sign > 0).values, indices.gather(dim, order)


class StepNudge(Nudge):
    """A `Nudge` of the steps: all the same way if `bit` is None, and otherwise by a bit of their numbers.

    Every element of every step has its own number, so some bit sends any two of them opposite ways.
    """

    def __init__(
        self,
        exact: Sequence[ExactChoice],
        usual: Reach,
        sign: float,
        bit: int | None,
        *,
        with_selections: bool,
    ) -> None:
        super().__init__(exact, usual, sign, with_selections=with_selections)
        self._bit, self._elements = bit, 0

    def _step(self, choice: Choice, reach: Reach) -> Any:
        shift = shift_of(choice, reach, is_decided=self.is_decided(choice)) * abs(self._sign)
        direction: torch.Tensor | int = 1 if self._sign > 0 else -1
        if self._bit is not None:
            numbers = torch.arange(shift.numel(), device=shift.device).view(shift.shape) + self._elements
            direction = direction * (1 - 2 * (numbers * _SCRAMBLER >> self._bit & 1))
        self._elements += shift.numel()
        return choice.delivered(choice.stepped(shift, direction))


def shift_of(choice: Choice, reach: Reach, *, is_decided: bool) -> torch.Tensor:
    """How far each element of a step's operand may move."""
    return reach.at(choice) * (not is_decided)


def step_patterns(exact: Sequence[ExactChoice]) -> list[int | None]:
    """The `bit` of each pair of `StepNudge`s that it takes to part any two elements."""
    operands = (each.choice.operand for each in exact if each.choice.kind != ChoiceKind.SELECTION)
    return [None, *range(max(_FEWEST_PATTERNS, sum(x.numel() for x in operands).bit_length()))]


def tie_breaks(width: float, random_pairs: int) -> Iterator[TieBreak]:
    """Modes that break ties to within a relative error of `width`, in opposite pairs."""
    return (
        TieBreak((), Reach(width), sign, seed) for seed in (None, *range(random_pairs)) for sign in (1, -1)
    )
