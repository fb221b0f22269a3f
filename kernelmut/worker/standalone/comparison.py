"""Compare a test's results with the expected ones."""

from collections.abc import Sequence
from typing import Any

import torch

from kernelmut.worker.standalone.calls import in_fp64, mapped_within


def allowed_error(
    exact: torch.Tensor,
    dtype: torch.dtype,
    rtol: float,
    atol: float,
) -> torch.Tensor:
    """The error allowed in each element. It grows with its size and its row's RMS."""
    size = exact.double().abs().nan_to_num(0, 0, 0)
    if not dtype.is_floating_point:
        return torch.zeros_like(size)
    row = size.square().mean(-1, keepdim=True).sqrt() + torch.finfo(dtype).tiny
    return rtol * (size + row) + atol


def wrong_elements(got: Any, exact: Any, allowed: Any) -> Any:
    """Where the error is too large, or only one side is NaN or infinite."""
    got, exact = got.detach().double(), exact.detach().double()
    same = (got == exact) | (got.isnan() & exact.isnan())
    return ~(same | ((got - exact).abs() <= allowed))


def near_ties(rtol: float, function: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    """Where each integer or fp8 output changes if the inputs move by up to `rtol`.

    Rounding decides such an element, so a correct kernel may give either value.
    """
    rng = torch.Generator().manual_seed(0)
    exact = in_fp64(function, *args, **kwargs)
    has_indices = any(y.itemsize > 1 and not y.is_floating_point() for y in exact)

    def moved(x: Any) -> Any:
        if not isinstance(x, torch.Tensor) or x.dtype != torch.float64:
            return x
        signs = torch.rand(x.shape, generator=rng, device="cpu").to(x.device) * 2 - 1
        # Zeros tie like any other value, but a code or a mask is exact at a zero.
        usual = x.abs().nan_to_num(0, 0, 0).mean() * has_indices
        return torch.where(x == 0, usual * rtol * signs, x * (1 + rtol * signs))

    def on_moved(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped_within(moved, (args, kwargs))
        return function(*args, **kwargs)

    masks = [torch.zeros_like(y, dtype=torch.bool) for y in exact]
    for _ in range(32):
        others = in_fp64(on_moved, *args, **kwargs)
        for mask, y, other in zip(masks, exact, others, strict=True):
            if y.dtype != torch.float64 and y.shape == other.shape:
                mask |= y.double() != other.double()
    return masks


def in_expected_order(actual: Any, expected: Any, indices: int, axis: int) -> Any:
    """Reorder an unsorted top-k's indices, and each output of their shape with them."""
    got, exact = actual[indices], expected[indices]
    assert got.shape == exact.shape, f"the shape is {got.shape}, not {exact.shape}"
    places = got.argsort(dim=axis).gather(axis, exact.argsort(dim=axis).argsort(dim=axis))

    def ordered(y: torch.Tensor) -> torch.Tensor:
        wide = y.double() if y.is_floating_point() else y.long()
        return wide.gather(axis, places).to(y.dtype)

    return [ordered(y) if y.shape == got.shape else y for y in actual]


def excused(
    got: torch.Tensor,
    exact: torch.Tensor,
    anything: Sequence[tuple[int, int]] = (),
    between: Sequence[tuple[int, float, float]] = (),
    in_bits: Sequence[tuple[int, int]] = (),
) -> torch.Tensor:
    """An output, less the differences that are allowed at these flat indices."""
    assert got.shape == exact.shape, f"the shape is {got.shape}, not {exact.shape}"
    wide = torch.float64 if got.is_floating_point() else torch.int64
    y, right = (x.detach().to("cpu", wide, copy=True).flatten() for x in (got, exact))
    for at, low, high in between:
        y[at] = right[at] + (y[at] - y[at].clamp(low, high))
    for at, bits in in_bits:
        y[at] ^= (y[at] ^ right[at]) & bits
    for start, end in anything:
        y[start:end] = right[start:end]
    return y.reshape(got.shape).to(got)


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float,
    atol: float,
    ignored: Sequence[torch.Tensor] = (),
) -> None:
    assert len(actual) == len(expected), f"{len(actual)} outputs, not {len(expected)}"
    for at, (got, exact) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == exact.shape, f"the shape is {got.shape}, not {exact.shape}"
        wrong = wrong_elements(got, exact, allowed_error(exact, got.dtype, rtol, atol))
        if not (got.is_floating_point() or exact.is_floating_point()):
            wrong = got != exact  # fp64 does not hold every int64.
        if ignored:
            wrong &= ~ignored[at]
        if wrong.any():
            first = wrong.nonzero()[0].tolist()
            raise AssertionError(
                f"{int(wrong.sum())} of {wrong.numel()} elements are wrong in output "
                f"{at}. The first, at {first}, is {got[tuple(first)].item()}, "
                f"not {exact[tuple(first)].item()}"
            )


def assert_same_dtypes(actual: Any, control: Any) -> None:
    got, wanted = [y.dtype for y in actual], [y.dtype for y in control]
    assert got == wanted, f"the dtypes are {got}, not {wanted}"


def assert_unchanged(got: Any, shape: Sequence[int], *samples: Any) -> None:
    """Assert recorded values. A sample is a flat index, a value and a tolerance."""
    assert got.shape == tuple(shape)
    for index, value, allowed in samples:
        now, once = got.flatten()[index].cpu(), torch.tensor(value, dtype=torch.double)
        assert not wrong_elements(now, once, allowed), f"[{index}]: {now}, not {value}"
