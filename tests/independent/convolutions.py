"""Standard, transposed, depthwise and pointwise convolutions over any number of axes."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from independent.orders import Implementation

Tap = tuple[int, ...]
Convolution = Callable[[Tensor, Tensor, "Geometry"], Tensor]


class Geometry(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    output_padding: list[int]
    groups: int

    @classmethod
    def of(cls, x: Tensor, **options: int) -> "Geometry":
        """An option holds for every axis, or for the one that its suffix names."""

        def by_axis(name: str, default: int) -> list[int]:
            axes = "dhw"[2 - x.dim() :]
            return [options.get(f"{name}_{axis}", options.get(name, default)) for axis in axes]

        defaults = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}
        return cls(*itertools.starmap(by_axis, defaults.items()), options.get("groups", 1))

    def spans(self, weight: Tensor) -> list[int]:
        """How far the dilated filter reaches along each axis."""
        return [(size - 1) * step + 1 for size, step in zip(weight.shape[2:], self.dilation, strict=True)]

    def under(self, x: Tensor, tap: Tap, counts: list[int]) -> Tensor:
        """A view of the elements that one tap covers as the filter moves `counts` times."""
        axes = zip(tap, self.dilation, self.stride, counts, strict=True)
        return x[(..., *(slice(i * gap, i * gap + n * step - step + 1, step) for i, gap, step, n in axes))]


def _taps(weight: Tensor) -> list[Tap]:
    return list(itertools.product(*map(range, weight.shape[2:])))


def _padded(x: Tensor, before: list[int], after: list[int]) -> Tensor:
    """A negative amount crops."""
    return F.pad(x, [amount for pair in zip(before[::-1], after[::-1], strict=True) for amount in pair])


def _mixed(matrices: Tensor, x: Tensor) -> Tensor:
    """Each group of the channels of `x` times its own (outputs, inputs) matrix."""
    grouped = x.reshape(len(x), len(matrices), matrices.shape[2], -1)
    return (matrices @ grouped).reshape(len(x), -1, *x.shape[2:])


# Standard


def _shifted(x: Tensor, weight: Tensor, geometry: Geometry) -> Iterator[tuple[Tensor, Tensor]]:
    """For each tap, its (groups, outputs, inputs) weights and the inputs that they meet."""
    x = _padded(x, geometry.padding, geometry.padding)
    axes = zip(x.shape[2:], geometry.spans(weight), geometry.stride, strict=True)
    counts = [(size - span) // step + 1 for size, span, step in axes]
    for tap in _taps(weight):
        yield weight[(..., *tap)].unflatten(0, (geometry.groups, -1)), geometry.under(x, tap, counts)


def by_taps(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return sum(itertools.starmap(_mixed, _shifted(x, weight, geometry)), x.new_zeros(()))


def by_one_product(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    patches = torch.stack([inputs for _, inputs in _shifted(x, weight, geometry)], dim=2).flatten(1, 2)
    return _mixed(weight.flatten(1).unflatten(0, (geometry.groups, -1)), patches)


def term_by_term(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """One running sum over every tap and channel, from the last tap back."""
    y = None
    for matrices, inputs in reversed(list(_shifted(x, weight, geometry))):
        grouped = inputs.reshape(len(x), geometry.groups, -1, 1, inputs[0, 0].numel())
        for column, channel in zip(matrices[..., None].unbind(2), grouped.unbind(2), strict=True):
            y = column * channel if y is None else y.addcmul_(column, channel)
    assert y is not None
    return y.reshape(len(x), -1, *inputs.shape[2:])


# Transposed


def _scattered(x: Tensor, weight: Tensor, geometry: Geometry, taps: list[Tap]) -> Tensor:
    sizes = list(x.shape[2:])
    axes = zip(sizes, geometry.stride, geometry.spans(weight), geometry.output_padding, strict=True)
    uncropped = [(size - 1) * step + span + extra for size, step, span, extra in axes]
    y = x.new_zeros(len(x), geometry.groups * weight.shape[1], *uncropped)
    for tap in taps:
        matrices = weight[(..., *tap)].unflatten(0, (geometry.groups, -1)).mT
        geometry.under(y, tap, sizes).add_(_mixed(matrices, x))
    crop = [-amount for amount in geometry.padding]
    return _padded(y, crop, crop)


def by_scattering(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    return _scattered(x, weight, geometry, _taps(weight))


def by_scattering_halves(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """Even and odd taps have a total each, and go from last to first."""
    taps = _taps(weight)
    return _scattered(x, weight, geometry, taps[::-2]) + _scattered(x, weight, geometry, taps[-2::-2])


def by_flipped_filter(x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
    """A standard convolution of the input with zeros put between its elements."""
    sizes, ones, zeros = list(x.shape[2:]), [1] * (x.dim() - 2), [0] * (x.dim() - 2)
    spread_sizes = [(size - 1) * step + 1 for size, step in zip(sizes, geometry.stride, strict=True)]
    spread = x.new_zeros(*x.shape[:2], *spread_sizes)
    geometry.under(spread, tuple(zeros), sizes).copy_(x)
    before = [span - 1 - crop for span, crop in zip(geometry.spans(weight), geometry.padding, strict=True)]
    after = [amount + extra for amount, extra in zip(before, geometry.output_padding, strict=True)]
    swapped = weight.unflatten(0, (geometry.groups, -1)).transpose(1, 2).flatten(0, 1)
    flipped = swapped.flip(list(range(2, x.dim())))
    return by_taps(_padded(spread, before, after), flipped, geometry._replace(stride=ones, padding=zeros))


# With the references' arguments


def convolved(method: Convolution, x: Tensor, weight: Tensor, **options: int) -> Tensor:
    return method(x, weight, Geometry.of(x, **options))


def depthwise(method: Convolution, x: Tensor, weight: Tensor, **options: int) -> Tensor:
    return convolved(method, x, weight, groups=x.shape[1], **options)


def separable(method: Convolution, x: Tensor, filters: Tensor, mixing: Tensor, *, padding: int) -> Tensor:
    return convolved(method, depthwise(method, x, filters, padding=padding), mixing)


def separable_by_merged_weights(x: Tensor, filters: Tensor, mixing: Tensor, *, padding: int) -> Tensor:
    return convolved(by_taps, x, mixing * filters.transpose(0, 1), padding=padding)


def pointwise_with_channels_last(x: Tensor, weight: Tensor) -> Tensor:
    return (x.movedim(1, 3) @ weight.flatten(1).T).movedim(3, 1)


def _with_each(operator: Implementation, *methods: Convolution) -> list[Implementation]:
    variants: list[Implementation] = []
    for method in methods:
        variant = partial(operator, method)
        vars(variant)["__name__"] = f"{operator.__name__}_{method.__name__}"
        variants.append(variant)
    return variants


_METHODS = (by_taps, by_one_product, term_by_term)
_STANDARD = _with_each(convolved, *_METHODS)
_TRANSPOSED = _with_each(convolved, by_scattering, by_scattering_halves, by_flipped_filter)

INDEPENDENT: dict[str, list[Implementation]] = {
    "conv1d": _STANDARD,
    "conv2d_unpadded": _STANDARD,
    "conv2d_dilated": _STANDARD,
    "conv3d": _STANDARD,
    "conv_transpose1d": _TRANSPOSED,
    "conv_transpose2d": _TRANSPOSED,
    "conv_transpose2d_strided": _TRANSPOSED,
    "conv_transpose3d": _TRANSPOSED,
    "conv_transpose3d_strided": _TRANSPOSED,
    "depthwise_conv": _with_each(depthwise, *_METHODS),
    "separable_conv": [*_with_each(separable, *_METHODS), separable_by_merged_weights],
    "pointwise_conv": [*_with_each(convolved, by_one_product, term_by_term), pointwise_with_channels_last],
}
