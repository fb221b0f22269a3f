"""Call a user's function or module as a schema's `call` says, given the schema's tensors and options."""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelmut.substrate import Option, Substrate
from kernelmut.substrate.calls import (
    AsComplex,
    Construction,
    Descriptor,
    Imported,
    Longest,
    ProbeDevice,
    arguments_of,
    construction_of,
)
from kernelmut.substrate.sizes import names_in, size_of
from kernelmut.worker.models.problem_file import WEIGHTS_SEED
from kernelmut.worker.models.state import ModuleState
from kernelmut.worker.related.roles import segments_of
from kernelmut.worker.standalone import uncompiled
from kernelmut.worker.torch_compat.dispatch import without_dispatch_modes

_dtype = functools.partial(getattr, torch)


class Callee(NamedTuple):
    """What `file.py:name` names: a function, a class, or a method with its class."""

    function: Any
    owner: type | None = None
    """The class that must be built before `function` can be called."""
    method: str = "__call__"
    module: object = None

    @classmethod
    def named(cls, module: object, name: str) -> "Callee":
        """Look up a dotted name in a module."""
        *path, last = name.split(".")
        parent = functools.reduce(getattr, path, module)
        found = getattr(parent, last)
        if isinstance(found, type):
            return cls(found, found, module=module)
        # A static method, or a class method such as an autograd function's `apply`, needs no instance.
        declared = next((vars(k)[last] for k in getattr(parent, "__mro__", ()) if last in vars(k)), None)
        is_method = declared is not None and not isinstance(declared, staticmethod | classmethod)
        if is_method and isinstance(parent, type):
            return cls(found, parent, last, module)
        return cls(found, module=module)

    def argument(self, device: torch.device, wanted: ProbeDevice | AsComplex | Imported) -> object:
        """An argument that is neither plain data nor one of the schema's tensors, which are on `device`."""
        match wanted:
            case ProbeDevice():
                # An emulated GPU shows itself only to code outside kernelmut, so ask as such code would.
                return eval("x.device", {"x": torch.empty(0, device=device)})
            case AsComplex(parts):
                return torch.view_as_complex((parts if parts.itemsize > 2 else parts.float()).contiguous())
        top, *attributes = wanted.name.split(".")
        # The launcher and the reference may each have their own copy of a class, and test for that one.
        if not isinstance(found := getattr(self.module, top, None), type):
            found = pkgutil.resolve_name(f"{wanted.module}:{top}")
        member: Any = functools.reduce(getattr, attributes, found)
        return member if wanted.fields is None else member(**wanted.fields)

    def built(self, construction: Construction, device: torch.device) -> Any:
        """A new instance, whose weights are the same each time. A function with no constructor is itself."""
        args, kwargs = construction.arguments
        if self.owner is None and not (args or kwargs):
            return self.function
        # Under the oracle's dispatch mode the weights would be drawn in fp64, and so have other values.
        with without_dispatch_modes(), torch.random.fork_rng(devices=[]), device:
            # `torch.manual_seed` would record a stack trace for each backend that is not in use.
            torch.default_generator.manual_seed(WEIGHTS_SEED)
            if torch.cuda.is_initialized():
                torch.cuda.manual_seed_all(WEIGHTS_SEED)
            instance = (self.owner or self.function)(*args, **kwargs)
            for setting in construction.settings:
                instance = getattr(instance, setting)()
        return instance.requires_grad_(False) if isinstance(instance, torch.nn.Module) else instance


class CallResult(NamedTuple):
    """What a call returned, and the arguments that the schema says it writes results to."""

    returned: object
    written: Sequence[torch.Tensor]


def call_as_declared(
    callee: Callee,
    substrate: Substrate,
    tensors: Sequence[torch.Tensor],
    options: Mapping[str, Option],
    *,
    is_reference: bool,
) -> CallResult:
    """Make the schema's call. A tensor that it writes to is copied first, so `tensors` stay as they are."""
    written = {*substrate.writes, *substrate.overwrites}
    named = {
        name: x.clone() if name in written else x for name, x in zip(substrate.tensors, tensors, strict=True)
    }
    sizes = {
        str(size): extent
        for name, tensor in substrate.tensors.items()
        for size, extent in zip(tensor.shape, named[name].shape, strict=True)
    }
    names = {**substrate.constants, **sizes, **substrate.options, **options, **named}

    def derive(wanted: Longest | Descriptor) -> object:
        if isinstance(wanted, Longest):
            return _longest(wanted, substrate, names)
        return wanted.tensor if is_reference else TensorDescriptor.from_tensor(*wanted)

    make = functools.partial(callee.argument, tensors[0].device)
    args, kwargs = arguments_of(substrate.call_text, names, _dtype, derive, make)
    function: Callable[..., object] = callee.function
    if construction := construction_of(substrate.call_text, names, _dtype, make):
        instance = callee.built(construction, tensors[0].device)
        if isinstance(instance, torch.nn.Module):
            weights = substrate.reference_weights if is_reference else substrate.launcher_weights
            _install(instance, weights, named, tensors[0].device)
        function = getattr(instance, callee.method)
    with uncompiled() if is_reference else contextlib.nullcontext():
        return CallResult(function(*args, **kwargs), [named[name] for name in substrate.writes])


def _longest(wanted: Longest, substrate: Substrate, names: Mapping[str, Any]) -> int:
    tensor = substrate.tensors[wanted.name]
    if wanted.tensor.is_meta:
        # A tensor that is only compiled for has no values, so their upper bound stands in.
        bound = str(tensor.upto)
        is_known = bound in names or all(name in names for name in names_in(bound))
        return size_of([bound], names) if is_known else 1
    with without_dispatch_modes():
        return int(segments_of(wanted.tensor, tensor.domain).max())


def _install(
    module: torch.nn.Module, weights: Mapping[str, str], named: Mapping[str, Any], device: torch.device
) -> None:
    """Give a module the schema's tensors as its weights, and copies of its other tensors.

    The copies are made under the caller's dispatch modes, so that they lie in guarded memory too.
    """
    state = ModuleState(module)
    if unknown := weights.keys() - {slot.name for slot in state.slots}:
        raise LookupError(f"the module has no weight {min(unknown)}, which the schema names")

    def replacement(name: str, own: torch.Tensor) -> torch.Tensor:
        if name not in weights:
            return own.detach().to(device, copy=True)
        given: torch.Tensor = named[weights[name].removesuffix(".T")]
        given = given.transpose(0, 1) if weights[name].endswith(".T") else given
        if [size for size in given.shape if size != 1] != [size for size in own.shape if size != 1]:
            raise ValueError(f"the module's {name} is {list(own.shape)}, and not {list(given.shape)}")
        given = given.reshape(own.shape)
        if given.stride() == own.stride():
            return given
        return torch.empty_like(own, dtype=given.dtype, device=device).copy_(given)

    state.install({at: replacement(slot.name, slot.tensor) for at, slot in enumerate(state.slots)})
