"""Record which lines of the mutated files run, and the calls that enter them from outside."""

import contextlib
import inspect
import json
import math
import os
import sys
import types
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from kernelmut.workflows.pytest_audit.messages import Argument, EntryDefinition, RecordedCall
from kernelmut.workflows.pytest_audit.worker.compilation import Compiler, Lines
from kernelmut.workflows.pytest_audit.worker.mutant_import import real_path

_MOST_CALLS = 16
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SCALARS = (type(None), bool, int, float, str)


class _Unrecordable(Exception):
    pass


class Recording:
    """Records which lines run, and the calls of `entries`.

    Those are keyed by their file, and then by the number of their first line.
    """

    def __init__(
        self,
        files: Collection[str],
        entries: Mapping[str, Mapping[str, EntryDefinition]],
        compiler: Compiler,
        marker: Path,
    ) -> None:
        self.lines: Lines = set()
        self.calls: dict[str, RecordedCall] = {}
        self._files, self._entries = files, entries
        self._compiler, self._marker, self._process = compiler, marker, os.getpid()
        self._outermost: tuple[types.FrameType, RecordedCall | None, int] | None = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        previous = sys.gettrace()
        # On autograd's own threads the tracer would not see the backward pass.
        with torch.autograd.set_multithreading_enabled(False):
            sys.settrace(self._on_call)
            try:
                yield
            finally:
                sys.settrace(previous)

    def _on_call(self, frame: types.FrameType, event: str, _: object) -> Any:
        file = real_path(frame.f_code.co_filename)
        if file not in self._files:
            return None
        if os.getpid() != self._process:
            self._marker.touch()
        entry = self._entries.get(file, {}).get(str(frame.f_code.co_firstlineno))
        if entry and entry["function"] == frame.f_code.co_name and not self._outermost:
            # Calls of a backward method are not recorded, and nor are the calls that it makes.
            with contextlib.suppress(Exception):
                wanted = entry["name"] and len(self.calls) < _MOST_CALLS
                self._outermost = frame, _call(frame, entry) if wanted else None, self._compiler.launches
        return self._on_line

    def _on_line(self, frame: types.FrameType, event: str, _: object) -> Any:
        if event == "line":
            self.lines.add((real_path(frame.f_code.co_filename), frame.f_lineno))
        elif event == "return" and self._outermost and self._outermost[0] is frame:
            _, call, launches = self._outermost
            self._outermost = None
            if call and self._compiler.launches > launches:
                outline = [each.get("shape", each) for each in call["arguments"]]
                self.calls.setdefault(json.dumps([call["module"], call["name"], outline]), call)
        return self._on_line


def _call(frame: types.FrameType, entry: EntryDefinition) -> RecordedCall:
    code = frame.f_code
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise _Unrecordable
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    values = {name: frame.f_locals[name] for name in names[entry["skip"] :]}
    if not any(map(torch.is_tensor, values.values())):
        # A function with no tensor argument may be a test in the kernel's file. Its callees are recorded
        # instead.
        raise _Unrecordable
    whole_numbers = {name: value for name, value in values.items() if type(value) is int}
    arguments: list[Argument] = [
        {"name": name, "keyword": names.index(name) >= code.co_argcount, **_argument(value, whole_numbers)}
        for name, value in values.items()
    ]
    module, file = frame.f_globals["__name__"], Path(real_path(code.co_filename))
    folder = file.parents[module.count(".") + (file.name == "__init__.py")]
    return {"module": module, "name": entry["name"] or "", "arguments": arguments, "folder": str(folder)}


def _argument(value: Any, whole_numbers: dict[str, int]) -> Argument:
    if type(value) in _SCALARS:
        return {"value": value}
    if isinstance(value, tuple | list) and all(type(each) in _SCALARS for each in value):
        return {"items": list(value)}
    if isinstance(value, torch.dtype):
        return {"type": _name(value)}
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or not value.numel():
        raise _Unrecordable
    facts: Argument = {
        "shape": list(value.shape),
        "dtype": _name(value.dtype),
        "requires_grad": value.requires_grad,
    }
    if value.dtype in _FLOATS:
        return facts | _real_values(value.detach())
    if value.is_floating_point() or value.is_complex():
        raise _Unrecordable
    return facts | _whole_values(value.detach().flatten().long(), whole_numbers)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _real_values(x: torch.Tensor) -> Argument:
    """Describe a float tensor's values from its first rows, since it may hold gigabytes."""
    x = torch.atleast_2d(x)
    rows = x[(0,) * (x.dim() - 2)][:4].cpu().double()
    low, high = rows.min().item(), rows.max().item()
    if not math.isfinite(high - low):
        low, high = -1.0, 1.0
    normalised = low >= 0 and rows.shape[-1] > 1 and bool((rows.sum(-1) - 1).abs().max() < 0.02)
    return {"low": low, "high": high, "normalised": normalised}


def _whole_values(x: torch.Tensor, whole_numbers: dict[str, int]) -> Argument:
    """Describe an integer tensor's values.

    A value that equals an integer argument, such as `ignore_index`, may be a marker. The range omits markers.
    """
    counts = {name: int((x == number).sum()) for name, number in whole_numbers.items()}
    markers = [
        name for name, count in counts.items() if count > (0 if whole_numbers[name] < 0 else len(x) / 16)
    ]
    rest = x
    for name in markers:
        rest = rest[rest != whole_numbers[name]] if counts[name] < len(rest) else torch.zeros_like(rest[:1])
    ordered = len(x) > 1 and bool((x[1:] >= x[:-1]).all())
    return {"low": int(rest.min()), "high": int(rest.max()), "markers": markers, "ordered": ordered}
