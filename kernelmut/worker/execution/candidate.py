"""Guarded execution for `check`: one program on many probes, in the arena or else in PyTorch's own memory."""

import contextlib
import gc
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelmut.matrix.rows import Memory
from kernelmut.worker.execution.guarded import GuardedExecutor
from kernelmut.worker.flags import are_identical
from kernelmut.worker.inputs import distinct_elements
from kernelmut.worker.memory.arena import AllocatingIn, Arena, ArenaFull
from kernelmut.worker.memory.budget import cap_gpu_memory
from kernelmut.worker.memory.fresh import Filling, bytes_of
from kernelmut.worker.oracle import device_kernels

_FIRST_CAPACITY = {"cuda": 2**28, "cpu": 2**23}
_MOST_CAPACITY = 2**32
_CHECKSUM_BLOCK = 2**14
"""The block size of the GPU's checksum kernel, in bytes. The kernel handles only whole blocks."""

Checksum = tuple[int, int, int]
Act = Callable[[Sequence[torch.Tensor], contextlib.AbstractContextManager[Any]], list[torch.Tensor]]
"""A function that calls the candidate on the given tensors, inside the given dispatch mode.

It waits for the device, and returns outputs that stay valid after the arena is wiped.
"""


class Execution(NamedTuple):
    """What one call of a candidate returned, and what it wrote to that it should not have."""

    outputs: list[torch.Tensor]
    written: int | None = None
    """The index of a read-only input that the candidate wrote to, if any."""
    strayed: bool = False
    keeps_tensors: bool = False


class _TrackingArena(Arena):
    def __init__(self, device: torch.device, most_bytes: int | None) -> None:
        super().__init__(device, most_bytes)
        self.lent: list[StorageWeakRef] = []
        self._ranges: set[range] = set()

    def clear(self, capacity: int, memory: Memory) -> None:
        super().clear(capacity, memory)
        self._ranges.add(range(self.words.data_ptr(), self.words.data_ptr() + self.capacity))

    def has_mapped(self, x: torch.Tensor) -> bool:
        """Whether a tensor lies in memory that the arena maps now, or did before it grew."""
        storage = x.untyped_storage()
        return not storage.resizable() and any(storage.data_ptr() in each for each in self._ranges)

    def is_still_held(self) -> bool:
        """Whether a tensor allocated here is still referenced, so that a wipe would corrupt it."""
        if not all(each.expired() for each in self.lent):
            gc.collect()
        self.lent = [each for each in self.lent if not each.expired()]
        return bool(self.lent)

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        tensor = super().allocate(like)
        self.lent.append(StorageWeakRef(tensor.untyped_storage()))
        return tensor


class CandidateExecutor(GuardedExecutor):
    """Runs one call of a candidate at a time, and reports its stray writes. The arena grows as needed."""

    arena: _TrackingArena

    def __init__(self, device: torch.device, memory: int | None) -> None:
        super().__init__(_TrackingArena(device, memory))
        self._capacity = _FIRST_CAPACITY[device.type]
        self.has_left_arena = False
        cap_gpu_memory(device, memory)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize()

    def shrink(self) -> None:
        """Return the arena to its first size, to leave memory for large probes and other processes."""
        self._capacity = _FIRST_CAPACITY[self.device.type]
        if self.arena.capacity > self._capacity and not self.arena.is_still_held():
            self.arena.clear(self._capacity, Memory.ZEROS)

    def in_arena(
        self, act: Act, tensors: Sequence[torch.Tensor], writable: Collection[int], memory: Memory
    ) -> Execution | None:
        """Run a call in the arena, or return None if the arena cannot be used.

        The arena frees nothing during a call, so it must hold all of the call's allocations at once. It also
        cannot be used while tensors from an earlier call are still referenced.
        """
        while self._capacity <= _MOST_CAPACITY and not self.arena.is_still_held():
            try:
                self.arena.clear(self._capacity, memory)
            except (torch.OutOfMemoryError, MemoryError):
                break
            try:
                return self._guarded(act, tensors, writable)
            except ArenaFull as full:
                self._capacity = max(2 * self._capacity, full.needed * 3 // 2)
            finally:
                # Inputs that an exception left referenced would keep every later call out of the arena.
                self.inputs, self._pristine = [], None
        self.shrink()
        return None

    def _guarded(self, act: Act, tensors: Sequence[torch.Tensor], writable: Collection[int]) -> Execution:
        arena = self.arena
        occupied = self.place(tensors, lambda copies: list(map(_copied, tensors, copies)), keep_copy=True)
        given, self.inputs, arena.lent = self.inputs, [], []
        outputs = act([x.detach() for x in given], AllocatingIn(arena))
        is_held = arena.is_still_held()
        for at in writable:
            _copied(tensors[at], given[at])
        after, damage = occupied.clone(), torch.zeros(1, dtype=torch.int64, device=self.device)
        self.free_and_check(damage)
        if not damage.item():
            return Execution(outputs, keeps_tensors=is_held)
        occupied.copy_(after)
        written = _first_changed(given, tensors, writable)
        return Execution(outputs, written, strayed=written is None, keeps_tensors=is_held)

    def outside_arena(
        self,
        act: Act,
        tensors: Sequence[torch.Tensor],
        writable: Collection[int],
        memory: Filling,
        lent: Collection[int] = (),
    ) -> Execution:
        """Run a call in PyTorch's own memory, on copies of the inputs.

        The inputs at the indices in `lent` are too large to copy. They are passed as they are, and checksums
        show whether the call wrote to them.
        """
        self.has_left_arena = True
        given = [x.detach() if at in lent else _copied(x, memory.allocate(x)) for at, x in enumerate(tensors)]
        sums = self.checksums(originals := [tensors[at] for at in lent])
        outputs = act([x.detach() for x in given], memory)
        changed = (at for at, a, b in zip(lent, sums, self.checksums(originals), strict=True) if a != b)
        written = next(changed, _first_changed(given, tensors, {*writable, *lent}))
        return Execution(outputs, written, memory.has_strayed())

    def checksums(self, tensors: Sequence[torch.Tensor]) -> list[Checksum]:
        """A checksum of each tensor's whole storage."""
        if not tensors:
            return []
        raws, tails = list(map(bytes_of, tensors)), []
        totals = torch.zeros(len(raws), dtype=torch.int64, device=self.device)
        for at, raw in enumerate(raws):
            if whole := len(raw) // _CHECKSUM_BLOCK * _CHECKSUM_BLOCK if raw.is_cuda else 0:
                device_kernels.checksum(totals[at : at + 1], raw[:whole].view(torch.int32), 0, (0, 0))
            tails.append(raw[whole:])
        on_host = torch.cat(tails).cpu().split(list(map(len, tails))) if self.on_gpu else tails
        return [
            (len(raw), total, zlib.crc32(tail.numpy().data))
            for raw, total, tail in zip(raws, totals.tolist(), on_host, strict=True)
        ]


def _copied(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    distinct_elements(target).copy_(distinct_elements(source))
    return target


def _first_changed(
    given: Sequence[torch.Tensor], originals: Sequence[torch.Tensor], exempt: Collection[int]
) -> int | None:
    watched = [at for at in range(len(given)) if at not in exempt]
    intact = are_identical((given[at], originals[at]) for at in watched)
    return next((at for at, is_intact in zip(watched, intact, strict=True) if not is_intact), None)
