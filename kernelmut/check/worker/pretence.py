"""On the interpreter, let code that was written for a GPU take the CPU for one."""

import contextlib
import re
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
_OF_A_GPU = re.compile(
    r"cuda|nvidia|active drivers|\bGPU\b|nvcc|ninja|not implemented for|dummy base class", re.IGNORECASE
)
_PROPERTIES = types.SimpleNamespace(name="Triton interpreter", major=8, minor=0, multi_processor_count=4)
_GETTERS = {"is_cuda": True, "is_cpu": False, "device": _GPU}


def blames_missing_gpu(error: BaseException) -> bool:
    """A bare `assert x.is_cuda` says so in its line alone."""
    lines = [frame.line or "" for frame in traceback.extract_tb(error.__traceback__)[-1:]]
    asserted = lines if isinstance(error, AssertionError) else []
    return any(_OF_A_GPU.search(each) for each in (str(error), *asserted))


def _asker() -> str:
    """The module whose code a mode is handling."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) in _GETTERS:
            # PyTorch's own code must know the truth, or it would choose kernels that are not there.
            if not _asker().startswith(("torch.", "kernelmut.")):
                return _GETTERS[attribute]
        elif func is torch.Tensor.cuda or name == "pin_memory":
            return args[0]
        elif func is not torch.device:
            args, kwargs = map(_on_cpu, args), {key: _on_cpu(value) for key, value in (kwargs or {}).items()}
        return func(*args, **kwargs or {})


def _on_cpu(value: object) -> object:
    is_gpu = isinstance(value, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(value))
    return _CPU if is_gpu else value


@contextlib.contextmanager
def pretending(candidate: Path) -> Iterator[None]:
    """A library that asks whether there is a GPU is told the truth, since it may well manage without."""
    real_autocast, real_default = torch.autocast.__init__, torch.set_default_device

    def autocast(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        real_autocast(context, device_type, dtype, *args, **kwargs)

    stand_ins = {
        "is_available": lambda: sys._getframe(1).f_code.co_filename == str(candidate),
        "current_device": lambda: 0,
        "device": lambda _: contextlib.nullcontext(),
        "set_device": lambda _: None,
        "synchronize": lambda device=None: None,
        "get_device_capability": lambda device=None: (_PROPERTIES.major, _PROPERTIES.minor),
        "get_device_properties": lambda device=None: _PROPERTIES,
    }
    real = {name: getattr(torch.cuda, name) for name in stand_ins}
    vars(torch.cuda).update(stand_ins)
    vars(torch).update(set_default_device=lambda device: None)
    torch.autocast.__init__ = autocast  # type: ignore[method-assign, assignment]
    try:
        with _OnTheCpu():
            yield
    finally:
        torch.autocast.__init__ = real_autocast  # type: ignore[method-assign]
        vars(torch.cuda).update(real)
        vars(torch).update(set_default_device=real_default)
