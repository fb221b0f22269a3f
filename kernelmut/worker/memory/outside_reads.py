"""Find a kernel's reads outside its tensors, even if it discards the values.

On a GPU, each launch is first made on copies of its tensors that end at unmapped memory, and then on copies
that start there, so that such a read crashes. On the interpreter, the addresses of each load are compared
with the tensors' bounds. A call of a CUDA extension counts as one launch, on the tensors that it is given.

A tensor's bounds are those of its whole storage, rounded up to the 16 bytes that Triton assumes pointers are
aligned to. A read within those can never reach another page.

A kernel may reach one tensor by an offset from another's pointer, or through a table of pointers. To tell
that from an overrun, only the red zone beside a tensor counts as outside it.
"""

import contextlib
import functools
import itertools
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from kernelmut.worker.cuda_backend.calls import ExtensionCall
from kernelmut.worker.memory.address_space import fenced_gpu_memory
from kernelmut.worker.memory.fresh import bytes_of, is_capturing
from kernelmut.worker.torch_compat.dispatch import without_any_mode
from kernelmut.worker.torch_compat.trees import tree_leaves, tree_map_only
from kernelmut.worker.triton_backend.launches import KernelCall
from kernelmut.worker.triton_backend.loads import before_interpreted_loads

_ALIGNMENT = 16
_REACH = 2**19
"""How far from a tensor an address still counts as beside it, in bytes. Red zones are wider."""
_LARGEST_COPIED = 2**28

_Call = TypeVar("_Call", KernelCall, ExtensionCall)


class OutsideReads(contextlib.ExitStack):
    """Makes launches, and describes the first read outside a tensor. Use it as a context manager."""

    def __init__(self, device: torch.device, context_works: Callable[[], bool]) -> None:
        super().__init__()
        self._device, self._context_works = device, context_works
        self._slots: dict[int, torch.Tensor] = {}
        """The fenced memory for a launch's first storage, its second, and so on."""
        self.found: str | None = None
        self.unclear: str | None = None
        """Describes a crash that may come from an offset to another tensor, and so proves nothing."""

    def launch(self, call: _Call, launch: Callable[[_Call], Any]) -> Any:
        with without_any_mode():
            by_start = {_start(x): x for x in call.tensors if x.device.type == self._device.type}
            sizes = {start: _padded_size(x) for start, x in by_start.items()}
            watched = {start: x for start, x in by_start.items() if _stands_apart(x)}
        if call.is_interpreted:
            with before_interpreted_loads(functools.partial(self._compare, call.name, sizes, watched)):
                return launch(call)
        if not is_capturing(self._device):
            with without_any_mode():
                movable = [
                    x
                    for start, x in watched.items()
                    if 0 < sizes[start] <= _LARGEST_COPIED and start % _ALIGNMENT == 0
                ]
                margins = (_REACH, 0) if has_far_offsets(call) else (0,)
                for margin, at_end in itertools.product(margins, (True, False)):
                    self._launch_fenced(call, launch, movable, margin, at_end=at_end)
        return launch(call)

    def _compare(
        self, kernel: str, sizes: Mapping[int, int], watched: Iterable[int], addresses: np.ndarray
    ) -> None:
        if self.found or not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if any(start <= low and high < start + size for start, size in sizes.items()):
            return
        for start, size in sizes.items():
            addresses = addresses[(addresses < start) | (addresses >= start + size)]
        for start in watched:
            end = start + sizes[start]
            if (near := addresses[(addresses >= start - _REACH) & (addresses < end + _REACH)]).size:
                self.found = _described(
                    f"{kernel} ({_line_of_load()}) reads", at_end=bool(near.max() >= start)
                )
                return

    def _launch_fenced(
        self,
        call: _Call,
        launch: Callable[[_Call], Any],
        tensors: list[torch.Tensor],
        margin: int,
        *,
        at_end: bool,
    ) -> None:
        """Launch on copies of these tensors, which end (or start) `margin` bytes from unmapped memory."""
        # Wait for side streams. This also keeps an earlier crash from being blamed on this kernel.
        torch.cuda.synchronize()
        copies = {_start(x): self._copied(at, x, margin, at_end=at_end) for at, x in enumerate(tensors)}

        def moved(x: torch.Tensor) -> torch.Tensor:
            if (storage := copies.get(_start(x))) is None:
                return x
            empty = torch.empty(0, dtype=x.dtype, device=x.device)
            return empty.set_(storage, x.storage_offset(), x.shape, x.stride())

        args, kwargs = tree_map_only(torch.Tensor, moved, (call.args, call.kwargs))
        torch.cuda.synchronize()
        try:
            launch(call._replace(args=args, kwargs=kwargs))
            torch.cuda.synchronize()
        except RuntimeError:
            if self._context_works():
                raise
            if margin:
                self.unclear = f"the kernel {call.name} reaches far beyond a tensor, perhaps into another"
            else:
                self.found = self.found or _described(f"{call.name} reads or writes", at_end=at_end)
            raise

    def _copied(self, position: int, x: torch.Tensor, margin: int, *, at_end: bool) -> torch.UntypedStorage:
        size, source = _padded_size(x), bytes_of(x)
        if position not in self._slots or len(self._slots[position]) < size + margin:
            self._slots[position] = self.enter_context(fenced_gpu_memory(size + margin))
        slot = self._slots[position]
        start = len(slot) - size - margin if at_end else margin
        slot[start : start + size].zero_()[: len(source)].copy_(source)
        storage: torch.UntypedStorage = slot.untyped_storage()[start : start + size]
        return storage


def has_far_offsets(call: KernelCall | ExtensionCall) -> bool:
    """Whether a launch is given an integer that is large enough to lead across a red zone."""
    least = _REACH // torch.float64.itemsize
    scalars = [each for each in tree_leaves(call.arguments | {"grid": None}) if isinstance(each, int)]
    tables = [x for x in call.tensors if x.dtype in (torch.int32, torch.int64)]
    return any(abs(each) >= least for each in scalars) or any((x.abs() >= least).any() for x in tables)


def _stands_apart(x: torch.Tensor) -> bool:
    """Whether no other tensor lies wholly beside this one.

    A tensor with red zones is a slice of a larger block, so it cannot be resized. PyTorch's GPU allocator
    keeps tensors of over 1 MiB apart from smaller ones.
    """
    storage = x.untyped_storage()
    return not storage.resizable() or (x.is_cuda and storage.nbytes() > 2 * _REACH)


def _start(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _padded_size(x: torch.Tensor) -> int:
    return -(-x.untyped_storage().nbytes() // _ALIGNMENT) * _ALIGNMENT


def _described(access: str, *, at_end: bool) -> str:
    where, border = ("past the end", "ends") if at_end else ("before the start", "starts")
    return f"the kernel {access} {where} of a tensor, and so crashes if that {border} at unmapped memory"


def _line_of_load() -> str:
    """The innermost line that is running outside Triton and kernelmut, as `name:line`."""
    for frame, line in traceback.walk_stack(None):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("triton", "kernelmut"):
            return f"{Path(frame.f_code.co_filename).name}:{line}"
    return "unknown line"
