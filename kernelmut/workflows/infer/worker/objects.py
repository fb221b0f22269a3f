"""An example's arguments that are neither tensors nor plain data: records, devices and named objects."""

import contextlib
import dataclasses
import enum
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelmut.errors import InputError

_LIBRARIES = ("torch", "torch.nn.functional", "triton.language")
"""The modules whose members may not know their own names, as `torch.channels_last` does not."""


def fields_of(value: Any) -> dict[str, Any] | None:
    """The keyword arguments that build a dataclass, a named tuple or a namespace, or else None."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    return dict(vars(value)) if isinstance(value, types.SimpleNamespace) else None


def members(name: str, value: object) -> Iterator[tuple[str, object]]:
    """The values inside an argument at any depth, each with its field's name, its key or else `name`."""
    if (inner := value if isinstance(value, dict) else fields_of(value)) is not None:
        for key, item in inner.items():
            yield from members(str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from members(name, item)
    else:
        yield name, value


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of an argument, with `change` applied to each of its tensors."""
    if (fields := fields_of(value)) is not None:
        return type(value)(**with_tensors(fields, change))
    if isinstance(value, dict):
        return {key: with_tensors(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(with_tensors(item, change) for item in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def is_a_device(name: str, value: object, device: torch.device) -> bool:
    """Whether an argument stands for the tensors' device. A string that already names it may stay."""
    if isinstance(value, str) and "device" in name.lower():
        return value.partition(":")[0] in {"cpu", "cuda"} - {device.type}
    return isinstance(value, torch.device) and value.type != "meta"


def named_code(name: str, value: Any) -> str:
    """The code in a schema's `call` that imports an argument, such as an enum's member or a function."""
    for path in _paths(value):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if pkgutil.resolve_name(path) is value:
                return f"named('{path}')"
    is_definition = isinstance(value, type | enum.Enum | types.FunctionType)
    why = "has no name at the top level of a file" if is_definition else f"is a {type(value).__name__}"
    raise InputError(
        f"the example's {name} {why}, so a schema cannot build it. Pass tensors, plain values, dataclasses"
        " or enums, or make it inside a small function that wraps the call"
    )


def _paths(value: Any) -> Iterator[str]:
    for library in _LIBRARIES:
        yield from (f"{library}:{own}" for own, each in vars(sys.modules[library]).items() if each is value)
    if isinstance(value, enum.Enum):
        yield f"{type(value).__module__}:{type(value).__qualname__}.{value.name}"
    # A Triton kernel keeps its function in `fn`.
    elif hasattr(inner := getattr(value, "fn", value), "__qualname__"):
        yield f"{getattr(inner, '__module__', '')}:{inner.__qualname__}"
