"""Functions of one element."""

import torch

from kernelmut.lowering.adapters import Launch, lowers

_aten = torch.ops.aten


@lowers(_aten.relu.default)
def relu(launch: Launch, x: torch.Tensor) -> torch.Tensor:
    return launch("relu", x.reshape(1, -1)).view(x.shape)
