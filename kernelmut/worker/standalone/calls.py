"""Call the code under test and its reference."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from kernelmut.worker.standalone.device import DEVICE


def load(module: str, name: str, folder: str | None = None) -> Any:
    """Import from a module that `import` cannot name, such as `19_ReLU`."""
    if folder and (place := str(Path(folder).absolute())) not in sys.path:
        sys.path.insert(0, place)
    return operator.attrgetter(name)(importlib.import_module(module))


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to a value, or to each item of its lists, tuples and dicts."""
    if type(value) in (list, tuple):
        return type(value)(mapped(change, item) for item in value)
    if type(value) is dict:
        return {key: mapped(change, item) for key, item in value.items()}
    return change(value)


def mapped_within(change: Callable[[Any], Any], value: Any) -> Any:
    """Like `mapped`, but also for the fields of dataclasses and named tuples."""

    def within(x: Any) -> Any:
        if isinstance(x, tuple) and hasattr(x, "_asdict"):
            return type(x)(*mapped(within, list(x)))
        if type(x) is SimpleNamespace:
            return SimpleNamespace(**mapped(within, vars(x)))
        if not dataclasses.is_dataclass(x) or isinstance(x, type):
            return change(x)
        x = copy.copy(x)
        for name in (each.name for each in dataclasses.fields(x)):
            object.__setattr__(x, name, mapped(within, getattr(x, name, None)))
        return x

    return mapped(within, value)


def outputs(result: Any) -> list[torch.Tensor]:
    """The tensors of a nested result. Keys and fields are sorted by name."""
    if dataclasses.is_dataclass(result):
        result = {f.name: getattr(result, f.name) for f in dataclasses.fields(result)}
    if isinstance(result, Mapping):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, list | tuple):
        return [each for item in result for each in outputs(item)]
    return [result] if isinstance(result, torch.Tensor) else []


def method(cls: Any, name: str, /, **init: Any) -> Any:
    """A function that builds `cls(**init)`, sets its `state`, and calls a method."""

    def call(*args: Any, state: dict[str, Any], **kwargs: Any) -> Any:
        instance = cls(**init)
        if isinstance(instance, torch.nn.Module):
            instance.to(DEVICE)
        for path, value in state.items():
            *parents, last = path.split(".")
            owner = functools.reduce(getattr, parents, instance)
            if torch.is_tensor(value):
                assert getattr(owner, last).shape == value.shape
                delattr(owner, last)  # A module refuses a plain tensor for a parameter.
            setattr(owner, last, value)
        is_call = name == "forward" and callable(instance)
        return (instance if is_call else getattr(instance, name))(*args, **kwargs)

    return call


def seeded(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Build a module with the same weights each time, and move it to the device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(42)
        module = cls(*args, **kwargs)
    is_module = isinstance(module, torch.nn.Module)
    return module.to(DEVICE).requires_grad_(False) if is_module else module


def with_weights(module: Any, name: str = "forward") -> Any:
    """A module as a function that also takes `weights`. `.T` transposes a weight."""

    def call(*args: Any, weights: dict[str, Any], **kwargs: Any) -> Any:
        state = {}
        for key, x in weights.items():
            own = operator.attrgetter(path := key.removesuffix(".T"))(module)
            x = (x if key == path else x.transpose(0, 1)).reshape(own.shape)
            is_alike = (x.stride(), x.dtype) == (own.stride(), own.dtype)
            state[path] = x if is_alike else torch.empty_like(own).copy_(x)
        with mock.patch.object(module, "forward", getattr(module, name)):
            return torch.func.functional_call(module, state, args, kwargs)

    return call


def uncompiled() -> Any:
    """A context that turns `torch.compile` off, if anything has used it."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def run(function: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Call a function with NaN in its uninitialised tensors, and return its outputs.

    Otherwise an element that it never writes could hold an earlier, right result.
    """

    def filled(allocate: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            x = allocate(*args, **kwargs)
            x.data.fill_(math.nan if x.is_floating_point() else 0)
            return x

        return call

    allocators = {
        torch: ("empty", "empty_like", "empty_strided"),
        torch.Tensor: ("new_empty", "new_empty_strided"),
    }
    with uncompiled(), contextlib.ExitStack() as stack:
        for owner, names in allocators.items():
            for name in names:
                stand_in = filled(getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, stand_in))
        return outputs(function(*args, **kwargs))


def widen(x: Any) -> Any:
    """A float tensor or dtype as fp64. An 8-bit float is a code, and is kept."""
    narrow = (torch.float32, torch.float16, torch.bfloat16)
    if isinstance(x, torch.Tensor):
        return x.double() if x.dtype in narrow else x
    return torch.float64 if isinstance(x, torch.dtype) and x in narrow else x


class WidenedToFp64(TorchFunctionMode):
    """Keeps code in fp64 even where it casts down, unless it reads a float's bits."""

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        # The dtypes that the floats would have had, with the latest cast's first.
        self.dtypes = [x.dtype for x in inputs if widen(x.dtype) != x.dtype]

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Any = (),
        kwargs: Any = None,
    ) -> Any:
        casts = {torch.Tensor.float: torch.float32, torch.Tensor.half: torch.float16}
        casts[torch.Tensor.bfloat16] = torch.bfloat16
        if func in list(casts):
            func, args = torch.Tensor.to, (*args, casts[func])
        named = [x for x in (*args, *(kwargs or {}).values()) if type(x) is torch.dtype]
        if func is torch.Tensor.view and named:
            x, [to] = args[0], named
            if x.dtype != torch.float64:
                return widen(x.view(to))
            if widen(to) != torch.float64 and to.itemsize < 8:
                alike = [each for each in self.dtypes if each.itemsize == to.itemsize]
                return x.to([*alike, *self.dtypes, torch.float32][0]).view(to)
        narrow = [each for each in named if widen(each) != each]
        self.dtypes = list(dict.fromkeys(narrow + self.dtypes))
        args, kwargs = mapped(widen, (args, kwargs or {}))
        result = mapped(widen, func(*args, **kwargs))
        if torch.is_tensor(result) and "empty" in getattr(func, "__name__", ""):
            result.data.zero_()  # Whatever it held would change the allowed error.
        return result


def in_fp64(function: Any, /, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
    """Call a function on fp64 copies of its arguments, and return its outputs."""

    def copied(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        inputs.append(x)
        wide = widen(x.detach()).clone(memory_format=torch.contiguous_format)
        return wide.requires_grad_(x.requires_grad)

    inputs: list[torch.Tensor] = []
    args, kwargs = mapped_within(copied, (args, kwargs))
    with uncompiled(), WidenedToFp64(inputs):
        return outputs(function(*args, **kwargs))


def gradients(function: Any, *upstream: torch.Tensor | None) -> Any:
    """Wrap a function to return the gradients of the arguments that need one."""

    def backward(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        mapped_within(leaves.append, (args, kwargs))
        wanted = [x for x in leaves if getattr(x, "requires_grad", False)]
        pairs = zip(outputs(function(*args, **kwargs)), upstream, strict=True)
        used = [(y, dy) for y, dy in pairs if dy is not None and y.requires_grad]
        ys, dys = zip(*used, strict=True)
        return torch.autograd.grad(ys, wanted, dys, materialize_grads=True)

    return backward


def on_copies(function: Any) -> Any:
    """Wrap a function to run on copies, since autograd forbids writes to a leaf."""

    def copied(x: Any) -> Any:
        return x.clone() if isinstance(x, torch.Tensor) else x

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped_within(copied, (args, kwargs))
        return function(*args, **kwargs)

    return call


def writing(function: Any, *places: Any) -> Any:
    """Wrap a function so that it also returns these arguments, which it writes to.

    A place is a position or a keyword, or a tuple of one and of keys within it.
    """

    def member(x: Any, key: int | str) -> Any:
        return x[key] if type(x) in (list, tuple, dict) else getattr(x, str(key))

    def call(*args: Any, **kwargs: Any) -> Any:
        given: dict[Any, Any] = dict(enumerate(args))
        given |= kwargs
        paths = [each if isinstance(each, tuple) else (each,) for each in places]
        written = [functools.reduce(member, path, given) for path in paths]
        return function(*args, **kwargs), written

    return call
