"""Spoil what each kernel writes. A result that is right all the same owes nothing to any kernel."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from kernelmut.execution.arena import FILL_BYTES
from kernelmut.matrix.rows import Memory

_STORE_NOTHING = frozenset(["program_id", "num_programs", "arange", "load"])


@dataclass
class Spoiler:
    launches: int = 0
    """Those whose whole effect was spoilt."""

    @contextlib.contextmanager
    def around(self, tensors: Sequence[torch.Tensor], kernel: Callable[..., object]) -> Iterator[None]:
        """One launch on these tensors. A pointer to a view reaches all of its storage."""
        with unseen():
            storages = [_bytes_of(x) for x in tensors]
            before = [each.clone() for each in storages]
        yield
        with unseen():
            written = [at for at, each in enumerate(storages) if not torch.equal(each, before[at])]
            for at in written:
                # Zero is a safe index.
                storages[at].fill_(FILL_BYTES[Memory.NAN] if tensors[at].is_floating_point() else 0)
        # It may write through a table of addresses, or in place and to no effect on these values.
        has_table = any(x.dtype in (torch.int64, torch.uint64) for x in tensors)
        self.launches += not has_table and bool(written or not tensors or not _may_store(kernel))


def _may_store(kernel: Callable[..., object]) -> bool:
    """Itself, or in a function that it calls."""
    names = kernel.__code__.co_names
    called = (name for name in names if not inspect.ismodule(kernel.__globals__.get(name)))
    return bool(kernel.__code__.co_freevars) or not _STORE_NOTHING.issuperset(called)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """By the modes that watch and guard a candidate."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def _bytes_of(x: torch.Tensor) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())
