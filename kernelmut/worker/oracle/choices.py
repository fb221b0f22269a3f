"""Find a reference's *choices*: the operators whose result jumps when their operand moves a little.

They are roundings, casts to a code, thresholds, searches, and selections such as a top-k.
"""

import math
from enum import Enum, auto
from typing import Any, NamedTuple

import torch

from kernelmut.worker.low_bit import is_code, is_float8
from kernelmut.worker.oracle.arithmetic import operator_name
from kernelmut.worker.oracle.exact import Reference, flatten_outputs
from kernelmut.worker.oracle.unwritten import unwritten_elements
from kernelmut.worker.torch_compat.dispatch import (
    EagerDispatchMode,
    parameters_of,
    without_dispatch_modes,
    writes_arguments,
)

RANKINGS = frozenset(["topk", "sort", "argsort", "argmax", "argmin"])
"""The selections that are called for their indices. The others are mostly called for their values."""
SELECTIONS = RANKINGS | {
    *("max", "min", "kthvalue", "median", "mode", "cummax", "cummin"),
    *("max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool3d"),
}
_EXTREMES = ("argmax", "argmin", "max", "min")
_LARGEST_INTEGER = 2**62
"""A bound on integers that fp64 holds exactly and that int64 holds too."""


class ChoiceKind(Enum):
    """What sort of operator a choice is. All but a selection are *steps*, which act on each element alone."""

    SELECTION = auto()
    ROUNDING = auto()
    CAST = auto()
    THRESHOLD = auto()
    SEARCH = auto()


_KINDS = {
    **dict.fromkeys(SELECTIONS, ChoiceKind.SELECTION),
    **dict.fromkeys(["round", "floor", "ceil", "trunc"], ChoiceKind.ROUNDING),
    **dict.fromkeys(["_to_copy", "copy"], ChoiceKind.CAST),
    **dict.fromkeys(["gt", "ge", "lt", "le", "sign"], ChoiceKind.THRESHOLD),
    **dict.fromkeys(["bucketize", "searchsorted"], ChoiceKind.SEARCH),
}


class Choice(NamedTuple):
    """One call of an operator whose result jumps."""

    kind: ChoiceKind
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> "Choice | None":
        """The call as a choice, or None if it is not one."""
        if (kind := _KINDS.get(operator_name(func))) is None or "out" in kwargs or "values" in kwargs:
            return None
        choice = cls(kind, func, tuple(args), kwargs)
        x = choice.operand
        if not isinstance(x, torch.Tensor) or not x.numel() or x.is_complex() or x.is_meta:
            return None
        if kind == ChoiceKind.SELECTION:
            # `max` without an axis returns no index, and a stable sort of integers leaves no tie open.
            has_indices = choice.name in RANKINGS or "pool" in choice.name or "dim" in choice.parameters
            return choice if has_indices and not (kwargs.get("stable") and is_code(x.dtype)) else None
        if kind == ChoiceKind.CAST and (choice.target == torch.bool or not is_code(choice.target)):
            return None
        return None if is_code(x.dtype) else choice

    @property
    def name(self) -> str:
        return operator_name(self.func)

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments by name, with the defaults filled in."""
        given = {each.name: each.default_value for each in parameters_of(self.func)}
        return given | dict(zip(given, self.args, strict=False)) | self.kwargs

    @property
    def _position(self) -> int:
        return int(self.name in ("copy", "searchsorted"))

    @property
    def operand(self) -> torch.Tensor:
        operand: torch.Tensor = self.args[self._position]
        return operand

    @property
    def boundaries(self) -> torch.Tensor | None:
        """The floats that a threshold or a search compares its operand with, if they are a tensor."""
        compares = self.kind in (ChoiceKind.THRESHOLD, ChoiceKind.SEARCH) and len(self.args) > 1
        other = self.args[1 - self._position] if compares else None
        return other if isinstance(other, torch.Tensor) and not is_code(other.dtype) else None

    @property
    def target(self) -> torch.dtype:
        """The dtype that a cast gives."""
        dtype: torch.dtype = self.kwargs.get("dtype") or self.args[0].dtype
        return dtype

    def copied(self) -> "Choice":
        """The same call on copies of its tensors, which later operators cannot change."""
        args = (each.detach().clone() if isinstance(each, torch.Tensor) else each for each in self.args)
        return self._replace(args=tuple(args))

    def with_operand(self, operand: torch.Tensor) -> "Choice":
        return self._replace(args=(*self.args[: self._position], operand, *self.args[self._position + 1 :]))

    def result_for(self, operand: torch.Tensor) -> Any:
        """What the call gives for another operand. It writes to no argument."""
        args = list(self.with_operand(operand).args)
        if writes_arguments(self.func):
            args[0] = args[0].clone()
        return self.func(*args, **self.kwargs)

    def delivered(self, result: Any) -> Any:
        """What the call must return for its result to be `result`."""
        return self.args[0].copy_(result) if writes_arguments(self.func) else result

    def stepped(self, shift: torch.Tensor, direction: torch.Tensor | int) -> torch.Tensor:
        """A step's result when each element moves by `shift`, up or down as `direction` is 1 or -1."""
        x = self.operand.double()
        # An exact zero is structural, as padding or the result of a ReLU is. In a search it can only tie.
        is_structural = (x == 0) & (self.kind != ChoiceKind.SEARCH)
        moved = torch.where(is_structural | ~x.isfinite(), x, x + direction * shift)
        if self.kind == ChoiceKind.CAST:
            moved = _castable(x, moved, torch.as_tensor(direction, device=x.device) > 0, self.target)
            # A whole number wraps alike everywhere, as when a negative int4 code is cast to uint8.
            moved = torch.where((shift == 0) & x.isfinite() & (not is_float8(self.target)), x, moved)
        result: torch.Tensor = self.result_for(moved)
        return result

    def indices_for(self, operand: torch.Tensor) -> torch.Tensor:
        """The indices that a selection gives for another operand."""
        return flatten_outputs(self.result_for(operand))[-1]


def _castable(x: torch.Tensor, moved: torch.Tensor, is_up: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The moved operand of a cast, kept within the dtype's range.

    Where `x` itself is out of range, the hardware decides. An 8-bit float then saturates in one direction and
    overflows in the other, and an integer goes to either end of its range.
    """
    if is_float8(dtype):
        top = torch.finfo(dtype).max
        return torch.where((x.abs() > top) & is_up, x, moved.clamp(-top, top))
    info = torch.iinfo(dtype)
    low, high = float(max(info.min, -_LARGEST_INTEGER)), float(min(info.max, _LARGEST_INTEGER))
    ends = torch.where(is_up, x.new_full((), high), x.new_full((), low))
    return torch.where((x > low - 1) & (x < high + 1), moved.clamp(low, high), ends)


class ChoiceMode(EagerDispatchMode):
    """A dispatch mode that gives each of a reference's choices to `choose`, out of sight of other modes."""

    def __init__(self, *, with_selections: bool) -> None:
        super().__init__()
        self._with_selections = with_selections
        self._count = 0
        self._largest_whole = 0.0
        """The largest whole number that the steps so far can give. A threshold gives 1 at most."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        choice = Choice.of(func, args, kwargs or {})
        if choice is None or (choice.kind == ChoiceKind.SELECTION and not self._may_tie(choice)):
            self.saw(operator_name(func))
            return func(*args, **kwargs or {})
        with without_dispatch_modes():
            result = self.choose(self._count, choice)
        self._count += 1
        if choice.kind != ChoiceKind.SELECTION:
            gives = 1.0 if choice.kind == ChoiceKind.THRESHOLD else math.inf
            self._largest_whole = max(self._largest_whole, gives)
        return func(*args, **kwargs or {}) if result is None else result

    def _may_tie(self, selection: Choice) -> bool:
        """Whether a selection's ties are open. An arg-max of a mask means its first true element."""
        if self._with_selections and self._largest_whole and selection.name in _EXTREMES:
            with without_dispatch_modes():
                return not ((selection.operand == 0) | (selection.operand == 1)).all()
        return self._with_selections

    def choose(self, number: int, choice: Choice) -> Any:
        """The result of the choice that comes after `number` others, or None to leave it as it is."""
        raise NotImplementedError

    def saw(self, operator: str) -> None:
        """Called with the name of each operator that is no choice."""

    def is_decided(self, choice: Choice) -> bool:
        """Whether a step's operand holds only whole numbers that an earlier step gave, and so has no error.

        Moving it would make the cast in `x.round().to(torch.int8)` truncate to the code below.
        """
        if choice.kind == ChoiceKind.SELECTION or not self._largest_whole:
            return False
        x = choice.operand
        return bool((((x == x.round()) & (x.abs() <= self._largest_whole)) | ~x.isfinite()).all())


class _Spotting(ChoiceMode):
    def __init__(self, *, with_selections: bool) -> None:
        super().__init__(with_selections=with_selections)
        self.has_any = self.has_deliberate = self.allocates = False

    def saw(self, operator: str) -> None:
        self.allocates |= "empty" in operator

    def choose(self, number: int, choice: Choice) -> None:
        is_incidental = choice.kind in (ChoiceKind.THRESHOLD, ChoiceKind.SELECTION)
        self.has_any = True
        self.has_deliberate |= choice.name in RANKINGS or not is_incidental


def exact_answer(reference: Reference) -> tuple[list[torch.Tensor], bool]:
    """A reference's exact answer, and whether its choices must be allowed for.

    Thresholds, maxima and pools mostly make continuous functions, such as a leaky ReLU. They count only
    beside another choice, or an output of codes. An element that is left uninitialised counts too.
    """
    mode = _Spotting(with_selections=not reference.substrate.defines_ties)
    exact = reference.under(mode).exact()
    has_choices = mode.has_deliberate or (mode.has_any and any(is_code(y.dtype) for y in exact))
    return exact, has_choices or (mode.allocates and bool(unwritten_elements(reference, exact)))
