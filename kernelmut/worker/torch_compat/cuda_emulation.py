"""Let code that requires CUDA tensors accept CPU tensors (to interpret) or meta tensors (to compile).

This patches PyTorch, since a function mode would be turned off in a backward pass and in a custom operator.
"""

import contextlib
import re
import sys
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors

_FACTORIES = re.compile(
    r"(empty|zeros|ones|full|rand|randn|randint)(_like)?|empty_strided|(as_|scalar_)?tensor|asarray|arange"
    r"|eye|(lin|log)space|normal|randperm|tri[lu]_indices|[a-z]+_window"
)
_OF_TORCH = [name for name in dir(torch) if _FACTORIES.fullmatch(name)]
_OF_A_TENSOR = ["to", *(name for name in dir(torch.Tensor) if name.startswith("new_"))]
_GPU = torch.device("cuda", 0)
_PROPERTIES = types.SimpleNamespace(
    name="Triton interpreter", major=8, minor=0, multi_processor_count=4, total_memory=2**34, warp_size=32
)
_TOLD_THE_TRUTH = ("torch", "triton", "kernelmut")
"""The packages that see a tensor's real device, since they would otherwise call CUDA kernels."""


@contextlib.contextmanager
def emulate_cuda(device: torch.device, available_to: Container[str] = ()) -> Iterator[None]:
    """Make this device's tensors look like CUDA tensors inside a `with` block.

    On the CPU, `torch.cuda.is_available()` is true only for code in the files `available_to`. Other libraries
    are told the truth, since they may have a CPU fallback.
    """
    # PyTorch caches this set of its own functions on first use, and must not find our stand-ins then.
    _device_constructors()
    with contextlib.ExitStack() as stack:
        if device.type != "cuda":
            for owner, members in _for_any_tensors(device):
                stack.enter_context(_replacing(owner, members))
        # Fake the GPU's properties only on the CPU. A compile-only worker may have a real GPU, and must see
        # the same properties as the later runs.
        if device.type == "cpu":
            for owner, members in _for_no_gpu(available_to):
                stack.enter_context(_replacing(owner, members))
        yield


def _for_any_tensors(device: torch.device) -> Iterator[tuple[object, Mapping[str, object]]]:
    def redirected(function: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            args = tuple(device if _is_cuda(each) else each for each in args)
            if _is_cuda(kwargs.get("device")) or type(kwargs.get("device")) is int:
                kwargs["device"] = device
            kwargs.pop("pin_memory", None)
            return function(*args, **kwargs)

        call.__name__ = function.__name__
        return call

    yield torch, {name: redirected(getattr(torch, name)) for name in _OF_TORCH}
    yield torch.Tensor, {name: redirected(getattr(torch.Tensor, name)) for name in _OF_A_TENSOR}
    yield torch.Tensor, {name: lambda x, *_, **__: x for name in ("cuda", "pin_memory")}
    yield torch.Tensor, {"is_cuda": _claiming("is_cuda", True)}
    yield torch.cuda, {"device": _NoDevice, "set_device": _giving(None), "synchronize": _giving(None)}


def _for_no_gpu(available_to: Container[str]) -> Iterator[tuple[object, Mapping[str, object]]]:
    real_autocast, real_context = torch.autocast.__init__, DeviceContext.__init__

    def autocast(context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        real_autocast(context, device_type, dtype, *args, **kwargs)

    def default_device(context: DeviceContext, device: Any) -> None:
        real_context(context, "cpu" if _is_cuda(device) else device)

    answers = {
        "is_available": lambda: sys._getframe(1).f_code.co_filename in available_to,
        "device_count": lambda: int(sys._getframe(1).f_code.co_filename in available_to),
        "current_device": _giving(0),
        "get_device_name": _giving(_PROPERTIES.name),
        "get_device_capability": _giving((_PROPERTIES.major, _PROPERTIES.minor)),
        "get_device_properties": _giving(_PROPERTIES),
        "mem_get_info": _giving((_PROPERTIES.total_memory,) * 2),
        "reset_peak_memory_stats": _giving(None),
    }
    yield torch.cuda, answers
    yield torch.Tensor, {"device": _claiming("device", _GPU), "is_cpu": _claiming("is_cpu", False)}
    yield torch, {"set_default_device": _giving(None), "Generator": _Generator}
    yield DeviceContext, {"__init__": default_device}
    yield torch.autocast, {"__init__": autocast}


def _claiming(name: str, answer: object) -> property:
    truth = getattr(torch._C.TensorBase, name).__get__

    def ask(x: torch.Tensor) -> object:
        asker = str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0]
        return truth(x) if asker in _TOLD_THE_TRUTH else answer

    return property(ask)


@contextlib.contextmanager
def _replacing(owner: object, members: Mapping[str, object]) -> Iterator[None]:
    """Replace some attributes for a block. `mock.patch` would take longer than a small launch."""
    own = {name: vars(owner)[name] for name in members if name in vars(owner)}
    for name, member in members.items():
        setattr(owner, name, member)
    try:
        yield
    finally:
        for name in members:
            if name in own:
                setattr(owner, name, own[name])
            else:
                delattr(owner, name)


class _NoDevice(contextlib.nullcontext[None]):
    """Replaces `torch.cuda.device`. It must be a class, since PyTorch passes it to `isinstance`."""

    def __init__(self, device: object) -> None:
        super().__init__()


_REAL_GENERATOR = torch.Generator


class _AnyGenerator(type(_REAL_GENERATOR)):  # type: ignore[misc]
    def __call__(cls, device: object = "cpu") -> torch.Generator:
        return _REAL_GENERATOR()

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _REAL_GENERATOR)


class _Generator(metaclass=_AnyGenerator):
    """Replaces `torch.Generator`, and makes a generator for the CPU whatever device is named."""


def _giving(answer: object) -> Callable[..., object]:
    """A stand-in that returns `answer`.

    Each is a new function, since Dynamo's import fails if two of PyTorch's names share one object.
    """
    return lambda *_, **__: answer


def _is_cuda(value: object) -> bool:
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")
