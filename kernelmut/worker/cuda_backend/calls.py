"""What a `LaunchObserver` is told of an extension's calls and launches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from kernelmut.worker.torch_compat.trees import tree_leaves


class CudaLaunch(NamedTuple):
    """One launch of a CUDA kernel."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    stream: int
    """The stream's handle, which is 0 for the default stream."""
    ptx: str
    """The kernel's PTX, with that of the functions that it calls."""


class ExtensionCall(NamedTuple):
    """One call of an extension's function from Python."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    function: Callable[..., Any]
    allocator: str | None
    """How the extension takes GPU memory without making a tensor, if it does. Such memory has no guards."""
    is_interpreted: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        return {str(at): each for at, each in enumerate(self.args)} | self.kwargs

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [each for each in tree_leaves(self.arguments) if isinstance(each, torch.Tensor)]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)
