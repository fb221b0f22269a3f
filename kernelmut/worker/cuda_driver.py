"""Call CUDA's driver."""

from collections.abc import Callable
from typing import Any

import torch


def driver() -> Any:
    """The driver's bindings. They are imported on first use, since only a worker on a GPU needs them."""
    from cuda.bindings import driver as bindings

    return bindings


def checked(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a function of the driver and return its last result, or raise its error."""
    status, *results = function(*arguments)
    if status == driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{function.__name__} ran out of memory")
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[-1] if results else None
