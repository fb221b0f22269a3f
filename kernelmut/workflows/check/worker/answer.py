"""One probe's exact answer, and how far other outputs are from it."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch

from kernelmut.runtime import readings
from kernelmut.spec.allowance import Allowance, Conditioning
from kernelmut.worker.flags import are_identical
from kernelmut.worker.low_bit import computable, is_code
from kernelmut.worker.oracle.choices import exact_answer
from kernelmut.worker.oracle.comparers import take_readings
from kernelmut.worker.oracle.exact import Reference
from kernelmut.worker.oracle.measures import ExpectedOutput, distance_between, finite_size
from kernelmut.worker.oracle.oracle import NO_ALLOWANCE, Oracle, narrowest_dtype
from kernelmut.workflows.check.results import ErrorStatistics, WrongElement
from kernelmut.workflows.check.worker.outputs import Flattened, Incomparable
from kernelmut.workflows.check.worker.precision import BFLOAT16, FLOAT16

_WORST_ELEMENTS, _ELEMENTS_AT_ONCE = 5, 2**22
_COPIES_WITH_CHOICES = 6
"""The memory of an answer that keeps what its open choices allow, in multiples of its fp64 outputs."""
_T = TypeVar("_T")
Kinds = frozenset[str]
"""Names of lower-precision formats, such as TF32 or float16, whose rounding error is allowed for."""


class ExactAnswer(Oracle):
    """An `Oracle` for `check`, which compares floats within an allowance and codes exactly."""

    def __init__(self, device: torch.device, reference: Reference, result: Flattened) -> None:
        """Evaluate the reference. `result` is the function that flattens its forward result."""
        self.control = reference.in_working_dtype()
        self.outline = result.outline
        if result.unknown:
            raise Incomparable(f"the reference returns a {result.unknown}, which cannot be compared")
        exact, self.has_choices = exact_answer(reference)
        if [y.shape for y in exact] != [y.shape for y in self.control]:
            raise Incomparable("rounding decides the shape of the reference's result")
        super().__init__(device, self.control, exact)
        self.codes = {at: y for at, y in enumerate(exact) if is_code(y.dtype)}
        """The exact outputs of integers and 8-bit floats, by position. fp64 does not hold every int64."""
        self.dtype = narrowest_dtype([*reference.inputs, *self.control])
        self._remembered: dict[Hashable, Any] = {}

    @property
    def bytes(self) -> int:
        copies = _COPIES_WITH_CHOICES if self.has_choices else 1
        return sum(copies * each.exact.nbytes + each.control.nbytes for each in self._expected)

    @property
    def exact_with_codes(self) -> list[torch.Tensor]:
        """The exact outputs, with codes in their own dtype."""
        return [self.codes.get(at, y) for at, y in enumerate(self.exact)]

    def remembered(self, key: Hashable, measure: Callable[[], _T]) -> _T:
        """The result of `measure()`, cached on this answer under `key`, so that candidates share it."""
        if key not in self._remembered:
            self._remembered[key] = measure()
        return cast(_T, self._remembered[key])

    def judged_as(self, kinds: Kinds) -> str:
        """The dtype whose allowance applies. TF32 counts as fp16, since both have 10 mantissa bits."""
        return BFLOAT16 if BFLOAT16 in kinds or self.dtype == BFLOAT16 else FLOAT16 if kinds else self.dtype

    def floor(self, kinds: Kinds) -> Allowance:
        return Conditioning(self.judged_as(kinds), 0, 0.0, 0.0, 0.0, 0.0, 0.0).allowance()

    def _seen_at(self, kinds: Kinds) -> list[ExpectedOutput]:
        """The expected outputs, for judging at the precision of `kinds`.

        With fp16, each row's scale is at least fp16's smallest normal number, to allow for underflow.
        """
        tiny = torch.finfo(torch.float16).tiny
        if FLOAT16 not in kinds:
            return self._expected
        return [each._replace(row_scale=each.row_scale + tiny) for each in self._expected]

    def _readings(
        self, outputs: Sequence[torch.Tensor], expected: Sequence[ExpectedOutput], allowance: Allowance
    ) -> list[float]:
        """The readings of the float outputs."""

        def measure(out: torch.Tensor) -> None:
            for output, each in zip(outputs, expected, strict=True):
                if output.shape != each.control.shape:
                    out.fill_(math.inf)
                elif output.numel() and not is_code(each.control.dtype):
                    self._measures.against_exact(out, output, each, allowance)

        return take_readings(self._device, readings.ORACLE_READINGS, measure)

    def read(self, outputs: Sequence[torch.Tensor], allowance: Allowance = NO_ALLOWANCE) -> list[float]:
        return self._readings(outputs, self._expected, allowance)

    def error(self, outputs: Sequence[torch.Tensor], kinds: Kinds) -> float:
        """The largest relative error in any float output."""
        return self._readings(outputs, self._seen_at(kinds), NO_ALLOWANCE)[readings.ERROR]

    def has_wrong_floats(self, outputs: Sequence[torch.Tensor], kinds: Kinds, allowance: Allowance) -> bool:
        return bool(self._readings(outputs, self._seen_at(kinds), allowance)[readings.WRONG])

    def has_wrong_codes(self, outputs: Sequence[torch.Tensor]) -> bool:
        return not all(are_identical(self._beside_exact(outputs, at) for at in self.codes))

    def _beside_exact(self, outputs: Sequence[torch.Tensor], at: int) -> tuple[torch.Tensor, torch.Tensor]:
        """An output of codes and its exact value, in one dtype. 8-bit floats may have been widened."""
        return outputs[at], self.codes[at].to(outputs[at].dtype)

    def is_wrong(self, outputs: Sequence[torch.Tensor], kinds: Kinds, allowance: Allowance) -> bool:
        return self.has_wrong_floats(outputs, kinds, allowance) or self.has_wrong_codes(outputs)

    def differ(self, a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], allowance: Allowance) -> bool:
        """Whether the floats of `a` and `b` differ by more than the allowance, at the scale of `b`."""
        expected = [ExpectedOutput.of(y.contiguous(), like) for y, like in zip(b, self.control, strict=True)]
        return bool(self._readings(a, expected, allowance)[readings.WRONG])

    def _excesses(
        self, at: int, output: torch.Tensor, kinds: Kinds, allowance: Allowance
    ) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
        """For each chunk of output `at`, yield its offset, its errors, and those divided by the allowance."""
        expected = self._seen_at(kinds)[at]
        rows, length = expected.exact.shape
        values, step = output.reshape(rows, length), max(1, _ELEMENTS_AT_ONCE // length)
        for start in range(0, rows, step):
            part = slice(start, start + step)
            exact = expected.exact[part]
            distance = distance_between(values[part].double(), exact)
            if at in self.codes:
                differs = computable(values[part]) != computable(self.codes[at].view(rows, length)[part])
                excess = torch.where(differs & ~(exact.isnan() & (distance == 0)), 2 + distance, 0)
            else:
                allowed = allowance.rtol * (finite_size(exact) + expected.row_scale[part, None])
                excess = distance / (allowed + allowance.atol)
            yield start * length, distance, excess

    def wrong_share(self, outputs: Sequence[torch.Tensor], kinds: Kinds, allowance: Allowance) -> float:
        """The largest share of wrong elements in any one float output."""
        floats = {at: y for at, y in enumerate(outputs) if at not in self.codes and y.numel()}
        if any(y.shape != self.control[at].shape for at, y in floats.items()):
            return 1.0

        def share(at: int, y: torch.Tensor) -> torch.Tensor:
            counts = [(excess > 1).sum() for *_, excess in self._excesses(at, y, kinds, allowance)]
            return torch.stack(counts).sum().double() / y.numel()

        return float(torch.stack([share(*each) for each in floats.items()]).max()) if floats else 0.0

    def details(
        self, outputs: Sequence[torch.Tensor], kinds: Kinds, allowance: Allowance
    ) -> tuple[list[WrongElement], ErrorStatistics]:
        """The worst elements and the statistics of the output that is most wrong."""

        def severity(at: int) -> tuple[bool, float]:
            if at in self.codes:
                is_wrong = not all(are_identical([self._beside_exact(outputs, at)]))
                return is_wrong, float(is_wrong)
            found = self._readings([outputs[at]], [self._seen_at(kinds)[at]], allowance)
            return bool(found[readings.WRONG]), found[readings.ERROR]

        at = max(range(len(outputs)), key=severity)
        output, worst = outputs[at], list[tuple[float, int]]()
        wrong, largest, total = 0, 0.0, 0.0
        for offset, distance, excess in self._excesses(at, output, kinds, allowance):
            wrong += int((excess > 1).sum())
            largest, total = max(largest, float(distance.max())), total + float(distance.sum())
            top = excess.flatten().nan_to_num(0, math.inf).topk(min(_WORST_ELEMENTS, excess.numel()))
            worst += zip(top.values.tolist(), (top.indices + offset).tolist(), strict=True)
        ranked = sorted(worst, key=lambda each: (-each[0], each[1]))[:_WORST_ELEMENTS]
        indices = [_index_of(place, output.shape) for excess, place in ranked if excess > 1]
        exact = self.exact[at]
        elements = [WrongElement(at, index, float(output[*index]), float(exact[*index])) for index in indices]
        mean = total / output.numel()
        return elements, ErrorStatistics(output.numel(), wrong, largest, mean, severity(at)[1], *allowance)


def _index_of(place: int, shape: Sequence[int]) -> list[int]:
    return [place // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
