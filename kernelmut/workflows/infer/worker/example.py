"""Run the user's example with a recorder in the function's place, and draft a schema of what it passed."""

import contextlib
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from kernelmut.errors import InputError
from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Option, Tensor
from kernelmut.substrate.tensors import FIXED_DTYPES, Structure
from kernelmut.support.python_text import fresh_name, is_name
from kernelmut.worker.torch_compat.cuda_emulation import emulate_cuda
from kernelmut.workflows.infer.draft import (
    AxisSlot,
    Draft,
    LiteralArgument,
    NamedArgument,
    SizedArgument,
    may_be_an_option,
    runs_of,
)

_LEAST_TELLING = 3
"""Below this many elements, or this value for an integer, a pattern or a match is put down to chance."""
_MOST_EXAMINED = 2**22


def first_draft(example: str, function: Any, launcher: str, reference: str) -> Draft:
    """Run the example call, and draft a schema with exactly its tensors, sizes and options."""
    args, kwargs = _recorded(example, launcher.rpartition(":")[2].partition(".")[0])
    if bad := next((name for name in kwargs if not is_name(name)), None):
        raise InputError(f"the example has a keyword, {bad!r}, that is no plain name")
    reader = _Reader()
    names = _parameters(function, len(args))
    for name, value in [*zip(names, args, strict=True), *kwargs.items()]:
        reader.find_tensors(name, value)
    if not reader.tensors:
        raise InputError("the example passes no tensor")
    read_args = [reader.argument(name, value, nested=False) for name, value in zip(names, args, strict=True)]
    read_kwargs = {name: reader.argument(name, value, nested=False) for name, value in kwargs.items()}
    sizes = {f"size__{size}": size for size in reader.example.values()}
    described = {name: _described(name, x, sizes) for name, x in reader.tensors.items()}
    return Draft(
        launcher,
        reference,
        read_args,
        read_kwargs,
        tensors={name: tensor for name, (tensor, _) in described.items()},
        values={name: values for name, (_, values) in described.items()},
        options=reader.options,
        example=reader.example,
        groups={slot: f"size__{size}" for slot, size in reader.example.items()},
        sizes=sizes,
        wants_gradients=[name for name, x in reader.tensors.items() if x.requires_grad],
        strided=[name for name, x in reader.tensors.items() if not x.is_contiguous()],
    )


def _recorded(example: str, name: str) -> tuple[Sequence[Any], Mapping[str, Any]]:
    calls = []

    def record(*args: Any, **kwargs: Any) -> None:
        calls.append((args, kwargs))

    vars(record)["apply"] = record
    torch.manual_seed(0)
    # `torch.empty` gives zeros here, or the inferred schema would depend on leftover memory.
    steady = mock.patch.multiple(torch, empty=torch.zeros, empty_like=torch.zeros_like)
    with steady, emulate_cuda(torch.device("cpu")), torch.enable_grad():
        scope = {"torch": torch, "math": math, "f": record, name: record}
        exec(compile(example.strip(), "<example>", "exec", dont_inherit=True), scope)
    if len(calls) != 1:
        raise InputError(
            f"the example must call f once, as in f(torch.randn(64, 1000)), not {len(calls)} times"
        )
    return calls[0]


def _parameters(function: Any, count: int) -> list[str]:
    owner, names = getattr(function, "__self__", None), []
    is_autograd = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    with contextlib.suppress(TypeError, ValueError):
        found = inspect.signature(getattr(owner, "forward", None) if is_autograd else function)  # type: ignore[arg-type]
        names = [name for name, each in found.parameters.items() if each.kind < each.VAR_POSITIONAL]
    names = [name for name in names if name != "ctx"]
    return [*names, *["x"] * count][:count]


class _Reader:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.options: dict[str, Option] = {}
        self.example: dict[AxisSlot, int] = {}
        self._taken = {"torch", "f"}

    def _new(self, wanted: str) -> str:
        name = wanted if is_name(wanted) and wanted not in self._taken else fresh_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def _name_of(self, x: torch.Tensor) -> str | None:
        return next((name for name, known in self.tensors.items() if known is x), None)

    def find_tensors(self, name: str, value: object) -> None:
        if isinstance(value, list | tuple):
            for item in value:
                self.find_tensors(name, item)
        elif isinstance(value, torch.Tensor) and not self._name_of(value):
            if not value.numel():
                raise InputError(f"the example's {name} is empty, which says nothing of its sizes")
            self.tensors[name := self._new(name)] = value
            self.example |= {AxisSlot(name, axis): size for axis, size in enumerate(value.shape)}

    def argument(self, name: str, value: object, *, nested: bool) -> object:
        if isinstance(value, torch.Tensor):
            return NamedArgument(str(self._name_of(value)))
        if isinstance(value, list | tuple):
            items = [self.argument(name, item, nested=True) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, torch.dtype):
            return LiteralArgument(str(value))
        if not (value is None or isinstance(value, int | float | str)):
            raise InputError(
                f"the example's {name} is a {type(value).__name__}: pass tensors and plain values"
            )
        if type(value) is int and value >= _LEAST_TELLING and (sized := self._as_size(name, value)):
            return sized
        if nested or not may_be_an_option(name):
            return value
        self.options[name := self._new(name)] = value
        return NamedArgument(name)

    def _as_size(self, name: str, number: int) -> SizedArgument | None:
        if number in self.example.values():
            self.example[slot := AxisSlot(self._new(name))] = number
            return SizedArgument([slot])
        for owner, x in self.tensors.items():
            for run in runs_of([AxisSlot(owner, axis) for axis in range(x.dim())]):
                if math.prod(map(self.example.__getitem__, run)) == number:
                    return SizedArgument(run)
        return None


def _described(name: str, x: torch.Tensor, sizes: Mapping[str, int]) -> tuple[Tensor, Values]:
    """Describe an example's tensor by the most restrictive domain that fits it. Later trials widen that."""
    dtype, normal = str(x.dtype).removeprefix("torch."), Values("normal")
    if x.dtype == torch.bool:
        return Tensor((), "mask"), normal
    if dtype not in FIXED_DTYPES:
        raise InputError(
            f"the example's {name} is {dtype}, and probes are drawn in {', '.join(FIXED_DTYPES)}"
        )
    x = x.detach()
    if not x.is_floating_point():
        bound = max(0, int(x.max())) + 1
        # Indices are taken to index an axis if their largest value is close to its size.
        near = [dim for dim, size in sizes.items() if bound <= size <= max(2 * bound, 64 * bound / x.numel())]
        below = min(near, key=sizes.__getitem__, default=str(bound))
        return Tensor((), "index", below, dtype=None if dtype == "int64" else dtype), normal
    flat = x.flatten()[:_MOST_EXAMINED].float().nan_to_num(0, 0, 0)
    tensor, low, high = Tensor((), dtype=dtype, structure=_structure(x)), float(flat.min()), float(flat.max())
    if low == high == 0:
        return Tensor((), "zero", dtype=dtype), normal
    if low == high == 1:
        return Tensor((), "positive", initialiser="ones", dtype=dtype), Values("initial")
    if tensor.structure == "softmax":
        return tensor, normal
    if x.numel() >= _LEAST_TELLING and (low, high) == (-1, 1) and (flat.abs() == 1).all():
        return replace(tensor, domain="sign"), normal
    if x.numel() >= _LEAST_TELLING and ((flat == 0) | (flat == 1)).all() and not tensor.structure:
        return replace(tensor, domain="mask"), normal
    if low >= 0:
        spread = (high - low) or high / 8
        return replace(tensor, domain="positive"), Values("uniform", spread, low)
    spread = float(flat.std()) if x.numel() >= _LEAST_TELLING else 0
    return tensor, Values("normal", spread, float(flat.mean())) if spread else normal


def _structure(x: torch.Tensor) -> Structure | None:
    if x.dim() and x.shape[-1] > 1 and x.min() >= 0 and (x.double().sum(-1) - 1).abs().max() < 4 * _eps(x):
        return "softmax"
    if x.dim() < 2 or min(x.shape[-2:]) < 2 or x.min() == x.max():
        return None
    if torch.equal(x, x.triu()):
        return "upper"
    if torch.equal(x, x.tril()):
        return "lower"
    return "symmetric" if x.shape[-1] == x.shape[-2] and torch.allclose(x, x.mT) else None


def _eps(x: torch.Tensor) -> float:
    return max(torch.finfo(x.dtype).eps, 1e-6)
