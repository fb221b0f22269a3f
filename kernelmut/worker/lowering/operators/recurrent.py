"""LSTM and GRU stacks, as a projection and one launch for each layer and direction."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from kernelmut.worker.lowering.adapters import KernelLaunch, lowers

_MOST_ELEMENTS = 2**31


@lowers(torch.lstm)
def lstm(launch: KernelLaunch, x: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...] | None:
    if kwargs or _is_packed(x):
        return None
    (h, c), *rest = args
    is_projected = h.shape != c.shape
    return None if is_projected else _stack(launch, "lstm", x, (h, c), *rest)


@lowers(torch.gru)
def gru(launch: KernelLaunch, x: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...] | None:
    if kwargs or _is_packed(x):
        return None
    h, *rest = args
    return _stack(launch, "gru", x, (h,), *rest)


def _is_packed(x: torch.Tensor) -> bool:
    """Whether an input is a packed sequence, which has no batch axis and comes with other arguments."""
    return x.dim() != 3


def _stack(
    launch: KernelLaunch,
    substrate: str,
    x: torch.Tensor,
    initial: Sequence[torch.Tensor],
    parameters: Sequence[torch.Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[torch.Tensor, ...] | None:
    """Run all layers, and return the last layer's outputs followed by the final states.

    There is one tensor for each kind of state (h, and c for an LSTM), stacked over layers and directions.
    """
    x = x if batch_first else x.transpose(0, 1)
    batch, steps, _ = x.shape
    gates, hidden = parameters[1].shape
    if (training and dropout > 0) or max(batch * steps, hidden) * gates > _MOST_ELEMENTS:
        return None
    each = 4 if has_biases else 2
    finals: list[torch.Tensor] = []
    for _ in range(layers):
        # Flatten to a matrix, on which `F.linear` dispatches to the same operator whatever the strides.
        rows, outputs = x.flatten(0, 1), []
        for reverse in (False, True) if bidirectional else (False,):
            index = len(finals)
            input_weight, weight, *biases = parameters[index * each : (index + 1) * each]
            input_bias, bias = biases or (None, weight.new_zeros(gates))
            projected = F.linear(rows, input_weight, input_bias).view(batch, steps, gates)
            starts = (state[index] for state in initial)
            states = launch(substrate, projected, *starts, weight, bias, reverse=reverse)
            states = states.view(batch, steps, len(initial), hidden)
            outputs.append(states[:, :, 0])
            finals.append(states[:, 0 if reverse else -1])
        x = torch.cat(outputs, dim=2)
    # PyTorch's output is time-major in memory even with `batch_first`, and a later `view` may rely on that.
    output = x.transpose(0, 1).contiguous()
    by_kind = (torch.stack([final[:, kind] for final in finals]) for kind in range(len(initial)))
    return output.transpose(0, 1) if batch_first else output, *by_kind
