"""Record a forward pass on meta tensors, with bundled kernels in place of the operators that have one.

On the meta device PyTorch picks no cuDNN or fused operator, so one tape serves every device.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from kernelmut.errors import BaselineError
from kernelmut.spec.targets.target import bundled_substrate
from kernelmut.substrate import Option
from kernelmut.worker.lowering.adapters import adapters
from kernelmut.worker.lowering.dry_run import dry_run
from kernelmut.worker.lowering.tape import Tape, TapeSlot, TapeStep
from kernelmut.worker.models.randomness import RepeatingDraws, seeded_draw
from kernelmut.worker.oracle.exact import flatten_outputs
from kernelmut.worker.torch_compat.dispatch import (
    EagerDispatchMode,
    is_overload,
    parameters_of,
    without_dispatch_modes,
)

MOST_STEPS = 50_000


def record(
    forward: Callable[..., object], inputs: Sequence[torch.Tensor], model: torch.nn.Module | None = None
) -> Tape:
    """Record a forward pass as a tape.

    Only the layouts of `inputs` are used. With `model`, each step names its layer.
    """
    twins = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in inputs]
    recorder = _Recorder(twins)
    draws, functions = RepeatingDraws(recorder.draw), _WholeFunctions(recorder)
    with torch.no_grad(), _naming(model, recorder.layers), recorder, draws, functions:
        outputs = flatten_outputs(forward(*twins))
    if not outputs:
        raise BaselineError("its forward pass returns no tensor")
    return recorder.tape(outputs)


class _Recorder(EagerDispatchMode):
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.layers = [""]
        self._adapting = ""
        self._steps: list[TapeStep] = []
        # Keep every tensor alive, so that Python never reuses the id of a tensor or of its storage.
        self._tensors = list(inputs)
        self._slots = {id(tensor): slot for slot, tensor in enumerate(inputs)}
        self._constants: list[int] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise BaselineError(
                f"it draws random numbers with {func}, which cannot be made to repeat: derive them from"
                " torch.rand or torch.randn, draw them in get_inputs(), or put that layer in eval mode"
            )
        if _reads_values(func, args):
            raise BaselineError(f"its control flow or its shapes depend on its values, through {func}")
        if (pure := _out_of_place(func)) in adapters() and args[0].is_meta:
            with self:
                return args[0].copy_(pure(*args, **kwargs))
        result = func(*args, **kwargs)
        self._add(func, None, args, kwargs, result, written=_written(func, args, kwargs))
        first = result[0] if isinstance(result, tuple) else result
        if func not in adapters() or not _suits_kernels(args, first):
            return result
        with self:
            lowered = self.adapt(func, args, kwargs)
            if lowered is None:
                return result
            assert isinstance(lowered, torch.Tensor)
            lowered = _laid_out_like(first, lowered)
        # PyTorch's own step stays on the tape only if its other outputs, such as indices, are used.
        return (lowered, *result[1:]) if isinstance(result, tuple) else lowered

    def adapt(self, func: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        outer, self._adapting = self._adapting, _name_of(func)
        try:
            return adapters()[func](self._launch, *args, **kwargs)
        finally:
            self._adapting = outer

    def _launch(self, substrate: str, /, *tensors: torch.Tensor, **options: Option) -> torch.Tensor:
        # PyTorch accepts a CPU scalar beside device tensors, but a kernel does not.
        tensors = tuple(x if x.is_meta else x.to("meta") for x in tensors)
        if "strides" not in bundled_substrate(substrate).substrate.supports:
            tensors = tuple(x.contiguous() for x in tensors)
        output, allocations, terms = dry_run(substrate, tensors, options)
        self._add(None, substrate, tensors, options, output, allocations=allocations, terms=terms)
        return output

    def draw(self, sampler: object, shape: Sequence[int], seed: int, device: torch.device) -> torch.Tensor:
        with without_dispatch_modes():
            drawn = torch.empty(shape, device=device)
        self._add(seeded_draw, None, (sampler, shape, seed, device), {}, drawn)
        return drawn

    def tape(self, outputs: Sequence[torch.Tensor]) -> Tape:
        slots = list(map(self._slot_of, outputs))
        memories = [tensor.untyped_storage() for tensor in self._tensors]
        numbers = {id(memory): slot for slot, memory in enumerate(memories)}
        storages = [numbers[id(memory)] for memory in memories]
        steps = _needed(self._steps, slots, storages)
        is_random = any(step.function is seeded_draw for step in steps)
        return Tape(steps, slots, self._tensors, storages, self._constants, is_random)

    def _add(
        self,
        function: Callable[..., object] | None,
        substrate: str | None,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        result: object,
        *,
        written: Sequence[torch.Tensor] = (),
        **facts: Any,
    ) -> None:
        if len(self._steps) >= MOST_STEPS:
            raise BaselineError(f"its forward pass takes more than {MOST_STEPS:,} operators")
        reads: list[int] = []

        def slotted(argument: object) -> object:
            if isinstance(argument, torch.Tensor):
                reads.append(self._slot_of(argument))
                return TapeSlot(reads[-1])
            return list(map(slotted, argument)) if isinstance(argument, list | tuple) else argument

        slotted_args = list(map(slotted, args))
        slotted_kwargs = {name: slotted(value) for name, value in kwargs.items()}
        writes = list(map(self._slot_of, written))
        makes = list(map(self._new_slot, flatten_outputs(result)))
        facts |= {"layer": self.layers[-1], "operator": _name_of(function) if function else self._adapting}
        self._steps.append(
            TapeStep(function, substrate, slotted_args, slotted_kwargs, reads, makes, writes, **facts)
        )

    def _slot_of(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in self._slots:
            if tensor.is_meta:
                raise BaselineError("it uses a tensor that is neither an input nor an attribute of a module")
            self._constants.append(self._new_slot(tensor))
        return self._slots[id(tensor)]

    def _new_slot(self, tensor: torch.Tensor) -> int:
        self._slots[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)
        return len(self._tensors) - 1


class _WholeFunctions(TorchFunctionMode):
    """Lowers functions such as `torch.lstm` whole, before PyTorch splits them into ATen operators."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and torch.device(kwargs.get("device") or "cpu").type == "meta":
            # Create the constant on the CPU first. On the meta device it would have no values to replay.
            return func(*args, **{**kwargs, "device": "cpu"}).to("meta")
        lowered = None
        is_whole = func in adapters() and not is_overload(func)
        if is_whole and _suits_kernels(args, args[0]):
            lowered = self._recorder.adapt(func, args, kwargs)
        return func(*args, **kwargs) if lowered is None else lowered


@contextlib.contextmanager
def _naming(model: torch.nn.Module | None, layers: list[str]) -> Iterator[None]:
    """Maintain `layers` as a stack of the names of the running modules, with the innermost last."""

    def leave(*_: object) -> None:
        layers.pop()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules() if model is not None else ():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: layers.append(name)))
            hooks.enter_context(module.register_forward_hook(leave))
        yield


def _name_of(func: Any) -> str:
    return str(func.__name__.partition(".")[0].removesuffix("_"))


@functools.cache
def _out_of_place(func: Any) -> Any:
    name, _, overload = func.__name__.partition(".")
    return getattr(getattr(torch.ops.aten, name[:-1], None), overload, None) if name.endswith("_") else None


def _reads_values(func: Any, args: Sequence[object]) -> bool:
    tensors = flatten_outputs(args) if torch.Tag.dynamic_output_shape in func.tags else []
    if func is torch.ops.aten.index.Tensor:
        return any(x.dtype == torch.bool for x in tensors[1:])
    return any(
        x.is_meta
        for x in (flatten_outputs(args) if torch.Tag.data_dependent_output in func.tags else tensors)
    )


def _written(func: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[torch.Tensor]:
    declared = parameters_of(func)
    given = {**dict(zip((each.name for each in declared), args, strict=False)), **kwargs}
    return flatten_outputs(
        [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    )


def _suits_kernels(args: Sequence[object], result: torch.Tensor) -> bool:
    tensors = flatten_outputs([*args, result])
    floats = {x.dtype for x in tensors if x.is_floating_point() or x.is_complex()}
    return result.is_meta and floats == {torch.float32} and all(x.numel() for x in tensors)


def _laid_out_like(expected: torch.Tensor, lowered: torch.Tensor) -> torch.Tensor:
    """An adapter's result with the strides that PyTorch would give, since a later `view` may rely on them."""
    if (lowered.shape, lowered.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"an adapter gave {lowered}, not {expected}")
    strides = zip(lowered.shape, lowered.stride(), expected.stride(), strict=True)
    if all(size == 1 or ours == theirs for size, ours, theirs in strides):
        return lowered
    return lowered.new_empty_strided(expected.shape, expected.stride()).copy_(lowered)


def _needed(steps: Sequence[TapeStep], outputs: Sequence[int], storages: Sequence[int]) -> list[TapeStep]:
    """The steps that an output depends on. A fault in any other step could never be detected."""
    slots, memories = set(outputs), {storages[slot] for slot in outputs}
    kept = []
    for step in reversed(steps):
        if slots.intersection(step.makes) or any(storages[slot] in memories for slot in step.writes):
            kept.append(step)
            slots.update(step.reads)
            memories.update(storages[slot] for slot in step.reads)
    return kept[::-1]
