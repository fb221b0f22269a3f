"""Draft a schema of the arguments that the user's example passes."""

import contextlib
import enum
import functools
import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelmut.errors import InputError
from kernelmut.spec.probes.recipe import Values
from kernelmut.substrate import Option, Tensor
from kernelmut.substrate.calls import Arguments, Construction
from kernelmut.substrate.tensors import FIXED_DTYPES, FLOAT8_DTYPES, Structure
from kernelmut.support.python_text import fresh_name, is_name
from kernelmut.worker.dtypes import dtype_name
from kernelmut.worker.programs.user_calls import Callee
from kernelmut.worker.programs.user_functions import UserFunction
from kernelmut.worker.related.roles import Extent
from kernelmut.workflows.infer.draft import (
    AxisSlot,
    Draft,
    LiteralArgument,
    ModuleCall,
    NamedArgument,
    RecordArgument,
    SizedArgument,
    SizeForm,
    may_be_an_option,
    runs_of,
)
from kernelmut.workflows.infer.worker import generators
from kernelmut.workflows.infer.worker.integers import IntegerReading, Integers, describe_integers
from kernelmut.workflows.infer.worker.masks import formed_like
from kernelmut.workflows.infer.worker.objects import fields_of, is_a_device, members, named_code, with_tensors
from kernelmut.workflows.infer.worker.recording import is_strided, record_example
from kernelmut.workflows.infer.worker.uses import indexed_by
from kernelmut.workflows.infer.worker.weights import SharedWeights, fan_in_owner, shared_weights

_LEAST_TELLING = 3
"""Below this many elements, or this value for an integer, a pattern or a match is put down to chance."""
_MOST_EXAMINED = 2**22
_MOST_WATCHED = 2**27
_LEAST_SORTED = 8
_IN_PLACE_OF_NONE = 7


def first_draft(
    example: str,
    own: UserFunction,
    other: UserFunction | None,
    names: tuple[str, str],
    reading: IntegerReading,
    device: torch.device,
    *,
    for_check: bool,
    values_file: Path | None = None,
) -> Draft:
    """Run the example call, and draft a schema with exactly its tensors, sizes and options.

    `names` are those of the launcher and the reference in the schema. With a `values_file`, the example's
    tensors are saved there, and the draft has those and no other sizes.
    """
    called, construction = record_example(example, own, other)
    if for_check and not values_file:
        called = _with_elements(called)
    owner = own.callee.owner or (other.callee.owner if other else None)
    if owner and not construction:
        construction = Construction(Arguments([], {}), ())
    built = construction.arguments if construction else Arguments([], {})
    for_call, for_constructor = (
        _named(_called(own.callee), called),
        _named(owner or own.callee.function, built),
    )
    reader = _Reader(own, device)
    for name, value in members("", [dict([each]) for each in (*for_call, *for_constructor)]):
        reader.find_tensor(name, value)
    if not reader.tensors:
        raise InputError("the example passes no tensor")
    if not for_check and (empty := [name for name, x in reader.tensors.items() if not x.numel()]):
        raise InputError(f"the example's {empty[0]} is empty, which says nothing of its sizes")
    weights = shared_weights(construction, own, other) if construction else SharedWeights({}, {})
    named = {name: reader.add(name.replace(".", "_"), x) for name, x in weights.tensors.items()}
    given = [*(each for _, value in for_call for each in (fields_of(value) or {}).items()), *for_call]
    numbers = {name: value for name, value in given if type(value) is int and name not in reader.tensors}

    def indexed(name: str) -> Sequence[Extent]:
        is_large = sum(x.numel() for x in reader.tensors.values()) > _MOST_WATCHED
        if not other or construction or is_large or reader.complex:
            return ()
        with other.context(device):
            on_device = {own: x.detach().to(device) for own, x in reader.tensors.items()}
            return indexed_by(name, on_device, functools.partial(_call_with, other, called, reader.tensors))

    integers = describe_integers(reader.tensors, numbers, named.values(), reading, indexed)
    reader.take(integers, numbers)
    module = construction and ModuleCall(
        *reader.arguments(for_constructor, len(built.args)),
        construction.settings,
        {name: named[theirs] + ".T" * flipped for name, (theirs, flipped) in weights.pairs.items()},
        named if other else {},
    )
    args, kwargs = reader.arguments(for_call, len(called.args))
    described = {
        name: (integers.tensors[name], Values("normal")) if name in integers.tensors else _described(x)
        for name, x in reader.tensors.items()
        if name not in integers.derived
    }
    frozen, passed = integers.frozen, {n: x for n, x in reader.tensors.items() if n not in named.values()}
    frozen += [slot for slot, size in reader.example.items() if not size]
    if values_file:
        _save(passed, values_file)
        frozen = list(reader.example)
        described |= {
            n: (generators.saved_in(values_file, n, x), Values("normal")) for n, x in passed.items()
        }
    elif for_check:
        constrained = {
            name: formed_like(name, x) or generators.constrained_like(name, x) for name, x in passed.items()
        }
        described |= {name: (each, Values("normal")) for name, each in constrained.items() if each}
    fan_ins = {}
    for name, tensor in named.items():
        if matrix := fan_in_owner(name, weights.tensors):
            fan_ins[tensor] = [AxisSlot(named[matrix], at) for at in range(1, weights.tensors[matrix].dim())]
            dtype = described[tensor][0].dtype
            described[tensor] = Tensor((), initialiser="fan-in", dtype=dtype), Values("initial")
    return Draft(
        *names,
        args,
        kwargs,
        tensors={name: tensor for name, (tensor, _) in described.items()},
        values={name: values for name, (_, values) in described.items()},
        options=reader.options,
        example=reader.example,
        groups={slot: f"size__{size}" for slot, size in reader.example.items()},
        sizes={f"size__{size}": size for size in reader.example.values()},
        wants_gradients=[name for name, x in reader.tensors.items() if x.requires_grad],
        strided=[name for name, x in reader.tensors.items() if is_strided(x)],
        module=module,
        fan_ins=fan_ins,
        forms=reader.forms,
        bounds=integers.bounds,
        frozen=frozen,
        has_roles=integers.has_roles,
    )


def _call_with(
    function: UserFunction,
    called: Arguments,
    own: Mapping[str, torch.Tensor],
    others: Mapping[str, torch.Tensor],
) -> object:
    """Make the example's call, with `others` in place of its `own` tensors."""
    replacements = {id(x): others[name] for name, x in own.items()}
    args, kwargs = with_tensors(called, lambda x: replacements[id(x)])
    return function.callee.function(*args, **kwargs)


def _with_elements(called: Arguments) -> Arguments:
    """The arguments, with a few elements along each empty axis if the first tensor is empty.

    Only the example's own tensors then try the empty call, whose result shows too little to judge a kernel.
    """

    def filled(x: torch.Tensor) -> torch.Tensor:
        shape = [size or _IN_PLACE_OF_NONE for size in x.shape]
        return x if x.numel() else (torch.randn(shape, device=x.device) * x.is_floating_point()).to(x.dtype)

    first = next((x for _, x in members("", called) if isinstance(x, torch.Tensor)), None)
    return called if first is None or first.numel() else with_tensors(called, filled)


def _save(tensors: Mapping[str, torch.Tensor], file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    dense = {name: x.detach().clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}
    torch.save(dense, file)


def _called(callee: Callee) -> Any:
    """The function that takes a call's arguments: for a module, its `forward`."""
    if callee.owner is None:
        return callee.function
    is_forward = callee.method == "__call__" and issubclass(callee.owner, torch.nn.Module)
    return getattr(callee.owner, "forward" if is_forward else callee.method)


def _named(function: Any, given: Arguments) -> list[tuple[str, Any]]:
    """A call's arguments, each with the name of its parameter."""
    if bad := next((name for name in given.kwargs if not is_name(name)), None):
        raise InputError(f"the example has a keyword, {bad!r}, that is no plain name")
    owner, names = getattr(function, "__self__", None), []
    is_autograd = isinstance(owner, type) and issubclass(owner, torch.autograd.Function)
    with contextlib.suppress(TypeError, ValueError):
        found = inspect.signature(getattr(owner, "forward", None) if is_autograd else function)  # type: ignore[arg-type]
        names = [name for name, each in found.parameters.items() if each.kind < each.VAR_POSITIONAL]
    names = [name for name in names if name not in ("ctx", "self")]
    return [*zip([*names, *["x"] * len(given.args)], given.args, strict=False), *given.kwargs.items()]


class _Reader:
    def __init__(self, launcher: UserFunction, device: torch.device) -> None:
        self._launcher, self._device = launcher, device
        self.tensors: dict[str, torch.Tensor] = {}
        self.complex: dict[str, torch.Tensor] = {}
        """The complex tensors. In `tensors`, each has a further axis for its two parts."""
        self.options: dict[str, Option] = {}
        self.example: dict[AxisSlot, int] = {}
        self.forms: dict[AxisSlot, SizeForm] = {}
        self._derived: Mapping[str, str] = {}
        self._numbers: Mapping[str, int] = {}
        self._taken = {"torch", "f", "cdiv", "longest", "descriptor"}

    def _new(self, wanted: str) -> str:
        name = wanted if is_name(wanted) and wanted not in self._taken else fresh_name(wanted, self._taken)
        self._taken.add(name)
        return name

    def _name_of(self, x: torch.Tensor) -> str | None:
        return next((name for name, known in (self.tensors | self.complex).items() if known is x), None)

    def find_tensor(self, name: str, value: object) -> None:
        x = value.base if isinstance(value, TensorDescriptor) else value
        if not isinstance(x, torch.Tensor) or self._name_of(x):
            return
        if x.is_complex():
            self.complex[self.add(name, torch.view_as_real(x.resolve_conj()))] = x
        else:
            self.add(name, x)

    def add(self, wanted: str, x: torch.Tensor) -> str:
        """Add a tensor, and return the name that it gets."""
        if x.dtype != torch.bool and dtype_name(x.dtype) not in FIXED_DTYPES:
            raise InputError(
                f"the example's {wanted} is {dtype_name(x.dtype)}, in which no probe can be drawn. Pass it in"
                " another dtype, and convert it inside a small function that wraps the call"
            )
        if x.layout != torch.strided or x.is_nested or x.is_meta:
            raise InputError(
                f"the example's {wanted} is sparse, nested or meta, and only dense data is drawn"
            )
        self.tensors[name := self._new(wanted)] = x
        self.example |= {AxisSlot(name, axis): size for axis, size in enumerate(x.shape)}
        return name

    def take(self, integers: Integers, numbers: Mapping[str, int]) -> None:
        """Apply what is known of the integer arguments, before the others are read."""
        self._derived, self._numbers = integers.derived, numbers
        for name, x in integers.added.items():
            self.add(name, x)
        # A generator reads earlier tensors, so those that have one go last.
        for name in (name for name, tensor in integers.tensors.items() if tensor.generator):
            self.tensors[name] = self.tensors.pop(name)
        self.example = {slot: size for slot, size in self.example.items() if slot.owner not in self._derived}
        for name in sorted(integers.offsets):
            self.example[AxisSlot(name, 0)] -= 1
            self.forms[AxisSlot(name, 0)] = SizeForm("{0}+1", name="segments")

    def arguments(
        self, named: Sequence[tuple[str, Any]], positional: int
    ) -> tuple[list[object], dict[str, object]]:
        """A call's arguments as a draft holds them: the first `positional` ones, and then the keywords."""
        read = [(name, self.argument(name, value, nested=False)) for name, value in named]
        return [value for _, value in read[:positional]], dict(read[positional:])

    def argument(self, name: str, value: object, *, nested: bool) -> object:
        if isinstance(value, torch.Tensor):
            own = str(self._name_of(value))
            return NamedArgument(f"complex({own})" if own in self.complex else self._derived.get(own, own))
        if isinstance(value, np.generic):
            value = value.item()
        if type(value) is int and name in self._derived and self._numbers.get(name) == value and not nested:
            return LiteralArgument(self._derived[name])
        if (fields := fields_of(value)) is not None:
            read = {key: self.argument(key, item, nested=nested) for key, item in fields.items()}
            return RecordArgument(self._named_code(name, type(value)), read)
        if isinstance(value, TensorDescriptor):
            if tuple(value.shape) != value.base.shape or tuple(value.strides) != value.base.stride():
                raise InputError(f"the example's {name} must describe its tensor as `from_tensor` does")
            return LiteralArgument(f"descriptor({self._name_of(value.base)}, {list(value.block_shape)})")
        if isinstance(value, dict):
            return {key: self.argument(str(key), item, nested=True) for key, item in value.items()}
        if isinstance(value, list | tuple):
            items = [self.argument(name, item, nested=True) for item in value]
            return items if isinstance(value, list) else tuple(items)
        if isinstance(value, torch.dtype):
            return LiteralArgument(str(value))
        if is_a_device(name, value, self._device):
            return LiteralArgument("device()")
        if isinstance(value, enum.Enum) or not (value is None or isinstance(value, int | float | str)):
            return LiteralArgument(self._named_code(name, value))
        if type(value) is int and value >= _LEAST_TELLING and (sized := self._as_size(name, value)):
            return sized
        if nested or not may_be_an_option(name):
            return value
        self.options[name := self._new(name)] = value
        return NamedArgument(name)

    def _named_code(self, name: str, value: object) -> str:
        with self._launcher.context(self._device):
            return named_code(name, value)

    def _as_size(self, name: str, number: int) -> SizedArgument | None:
        if number in self.example.values():
            self.example[slot := AxisSlot(self._new(name))] = number
            return SizedArgument([slot])
        for owner in self.tensors:
            for run in runs_of([slot for slot in self.example if slot.owner == owner]):
                if math.prod(map(self.example.__getitem__, run)) == number:
                    return SizedArgument(run)
        return None


def _described(x: torch.Tensor) -> tuple[Tensor, Values]:
    """Describe an example's tensor by the most restrictive domain that fits it. Later trials widen that."""
    dtype, normal = dtype_name(x.dtype), Values("normal")
    if x.dtype == torch.bool:
        return Tensor((), "mask"), normal
    if not x.numel():
        return Tensor((), "zero", dtype=dtype), normal
    x = x.detach()
    if dtype in FLOAT8_DTYPES:
        return Tensor((), dtype=dtype), Values("normal", float(x.float().square().mean().sqrt()) or 1)
    while x.numel() > _MOST_EXAMINED and x.dim() > 2:
        x = x[0]
    if x.numel() > _MOST_EXAMINED and x.dim() == 2:
        side = math.isqrt(_MOST_EXAMINED)
        x = x[:side, :side] if len(x) == x.shape[1] else x[: max(2, _MOST_EXAMINED // x.shape[1])]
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
    if x.dim() and x.shape[-1] >= _LEAST_SORTED and x.min() < x.max() and x.diff().min() >= 0:
        return "sorted"
    if x.dim() < 2 or min(x.shape[-2:]) < 2 or x.min() == x.max():
        return None
    if torch.equal(x, x.triu()):
        return "upper"
    if torch.equal(x, x.tril()):
        return "lower"
    return "symmetric" if x.shape[-1] == x.shape[-2] and torch.allclose(x, x.mT) else None


def _eps(x: torch.Tensor) -> float:
    return max(torch.finfo(x.dtype).eps, 1e-6)
