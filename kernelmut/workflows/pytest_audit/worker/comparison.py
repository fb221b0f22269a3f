"""Compare the results of a varied call with the expected ones."""

import math
from typing import Any, NamedTuple

import torch

from kernelmut.worker import standalone as helpers
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.low_bit import computable
from kernelmut.workflows.pytest_audit.messages import ExpectedTensor, Sample
from kernelmut.workflows.pytest_audit.worker.boundaries import Slack
from kernelmut.workflows.pytest_audit.worker.calls import Outputs

PARTS = ("values", "gradient")


class Expected(NamedTuple):
    """One output or gradient, and the error that it may have."""

    values: torch.Tensor
    dtype: torch.dtype
    rtol: float
    atol: float
    slack: Slack = 0.0
    unwritten: torch.Tensor | None = None

    @property
    def allowed(self) -> torch.Tensor:
        return helpers.allowed_error(self.values, self.dtype, self.rtol, self.atol) + self.slack

    def wrong_in(self, y: torch.Tensor) -> torch.Tensor:
        wrong: torch.Tensor = helpers.wrong_elements(y, self.values, self.allowed)
        return wrong


class Mismatch(NamedTuple):
    part: str
    output: int
    detail: str
    margins: torch.Tensor | None = None
    """Each element's error divided by its allowed error."""
    error: float = 1.0
    wrong_share: float = 1.0


def first_mismatch(parts: list[Outputs], expected: dict[int, list[Expected]]) -> Mismatch | None:
    for at, wanted in expected.items():
        if len(parts[at]) != len(wanted):
            return Mismatch(PARTS[at], 0, f"it gives {len(parts[at])} tensors, and not {len(wanted)}")
        for number, (y, each) in enumerate(zip(parts[at], wanted, strict=True)):
            e, dtype = each.values, each.dtype
            label = f"{'gradient' if at else 'output'} {number}"
            if (y.shape, y.dtype) != (e.shape, dtype):
                return Mismatch(PARTS[at], number, f"{label} is {y.dtype} of shape {tuple(y.shape)}")
            if y.dtype == e.dtype and computable(y).equal(computable(e)):
                continue
            if (wrong := each.wrong_in(y)).any():
                margins = ((y.double() - e.double()).abs() / each.allowed).nan_to_num(1e300, 1e300) * wrong
                worst = int(margins.argmax())
                got, right = y.flatten()[worst].item(), e.flatten()[worst].item()
                detail = (
                    f"{int(wrong.sum()):,} of {y.numel():,} elements of {label}, as {got:.6g} for {right:.6g}"
                )
                error = ((y.double() - e.double()).norm() / e.double().norm()).nan_to_num(1.0).clamp(max=1)
                share = wrong.double().mean()
                return Mismatch(PARTS[at], number, detail, margins, float(error), float(share))
    return None


def is_rest_close(got: list[Any], expected: list[Any], rtol: float) -> bool:
    """Whether two runs agree in what they give besides the compared tensors."""

    def is_close(y: Any, e: Any) -> bool:
        if not (torch.is_tensor(y) and torch.is_tensor(e)):
            return type(y) is type(e) and y == e
        allowed = helpers.allowed_error(e, e.dtype, rtol, 0.0)
        return y.shape == e.shape and not helpers.wrong_elements(y, e, allowed).any()

    return len(got) == len(expected) and all(map(is_close, got, expected))


def largest_error(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, slack: Slack = 0.0) -> float:
    """The largest relative error beyond the slack, as the oracle measures it. Infinite for integers."""
    if got is expected or not expected.numel():
        return 0.0
    difference = ((got.double() - expected.double()).abs() - slack).clamp(min=0)
    errors = difference / helpers.allowed_error(expected, dtype, 1.0, 0.0)
    return float(errors.where(difference != 0, 0.0).nan_to_num(math.inf, math.inf).max())


def outline_of(expected: Expected) -> ExpectedTensor:
    """What a generated test asserts of a result. The samples are its first and last compared elements."""
    e, dtype, rtol, atol, _, unwritten = expected
    is_compared = expected.allowed.isfinite() & (True if unwritten is None else ~unwritten)
    places = is_compared.flatten().nonzero().flatten()
    samples = samples_of(expected, sorted({int(places[0]), int(places[-1])}) if len(places) else [])
    outline = ExpectedTensor(
        shape=list(e.shape), dtype=dtype_name(dtype), rtol=rtol, atol=atol, samples=samples
    )
    return outline if unwritten is None else outline | {"unwritten": int(unwritten.sum())}


def samples_of(expected: Expected, places: list[int]) -> list[Sample]:
    allowed, values = expected.allowed.flatten(), expected.values.flatten()
    if not expected.dtype.is_floating_point:
        return [(at, int(values[at]), int(allowed[at])) for at in places]
    return [(at, float(f"{float(values[at]):.7g}"), float(f"{float(allowed[at]):.3g}")) for at in places]
