"""The convolutions that take a bias and an option for each axis."""

from torch import Tensor

from independent import convolutions
from independent.orders import Implementation


def _with_bias(unbiased: Implementation) -> Implementation:
    def biased(x: Tensor, weight: Tensor, bias: Tensor, **options: int) -> Tensor:
        return (unbiased(x, weight, **options).movedim(1, -1) + bias).movedim(-1, 1)

    biased.__name__ = f"{unbiased.__name__}_with_bias"
    return biased


INDEPENDENT: dict[str, list[Implementation]] = {
    name: list(map(_with_bias, convolutions.INDEPENDENT[unbiased]))
    for name, unbiased in {
        "general_conv": "conv3d",
        "general_conv_transpose": "conv_transpose3d",
        "general_depthwise_conv": "depthwise_conv",
    }.items()
}
