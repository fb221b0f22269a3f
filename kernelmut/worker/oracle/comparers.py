"""`OutputComparer`, and helpers that run comparisons on a device.

A comparison yields a few fp64 numbers, such as the largest error, which are called its readings.
"""

import types
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from kernelmut.worker.oracle import device_kernels, measures


class OutputComparer(NamedTuple):
    """A comparison of a run's outputs with what they should be."""

    like: Sequence[torch.Tensor]
    """Tensors with the shapes and dtypes that the outputs must have."""
    readings: int
    measure: Callable[[torch.Tensor, Sequence[torch.Tensor]], None]
    """Writes the readings into its first argument, given the outputs. It does not wait for the device."""


def measures_on(device: torch.device) -> types.ModuleType:
    """The module of comparisons for a device: fused kernels on a GPU, and plain PyTorch elsewhere."""
    return device_kernels if device.type == "cuda" else measures


def take_readings(device: torch.device, count: int, measure: Callable[[torch.Tensor], None]) -> list[float]:
    """Call `measure` on a tensor of `count` zeros, and return the readings that it writes there."""
    out = torch.zeros(count, dtype=torch.float64, device=device)
    measure(out)
    return out.tolist()


def layouts_of(tensors: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    """The shape, dtype and device of each tensor."""
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
