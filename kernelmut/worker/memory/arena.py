"""The memory that a mutant can reach: its inputs and all that its launcher allocates, between red zones."""

import contextlib
from typing import Any

import torch

from kernelmut.matrix.rows import Memory
from kernelmut.worker.memory.address_space import guarded_memory, page_bytes
from kernelmut.worker.memory.budget import cap_gpu_memory
from kernelmut.worker.memory.fresh import UNINITIALISED, reach_of
from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, returns_alias
from kernelmut.worker.torch_compat.trees import tree_map_only

# Memory filled with one of these bytes reads as zero, NaN or a huge number in every float dtype.
FILL_BYTES = {Memory.ZEROS: 0x00, Memory.NAN: 0xFF, Memory.HUGE: 0x7B, Memory.NEGATIVE_HUGE: 0xFB}
_NARROWEST_RED_ZONE, _WIDEST_RED_ZONE = 2**20, 32 * 2**20
_ALIGNMENT = 512


def red_zone(size: int) -> int:
    """The gap to leave beside a tensor of `size` bytes, so that an overrun misses the next tensor."""
    return min(max(size // 4, _NARROWEST_RED_ZONE), _WIDEST_RED_ZONE)


class ArenaFull(BaseException):
    """The arena is too small. This is not an `Exception`, so that launchers do not catch it."""

    def __init__(self, needed: int) -> None:
        self.needed = needed


class Arena:
    """A bump allocator over guarded memory. Whatever is not allocated holds the fill byte."""

    def __init__(self, device: torch.device, most_bytes: int | None = None) -> None:
        """Make an empty arena. `most_bytes` limits the total of the arena and PyTorch's GPU allocator."""
        self.device = device
        self._most_bytes = most_bytes
        self._mapping = contextlib.ExitStack()
        self.capacity = 0
        self.usable = 0
        """How many bytes of the arena may be allocated. `clear` resets this to the capacity."""
        self.most_used = 0
        """The highest byte offset that any allocation has reached since the last `clear`."""
        self.fill_byte = 0
        self._end = self._largest = 0
        self._after_inputs = 0, 0
        self._scratch: list[tuple[int, int]] = []

    def clear(self, capacity: int, memory: Memory) -> None:
        """Start again with room for at least `capacity` bytes. Earlier tensors must not be used."""
        capacity = self.in_whole_pages(capacity)
        if capacity != self.capacity:
            self._mapping.close()
            self.capacity = 0
            self._leave_to_pytorch_all_but(capacity + page_bytes(self.device))
            self._bytes = self._mapping.enter_context(guarded_memory(self.device, capacity))
            self._storage = self._bytes.untyped_storage()
            self.words = self._bytes.view(torch.int32)
            self.capacity = capacity
        self.fill_byte, self.usable = FILL_BYTES[memory], capacity
        self._end = self._largest = self.most_used = 0
        self._after_inputs = 0, 0
        self._scratch.clear()
        self.refill()

    def in_whole_pages(self, size: int) -> int:
        page = page_bytes(self.device)
        return -(-size // page) * page

    def _leave_to_pytorch_all_but(self, size: int) -> None:
        if self._most_bytes is not None:
            if size >= self._most_bytes:
                raise torch.OutOfMemoryError(f"no room for an arena of {size / 2**30:.1f} GiB")
            cap_gpu_memory(self.device, self._most_bytes - size)

    @property
    def fill_word(self) -> int:
        return int.from_bytes(bytes([self.fill_byte]) * 4, signed=True)

    def refill(self) -> None:
        """Wipe everything, the inputs too."""
        self.words.fill_(self.fill_word)

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        """Allocate a tensor with the shape, strides and dtype of `like`. It holds the fill byte."""
        size = (reach_of(like) + 1) * like.element_size() if like.numel() else 0
        start = -(-(self._end + red_zone(max(size, self._largest))) // _ALIGNMENT) * _ALIGNMENT
        if start + size > self.usable:
            raise ArenaFull(start + size)
        self._end, self._largest = start + size, max(size, self._largest)
        self.most_used = max(self.most_used, self._end)
        self._scratch.append((start, self._end))
        tensor = torch.empty(0, dtype=like.dtype, device=self.device)
        return tensor.set_(self._storage[start : self._end], 0, like.shape, like.stride())

    def keep_as_inputs(self) -> torch.Tensor:
        """Mark all allocations so far as inputs, which `release` does not free.

        Returns an int32 view of the arena from its start to the end of the last input.
        """
        self._after_inputs = self._end, self._largest
        self._scratch.clear()
        return self.words[: -(-self._end // 4)]

    def release(self) -> tuple[int, int]:
        """Wipe and free all but the inputs.

        Returns the largest wiped range, as int32 offsets, so that the check for stray writes can skip it.
        """
        for start, end in self._scratch:
            self._bytes[start:end].fill_(self.fill_byte)
        start, end = max(self._scratch, key=lambda span: span[1] - span[0], default=(0, 0))
        self._scratch.clear()
        self._end, self._largest = self._after_inputs
        return start // 4, end // 4

    def holds(self, tensor: torch.Tensor) -> bool:
        return 0 <= tensor.untyped_storage().data_ptr() - self._storage.data_ptr() < self.capacity


class AllocatingIn(EagerDispatchMode):
    """A dispatch mode that puts every new tensor on the arena's device into the arena."""

    def __init__(self, arena: Arena) -> None:
        super().__init__()
        self._arena, self.fill_byte = arena, arena.fill_byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in UNINITIALISED:
            device = kwargs.get("device") or getattr(args[0], "device", torch.device("cpu"))
            if device.type == self._arena.device.type:
                return self._arena.allocate(func(*args, **{**kwargs, "device": torch.device("meta")}))
        result = func(*args, **kwargs)
        if returns_alias(func):
            return result
        return tree_map_only(torch.Tensor, self._adopt, result)

    def _adopt(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device.type != self._arena.device.type or self._arena.holds(tensor):
            return tensor
        return self._arena.allocate(tensor).copy_(tensor)
