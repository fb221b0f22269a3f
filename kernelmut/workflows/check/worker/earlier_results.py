"""The results of a candidate's earlier calls, which a caller may still hold while it makes the next."""

from collections.abc import Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernelmut.worker.flags import are_identical

_COMPARED_ELEMENTS = 2**20


class EarlierResults:
    """Holds a candidate's earlier results, to see whether a later call overwrites one of them."""

    def __init__(self) -> None:
        self._given: set[StorageWeakRef] = set()
        self._held: list[tuple[torch.Tensor, torch.Tensor]] = []

    def note_call(self, given: Sequence[torch.Tensor], returned: Sequence[torch.Tensor]) -> None:
        """Keep what a call returned.

        Views of inputs or weights are left out, since they may rightly change.
        """
        self._given.update(StorageWeakRef(x.untyped_storage()) for x in given)
        own = (y for y in returned if StorageWeakRef(y.untyped_storage()) not in self._given)
        self._held += [(y, _start_of(y).clone()) for y in own]

    def has_changed(self) -> bool:
        return not all(are_identical((_start_of(y), copy) for y, copy in self._held))


def _start_of(y: torch.Tensor) -> torch.Tensor:
    return y.reshape(-1)[:_COMPARED_ELEMENTS]
