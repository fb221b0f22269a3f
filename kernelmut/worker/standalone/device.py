"""The device that a test runs on, and stand-ins for CUDA where there is none."""

import contextlib
import re
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import SkipTest, mock

import torch

# Unlike `is_available`, this does not start CUDA, so a forked process can still use it.
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def on_cpu(function: Any) -> Any:
    def cpu(x: Any) -> Any:
        is_cuda = isinstance(x, str | torch.device) and str(x).startswith("cuda")
        return "cpu" if is_cuda else x

    return lambda *a, **k: function(*map(cpu, a), **{n: cpu(k[n]) for n in k})


def pretend(answer: Any, truth: Any) -> Any:
    """Make a stub: your code gets `answer`, and PyTorch and Triton get `truth`."""

    def ask(*args: Any) -> Any:
        asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        return truth(*args) if asker in ("torch", "triton") else answer

    return ask


class NoDevice(contextlib.nullcontext[None]):
    """Replaces `torch.cuda.device`, and does nothing."""

    def __init__(self, device: Any) -> None:
        super().__init__()


def cuda_stand_ins() -> Iterator[tuple[Any, str, Any]]:
    makers = r"(new_)?(empty|zeros|ones|full|rand[a-z]*|(as_)?tensor)(_like|_strided)?"
    for owner in (torch, torch.Tensor):
        for name in dir(owner):
            if re.fullmatch(f"(?!random){makers}|to|arange|eye|linspace", name):
                yield owner, name, on_cpu(getattr(owner, name))
    claims = {"is_cuda": True, "is_cpu": False, "device": torch.device("cuda", 0)}
    for name, answer in claims.items():
        truth = getattr(torch.Tensor, name).__get__
        yield torch.Tensor, name, property(pretend(answer, truth))
    for name in ("cuda", "pin_memory"):
        yield torch.Tensor, name, lambda x, *_, **__: x
    yield torch, "set_default_device", mock.Mock()
    yield torch.cuda, "device", NoDevice
    yield torch.cuda, "is_available", pretend(True, torch.cuda.is_available)
    yield torch.cuda, "device_count", pretend(1, torch.cuda.device_count)
    gpu = SimpleNamespace(name="none", major=8, minor=0, multi_processor_count=4)
    answers = {"get_device_properties": gpu, "get_device_capability": (8, 0)}
    answers |= {"get_device_name": gpu.name, "current_device": 0}
    for name in (*answers, "set_device", "synchronize"):
        yield torch.cuda, name, mock.Mock(return_value=answers.get(name))


@contextlib.contextmanager
def as_if_on_gpu() -> Iterator[None]:
    """Lets code that insists on CUDA tensors run on Triton's interpreter."""
    with contextlib.ExitStack() as stack:
        for owner, name, stand_in in cuda_stand_ins() if DEVICE == "cpu" else ():
            stack.enter_context(mock.patch.object(owner, name, stand_in))
        yield


def without_tf32() -> Any:
    """Keeps cuDNN's convolutions in full fp32, so that their error hides no fault."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def require_gpu() -> None:
    if DEVICE == "cpu":
        raise SkipTest("Triton's interpreter rounds to bfloat16 and fp8 wrongly")
