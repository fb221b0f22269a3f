"""Dispatch modes that fill and guard newly allocated tensors in PyTorch's own memory.

They are for calls that do not run in the arena. Without them, `torch.empty` may return memory that still
holds the right answer from an earlier run.
"""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelmut.worker.torch_compat.dispatch import EagerDispatchMode, returns_alias
from kernelmut.worker.torch_compat.trees import tree_map_only

_WIDTH = 2**20
_aten = torch.ops.aten
UNINITIALISED = {
    _aten.empty.memory_format,
    _aten.empty_like.default,
    _aten.empty_strided.default,
    _aten.new_empty.default,
    _aten.new_empty_strided.default,
}
"""The operators that return memory without writing to it."""
_LARGEST_COPIED = 2**23
_PADDING = 2**16
_ALLOCATING = ("empty", "zeros", "full", "clone")
_ZEROED = {_aten.zeros.default, _aten.zeros_like.default, _aten.new_zeros.default}


class Filling(EagerDispatchMode):
    """A dispatch mode that fills each uninitialised tensor, so that it cannot hold an earlier result."""

    def __init__(self, device: torch.device, byte: int) -> None:
        super().__init__()
        self._device, self.fill_byte = device, byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in UNINITIALISED and not result.is_meta:
            bytes_of(result).fill_(self.fill_byte)
        return result

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        """A tensor with the layout of `like`."""
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=self._device)

    def has_strayed(self) -> bool:
        """Whether a write outside a tensor was seen. Always False here, since this mode has no red zones."""
        return False


class RedZones(Filling):
    """A `Filling` that also puts each new tensor between two red zones, and checks them when it is freed."""

    def __init__(self, device: torch.device, byte: int) -> None:
        super().__init__(device, byte)
        self._blocks: list[tuple[StorageWeakRef, torch.Tensor]] = []
        self._strayed = torch.zeros((), dtype=torch.bool, device=device)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_capturing(self._device):
            return super().__torch_dispatch__(func, types, args, kwargs)
        self._check(only_freed=True)
        if func in UNINITIALISED or func in _ZEROED:
            device = kwargs.get("device") or getattr(args[0], "device", torch.device("cpu"))
            like = func(*args, **{**kwargs, "device": torch.device("meta"), "pin_memory": None})
            # Leave a tensor with no elements alone. It will likely be resized, which red zones prevent.
            if device.type == self._device.type and like.numel():
                return self.allocate(like).zero_() if func in _ZEROED else self.allocate(like)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if returns_alias(func):
            return result
        return tree_map_only(torch.Tensor, self._adopted, result)

    def _adopted(self, x: torch.Tensor) -> torch.Tensor:
        """Copy an operator's result into memory with red zones, unless it is too large to duplicate."""
        is_plain = x.device.type == self._device.type and x.layout == torch.strided and 0 not in x.stride()
        return self.allocate(x).copy_(x) if is_plain and 0 < x.numel() <= _LARGEST_COPIED else x

    def allocate(self, like: torch.Tensor) -> torch.Tensor:
        size = (reach_of(like) + 1) * like.element_size() if like.numel() else 0
        block = torch.full((size + 2 * _WIDTH,), self.fill_byte, dtype=torch.uint8, device=self._device)
        storage = block.untyped_storage()[_WIDTH : _WIDTH + size]
        self._blocks.append((StorageWeakRef(storage), block))
        tensor = torch.empty(0, dtype=like.dtype, device=self._device)
        return tensor.set_(storage, 0, like.shape, like.stride())

    def _check(self, *, only_freed: bool) -> None:
        blocks, self._blocks = self._blocks, []
        for lent, block in blocks:
            if only_freed and not lent.expired():
                self._blocks.append((lent, block))
            else:
                zones = block.as_strided((2, _WIDTH), (len(block) - _WIDTH, 1))
                self._strayed = (
                    self._strayed | (zones.amin() != self.fill_byte) | (zones.amax() != self.fill_byte)
                )

    def has_strayed(self) -> bool:
        self._check(only_freed=False)
        return bool(self._strayed)


class Padded(EagerDispatchMode):
    """A dispatch mode that pads each new tensor, so that a stray access cannot reach another tensor.

    The padding is not checked for writes. Every fault found in this mode must be reproducible by a generated
    test, which has no such check.
    """

    def __init__(self, byte: int) -> None:
        super().__init__()
        self._byte = byte

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x = func(*args, **(kwargs or {}))
        allocates = any(word in func.__name__ for word in _ALLOCATING)
        if not (allocates and type(x) is torch.Tensor and x.numel()):
            return x
        size = x.untyped_storage().nbytes() + 2 * _PADDING * x.element_size()
        memory = torch.full((size,), self._byte, dtype=torch.uint8, device=x.device)
        return x.new_empty(0).set_(memory.untyped_storage(), _PADDING, x.shape, x.stride()).copy_(x)


def reach_of(tensor: torch.Tensor) -> int:
    """The offset of a tensor's last element from its first, in elements."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def bytes_of(x: torch.Tensor) -> torch.Tensor:
    """A tensor's whole storage, as bytes."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, so that nothing runs and nothing can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
