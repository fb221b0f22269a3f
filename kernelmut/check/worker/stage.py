"""Where a candidate is called: in the guarded arena, or for a large probe in PyTorch's own memory."""

import contextlib
import gc
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelmut.execution import device_kernels, measures
from kernelmut.execution.arena import FILL_BYTES, UNINITIALISED, AllocatingIn, Arena, ArenaFull
from kernelmut.matrix.rows import Memory
from kernelmut.oracle.exact import EagerDispatchMode
from kernelmut.probe.draw import distinct_elements

_FIRST_CAPACITY = {"cuda": 2**28, "cpu": 2**23}
_MOST_CAPACITY = 2**32

Act = Callable[[Sequence[torch.Tensor], contextlib.AbstractContextManager[Any]], list[torch.Tensor]]
"""Calls the candidate on these tensors, in that mode. Its outputs are its own, and it has waited for them."""


class Performance(NamedTuple):
    outputs: list[torch.Tensor]
    written: int | None = None
    """The position of an input that it must not write to, and did."""
    strayed: bool = False
    keeps_tensors: bool = False


class _TrackingArena(Arena):
    def __init__(self, device: torch.device, most_bytes: int | None) -> None:
        super().__init__(device, most_bytes)
        self.lent: list[StorageWeakRef] = []

    def is_still_held(self) -> bool:
        """Whether anything that it lent is in use, and would be wiped from under its holder."""
        if not all(each.expired() for each in self.lent):
            gc.collect()
        self.lent = [each for each in self.lent if not each.expired()]
        return bool(self.lent)

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        tensor = super().allocate(like)
        self.lent.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor


class _Filling(EagerDispatchMode):
    """Fresh tensors hold the fill, and not what the allocator last kept there."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._byte = FILL_BYTES[memory]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in UNINITIALISED and not result.is_meta:
            raw = torch.empty(0, dtype=torch.uint8, device=result.device)
            raw.set_(result.untyped_storage()).fill_(self._byte)
        return result


class Stage:
    """It serves the oracle as its bench, too."""

    def __init__(self, device: torch.device, memory: int | None) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.measures = device_kernels if self.on_gpu else measures
        self.arena = _TrackingArena(device, memory)
        self._capacity = _FIRST_CAPACITY[device.type]
        self.has_been_unguarded = False
        if memory and self.on_gpu:
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory / total))

    def read(self, count: int, measure: Callable[[torch.Tensor], None]) -> list[float]:
        out = torch.zeros(count, dtype=torch.float64, device=self.device)
        measure(out)
        return out.tolist()

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def shrink(self) -> None:
        """Leave the memory to large probes, and to other processes."""
        self._capacity = _FIRST_CAPACITY[self.device.type]
        if self.arena.capacity > self._capacity and not self.arena.is_still_held():
            self.arena.clear(self._capacity, Memory.ZEROS)

    def guarded(
        self, act: Act, tensors: Sequence[torch.Tensor], writable: Collection[int], memory: Memory
    ) -> Performance | None:
        """None if the arena cannot hold all that it allocates, since the arena frees nothing."""
        while not self.arena.is_still_held():
            if self._capacity > _MOST_CAPACITY:
                break
            try:
                self.arena.clear(self._capacity, memory)
            except (torch.OutOfMemoryError, MemoryError):
                break
            try:
                return self._in_arena(act, tensors, writable)
            except ArenaFull as full:
                self._capacity = max(2 * self._capacity, full.needed * 3 // 2)
        else:
            return Performance([], keeps_tensors=True)
        self.shrink()
        return None

    def _in_arena(self, act: Act, tensors: Sequence[torch.Tensor], writable: Collection[int]) -> Performance:
        arena = self.arena
        given = [_copied(x, arena.allocate(x)) for x in tensors]
        occupied = arena.keep_as_inputs()
        pristine, arena.lent = occupied.clone(), []
        outputs = act([x.detach() for x in given], AllocatingIn(arena))
        if arena.is_still_held():
            return Performance(outputs, keeps_tensors=True)
        for at in writable:
            _copied(tensors[at], given[at])
        after, damage = occupied.clone(), torch.zeros(1, dtype=torch.int64, device=self.device)
        arena.release()
        self.measures.restore(damage, arena.words, pristine, arena.fill_word)
        if not damage.item():
            return Performance(outputs)
        occupied.copy_(after)
        written = _first_changed(given, tensors, writable)
        return Performance(outputs, written, strayed=written is None)

    def unguarded(
        self,
        act: Act,
        tensors: Sequence[torch.Tensor],
        writable: Collection[int],
        memory: Memory,
        lent: Collection[int] = (),
    ) -> Performance:
        """The tensors at `lent` are too large to copy, so their sums must show whether they were written."""
        self.has_been_unguarded = True
        given = [x.detach() if at in lent else _copied(x, _blank(x)) for at, x in enumerate(tensors)]
        floats = [at for at in lent if tensors[at].is_floating_point()]
        sums = {at: tensors[at].sum(dtype=torch.float32).nan_to_num() for at in floats}
        outputs = act([x.detach() for x in given], _Filling(memory))
        changed = (at for at in sums if tensors[at].sum(dtype=torch.float32).nan_to_num() != sums[at])
        return Performance(outputs, next(changed, _first_changed(given, tensors, {*writable, *lent})))


def _blank(like: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=like.device)


def _copied(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    distinct_elements(target).copy_(distinct_elements(source))
    return target


def _first_changed(
    given: Sequence[torch.Tensor], originals: Sequence[torch.Tensor], exempt: Collection[int]
) -> int | None:
    for at, (now, before) in enumerate(zip(given, originals, strict=True)):
        if at not in exempt and not are_identical(now, before):
            return at
    return None


def are_identical(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())
