"""Max and average pooling. If no kernel handles a window in one launch, each axis is pooled in turn."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers

_aten = torch.ops.aten
_MOST_ELEMENTS = 2**31 - 1
# A grid's second axis holds 65,535 programs, and the smallest tile of a pooling kernel has 64 outputs.
_MOST_PLANE_OUTPUTS = 65_535 * 64
# The kernels unroll the loop over a row of the window, so its width is limited.
_WIDEST_WINDOW = 128
_AVERAGE_OPTIONS = ("kernel_size", "stride", "padding")


class _Window(NamedTuple):
    """A pooling window along one axis. The fields are named after the substrates' options."""

    kernel_size: int
    stride: int
    padding: int = 0
    dilation: int = 1

    def outputs(self, size: int) -> int:
        return self._slack(size) // self.stride + 1

    def overhang(self, size: int) -> int:
        """How far the extra window of `ceil_mode` reaches past the padding.

        This is 0 if that window would start beyond the input, since PyTorch then drops it.
        """
        starts_inside = self.outputs(size) * self.stride - self.padding < size
        return -self._slack(size) % self.stride if starts_inside else 0

    def _slack(self, size: int) -> int:
        return size + 2 * self.padding - self.dilation * (self.kernel_size - 1) - 1


def max_pool(
    rank: int,
    launch: KernelLaunch,
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> torch.Tensor | None:
    windows = _windows(rank, kernel_size, stride or kernel_size, padding, dilation)
    if ceil_mode:
        overhangs = list(map(_Window.overhang, windows, x.shape[-rank:]))
        if any(overhangs):
            x = F.pad(x, [side for overhang in overhangs[::-1] for side in (0, overhang)], value=-math.inf)
    if len(set(windows)) == 1:
        return _whole(launch, f"max_pool{rank}d", x, windows, _Window._fields)
    return _axis_by_axis(launch, "max_pool1d", x, _moving(windows), _Window._fields)


def avg_pool(
    rank: int,
    launch: KernelLaunch,
    x: torch.Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor | None:
    # The kernels always divide by the size of the whole window.
    if ceil_mode or divisor_override is not None or (any(padding) and not count_include_pad):
        return None
    windows = _windows(rank, kernel_size, stride or kernel_size, padding)
    if rank == 2 and set(windows) == {_Window(kernel_size[0], kernel_size[0])}:
        return _whole(launch, "avg_pool2d", x, windows, ["kernel_size"])
    if rank == 3 and len(set(windows)) == 1:
        return _whole(launch, "avg_pool3d", x, windows, _AVERAGE_OPTIONS)
    return _axis_by_axis(launch, "avg_pool1d", x, _moving(windows), _AVERAGE_OPTIONS)


lowers(_aten.max_pool2d_with_indices.default)(functools.partial(max_pool, 2))
lowers(_aten.max_pool3d_with_indices.default)(functools.partial(max_pool, 3))
lowers(_aten.avg_pool2d.default)(functools.partial(avg_pool, 2))
lowers(_aten.avg_pool3d.default)(functools.partial(avg_pool, 3))


@lowers(_aten._adaptive_avg_pool2d.default, _aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(
    launch: KernelLaunch, x: torch.Tensor, output_size: Sequence[int]
) -> torch.Tensor | None:
    """Lower an adaptive pool to one launch for each axis.

    Even a window of size 1 gets its launch, so that the list of calls does not depend on the input's sizes.
    """
    windows = {}
    for axis, outputs in enumerate(output_size, -len(output_size)):
        size, remainder = divmod(x.shape[axis], outputs)
        if remainder:
            return None
        windows[axis] = _Window(size, size)
    return _axis_by_axis(launch, "avg_pool1d", x, windows, _AVERAGE_OPTIONS)


def _windows(rank: int, *settings: Sequence[int]) -> list[_Window]:
    """The window of each axis. A setting with a single value applies to all axes."""
    return [_Window(*(values[axis % len(values)] for values in settings)) for axis in range(rank)]


def _moving(windows: Sequence[_Window]) -> dict[int, _Window]:
    """The windows that are not the identity, keyed by negative axis index."""
    return {axis: each for axis, each in enumerate(windows, -len(windows)) if each[:3] != (1, 1, 0)}


def _whole(
    launch: KernelLaunch, substrate: str, x: torch.Tensor, windows: Sequence[_Window], options: Sequence[str]
) -> torch.Tensor | None:
    """Pool the last axes of `x`, which all have the same window."""
    rank, window = len(windows), windows[0]
    leading, sizes = x.shape[:-rank], x.shape[-rank:]
    out_sizes = list(map(window.outputs, sizes))
    if (
        window.kernel_size > _WIDEST_WINDOW
        or math.prod(out_sizes) > _MOST_PLANE_OUTPUTS
        or max(math.prod(sizes), math.prod([*leading, *out_sizes])) > _MOST_ELEMENTS
    ):
        return None
    planes = x.contiguous().view(leading[0], -1, *sizes)
    y = launch(substrate, planes, **{name: getattr(window, name) for name in options})
    return y.view(*leading, *out_sizes)


def _axis_by_axis(
    launch: KernelLaunch, substrate: str, x: torch.Tensor, windows: dict[int, _Window], options: Sequence[str]
) -> torch.Tensor | None:
    for axis, window in reversed(windows.items()):
        pooled = _whole(launch, substrate, x.movedim(axis, -1), [window], options)
        if pooled is None:
            return None
        x = pooled.movedim(-1, axis)
    return x if windows else None
