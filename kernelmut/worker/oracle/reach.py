"""Measure each choice's *reach*: how far its operand may be from the exact value in correct code.

An operand is given the allowance that it would have as a float output. To measure its noise, the reference
runs with every choice held at its exact result, which makes the reference continuous.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.spec.allowance import FP32_EPSILON, Conditioning
from kernelmut.worker.low_bit import is_code
from kernelmut.worker.oracle.arithmetic import Arithmetic, arithmetic_in
from kernelmut.worker.oracle.choices import Choice, ChoiceKind, ChoiceMode
from kernelmut.worker.oracle.exact import Move, Reference, flatten_outputs, rounding_moves
from kernelmut.worker.oracle.measures import finite_size
from kernelmut.worker.oracle.perturbation import with_other_roundings

Evaluation = Callable[[Reference], object]
_SUMS = re.compile(r"mm$|^mv$|dot|conv|attention|softmax|norm|mean|var|std|sum|dist")
_LOOK_UPS = frozenset(["gather", "index", "index_select", "embedding", "take"])
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_HALF_NOISE_FACTOR = 4
"""In a half type, the reach is this many times the largest error seen, and at least this many epsilons."""
_UNDERFLOWING_LOGIT = 80
"""How far below its row's largest a logit must be for its probability to near fp32's underflow."""


class Reach(NamedTuple):
    """The error that correct code may have in one choice's operand."""

    of_row: float
    """The error relative to the size of an element plus that of its row."""
    of_element: float = 0.0
    """Further error relative to the element alone, from arithmetic in a half type."""
    smallest: float = _SMALLEST_NORMAL
    """The working dtype's smallest normal number."""
    keeps_equalities: bool = False
    """Whether an operand that equals its threshold always does, as in `x >= x.amax()`."""
    of_logits: bool = False
    """Whether a softmax follows this selection, so that correct code may select by probability instead."""

    def at(self, choice: Choice) -> torch.Tensor:
        """The absolute error that each element of the operand may have."""
        x = choice.operand.double()
        if is_code(choice.operand.dtype):
            # Codes have no error. This is enough to break their ties, and too little to change their order.
            return torch.full_like(x, 0.25) if not choice.operand.is_floating_point() else x.abs() / 64
        size, scale = self.sizes(choice)
        reach = self.of_element * size + self.of_row * scale + _SMALLEST_NORMAL
        if self.of_logits:
            underflow = x.amax(-1, keepdim=True) - _UNDERFLOWING_LOGIT - x
            reach = reach + 4 * FP32_EPSILON + underflow.nan_to_num(0, 0, 0).clamp(min=0)
        if self.keeps_equalities and (other := choice.boundaries) is not None:
            return torch.where(x == other, 0, reach)
        return reach

    def sizes(self, choice: Choice) -> tuple[torch.Tensor, torch.Tensor]:
        """The size of each element of the operand, alone and with its row's added."""
        size = finite_size(choice.operand.double())
        if choice.kind in (ChoiceKind.ROUNDING, ChoiceKind.CAST):
            row = size.square().mean(-1, keepdim=True).sqrt()
        else:
            # A row that is selected from may be padded with zeros or with a huge number.
            row = size.masked_fill(size == 0, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(0)
        return size + self.smallest, size + self.smallest + row


@dataclasses.dataclass
class ExactChoice:
    """One choice of the reference's fp64 run, and its reach."""

    choice: Choice
    result: Any
    is_decided: bool
    follows_a_sum: bool
    reach: Reach

    def matches(self, other: Choice) -> bool:
        """Whether a choice of another run is the same call. Shapes that depend on the data may differ."""
        return (other.name, other.operand.shape) == (self.choice.name, self.choice.operand.shape)


class ChoiceRecord(ChoiceMode):
    """A dispatch mode that records a reference's choices."""

    def __init__(self, least: Reach, *, with_selections: bool) -> None:
        super().__init__(with_selections=with_selections)
        self._least, self._has_summed = least, False
        self.choices: list[ExactChoice] = []
        self.looks_up = False
        """Whether a step may give an index, so that neighbouring results need not give similar outputs."""

    def choose(self, number: int, choice: Choice) -> None:
        choice, earlier = choice.copied(), {each.choice.kind for each in self.choices}
        self.looks_up |= choice.kind == ChoiceKind.SELECTION and bool(earlier - {ChoiceKind.SELECTION})
        compares = choice.kind == ChoiceKind.THRESHOLD and choice.boundaries is not None
        least = self._least._replace(keeps_equalities=compares)
        result = choice.result_for(choice.operand)
        self.choices.append(ExactChoice(choice, result, self.is_decided(choice), self._has_summed, least))

    def saw(self, operator: str) -> None:
        self._has_summed |= bool(_SUMS.search(operator))
        if operator in _LOOK_UPS:
            kinds = (ChoiceKind.THRESHOLD, ChoiceKind.SEARCH)
            self.looks_up |= any(each.choice.kind in kinds for each in self.choices)
        if operator == "_softmax" and self.choices and (last := self.choices[-1]).choice.name == "topk":
            last.reach = last.reach._replace(of_logits=True)


def measured_choices(reference: Reference, dtype: str, others: Sequence[Evaluation] = ()) -> ChoiceRecord:
    """Record a reference's choices, each with its reach at the precision of `dtype`.

    `others` are further ways in which correct code may evaluate the reference, such as with TF32 products.
    """
    info, with_selections = torch.finfo(getattr(torch, dtype)), not reference.substrate.defines_ties
    least = Reach(0.0, 0.0 if dtype == "float32" else _HALF_NOISE_FACTOR * info.eps, info.tiny)
    reference.under(record := ChoiceRecord(least, with_selections=with_selections)).exact()
    arithmetic, moves = arithmetic_in(reference), rounding_moves(reference.inputs[0].device)

    def moved(move: Move) -> Evaluation:
        return lambda held: held.exact(lambda x: move(x) / 2)

    for evaluate in (Reference.in_working_dtype, *map(moved, moves), *others):
        evaluate(reference.under(_Held(record, arithmetic, info.eps, with_selections=with_selections)))
    for move in moves[:2]:
        held = _Held(record, arithmetic, FP32_EPSILON, with_selections=with_selections, rounds_copies=True)
        with_other_roundings(reference.under(held), move)
    return record


class _Held(ChoiceMode):
    """A dispatch mode that gives each choice its exact result, and widens its reach to its error."""

    def __init__(
        self,
        record: ChoiceRecord,
        arithmetic: Arithmetic,
        epsilon: float,
        *,
        with_selections: bool,
        rounds_copies: bool = False,
    ) -> None:
        super().__init__(with_selections=with_selections)
        self._choices, self._arithmetic, self._epsilon = record.choices, arithmetic, epsilon
        self._rounds_copies = rounds_copies

    def choose(self, number: int, choice: Choice) -> Any:
        if number >= len(self._choices) or not (exact := self._choices[number]).matches(choice):
            return None
        if not is_code(choice.operand.dtype):
            self._widen(exact, choice)
        if choice.kind != ChoiceKind.SELECTION:
            result = exact.result
            return choice.delivered(
                result.clone() if is_code(result.dtype) else result.to(choice.operand, copy=True)
            )
        indices = flatten_outputs(exact.result)[-1].clone()
        own = choice.result_for(choice.operand)
        # The selected values are continuous already.
        return (own[0], indices) if isinstance(own, tuple) else indices

    def _widen(self, exact: ExactChoice, choice: Choice) -> None:
        known, reach = exact.choice, exact.reach
        widths = [self._width(exact, known, choice.operand)]
        if (theirs := choice.boundaries) is not None and (ours := known.boundaries) is not None:
            if ours.shape == theirs.shape and ours.numel():
                widths.append(self._width(exact, known.with_operand(ours), theirs))
            if reach.keeps_equalities and not self._rounds_copies:
                is_kept = ((known.operand != ours) | (choice.operand == theirs)).all()
                reach = reach._replace(keeps_equalities=bool(is_kept))
        exact.reach = reach._replace(of_row=max(reach.of_row, *widths))

    def _width(self, exact: ExactChoice, known: Choice, seen: torch.Tensor) -> float:
        """The `of_row` that the error of `seen` calls for, as an estimate of the operand of `known`."""
        reach, arithmetic = exact.reach, self._arithmetic
        error, (size, scale) = finite_size(seen.double() - known.operand), reach.sizes(known)
        in_fp32 = float((error / scale).max()) * FP32_EPSILON / self._epsilon
        terms = arithmetic.terms if exact.follows_a_sum else 1
        noise = Conditioning("float32", terms, 0, 0, 0, in_fp32, 0, subtracts_sums=arithmetic.subtracts_sums)
        # Only the error that is out of proportion to its own element, as after a sum, is charged to the row.
        excess = float(((_HALF_NOISE_FACTOR * error - reach.of_element * size) / scale).max())
        after_sums = (arithmetic.float8_rtol, arithmetic.logit_rtol) if exact.follows_a_sum else ()
        return max(noise.allowance().rtol, excess, *after_sums)
