"""The values that one output takes when a reference's open choices go either way."""

from typing import NamedTuple

import torch

from kernelmut.worker.low_bit import is_code
from kernelmut.worker.oracle.measures import distance_between, finite_size

_SUM_FACTOR = 10
"""The margin for an element that depends on several steps, since the runs try few of their combinations."""
_LARGEST_SPREAD = 2.0**52


class Allowed(NamedTuple):
    """A spread as three masks that do not overlap. Any other element must hold its exact value."""

    anything: torch.Tensor
    between: torch.Tensor
    """Elements that may hold a value from `low` to `high`."""
    in_bits: torch.Tensor
    """Elements that may differ from the exact value in `bits`."""
    low: torch.Tensor
    high: torch.Tensor
    bits: torch.Tensor


class Spread:
    """What each element of one output may hold. It starts as the exact value alone, and runs widen it."""

    def __init__(self, exact: torch.Tensor) -> None:
        self._is_code, self._is_integer = is_code(exact.dtype), not exact.is_floating_point()
        self._exact = self._low = self._high = self._numbers(exact)
        nowhere = torch.zeros_like(exact, dtype=torch.bool)
        self._is_open = self._may_be_nan = nowhere
        """`_is_open` marks the elements that are not judged."""
        self._has_several_steps = self._overlaps = self._has_two_values = self._is_packed = nowhere
        self._toggled = torch.zeros_like(self._exact) if self._is_integer else nowhere
        """For integers: the bits that some run changes."""
        self._ends: tuple[torch.Tensor, torch.Tensor] | None = None

    def _numbers(self, y: torch.Tensor) -> torch.Tensor:
        return y.long() if self._is_integer else y.double()

    def _include(self, values: torch.Tensor) -> None:
        self._low, self._high = torch.fmin(self._low, values), torch.fmax(self._high, values)
        self._may_be_nan = self._may_be_nan | (values.isnan() != self._exact.isnan())

    def add_steps(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """Take in a pair of runs whose steps went opposite ways. In the first pair, all went the same way."""
        if not first.shape == second.shape == self._exact.shape:
            return
        first, second = self._numbers(first), self._numbers(second)
        up, down = self._ends = self._ends or (first, second)
        for values in (first, second):
            self._include(values)
            self._has_several_steps = self._has_several_steps | ~(_same(values, up) | _same(values, down))
        if self._is_integer:
            self._toggled = self._toggled | (first ^ self._exact) | (second ^ self._exact)
            # If each step has bits of its own, as in packed codes, every pair differs in the same bits.
            self._overlaps = self._overlaps | ((first ^ second) != (up ^ down))

    def end_steps(self, *, are_binary: bool, are_indices: bool) -> None:
        """Draw the conclusions from all pairs of runs.

        `are_binary` says that no step has more than two results, and `are_indices` that a result may be used
        as an index.
        """
        self._ends = None
        several, varies = self._has_several_steps, self._low != self._high
        if self._is_integer and are_binary:
            self._has_two_values, self._is_packed = ~several, several & ~self._overlaps
        if are_indices:
            self._is_open = self._is_open | several | (varies & (not are_binary))
        low, exact, high = (each.double() for each in (self._low, self._exact, self._high))
        margin = finite_size(_SUM_FACTOR * torch.maximum(high - exact, exact - low)) * several
        if self._is_integer:
            self._is_open = self._is_open | ((margin > _LARGEST_SPREAD) & ~self._is_packed)
            margin = margin.clamp(max=_LARGEST_SPREAD).long()
        self._low = torch.fmin(self._low, self._exact - margin)
        self._high = torch.fmax(self._high, self._exact + margin)

    def add_tie_break(self, y: torch.Tensor, width: float, *, is_by_element: bool) -> None:
        """Take in a run whose ties broke another way. A row that this changes is not judged.

        A few runs cannot show every way to break a tie among many. Floats that change by a relative `width`
        at most, as when two nearly equal values swap, are only given that much more room.
        """
        if y.shape != self._exact.shape or not y.numel():
            return
        values = self._numbers(y)
        changed = ~_same(values, self._exact)
        if not self._is_code:
            size = finite_size(self._exact)
            scale = size + size.square().mean(-1, keepdim=True).sqrt()
            changed = distance_between(values, self._exact) > width * scale
            self._include(values)
        self._is_open = self._is_open | (changed if is_by_element else changed.any(-1, keepdim=True))

    def leave_open(self, elements: torch.Tensor) -> None:
        """Allow any value in the elements of this mask."""
        self._is_open, self._may_be_nan = self._is_open | elements, self._may_be_nan | elements

    @property
    def varies(self) -> bool:
        return bool((self._is_open | self._may_be_nan | ~_same(self._low, self._high)).any())

    def allowed(self) -> Allowed:
        low, high = self._low, self._high
        varies = (low != high) & ~self._exact.isnan()
        is_open = self._is_open | self._may_be_nan | (varies & ~(low.isfinite() & high.isfinite()))
        varies &= ~is_open
        in_bits = varies & (self._is_packed | (self._has_two_values & (high - low > 1)))
        return Allowed(is_open, varies & ~in_bits, in_bits, low, high, self._toggled)

    def settled(self, output: torch.Tensor) -> torch.Tensor:
        """The output, less the error that the open choices explain. It does not wait for the device."""
        values, exact, low, high = self._numbers(output), self._exact, self._low, self._high
        is_nan = values.isnan()
        is_excused = torch.where(is_nan, self._may_be_nan, self._is_open)
        if self._is_code:
            is_right = (low <= values) & (values <= high)
            if self._is_integer:
                is_right &= ~self._has_two_values | (values == low) | (values == high)
                is_right = torch.where(self._is_packed, ((values ^ exact) & ~self._toggled) == 0, is_right)
            return torch.where(is_right | is_excused, exact, values).to(output.dtype)
        varies = ~_same(low, high) | self._may_be_nan
        # No distance can be measured from a value that may be infinite, such as a logit at a cut-off.
        is_excused |= varies & ~is_nan & ~(low.isfinite() & high.isfinite() & exact.isfinite())
        shifted = torch.where(varies, exact + (values - values.clamp(low, high)), values)
        return torch.where(is_excused, exact, shifted)


def _same(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (a == b) | (a.isnan() & b.isnan())
