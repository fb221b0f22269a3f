"""Convolutions of every rank, with options that differ from axis to axis."""

from functools import partial

import torch
import torch.nn.functional as F

from lowering_cases import Case

PLAIN, TRANSPOSED, DEPTHWISE = ["general_conv"], ["general_conv_transpose"], ["general_depthwise_conv"]


def with_channels_last(x, weight):
    return F.conv2d(x.permute(0, 3, 1, 2), weight)


def with_one_value_for_all_axes(x, weight):
    return torch.convolution(x, weight, None, [2], [1], [1], True, [1], 1)


CASES = {
    "1D": Case(partial(F.conv1d, stride=2, padding=3, dilation=2), [(3, 2, 90), (4, 2, 3), (4,)], PLAIN),
    "2D without a bias": Case(
        partial(F.conv2d, stride=(2, 1), padding=(0, 2)), [(2, 3, 7, 6), (5, 3, 3, 2)], PLAIN
    ),
    "3D in groups": Case(
        partial(F.conv3d, stride=(1, 2, 3), padding=(2, 1, 0), dilation=(3, 1, 2), groups=2),
        [(2, 4, 4, 5, 9), (6, 2, 2, 3, 4), (6,)],
        PLAIN,
    ),
    "pointwise": Case(F.conv2d, [(2, 32, 3, 3), (33, 32, 1, 1), (33,)], PLAIN),
    "no batch": Case(partial(F.conv2d, padding="same"), [(2, 4, 5), (3, 2, 3, 3)], PLAIN),
    "channels last": Case(with_channels_last, [(2, 4, 5, 3), (4, 3, 2, 2)], PLAIN),
    "two filters for each channel": Case(partial(F.conv2d, groups=2), [(2, 2, 4, 4), (4, 1, 2, 2)], PLAIN),
    "depthwise 3D": Case(partial(F.conv3d, groups=2), [(2, 2, 3, 3, 3), (2, 1, 2, 2, 2)], PLAIN),
    "depthwise 1D": Case(partial(F.conv1d, padding=2, groups=3), [(2, 3, 7), (3, 1, 4)], DEPTHWISE),
    "depthwise 2D": Case(
        partial(F.conv2d, stride=(1, 2), padding=(2, 1), dilation=(2, 1), groups=3),
        [(2, 3, 6, 7), (3, 1, 2, 3), (3,)],
        DEPTHWISE,
    ),
    "transposed 1D, with outputs that no tap reaches": Case(
        partial(F.conv_transpose1d, stride=4, padding=1, dilation=2), [(2, 3, 5), (3, 2, 3), (2,)], TRANSPOSED
    ),
    "transposed 2D": Case(
        partial(F.conv_transpose2d, padding=(3, 0)), [(2, 17, 6, 4), (17, 3, 2, 3)], TRANSPOSED
    ),
    "transposed 3D in groups": Case(
        partial(
            F.conv_transpose3d,
            stride=(2, 1, 3),
            padding=(1, 0, 2),
            output_padding=(0, 1, 2),
            dilation=(1, 2, 1),
            groups=2,
        ),
        [(2, 4, 2, 3, 4), (4, 3, 3, 2, 2), (6,)],
        TRANSPOSED,
    ),
    "transposed depthwise": Case(partial(F.conv_transpose1d, groups=2), [(2, 2, 4), (2, 1, 3)], TRANSPOSED),
    "one value for all axes": Case(with_one_value_for_all_axes, [(1, 2, 3, 4), (2, 3, 2, 2)], TRANSPOSED),
    "more groups than a grid has": Case(partial(F.conv1d, groups=2**16), [(1, 2**16, 1), (2**17, 1, 1)], []),
}
