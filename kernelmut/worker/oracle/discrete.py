"""The rule for discrete results: an output is right if operands within reach of the exact ones lead to it.

So a code may be one step off at a rounding boundary and nowhere else, and a tie may break either way. The
reference runs again with its choices nudged, and what its outputs then hold is allowed.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch

from kernelmut.worker.low_bit import is_float8
from kernelmut.worker.models.bounds import CheckingBounds
from kernelmut.worker.oracle.choices import ChoiceKind
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.oracle.measures import distance_between
from kernelmut.worker.oracle.nudges import Nudge, StepNudge, TieBreak, shift_of, step_patterns
from kernelmut.worker.oracle.reach import Evaluation, ExactChoice, Reach, measured_choices
from kernelmut.worker.oracle.selections import holds_indices, selections_of
from kernelmut.worker.oracle.spread import Spread
from kernelmut.worker.oracle.unwritten import unwritten_elements

_RANDOM_TIE_BREAKS = 6
_SHARES_OF_REACH = (1, 1 / 8, 1 / 64)
"""The shares of their reach by which choices are nudged. Each is tried if the one before is refused."""


class OpenChoices:
    """What a reference's outputs may hold on one probe, given that correct code may choose otherwise."""

    def __init__(
        self,
        reference: Reference,
        exact: Sequence[torch.Tensor],
        dtype: str,
        others: Sequence[Evaluation] = (),
    ) -> None:
        """Find the open choices at the precision of `dtype`. See `measured_choices` for `others`."""
        record = measured_choices(reference, dtype, others)
        self._shapes = [y.shape for y in exact]
        self.selections = selections_of(record.choices, exact)
        spreads = list(map(Spread, exact))
        ties = [each for each in record.choices if each.choice.kind == ChoiceKind.SELECTION]
        steps = [each for each in record.choices if each.choice.kind != ChoiceKind.SELECTION]
        reaches = (each.reach._replace(keeps_equalities=False, of_logits=False) for each in record.choices)
        usual = max(reaches, default=Reach(0.0))
        if (most_results := max(map(_most_results, steps), default=1)) > 1:
            nudge = functools.partial(
                StepNudge, record.choices, usual, with_selections=not reference.substrate.defines_ties
            )
            for bit in step_patterns(record.choices):
                pair = [self._run(reference, functools.partial(nudge, bit=bit), sign) for sign in (1, -1)]
                for spread, first, second in zip(spreads, *(each or exact for each in pair), strict=True):
                    spread.add_steps(first, second)
            for spread in spreads:
                spread.end_steps(are_binary=most_results == 2, are_indices=record.looks_up)
        # Two nearly tied values may each be off by their reach, and so may a sum that they are divided by.
        width = 4 * (usual.of_row + usual.of_element)
        rows = {len(torch.atleast_1d(flatten_outputs(each.result)[-1])) for each in ties}
        for seed in (None, *range(_RANDOM_TIE_BREAKS)) if ties else ():
            for sign in (1, -1):
                outputs = self._run(
                    reference, functools.partial(TieBreak, record.choices, usual, seed=seed), sign
                )
                for spread, y in zip(spreads, outputs or exact, strict=True):
                    spread.add_tie_break(y, width, is_by_element=y.dim() == 1 and len(y) in rows)
        for at, elements in unwritten_elements(reference, exact).items():
            spreads[at].leave_open(elements)
        self.spreads = {at: each for at, each in enumerate(spreads) if each.varies}

    def _run(
        self, reference: Reference, nudge: Callable[[float], Nudge], sign: int
    ) -> list[torch.Tensor] | None:
        """The outputs of a nudged run, or None if the reference cannot make it.

        A nudge may send an index out of range, as when a uniform number passes the end of a distribution.
        """
        for share in _SHARES_OF_REACH:
            mode = nudge(sign * share)
            with contextlib.suppress(IndexError, AssertionError):
                outputs = reference.under(CheckingBounds()).under(mode).exact()
                if len(outputs) != len(self._shapes):
                    return None
                self._check_selections(mode, outputs)
                return self._in_exact_order(outputs)
        return None

    def _check_selections(self, mode: Nudge, outputs: Sequence[torch.Tensor]) -> None:
        """Show each selection its operand in this run, and drop those that matched an output by chance."""
        for at, selection in list(self.selections.items()):
            operand, indices = mode.selected.get(selection.number, (None, None))
            if operand is not None and indices is not None and holds_indices(outputs[at], indices):
                selection.note(operand)
            else:
                del self.selections[at]

    def _in_exact_order(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        for at, selection in self.selections.items():
            if not selection.is_ordered:
                outputs = selection.in_exact_order(outputs, at)
        return list(outputs)

    def settled(self, outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The outputs, less the errors that open choices explain. It does not wait for the device."""
        if [y.shape for y in outputs] != self._shapes:
            return list(outputs)
        rules = self.spreads | self.selections
        return [
            rules[at].settled(y) if at in rules else y for at, y in enumerate(self._in_exact_order(outputs))
        ]


def _most_results(step: ExactChoice) -> int:
    """How many results one element of a step may have: 1, 2, or 3 for any more."""
    shift = shift_of(step.choice, step.reach, is_decided=step.is_decided)
    up, down = (step.choice.stepped(shift, direction) for direction in (1, -1))
    gap = float(distance_between(up.double(), down.double()).max())
    is_sign = step.choice.name == "sign"
    return 1 if not gap else 2 if (gap == 1 or is_sign) and not is_float8(up.dtype) else 3
