"""Describe the value of one argument as JSON. Of a tensor, only the layout and a summary are kept."""

import contextlib
import dataclasses
import enum
import itertools
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import triton.language as tl

from kernelmut.worker import standalone as helpers
from kernelmut.worker.dtypes import dtype_name
from kernelmut.workflows.pytest_audit.messages import Argument, ReferenceImport, Step
from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path

_SCALARS = (type(None), bool, int, float, str)
_MOST_MEMBERS, _DEEPEST = 64, 4


class Unrecordable(Exception):
    """A call has an argument that a varied call could not pass."""


def members_of(name: str, value: Any) -> list[tuple[Argument, Any]]:
    """Describe an argument, or each member of one that is a container, and pair that with its value."""
    members = list(itertools.islice(_members(name, value, []), _MOST_MEMBERS + 1))
    if not 0 < len(members) <= _MOST_MEMBERS:
        raise Unrecordable
    return [(each | {"parameter": name} if "path" in each else each, x) for each, x in members]


def import_of(module: str, name: str) -> ReferenceImport:
    """Where a name in an imported module can be imported from in another process."""
    if "<locals>" in name:
        raise Unrecordable
    file = Path(sys.modules[module].__file__ or "").absolute()
    folder = file.parents[module.count(".") + (file.name == "__init__.py")]
    return {"module": module, "name": name, "folder": real_path(str(folder))}


def _members(name: str, value: Any, path: list[Step]) -> Iterator[tuple[Argument, Any]]:
    if (steps := _steps_into(value)) is None:
        yield _described(value) | (Argument(name=name, path=path) if path else Argument()), value
        return
    if not steps or len(path) == _DEEPEST:
        raise Unrecordable
    for step, member in steps:
        suffix = f".{step['key']}" if step["kind"] == "record" else f"[{step['key']!r}]"
        yield from _members(name + suffix, member, [*path, step])


def _steps_into(value: Any) -> list[tuple[Step, Any]] | None:
    """The members of a container. None for any other value, and for a flat container of plain values."""
    cls = type(value)
    if cls in (list, tuple) and not all(type(each) in _SCALARS for each in value):
        return [(Step(kind="list" if cls is list else "tuple", key=at), x) for at, x in enumerate(value)]
    if cls is dict and not _is_plain_dict(value) and set(map(type, value)) in ({str}, {int}):
        return [(Step(kind="dict", key=key), x) for key, x in value.items()]
    if cls is SimpleNamespace:
        fields = vars(value)
    elif dataclasses.is_dataclass(cls):
        fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(cls) if each.init}
    elif isinstance(value, tuple) and hasattr(cls, "_asdict"):
        fields = cls._asdict(value)
    else:
        return None
    _constant(cls, cls.__module__, [cls.__qualname__])
    record = import_of(cls.__module__, cls.__qualname__)
    return [(Step(kind="record", key=key, record=record), x) for key, x in fields.items()]


def _is_plain_dict(value: Any) -> bool:
    return type(value) is dict and all(type(k) is str and type(v) in _SCALARS for k, v in value.items())


def _described(value: Any) -> Argument:
    if type(value) in _SCALARS:
        return {"value": value}
    if isinstance(value, tuple | list) and all(type(each) in _SCALARS for each in value):
        return {"items": list(value), "is_list": isinstance(value, list)}
    if _is_plain_dict(value):
        return {"value": dict(value)}
    if isinstance(value, torch.dtype):
        return {"type": dtype_name(value)}
    if isinstance(value, tl.dtype):
        return _constant(value, tl.__name__, [name for name in dir(tl) if getattr(tl, name) is value])
    if isinstance(value, enum.Enum):
        return _constant(value, type(value).__module__, [f"{type(value).__qualname__}.{value.name}"])
    if isinstance(value, torch.device):
        return {"device": True}
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.numel() or value.is_complex():
        raise Unrecordable
    x = value.detach()
    facts: Argument = {
        "shape": list(x.shape),
        "dtype": dtype_name(x.dtype),
        "requires_grad": value.requires_grad,
    }
    order = sorted(range(x.dim()), key=lambda axis: -x.stride(axis))
    if broadcast := [axis for axis in range(x.dim()) if x.shape[axis] > 1 and not x.stride(axis)]:
        facts["broadcast"] = broadcast
    if (laid_out := [axis for axis in order if x.shape[axis] > 1 and x.stride(axis)]) != sorted(laid_out):
        facts["order"] = order
    return facts | (_real_values(x) if x.is_floating_point() else _whole_values(x))


def _constant(value: object, module: str, names: list[str]) -> Argument:
    """Describe a value by the first of these names under which it can be imported."""
    for name in names:
        with contextlib.suppress(AttributeError):
            if helpers.load(module, name) is value:
                return {"constant": [module, name]}
    raise Unrecordable


def _real_values(x: torch.Tensor) -> Argument:
    """Describe a float tensor's values from its first rows, since it may hold gigabytes."""
    x = torch.atleast_2d(x)
    rows = x[(0,) * (x.dim() - 2)][:4].cpu().double()
    low, high = rows.min().item(), rows.max().item()
    if not math.isfinite(high - low):
        return {"low": -1.0, "high": 1.0, "normalised": False, "holds_data": False}
    normalised = low >= 0 and rows.shape[-1] > 1 and bool((rows.sum(-1) - 1).abs().max() < 0.02)
    return {"low": low, "high": high, "normalised": normalised, "holds_data": low < high}


def _whole_values(x: torch.Tensor) -> Argument:
    # PyTorch has no minimum of unsigned integers wider than a byte.
    low, high = (x if x.dtype.is_signed or x.itemsize == 1 else x.long()).cpu().aminmax()
    return {"low": int(low), "high": int(high), "holds_data": bool(low != high)}
