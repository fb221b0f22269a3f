"""A comparison that is ready to run, and the implementation of the measures that a device uses."""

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
    """Fills that many readings, given the outputs. It does not wait for the device."""


def measures_on(device: torch.device) -> types.ModuleType:
    """The module of comparisons for a device: fused kernels on a GPU, and plain PyTorch elsewhere."""
    return device_kernels if device.type == "cuda" else measures


def take_readings(device: torch.device, count: int, measure: Callable[[torch.Tensor], None]) -> list[float]:
    """Have `measure` fill so many readings, and wait for them."""
    out = torch.zeros(count, dtype=torch.float64, device=device)
    measure(out)
    return out.tolist()


def layouts_of(tensors: Sequence[torch.Tensor]) -> list[tuple[object, ...]]:
    """The shape, dtype and device of each."""
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
