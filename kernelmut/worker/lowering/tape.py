"""A forward pass as a flat list of steps, which can be played from any of them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelmut.spec.targets.lowered_model import site_names

Launchers = Callable[[str], Callable[..., torch.Tensor]]
"""Gives a substrate's launcher, by the substrate's name."""


@dataclass(frozen=True, slots=True)
class TapeSlot:
    """A placeholder for a tensor in a step's arguments."""

    index: int


@dataclass(frozen=True)
class TapeStep:
    """A call of a bundled kernel if it names a `substrate`, and otherwise of PyTorch."""

    function: Callable[..., object] | None
    substrate: str | None
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    reads: Sequence[int]
    """The slots of the step's tensor arguments. A slot is a tensor's index on the tape."""
    makes: Sequence[int]
    """The slots of the tensors that it returns."""
    writes: Sequence[int] = ()
    """The slots that the step changes in place."""
    allocations: Sequence[int] = ()
    terms: int = 1
    layer: str = ""
    operator: str = ""
    """The name of the PyTorch operator that the step calls, or that its kernel replaces."""


@dataclass(frozen=True)
class Tape:
    """A recorded forward pass. Its first slots hold the model's arguments, and then its weights."""

    steps: Sequence[TapeStep]
    outputs: Sequence[int]
    layouts: Sequence[torch.Tensor]
    """Each slot's tensor as it was recorded: a meta tensor, or a constant on the host."""
    storages: Sequence[int]
    """An id for each slot's storage. Slots that are views of the same memory have the same id."""
    constants: Sequence[int] = ()
    is_random: bool = False

    @functools.cached_property
    def calls(self) -> dict[str, int]:
        """The index of each kernel call's step, keyed by the call site's name, such as `linear.2`."""
        calls = {at: step.substrate for at, step in enumerate(self.steps) if step.substrate}
        return dict(zip(site_names(calls.values()), calls, strict=True))

    @functools.cached_property
    def freed(self) -> list[list[int]]:
        """For each step, the slots that nothing needs after it."""
        last_use = {slot: at for at, step in enumerate(self.steps) for slot in (*step.reads, *step.makes)}
        freed: list[list[int]] = [[] for _ in self.steps]
        for slot in last_use.keys() - set(self.outputs):
            freed[last_use[slot]].append(slot)
        return freed

    @functools.cached_property
    def last_writes(self) -> dict[int, int]:
        """The last step that changes each storage in place."""
        return {self.storages[slot]: at for at, step in enumerate(self.steps) for slot in step.writes}


class Playback:
    """A run of a tape in progress. `position` is the index of the next step."""

    def __init__(
        self,
        tape: Tape,
        launchers: Launchers,
        device: torch.device,
        values: Mapping[int, torch.Tensor],
        position: int = 0,
    ) -> None:
        """Start at step `position`, with `values` as the tensors by slot.

        The caller's tensors are never modified: any that a later step writes to is copied first.
        """
        self.tape, self.position = tape, position
        self._launchers, self._device = launchers, device
        self._values = dict(values)
        copies: dict[int, torch.UntypedStorage] = {}
        for slot, tensor in values.items():
            if tape.last_writes.get(storage := tape.storages[slot], -1) >= position:
                copies[storage] = copies[storage] if storage in copies else tensor.untyped_storage().clone()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                self._values[slot] = tensor.new_empty(0).set_(copies[storage], *layout)

    @classmethod
    def of(
        cls, tape: Tape, launchers: Launchers, device: torch.device, inputs: Sequence[torch.Tensor]
    ) -> "Playback":
        constants = {slot: tape.layouts[slot] for slot in tape.constants}
        return cls(tape, launchers, device, dict(enumerate(inputs)) | constants)

    @property
    def arguments(self) -> list[Any]:
        """The arguments of the next step."""
        return [self._filled(each) for each in self.tape.steps[self.position].args]

    def advance(self, to: int) -> None:
        while self.position < to:
            step = self.tape.steps[self.position]
            function = step.function or self._launchers(str(step.substrate))
            kwargs = {name: self._filled(value) for name, value in step.kwargs.items()}
            self._accept(function(*self.arguments, **kwargs))

    def finish(self) -> list[torch.Tensor]:
        self.advance(len(self.tape.steps))
        return [self._values[slot] for slot in self.tape.outputs]

    def finish_from(self, result: torch.Tensor) -> list[torch.Tensor]:
        """Run a copy of this playback to its end, with `result` as the output of the next step.

        Returns the model's outputs. This playback does not advance, but later steps may write to `result`.
        """
        [made] = self.tape.steps[self.position].makes
        unneeded = self.tape.freed[self.position]
        needed = {slot: tensor for slot, tensor in self._values.items() if slot not in unneeded}
        branch = Playback(self.tape, self._launchers, self._device, needed, self.position + 1)
        branch._values[made] = result
        return branch.finish()

    def _accept(self, result: object) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        tensors = (each for each in results if isinstance(each, torch.Tensor))
        self._values.update(zip(self.tape.steps[self.position].makes, tensors, strict=False))
        for slot in self.tape.freed[self.position]:
            self._values.pop(slot, None)
        self.position += 1

    def _filled(self, argument: object) -> Any:
        if isinstance(argument, TapeSlot):
            return self._values[argument.index]
        if isinstance(argument, list):
            return [self._filled(each) for each in argument]
        return self._device if isinstance(argument, torch.device) and argument.type == "meta" else argument
