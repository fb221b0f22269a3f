"""PyTorch's settings for a whole process, which code under test may change."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# The last four use private setters. The public ones import the compiler, or change other flags too.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch._C._get_deterministic_algorithms, torch._C._set_deterministic_algorithms),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    (torch._C._get_cudnn_benchmark, torch._C._set_cudnn_benchmark),
    (torch._C._get_cudnn_deterministic, torch._C._set_cudnn_deterministic),
]


def read_settings() -> list[Any]:
    """The default dtype, the grad mode, and the switches of determinism and cuDNN."""
    return [read() for read, _ in _SETTINGS]


def write_settings(values: Sequence[Any]) -> None:
    """Put back what `read_settings` gave."""
    for (read, write), value in zip(_SETTINGS, values, strict=True):
        if read() != value:
            write(value)


def process_settings() -> list[Any]:
    """`read_settings` and the default device. A worker in which these have changed is not used again."""
    return [*read_settings(), torch.get_default_device()]


def overridden_operators() -> set[str]:
    """The implementations that Python code has registered, each as `namespace/operator/key`."""
    return set(torch.library._impls)
