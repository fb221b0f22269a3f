"""What a bundled launcher would allocate and return, found without launching a kernel."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelmut.spec.targets.target import bundled_substrate
from kernelmut.substrate import Option, Substrate
from kernelmut.substrate.sizes import names_in, size_of
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, without_dispatch_modes
from kernelmut.worker.triton_backend.kernels import is_tritons_own


class DryRun(NamedTuple):
    output: torch.Tensor
    allocations: Sequence[int]
    """The size of each allocation, in bytes."""
    terms: int
    """How many values are summed into one output."""


def dry_run(name: str, tensors: Sequence[torch.Tensor], options: Mapping[str, Option]) -> DryRun:
    """Run a bundled launcher on meta tensors. A call outside its schema is a mistake in the adapter."""
    substrate = bundled_substrate(name).substrate
    extents = _extents(substrate, tensors, options)
    with without_dispatch_modes(), _Allocations() as allocations:
        output = _idle_launcher(name)(*tensors, **options)
    return DryRun(output, allocations.sizes, size_of(substrate.reduces, extents))


def _extents(
    substrate: Substrate, tensors: Sequence[torch.Tensor], options: Mapping[str, Option]
) -> dict[str, int]:
    declared = [tensor.shape for tensor in substrate.tensors.values()]
    shapes = [tuple(tensor.shape) for tensor in tensors]
    misfit = ValueError(
        f"{substrate.name} takes {declared} and {[*substrate.options]}, not {shapes} and {options}"
    )
    if list(map(len, declared)) != list(map(len, shapes)) or options.keys() != substrate.options.keys():
        raise misfit
    axes = [axis for pair in zip(declared, shapes, strict=True) for axis in zip(*pair, strict=True)]
    extents = {name: value for name, value in options.items() if isinstance(value, int)}
    for entry, size in axes * 3:
        unknown = [each for each in names_in(entry) if each not in extents]
        if len(unknown) == 1:
            extents[unknown[0]] = size // size_of([entry], extents | {unknown[0]: 1})
    if any(size_of([entry], extents) != size for entry, size in axes):
        raise misfit
    return extents


class _IdleKernel:
    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *_, **__: None


@functools.cache
def _idle_launcher(name: str) -> Callable[..., torch.Tensor]:
    target = bundled_substrate(name)
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(target.source, target.path, "exec", dont_inherit=True), scope)
    kernels = [key for key, value in scope.items() if is_tritons_own(value)]
    scope.update(dict.fromkeys(kernels, _IdleKernel()))
    launcher: Callable[..., torch.Tensor] = scope[target.substrate.launcher]
    return launcher


class _Allocations(EagerDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Compare storages to spot an allocation, since `contiguous` and `reshape` may give a view or a copy.
        given = [tensor.untyped_storage() for tensor in flatten_outputs(args)]
        if isinstance(result, torch.Tensor) and all(result.untyped_storage() is not each for each in given):
            self.sizes.append(result.untyped_storage().nbytes())
        return result
