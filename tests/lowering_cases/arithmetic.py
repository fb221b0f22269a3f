"""Arithmetic between tensors that broadcast, or a tensor and a number."""

import math

import torch

from lowering_cases import Case

IMAGE = (2, 3, 4, 5)
ADD, MULTIPLY, DIVIDE = ["broadcast_add"], ["broadcast_multiply"], ["broadcast_divide"]
MINIMUM, SHIFT, SCALE = ["broadcast_minimum"], ["scale_shift"], ["scalar_product"]


def adds_in_place(x, y):
    total = x.clone()
    total[:, 1:] += y
    return total


def exponentiates_masked_scores(x):
    future = torch.ones(4, 4, dtype=torch.bool, device=x.device).triu(1)
    return x.masked_fill(future, -math.inf).exp()


CASES = {
    "residual": Case(torch.add, [IMAGE, IMAGE], ADD),
    "bias by channel": Case(torch.add, [IMAGE, (3, 1, 1)], ADD),
    "bias by column": Case(torch.add, [IMAGE, (5,)], ADD),
    "both broadcast": Case(torch.sub, [(2, 3, 1), (2, 1, 4)], ADD),
    "more axes than the kernel has": Case(torch.add, [(2, 3, 4, 5, 2), (3, 1, 5, 1)], ADD),
    "alpha": Case(lambda x, y: torch.sub(x, y, alpha=3), [IMAGE, (4, 1)], ADD),
    "reversed, with alpha": Case(lambda x, y: torch.rsub(x, y, alpha=3), [IMAGE, (4, 1)], ADD),
    "permuted": Case(lambda x, y: y + x.permute(2, 0, 3, 1), [IMAGE, (5, 1)], ADD),
    "permuted differently": Case(lambda x, y: x.mT - y[..., ::2], [IMAGE, (2, 3, 5, 8)], ADD),
    "in place": Case(adds_in_place, [(4, 3), (2,)], ADD),
    "two scalars": Case(torch.add, [(), ()], ADD),
    "plus a number": Case(lambda x: torch.add(x, 3, alpha=2), [IMAGE], SHIFT),
    "minus a number": Case(lambda x: x - 0.5, [IMAGE], SHIFT),
    "a number minus": Case(lambda x: (1 - x, torch.sub(2, x, alpha=3)), [IMAGE], SHIFT * 2),
    "scalar overload": Case(lambda x: torch.ops.aten.sub.Scalar(x, 2, 3), [IMAGE], SHIFT),
    "product": Case(torch.mul, [(1,), IMAGE], MULTIPLY),
    "times a mask": Case(lambda x, y: x * (y > 0), [IMAGE, (4, 5)], MULTIPLY),
    "times a number": Case(lambda x: (x * 2, torch.mul(0.5, x)), [IMAGE], SCALE * 2),
    "quotient": Case(torch.div, [IMAGE, (2, 1, 4, 5)], DIVIDE),
    "a host scalar over a tensor": Case(lambda x: torch.tensor(2.0) / x, [IMAGE], DIVIDE),
    "over a number": Case(lambda x: x / 6, [IMAGE], SCALE),
    "over zero": Case(lambda x: x / 0, [IMAGE], []),
    "a number over a tensor": Case(lambda x: torch.div(2, x), [IMAGE], []),
    "floor division": Case(lambda x: torch.div(x, 0.5, rounding_mode="floor"), [IMAGE], []),
    "integers": Case(lambda x: x.long() * 3 + 1, [IMAGE], []),
    "square": Case(lambda x: x**2, [IMAGE], MULTIPLY),
    "cube": Case(lambda x: torch.pow(x, 3.0), [IMAGE], MULTIPLY * 2),
    "fractional power": Case(lambda x: x.abs() ** 2.5, [IMAGE], []),
    "minimum": Case(torch.minimum, [IMAGE, ()], MINIMUM),
    "minimum with a host scalar": Case(lambda x: torch.min(x, torch.tensor(0.5)), [IMAGE], MINIMUM),
    "clamp under a tensor": Case(lambda x, y: x.clamp(max=y), [IMAGE, (5,)], MINIMUM),
    "clamp between tensors": Case(torch.clamp, [IMAGE, (5,), (4, 1)], []),
    "masked fill": Case(lambda x, y: x.masked_fill(y > 0, 2), [IMAGE, (3, 1, 5)], ["masked_fill"]),
    "masked scores": Case(exponentiates_masked_scores, [(2, 3, 4, 4)], ["masked_fill", "exponential"]),
}
