"""Pooling by one kernel, axis by axis, and in PyTorch."""

from functools import partial

import torch.nn.functional as F

from lowering_cases import Case

LINES, IMAGES, VOLUMES = [(2, 2, 11)], [(1, 2, 6, 8)], [(1, 2, 4, 5, 6)]


def max_pool2d(*args, **kwargs):
    return lambda x: F.max_pool2d(x, *args, **kwargs)


def avg_pool2d(*args, **kwargs):
    return lambda x: F.avg_pool2d(x, *args, **kwargs)


CASES = {
    "max 1D": Case(lambda x: F.max_pool1d(x, 3, 2, 1, 2), LINES, ["max_pool1d"]),
    "max 2D": Case(max_pool2d(3, 2, 1), IMAGES, ["max_pool2d"]),
    "max 3D": Case(partial(F.max_pool3d, kernel_size=2), VOLUMES, ["max_pool3d"]),
    "max without a batch": Case(max_pool2d(2), [(3, 4, 5)], ["max_pool2d"]),
    "max of an oblong": Case(max_pool2d((2, 3), (1, 2)), [(1, 1, 4, 7)], ["max_pool1d"] * 2),
    "max rounded up": Case(max_pool2d(3, 2, ceil_mode=True), [(1, 2, 6, 7)], ["max_pool2d"]),
    "max rounded up into the padding": Case(
        max_pool2d(2, 2, 1, ceil_mode=True), [(1, 2, 5, 4)], ["max_pool2d"]
    ),
    "max with its indices": Case(max_pool2d(2, return_indices=True), IMAGES, ["max_pool2d"]),
    "max of one element": Case(lambda x: F.max_pool1d(x, 1), LINES, ["max_pool2d"]),
    "average 1D": Case(lambda x: F.avg_pool1d(x, 4, 2, 1), LINES, ["avg_pool1d"]),
    "average 2D": Case(avg_pool2d(3), IMAGES, ["avg_pool2d"]),
    "average 3D": Case(lambda x: F.avg_pool3d(x, 3, 2, 1), VOLUMES, ["avg_pool3d"]),
    "average of overlapping squares": Case(avg_pool2d(3, 2, 1), [(1, 1, 4, 5)], ["avg_pool1d"] * 2),
    "average without the padding": Case(avg_pool2d(3, 2, 1, count_include_pad=False), IMAGES, []),
    "average rounded up": Case(avg_pool2d(3, ceil_mode=True), IMAGES, []),
    "average with a divisor": Case(avg_pool2d(2, divisor_override=3), IMAGES, []),
    "adaptive": Case(lambda x: F.adaptive_avg_pool2d(x, (3, 2)), IMAGES, ["avg_pool1d"] * 2),
    "adaptive 3D": Case(lambda x: F.adaptive_avg_pool3d(x, (1, 2, 2)), [(1, 1, 2, 2, 4)], ["avg_pool1d"] * 3),
    "adaptive with uneven windows": Case(lambda x: F.adaptive_avg_pool2d(x, (4, 3)), IMAGES, []),
}
