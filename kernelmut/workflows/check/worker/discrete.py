"""Find which values of an integer output are acceptable, since rounding can flip a tie or a threshold."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from kernelmut.worker.oracle.exact import Move, Reference
from kernelmut.worker.oracle.perturbation import PerturbedRounding, under
from kernelmut.workflows.check.worker.selections import IndexSelection, selections_of

_RANDOM_PAIRS = 3
_GAP_FACTOR = 10


class AllowedIntegers(NamedTuple):
    """What one integer output may hold. `low` and `high` bound each element's values in correct runs."""

    low: torch.Tensor
    high: torch.Tensor
    are_indices: bool
    """Whether the output may hold indices. A tied index can be right even outside `low` to `high`."""
    selection: IndexSelection | None
    """The sort, top-k or arg-max whose indices this output is, if there is one."""
    width: float
    widest_gap: float
    """The largest error in the selected values among the runs of correct code."""

    def admit(self, output: torch.Tensor) -> bool:
        if self.selection is None:
            return self._is_among_those_seen(output)
        gap = self.selection.gap(output, self.width)
        is_near = self.widest_gap > 1 and gap <= _GAP_FACTOR * self.widest_gap
        return gap <= 1 or (is_near and self._is_among_those_seen(output))

    def _is_among_those_seen(self, output: torch.Tensor) -> bool:
        unsettled = self.low != self.high
        outside = (output < self.low) | (output > self.high)
        if self.are_indices:
            outside &= ~unsettled
        elif outside.any():
            low, high, values = (x.double() for x in (self.low, self.high, output))
            if torch.maximum(low - values, values - high).max() > (high - low).max():
                return False
        # A few runs miss some valid choices, such as the middle one of three tied values. So some elements
        # may be outside their range, but at most half as many as varied between runs.
        return 2 * int(outside.sum()) <= int(unsettled.sum())


def choices_of(
    reference: Reference,
    exact: Mapping[int, torch.Tensor],
    noisy_runs: Iterable[Sequence[torch.Tensor]],
    width: float,
) -> dict[int, AllowedIntegers]:
    """The values allowed in each integer output, by its position among the outputs."""
    bounds = {at: (y, y) for at, y in exact.items()}
    selections, gaps = selections_of(reference), dict.fromkeys(exact, 0.0)
    modes = list(nudges(next(iter(exact.values())).device, width, thresholds=True))
    for results in (noisy_runs, (under(mode, reference).exact() for mode in modes)):
        for outputs in results:
            for at, (low, high) in bounds.items():
                if outputs[at].shape == low.shape:
                    seen = outputs[at].to(low.dtype)
                    bounds[at] = torch.minimum(low, seen), torch.maximum(high, seen)
                    if at in selections:
                        gaps[at] = max(gaps[at], selections[at].gap(seen, width))
    return {
        at: AllowedIntegers(*pair, modes[0].has_selected, selections.get(at), width, gaps[at])
        for at, pair in bounds.items()
    }


def nudges(device: torch.device, width: float, *, thresholds: bool) -> Iterator[PerturbedRounding]:
    """Dispatch modes that perturb the operands of discrete choices, such as a sort or an arg-max.

    They come in opposite pairs, so that every near tie is broken both ways.
    """

    def move(seed: int | None, sign: int) -> Move:
        def directions(x: torch.Tensor) -> torch.Tensor:
            if seed is None:
                return torch.linspace(-sign, sign, len(x), dtype=x.dtype, device=x.device)
            generator = torch.Generator(device).manual_seed(seed)
            return torch.empty_like(x).uniform_(-1, 1, generator=generator).mul_(sign)

        return directions

    for seed in (None, *range(_RANDOM_PAIRS)):
        for sign in (1, -1):
            yield PerturbedRounding(width, move(seed, sign), sign * thresholds)
