"""Let code that insists on CUDA tensors take the interpreter's, or a compiler's meta tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_FACTORIES = ("empty", "zeros", "ones", "full", "arange", "tensor")
_DRAWS = ("rand", "randn", "randint", "randperm", "eye", "linspace")


@contextlib.contextmanager
def standing_in_for_cuda(device: torch.device) -> Iterator[None]:
    def redirected(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            args = tuple(device if _is_cuda(each) else each for each in args)
            return function(*args, **kwargs | ({"device": device} if _is_cuda(kwargs.get("device")) else {}))

        return call

    with contextlib.ExitStack() as stack:
        if device.type != "cuda":
            factories = {name: redirected(getattr(torch, name)) for name in (*_FACTORIES, *_DRAWS)}
            methods = {"is_cuda": True, "cuda": lambda x, *_, **__: x, "to": redirected(torch.Tensor.to)}
            stack.enter_context(mock.patch.multiple(torch, **factories))
            stack.enter_context(mock.patch.multiple(torch.Tensor, **methods))
            stack.enter_context(mock.patch("torch.cuda.device", contextlib.nullcontext))
        yield


def _is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")
